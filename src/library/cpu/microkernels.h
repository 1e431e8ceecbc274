// The innermost loops of matrix products, convolution and attention. microkernels.cpp is compiled
// once for each instruction set; all else is compiled once and calls through this table.
#pragma once

#include <cstdint>

#include "library/cpu/lookahead.h"

namespace firesteel::cpu {

/// Baseline is NEON on Arm, and SSE2 on x86.
enum class Isa : uint8_t { Baseline, Avx2, Avx512 };

/// A product pauses to prefetch after this many steps of depth.
inline constexpr int64_t kPauseDepth = 16;
/// The rows that a product holds in registers.
inline constexpr int64_t kTileRows = 6;

/// c[rows, vectors * lanes] (+)= a[rows, depth] * b[depth, vectors * lanes]. Elements of `a` are
/// broadcast one by one, so it is read where it lies. `b` is a packed panel.
struct PanelProduct {
  const float* a;
  int64_t a_row_stride;
  int64_t a_depth_stride;
  const float* b;
  float* c;
  int64_t c_stride;
  int64_t rows;
  int64_t vectors;
  int64_t depth;
  bool accumulate;
  bool is_pairs;  // each word of `a` and `b` is two bfloat16 values
  Lookahead* ahead;
};

/// The lanes from `begin` to `end`. At a stride of two, the bits stand for elements of two vectors.
constexpr uint32_t lane_mask(int64_t begin, int64_t end, int64_t lane_stride = 1) {
  const int64_t shift = lane_stride == 2 ? 1 : 0;
  const uint64_t bits = (uint64_t{1} << (end << shift)) - (uint64_t{1} << (begin << shift));
  return begin < end ? static_cast<uint32_t>(bits & (lane_stride == 2 ? 0x55555555 : UINT32_MAX)) : 0;
}

/// The lanes of a packed vector that come from one stretch of an image row.
struct WindowRun {
  int64_t source;  // of lane zero, which may itself lie outside the image
  uint32_t lanes;
  bool ends_vector;
};

/// Convolution windows: for each channel, the vectors that `runs` describe.
struct Windows {
  const float* image;
  int64_t channels;
  int64_t channel_stride;
  int64_t lane_stride;
  const WindowRun* runs;
  int64_t vectors;
};

/// The rows of a depthwise result that are summed together.
inline constexpr int64_t kDepthwiseRows = 7;
inline constexpr int64_t kMostColumnTaps = 7;

/// Taps that lie below each other, as one vector of results sees them.
struct TapColumn {
  int64_t source;  // of lane zero in the image's first row
  int64_t row;     // of the top tap, for the first row of the result
  int64_t weight;  // of the top tap
  uint32_t lanes;
};

/// Rows of a depthwise convolution, for some channels.
struct WeighedWindows {
  const float* image;
  int64_t channels;
  int64_t channel_stride;
  int64_t height;
  int64_t row_stride;
  int64_t row_step;
  int64_t lane_stride;
  const float* weights;
  int64_t weight_stride;  // between channels
  int64_t tap_stride;     // within a column
  int64_t rows_together;  // kDepthwiseRows, or else one with columns of one tap
  int64_t column_taps;    // odd, and one unless `row_step` is one or two
  const TapColumn* columns;
  int64_t columns_per_vector;
  float* result;  // has room for whole groups of rows, and a vector more
  int64_t result_stride;
  int64_t first_row;
  int64_t rows;
  int64_t width;
  Lookahead* ahead;  // pauses at each vector of a group of rows
};

/// Winograd's squares of four results that lie side by side, within one half of a vector. The masks and
/// offsets are those of a whole vector of columns.
struct SquareRun {
  int64_t source;  // of the 4x4 windows, which may start outside the image
  int64_t target;
  uint32_t rows;        // of the windows, that lie inside
  uint32_t columns[2];  // likewise, from the first and from the third column on
  uint32_t results;
  bool ends_half;
};

/// A panel of squares, as 16 planes of [channels, width].
struct Squares {
  const SquareRun* runs;
  int64_t channels;
  int64_t width;
  float* planes;
  int64_t plane_stride;
};

struct WinogradTransforms {
  /// Filters of nine taps become elements of 16 planes, which are padded to whole vectors.
  void (*filters)(const float* filters, int64_t count, float* planes, int64_t plane_stride);
  void (*windows)(Squares squares, const float* image, int64_t channel_stride, int64_t row_stride);
  /// Gives whether all are finite.
  bool (*results)(Squares squares, float* results, int64_t channel_stride, int64_t row_stride);
};

/// One block of keys in a streaming softmax. Queries run along the lanes.
struct SoftmaxStep {
  float* scores;      // [keys, vectors * lanes]; become weights
  const float* bias;  // likewise, or null
  int64_t keys;
  int64_t vectors;
  float scale;
  int64_t first_visible;  // lane `q` sees key `k` if `q >= first_visible + k`
  float* highest;
  float* total;
  float* result;  // [features, vectors * lanes], rescaled to the new maximum
  int64_t features;
};

struct Microkernels {
  int64_t lanes;
  int64_t panel_vectors;  // the widest panel

  void (*multiply)(const PanelProduct& product);
  /// c[m, n] = x[m] . w[n], for at most kThinRows rows of `x`, which are float32.
  void (*dot_rows)(const Rows& x, const Rows& w, float* c, int64_t c_stride);
  /// c[m] = sum over k of x[m, k] * w[k], likewise. Rows of `c` are padded to whole vectors.
  void (*mix_rows)(const Rows& x, const Rows& w, float* c, int64_t c_stride);
  // These two convert to float32, and pad the rows that they write to whole vectors with zeros.
  void (*copy)(const Rows& source, float* target, int64_t target_stride);
  void (*transpose)(const Rows& source, float* target, int64_t target_stride);
  /// Transposes elements of one, two or four bytes as they are. Generated code calls it.
  void (*transpose_bits)(const void* source, int64_t stride, int64_t count, int64_t length, int64_t bytes,
                         void* target, int64_t target_stride);
  /// Interleaves pairs of bfloat16 rows, so that each 32-bit word holds two steps of depth.
  void (*interleave)(const Rows& source, float* target, int64_t target_stride);
  void (*pack_windows)(const Windows& windows, float* panel);
  void (*weigh_windows)(const WeighedWindows& windows);
  WinogradTransforms winograd;
  void (*softmax_step)(const SoftmaxStep& step);
  /// Divides each lane of `result` by its total. A total of zero gives zeros.
  void (*normalize)(float* result, int64_t features, int64_t vectors, const float* total);
};

inline constexpr int64_t kThinRows = 4;

extern const Microkernels kBaselineMicrokernels;
extern const Microkernels kAvx2Microkernels;
extern const Microkernels kAvx512Microkernels;

const Microkernels& microkernels_for(Isa isa);
/// Whether these kernels can take `is_pairs` on this CPU.
bool can_multiply_pairs(const Microkernels& kernels);

}  // namespace firesteel::cpu

// The innermost loops of matrix products, convolution and attention. microkernels.cpp is compiled
// once for each instruction set; all else is compiled once and calls through this table.
#pragma once

#include <cstdint>

#include "ir/dtype.h"

namespace firesteel::cpu {

/// Baseline is NEON on Arm, and SSE2 on x86.
enum class Isa : uint8_t { Baseline, Avx2, Avx512 };

/// Rows of float32, bfloat16, float16 or int8 elements. Each row is contiguous.
struct Rows {
  const void* data;
  DType dtype;
  int64_t stride;
  int64_t count;
  int64_t length;
};

/// Memory to fetch into cache a little at a time, while a product keeps the multipliers busy.
struct Prefetch {
  const char* row = nullptr;
  int64_t row_bytes = 0;
  int64_t row_stride = 0;
  int64_t rows_left = 0;
  int64_t position = 0;
  int64_t lines_per_pause = 0;
};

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
  Prefetch* prefetch;
};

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
  int64_t run_count;
};

/// result[targets[v]] = the sum over taps of weights[tap] * image[sources[v] + offsets[tap]], by vectors.
struct WeighedWindows {
  const float* image;
  int64_t lane_stride;
  const int64_t* sources;
  const int64_t* targets;  // ascending, so that a vector may overwrite the unused lanes of the one before
  int64_t vectors;
  const int64_t* offsets;
  const float* weights;
  int64_t taps;
  float* result;
};

/// The transforms of Winograd's F(2x2, 3x3), between planes that lie a stride apart.
struct Winograd {
  /// From 9 planes to 16.
  void (*filters)(const float* from, int64_t from_stride, int64_t length, float* to, int64_t to_stride);
  /// From 16 planes to 16.
  void (*windows)(const float* from, int64_t from_stride, int64_t length, float* to, int64_t to_stride);
  /// From 16 planes to 2 that are twice as long: the upper and the lower rows of the results.
  void (*results)(const float* from, int64_t from_stride, int64_t length, float* to, int64_t to_stride);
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
  Winograd winograd;
  /// Of float32 rows. It is a NaN if there is one.
  float (*largest_magnitude)(const Rows& rows);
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

// Winograd's F(2x2, 3x3): each square of four results takes 16 multiplications for a channel, not 36.
// Filters and 4x4 windows are transformed, multiplied as 16 matrix products, and transformed back.
#include <atomic>
#include <limits>
#include <numeric>

#include "library/cpu/special_convolutions.h"
#include "library/cpu/window_packer.h"
#include "support/scratch.h"

namespace firesteel::cpu {
namespace {

constexpr int64_t kPlanes = 16;
constexpr int64_t kChunkRows = 24;

class Convolution {
 public:
  Convolution(const Machine& machine, const Strided& input, const Strided& weight,
              const ConvolutionGeometry& geometry, Epilogue epilogue)
      : machine_(machine),
        kernels_(machine.kernels),
        input_(input),
        weight_(weight),
        geometry_(geometry),
        epilogue_(epilogue),
        channels_(weight.sizes[1]),
        filter_stride_(round_up(channels_, kernels_.lanes)),
        plane_stride_(apart(weight.sizes[0] * filter_stride_)),
        squares_{1, ceil_div(geometry.result[1], 2), ceil_div(geometry.result[2], 2)},
        packer_(kernels_, input, {1, 4, 4}, {{1, 2, 2}, geometry.padding, {1, 1, 1}, squares_, 1}),
        vectors_{0, ceil_div(square_count(), kernels_.lanes)},
        threads_(threads_for(machine.threads, vectors_.size() * weight.sizes[0] * channels_ * kPlanes / 2)) {
    thread_local Scratch memory;
    filters_ = memory.reserve<float>(kPlanes * plane_stride_);
  }

  /// Gives whether every sum will be finite. The transforms would turn an infinity into NaNs.
  bool prepare() const {
    std::vector<std::array<float, 2>> largest(threads_);
    machine_.threads.run(threads_, [&](int64_t task) {
      largest[task] = {transform_filters(Span{0, weight_.sizes[0]}.part(task, threads_)),
                       largest_input(Span{0, input_.sizes[0] * channels_}.part(task, threads_))};
    });
    double bound = 100.0 * static_cast<double>(channels_);  // the transforms grow a value at most 81 times
    for (const size_t k : {0, 1})
      bound *= std::accumulate(largest.begin(), largest.end(), 1.0,
                               [&](double sum, const auto& each) { return sum + each[k]; });
    return bound < std::numeric_limits<float>::max();
  }

  void run() const {
    const int64_t panels = ceil_div(vectors_.size(), kernels_.panel_vectors);
    const int64_t row_parts = std::min(ceil_div(threads_, panels), ceil_div(weight_.sizes[0], kChunkRows));
    // Equally many for each thread, where there are enough.
    const int64_t parts = row_parts > 1 ? panels : std::min(round_up(panels, threads_), vectors_.size());
    std::atomic<int64_t> next = 0;
    machine_.threads.run(threads_, [&](int64_t) {
      for (int64_t task = next++; task < parts * row_parts; task = next++)
        run_panel(vectors_.part(task / row_parts, parts),
                  Span{0, weight_.sizes[0]}.part(task % row_parts, row_parts, kTileRows));
    });
  }

 private:
  /// A stride that keeps the 16 planes out of each other's cache sets.
  static int64_t apart(int64_t floats) { return (ceil_div(floats, 16) | 1) * 16; }
  int64_t square_count() const { return input_.sizes[0] * squares_[1] * squares_[2]; }

  /// Gives a bound on their magnitude, as the next does.
  float transform_filters(Span rows) const {
    thread_local Scratch memory;
    float* taps = memory.reserve<float>(9 * filter_stride_);
    float bound = 0;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      kernels_.transpose({weight_.at(row * channels_ * 9), weight_.dtype, 9, channels_, 9}, taps,
                         filter_stride_);
      kernels_.winograd.filters(taps, filter_stride_, channels_, filters_ + row * filter_stride_,
                                plane_stride_);
      bound += kernels_.largest_magnitude({taps, DType::F32, 0, 1, 9 * filter_stride_});
    }
    return bound;
  }

  float largest_input(Span planes) const {
    const bool is_dense = input_.strides[3] == input_.sizes[4];
    float bound = 0;
    for (int64_t plane = planes.begin; plane < planes.end; ++plane) {
      const void* data =
          input_.at(plane / channels_ * input_.strides[0] + plane % channels_ * input_.strides[1]);
      bound +=
          kernels_.largest_magnitude({data, DType::F32, input_.strides[3], is_dense ? 1 : input_.sizes[3],
                                      input_.sizes[4] * (is_dense ? input_.sizes[3] : 1)});
    }
    return bound;
  }

  void transform_windows(Span squares, int64_t width, float* windows, int64_t stride) const {
    constexpr int64_t kTogether = 4;
    thread_local Scratch memory;
    float* raw = memory.reserve<float>(kTogether * kPlanes * width);
    Windows some = packer_.describe({0, channels_}, squares);
    for (int64_t first = 0; first < channels_;
         first += kTogether, some.image += kTogether * some.channel_stride) {
      some.channels = std::min(kTogether, channels_ - first);
      kernels_.pack_windows(some, raw);
      for (int64_t k = 0; k < some.channels; ++k)
        kernels_.winograd.windows(raw + k * kPlanes * width, width, width, windows + (first + k) * width,
                                  stride);
    }
  }

  void run_panel(Span vectors, Span all_rows) const {
    thread_local Scratch memory;
    const int64_t width = vectors.size() * kernels_.lanes;
    const Span squares{vectors.begin * kernels_.lanes,
                       std::min(vectors.end * kernels_.lanes, square_count())};
    const int64_t window_stride = apart(channels_ * width);
    const int64_t sum_stride = apart(kChunkRows * width);
    float* windows = memory.reserve<float>(kPlanes * (window_stride + sum_stride) + 4 * sum_stride);
    float* sums = windows + kPlanes * window_stride;
    float* results = sums + kPlanes * sum_stride;
    transform_windows(squares, width, windows, window_stride);
    for (int64_t first = all_rows.begin; first < all_rows.end; first += kChunkRows) {
      const Span rows{first, std::min(first + kChunkRows, all_rows.end)};
      for (int64_t plane = 0; plane < kPlanes; ++plane) {
        const float* filters = filters_ + plane * plane_stride_ + first * filter_stride_;
        const float* following =
            plane + 1 < kPlanes ? filters + plane_stride_ : filters_ + rows.end * filter_stride_;
        Prefetch ahead{.row = reinterpret_cast<const char*>(following),
                       .row_bytes = rows.size() * filter_stride_ * 4,
                       .rows_left = 1,
                       .lines_per_pause = kTileRows};
        kernels_.multiply({.a = filters,
                           .a_row_stride = filter_stride_,
                           .a_depth_stride = 1,
                           .b = windows + plane * window_stride,
                           .c = sums + plane * sum_stride,
                           .c_stride = width,
                           .rows = rows.size(),
                           .vectors = vectors.size(),
                           .depth = channels_,
                           .prefetch = &ahead});
      }
      kernels_.winograd.results(sums, sum_stride, rows.size() * width, results, 2 * sum_stride);
      finish(squares, rows, results, 2 * width, 2 * sum_stride);
    }
  }

  /// Each row of squares gives parts of two rows of the result.
  void finish(Span squares, Span rows, const float* results, int64_t stride, int64_t lower_half) const {
    const int64_t width = geometry_.result[2];
    for (int64_t square = squares.begin; square < squares.end;) {
      const auto [image, y, x] = point_at(square, squares_);
      const int64_t count = std::min(squares_[2] - x, squares.end - square);
      for (int64_t half = 0; half < 2 && 2 * y + half < geometry_.result[1]; ++half) {
        const int64_t start = (2 * y + half) * width;
        epilogue_({results + half * lower_half + 2 * (square - squares.begin), stride, image, rows.begin,
                   rows.end, start + 2 * x, start + std::min(2 * (x + count), width)});
      }
      square += count;
    }
  }

  const Machine& machine_;
  const Microkernels& kernels_;
  const Strided& input_;
  const Strided& weight_;
  const ConvolutionGeometry& geometry_;
  Epilogue epilogue_;
  int64_t channels_;
  int64_t filter_stride_;
  int64_t plane_stride_;
  Point squares_;  // in one image
  WindowPacker packer_;
  Span vectors_;  // of squares, through all images
  int64_t threads_;
  float* filters_;  // [plane, output channel, input channel]
};

}  // namespace

bool try_winograd(const Machine& machine, const Strided& input, const Strided& weight,
                  const ConvolutionGeometry& geometry, Epilogue epilogue) {
  // With fewer channels or results the transforms cost what they save. More filters take too much memory.
  constexpr int64_t kFewestChannels = 32;
  constexpr int64_t kFewestResults = 384;
  constexpr int64_t kMostFilters = int64_t{1} << 19;
  constexpr Point kOnes{1, 1, 1};
  if (window_of(weight) != Point{1, 3, 3} || geometry.stride != kOnes || geometry.dilation != kOnes ||
      geometry.groups != 1 || geometry.result[0] != 1 ||
      std::min(weight.sizes[0], weight.sizes[1]) < kFewestChannels ||
      weight.sizes[0] * weight.sizes[1] > kMostFilters ||
      std::min(geometry.result[1], geometry.result[2]) < 6 ||
      input.sizes[0] * geometry.result[1] * geometry.result[2] < kFewestResults)
    return false;
  const Convolution convolution(machine, input, weight, geometry, epilogue);
  if (!convolution.prepare()) return false;
  convolution.run();
  return true;
}

}  // namespace firesteel::cpu

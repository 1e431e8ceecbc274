// Each channel is read where it lies, through masks that stand for the padding.
#include "library/cpu/convolutions.h"
#include "library/cpu/window_packer.h"
#include "support/scratch.h"

namespace firesteel::cpu {
namespace {

constexpr int64_t kTileFloats = 2048;  // of results, which then stay in the L1 cache

class Depthwise {
 public:
  Depthwise(const Microkernels& kernels, const Convolution& convolution)
      : kernels_(kernels),
        convolution_(convolution),
        input_(convolution.input),
        geometry_(convolution.geometry),
        window_(window_of(convolution.weight)),
        width_(geometry_.result[2]),
        strip_rows_(std::min(std::max<int64_t>(kTileFloats / width_ / rows_together(), 1) * rows_together(),
                             round_up(geometry_.result[1], rows_together()))),
        together_(std::max<int64_t>(kTileFloats / (strip_rows_ * width_), 1)) {}

  void run(Span planes) const {
    thread_local Scratch memory;
    for (int64_t slice = 0; slice < geometry_.result[0]; ++slice) {
      WeighedWindows windows = describe(slice);
      windows.result = memory.reserve<float>(together_ * windows.result_stride);
      for (Part part = part_from(planes, 0); part.planes.size() > 0;) {
        const Part next = part.rows.end < geometry_.result[1] ? part_from(part.planes, part.rows.end)
                                                              : part_from({part.planes.end, planes.end}, 0);
        Lookahead ahead;
        if (next.planes.size() > 0) {
          ahead.add(input_of(next));
          ahead.spread_over(part.planes.size() * ceil_div(part.rows.size(), rows_together()) *
                            ceil_div(width_, kernels_.lanes));
        }
        const Tile tile = tile_of(part, slice, windows);
        windows.image = image_of(part);
        windows.weights =
            static_cast<const float*>(convolution_.weight.at(tile.row_begin * windows.weight_stride));
        windows.channels = part.planes.size();
        windows.first_row = part.rows.begin;
        windows.rows = part.rows.size();
        windows.ahead = &ahead;
        kernels_.weigh_windows(windows);
        convolution_.epilogue(tile);
        part = next;
      }
    }
  }

 private:
  /// Some rows of the result, in some channels of one image.
  struct Part {
    Span planes;
    Span rows;
  };

  Part part_from(Span planes, int64_t row) const {
    const int64_t count =
        std::min({together_, planes.size(), input_.sizes[1] - planes.begin % input_.sizes[1]});
    return {{planes.begin, planes.begin + count}, {row, std::min(row + strip_rows_, geometry_.result[1])}};
  }

  const float* image_of(const Part& part) const {
    const auto [batch, channel] = std::div(part.planes.begin, input_.sizes[1]);
    return static_cast<const float*>(input_.at(batch * input_.strides[0] + channel * input_.strides[1]));
  }

  Rows input_of(const Part& part) const {
    const int64_t step = geometry_.stride[1];
    if (input_.sizes[2] > 1 || input_.strides[3] != input_.sizes[4]) return {};
    const int64_t top = std::min(part.rows.begin * step, input_.sizes[3]);
    return {image_of(part) + top * input_.sizes[4], DType::F32, input_.strides[1], part.planes.size(),
            std::min(part.rows.size() * step, input_.sizes[3] - top) * input_.sizes[4]};
  }

  Tile tile_of(const Part& part, int64_t slice, const WeighedWindows& windows) const {
    const auto [batch, channel] = std::div(part.planes.begin, input_.sizes[1]);
    const int64_t start = (slice * geometry_.result[1] + part.rows.begin) * width_;
    return {windows.result,
            windows.result_stride,
            batch,
            channel,
            channel + part.planes.size(),
            start,
            start + part.rows.size() * width_};
  }

  int64_t rows_together() const { return geometry_.result[1] < 3 ? 1 : kDepthwiseRows; }

  int64_t column_taps() const {
    const bool share_rows = rows_together() > 1 && window_[1] % 2 == 1 && window_[1] <= kMostColumnTaps &&
                            geometry_.stride[1] <= 2 && geometry_.dilation[1] == 1;
    return share_rows ? window_[1] : 1;
  }

  /// The result is valid until the next call on this thread.
  WeighedWindows describe(int64_t slice) const {
    thread_local std::vector<TapColumn> columns;
    columns.clear();
    const int64_t step = geometry_.stride[2];
    for (int64_t first = 0; first < width_; first += kernels_.lanes) {
      for (int64_t layer = 0; layer < window_[0]; ++layer) {
        const int64_t z = slice * geometry_.stride[0] - geometry_.padding[0] + layer * geometry_.dilation[0];
        for (int64_t y = 0; y < window_[1] && z >= 0 && z < input_.sizes[2]; y += column_taps()) {
          for (int64_t x = 0; x < window_[2]; ++x) {
            const int64_t left = first * step - geometry_.padding[2] + x * geometry_.dilation[2];
            const Span inside =
                steps_inside(left, step, std::min(kernels_.lanes, width_ - first), input_.sizes[4]);
            columns.push_back({z * input_.strides[2] + left, y * geometry_.dilation[1] - geometry_.padding[1],
                               (layer * window_[1] + y) * window_[2] + x,
                               lane_mask(inside.begin, inside.end, step)});
          }
        }
      }
    }
    return {.channel_stride = input_.strides[1],
            .height = input_.sizes[3],
            .row_stride = input_.strides[3],
            .row_step = geometry_.stride[1],
            .lane_stride = step,
            .weight_stride = window_[0] * window_[1] * window_[2],
            .tap_stride = window_[2],
            .rows_together = rows_together(),
            .column_taps = column_taps(),
            .columns = columns.data(),
            .columns_per_vector = std::ssize(columns) / ceil_div(width_, kernels_.lanes),
            .result_stride = round_up(strip_rows_ * width_ + kernels_.lanes, kernels_.lanes),
            .width = width_};
  }

  const Microkernels& kernels_;
  const Convolution& convolution_;
  const Strided& input_;
  const ConvolutionGeometry& geometry_;
  Point window_;
  int64_t width_;
  int64_t strip_rows_;
  int64_t together_;  // channels in a tile
};

}  // namespace

void by_channels(const Machine& machine, const Convolution& convolution) {
  const Point& result = convolution.geometry.result;
  const Point window = window_of(convolution.weight);
  const Span planes{0, convolution.input.sizes[0] * convolution.input.sizes[1]};
  const int64_t vectors = planes.size() * result[0] * result[1] * ceil_div(result[2], machine.kernels.lanes);
  const int64_t threads = std::min(
      threads_for(machine.threads, vectors * (window[0] * window[1] * window[2] / 2 + 8)), planes.size());
  const Depthwise depthwise(machine.kernels, convolution);
  machine.threads.run(threads, [&](int64_t task) { depthwise.run(planes.part(task, threads)); });
}

}  // namespace firesteel::cpu

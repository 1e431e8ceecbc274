// A strip of each channel is copied between zeros, so that every tap is a plain load at a fixed offset.
#include "library/cpu/special_convolutions.h"
#include "library/cpu/window_packer.h"
#include "support/scratch.h"

namespace firesteel::cpu {
namespace {

constexpr int64_t kStripFloats = 4096;  // of the copy, which then stays in the L1 cache

class Worker {
 public:
  Worker(const Microkernels& kernels, const Strided& input, const Strided& weight,
         const ConvolutionGeometry& geometry, Epilogue epilogue)
      : kernels_(kernels),
        input_(input),
        weights_(static_cast<const float*>(weight.data)),
        window_(window_of(weight)),
        geometry_(geometry),
        epilogue_(epilogue),
        // The zeros after a row are also those before the next.
        row_stride_(round_up(input.sizes[4] + geometry.padding[2], kernels.lanes)) {}

  void run(Span planes) {
    const Span rows{0, geometry_.result[1]};
    const int64_t most = std::max(kStripFloats / row_stride_ / window_[0], 4 * reach()) / geometry_.stride[1];
    const int64_t strips = ceil_div(rows.size(), std::max<int64_t>(most, 1));
    for (int64_t slice = 0; slice < geometry_.result[0]; ++slice) {
      for (int64_t strip = 0; strip < strips; ++strip) run_strip(planes, slice, rows.part(strip, strips));
    }
  }

 private:
  int64_t reach() const { return (window_[1] - 1) * geometry_.dilation[1] + 1; }

  void run_strip(Span planes, int64_t slice, Span rows) {
    thread_local Scratch copy_memory;
    thread_local Scratch sum_memory;
    const int64_t lanes = kernels_.lanes;
    const int64_t width = geometry_.result[2];
    const int64_t height = (rows.size() - 1) * geometry_.stride[1] + reach();
    const int64_t copy_stride = window_[0] * height * row_stride_;
    const int64_t sum_stride = round_up(rows.size() * width + lanes, lanes);
    const int64_t together = std::clamp<int64_t>(kStripFloats / copy_stride, 1, planes.size());
    // Unused lanes of the last vector read past the end.
    const int64_t before = round_up(geometry_.padding[2], lanes);
    const int64_t floats = before + together * copy_stride + (geometry_.stride[2] + 1) * lanes;
    float* copies = std::fill_n(copy_memory.reserve<float>(floats), floats, 0.0F) - floats + before;
    float* sums = sum_memory.reserve<float>(together * sum_stride);
    WeighedWindows windows = describe(rows.size(), height);

    const int64_t channels = input_.sizes[1];
    for (int64_t plane = planes.begin; plane < planes.end;) {
      const int64_t batch = plane / channels;
      const int64_t first = plane % channels;
      const int64_t count = std::min({together, planes.end - plane, channels - first});
      for (int64_t k = 0; k < count; ++k)
        copy(batch * input_.strides[0] + (first + k) * input_.strides[1], slice, rows.begin, height,
             copies + k * copy_stride);
      for (int64_t k = 0; k < count; ++k) {
        windows.image = copies + k * copy_stride;
        windows.weights = weights_ + (first + k) * windows.taps;
        windows.result = sums + k * sum_stride;
        kernels_.weigh_windows(windows);
      }
      const int64_t start = (slice * geometry_.result[1] + rows.begin) * width;
      epilogue_({sums, sum_stride, batch, first, first + count, start, start + rows.size() * width});
      plane += count;
    }
  }

  WeighedWindows describe(int64_t rows, int64_t height) const {
    thread_local std::vector<int64_t> sources;
    thread_local std::vector<int64_t> targets;
    thread_local std::vector<int64_t> offsets;
    for (auto* list : {&sources, &targets, &offsets}) list->clear();
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < geometry_.result[2]; column += kernels_.lanes) {
        sources.push_back(row * geometry_.stride[1] * row_stride_ + column * geometry_.stride[2] -
                          geometry_.padding[2]);
        targets.push_back(row * geometry_.result[2] + column);
      }
    }
    for (int64_t tap = 0; tap < window_[0] * window_[1] * window_[2]; ++tap) {
      const auto [z, y, x] = point_at(tap, window_);
      offsets.push_back((z * height + y * geometry_.dilation[1]) * row_stride_ + x * geometry_.dilation[2]);
    }
    return {.lane_stride = geometry_.stride[2],
            .sources = sources.data(),
            .targets = targets.data(),
            .vectors = std::ssize(sources),
            .offsets = offsets.data(),
            .taps = std::ssize(offsets)};
  }

  void copy(int64_t plane, int64_t slice, int64_t first_row, int64_t height, float* target) const {
    const int64_t top = first_row * geometry_.stride[1] - geometry_.padding[1];
    const Span rows{std::max<int64_t>(top, 0), std::min(top + height, input_.sizes[3])};
    for (int64_t layer = 0; layer < window_[0] && rows.size() > 0; ++layer) {
      const int64_t z = slice * geometry_.stride[0] - geometry_.padding[0] + layer * geometry_.dilation[0];
      if (z < 0 || z >= input_.sizes[2]) continue;
      kernels_.copy({input_.at(plane + z * input_.strides[2] + rows.begin * input_.strides[3]), input_.dtype,
                     input_.strides[3], rows.size(), input_.sizes[4]},
                    target + (layer * height + rows.begin - top) * row_stride_, row_stride_);
    }
  }

  const Microkernels& kernels_;
  const Strided& input_;
  const float* weights_;
  Point window_;
  const ConvolutionGeometry& geometry_;
  Epilogue epilogue_;
  int64_t row_stride_;
};

}  // namespace

void depthwise(const Machine& machine, const Strided& input, const Strided& weight,
               const ConvolutionGeometry& geometry, Epilogue epilogue) {
  const Span planes{0, input.sizes[0] * input.sizes[1]};
  const int64_t vectors =
      geometry.result[0] * geometry.result[1] * ceil_div(geometry.result[2], machine.kernels.lanes);
  const int64_t taps = weight.sizes[2] * weight.sizes[3] * weight.sizes[4];
  const int64_t threads =
      std::min(threads_for(machine.threads, planes.size() * vectors * (taps + 8)), planes.size());
  machine.threads.run(threads, [&](int64_t task) {
    Worker(machine.kernels, input, weight, geometry, epilogue).run(planes.part(task, threads));
  });
}

}  // namespace firesteel::cpu

// Convolution as weights[channels, depth] * windows[depth, positions]. The weights are read in
// place, and the windows are only ever laid out one panel at a time.
#include <functional>
#include <vector>

#include "library/cpu/blocked_product.h"
#include "support/scratch.h"

namespace firesteel::cpu {
namespace {

using Point = std::array<int64_t, 3>;

Point point_at(int64_t position, const Point& sizes) {
  return {position / (sizes[1] * sizes[2]), position / sizes[2] % sizes[1], position % sizes[2]};
}

/// The part of a panel that lies in one row of the result and in one vector.
struct Stretch {
  int64_t image;  // where it starts in the input
  Point corner;   // of the first window, in that image
  int64_t first_lane;
  int64_t count;
  bool ends_vector;
};

class WindowPacker {
 public:
  WindowPacker(const Microkernels& kernels, const Strided& input, const Strided& weight,
               const ConvolutionGeometry& geometry)
      : kernels_(kernels), input_(input), geometry_(geometry) {
    const Point window{weight.sizes[2], weight.sizes[3], weight.sizes[4]};
    for (int64_t tap = 0; tap < window[0] * window[1] * window[2]; ++tap)
      shifts_.push_back(point_at(tap, window));
  }

  int64_t taps() const { return std::ssize(shifts_); }

  /// A panel wants all vectors of one tap together, and a depthwise sum all taps of one vector.
  /// Columns count through all images. The result is valid until the next call on this thread.
  Windows describe(const void* first_image, int64_t channels, Span columns, bool by_tap) const {
    thread_local std::vector<Stretch> stretches;
    thread_local std::vector<WindowRun> runs;
    stretches.clear();
    runs.clear();
    for (int64_t position = columns.begin; position < columns.end; position += stretches.back().count) {
      Point corner = point_at(position, geometry_.result);
      const int64_t image = corner[0] / geometry_.result[0] * input_.strides[0];
      corner[0] %= geometry_.result[0];
      const int64_t lane = (position - columns.begin) % kernels_.lanes;
      const int64_t count =
          std::min({geometry_.result[2] - corner[2], kernels_.lanes - lane, columns.end - position});
      for (int axis = 0; axis < 3; ++axis)
        corner[axis] = corner[axis] * geometry_.stride[axis] - geometry_.padding[axis];
      stretches.push_back(
          {image, corner, lane, count, lane + count == kernels_.lanes || position + count == columns.end});
    }
    for (auto first = stretches.begin(); first != stretches.end();) {
      const auto end = by_tap ? stretches.end()
                              : std::find_if(first, stretches.end(), std::mem_fn(&Stretch::ends_vector)) + 1;
      for (const Point& shift : shifts_) {
        for (auto stretch = first; stretch != end; ++stretch) append(runs, run_of(*stretch, shift));
      }
      first = end;
    }
    return {static_cast<const float*>(first_image),
            channels,
            input_.strides[1],
            geometry_.stride[2],
            runs.data(),
            std::ssize(runs)};
  }

 private:
  WindowRun run_of(const Stretch& stretch, const Point& shift) const {
    Point at = stretch.corner;
    for (int axis = 0; axis < 3; ++axis) at[axis] += shift[axis] * geometry_.dilation[axis];
    const int64_t step = geometry_.stride[2];
    int64_t begin = 0;
    int64_t end = stretch.count;
    while (begin < end && at[2] + begin * step < 0) ++begin;
    while (begin < end && at[2] + (end - 1) * step >= input_.sizes[4]) --end;
    if (begin == end || at[0] < 0 || at[0] >= input_.sizes[2] || at[1] < 0 || at[1] >= input_.sizes[3])
      return {0, 0, stretch.ends_vector};
    return {stretch.image + at[0] * input_.strides[2] + at[1] * input_.strides[3] + at[2] -
                stretch.first_lane * step,
            ((1U << end) - (1U << begin)) << stretch.first_lane, stretch.ends_vector};
  }

  /// Where result rows are as long as input rows, the stretches of a vector are one load.
  static void append(std::vector<WindowRun>& runs, const WindowRun& run) {
    WindowRun* last = runs.empty() || runs.back().ends_vector ? nullptr : &runs.back();
    if (last == nullptr || (last->source != run.source && last->lanes != 0 && run.lanes != 0))
      return runs.push_back(run);
    *last = {run.lanes != 0 ? run.source : last->source, last->lanes | run.lanes, run.ends_vector};
  }

  const Microkernels& kernels_;
  const Strided& input_;
  const ConvolutionGeometry& geometry_;
  std::vector<Point> shifts_;  // of each tap within the window
};

/// Each channel is convolved by itself, so there is no product to block, and nothing is packed.
void depthwise(const Machine& machine, const Strided& input, const float* weights, const WindowPacker& packer,
               int64_t positions, Epilogue epilogue) {
  constexpr int64_t kColumns = 1024;
  constexpr int64_t kChannels = 4;
  const int64_t channels = input.sizes[1];
  const Span planes{0, input.sizes[0] * channels};
  const int64_t threads = threads_for(
      machine.threads, planes.size() * ceil_div(positions, machine.kernels.lanes) * packer.taps() * 2);
  machine.threads.run(threads, [&](int64_t task) {
    thread_local Scratch memory;
    float* sums = memory.reserve<float>(kChannels * kColumns);
    const Span own = planes.part(task, threads, kChannels);
    for (int64_t first = 0; first < positions; first += kColumns) {
      const Span columns{first, std::min(first + kColumns, positions)};
      const int64_t stride = round_up(columns.size(), machine.kernels.lanes);
      Windows windows = packer.describe(nullptr, 0, columns, false);
      for (int64_t plane = own.begin; plane < own.end; plane += windows.channels) {
        const int64_t batch = plane / channels;
        const int64_t channel = plane % channels;
        windows.image =
            static_cast<const float*>(input.at(batch * input.strides[0] + channel * input.strides[1]));
        windows.channels = std::min({kChannels, own.end - plane, channels - channel});
        machine.kernels.weigh_windows(windows, weights + channel * packer.taps(), packer.taps(), sums,
                                      stride);
        epilogue({sums, stride, batch, channel, channel + windows.channels, columns.begin, columns.end});
      }
    }
  });
}

}  // namespace

void convolution(const Machine& machine, const Strided& input, const Strided& weight,
                 const ConvolutionGeometry& geometry, Epilogue epilogue) {
  const WindowPacker packer(machine.kernels, input, weight, geometry);
  const int64_t groups = geometry.groups;
  const int64_t positions = geometry.result[0] * geometry.result[1] * geometry.result[2];
  if (weight.sizes[0] == groups && weight.sizes[1] == 1 && weight.dtype == DType::F32) {
    return depthwise(machine, input, static_cast<const float*>(weight.data), packer, positions, epilogue);
  }
  const int64_t rows = weight.sizes[0] / groups;
  const int64_t depth = weight.sizes[1] * packer.taps();
  const auto weights = [&](int64_t group) {
    return Matrix{weight.at(group * rows * depth), weight.dtype, depth, 1};
  };
  const auto pack = [&](int64_t group, Span part, Span columns, float* panel, int64_t /*stride*/) {
    const void* image = input.at((group * weight.sizes[1] + part.begin / packer.taps()) * input.strides[1]);
    machine.kernels.pack_windows(packer.describe(image, part.size() / packer.taps(), columns, true), panel);
  };
  // The images lie side by side in the columns, so that small ones fill the vectors too.
  const auto finish = [&](const Tile& tile) {
    for (int64_t image = tile.column_begin / positions; image * positions < tile.column_end; ++image) {
      const int64_t start = image * positions;
      const int64_t first = std::max(tile.column_begin, start);
      epilogue({tile.data + (first - tile.column_begin), tile.stride, image,
                tile.batch * rows + tile.row_begin, tile.batch * rows + tile.row_end, first - start,
                std::min(tile.column_end - start, positions)});
    }
  };
  multiply_blocked(machine, {.batches = groups,
                             .rows = rows,
                             .columns = input.sizes[0] * positions,
                             .depth = depth,
                             .depth_unit = packer.taps(),
                             .is_pairs = false,
                             .a = weights,
                             .pack_b = pack,
                             .source_of_b = [](int64_t, Span, Span) { return Rows{}; },
                             .finish = finish});
}

}  // namespace firesteel::cpu

#include "library/cpu/window_packer.h"

namespace firesteel::cpu {
namespace {

/// Where result rows are as long as input rows, the stretches of a vector are one load.
void append(std::vector<WindowRun>& runs, const WindowRun& run) {
  WindowRun* last = runs.empty() || runs.back().ends_vector ? nullptr : &runs.back();
  if (last == nullptr || (last->source != run.source && last->lanes != 0 && run.lanes != 0))
    return runs.push_back(run);
  *last = {run.lanes != 0 ? run.source : last->source, last->lanes | run.lanes, run.ends_vector};
}

}  // namespace

/// The part of a panel that lies in one row of the result and in one vector.
struct WindowPacker::Stretch {
  int64_t image;  // where it starts in the input
  Point corner;   // of the first window, in that image
  int64_t first_lane;
  int64_t count;
  bool ends_vector;
};

WindowPacker::WindowPacker(const Microkernels& kernels, const Strided& input, const Point& window,
                           const ConvolutionGeometry& geometry)
    : kernels_(kernels), input_(input), geometry_(geometry) {
  for (int64_t tap = 0; tap < window[0] * window[1] * window[2]; ++tap) {
    Point& shift = shifts_.emplace_back(point_at(tap, window));
    for (int axis = 0; axis < 3; ++axis) shift[axis] *= geometry.dilation[axis];
  }
}

WindowRun WindowPacker::run_of(const Stretch& stretch, const Point& shift) const {
  const Point at{stretch.corner[0] + shift[0], stretch.corner[1] + shift[1], stretch.corner[2] + shift[2]};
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

Windows WindowPacker::describe(Span channels, Span columns) const {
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
  for (const Point& shift : shifts_) {
    for (const Stretch& stretch : stretches) append(runs, run_of(stretch, shift));
  }
  return {static_cast<const float*>(input_.at(channels.begin * input_.strides[1])),
          channels.size(),
          input_.strides[1],
          geometry_.stride[2],
          runs.data(),
          std::ssize(runs)};
}

}  // namespace firesteel::cpu

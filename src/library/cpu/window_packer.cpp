#include "library/cpu/window_packer.h"

#include "support/scratch.h"

namespace firesteel::cpu {
namespace {

/// Where result rows are as long as input rows, the stretches of a vector are one load. Gives the new end.
WindowRun* append(WindowRun* end, const WindowRun& run) {
  WindowRun& last = end[-1];
  if (last.ends_vector || (last.source != run.source && last.lanes != 0 && run.lanes != 0)) {
    *end = run;
    return end + 1;
  }
  last = {run.lanes != 0 ? run.source : last.source, last.lanes | run.lanes, run.ends_vector};
  return end;
}

}  // namespace

/// The part of a panel that lies in one row of the result and in one vector.
struct WindowPacker::Stretch {
  int64_t source;  // of the first tap, in lane zero
  Point corner;    // of the first window, in its image
  int64_t first_lane;
  int64_t count;
  bool ends_vector;
  uint32_t allowed;  // all lanes, or none while a row of taps lies in the padding
};

void WindowPacker::list_stretches(Span columns, std::vector<Stretch>& stretches) const {
  const Point& result = geometry_.result;
  Point at = point_at(columns.begin, result);
  int64_t image = at[0] / result[0];
  at[0] %= result[0];
  for (int64_t left = columns.size(), lane = 0; left > 0;) {
    Stretch& stretch = stretches.emplace_back();
    stretch.first_lane = lane;
    stretch.count = std::min({result[2] - at[2], kernels_.lanes - lane, left});
    for (int axis = 0; axis < 3; ++axis)
      stretch.corner[axis] = at[axis] * geometry_.stride[axis] - geometry_.padding[axis];
    stretch.source = image * input_.strides[0] + stretch.corner[0] * input_.strides[2] +
                     stretch.corner[1] * input_.strides[3] + stretch.corner[2] - lane * geometry_.stride[2];
    left -= stretch.count;
    lane += stretch.count;
    stretch.ends_vector = lane == kernels_.lanes || left == 0;
    if (stretch.ends_vector) lane = 0;
    at[2] += stretch.count;
    for (int axis = 2; axis >= 0 && at[axis] == result[axis]; --axis) {
      at[axis] = 0;
      ++(axis > 0 ? at[axis - 1] : image);
    }
  }
}

Windows WindowPacker::describe(Span channels, Span columns) const {
  thread_local std::vector<Stretch> kept_stretches;
  thread_local Scratch mask_memory;
  thread_local Scratch run_memory;
  std::vector<Stretch>& stretches = kept_stretches;
  stretches.clear();
  list_stretches(columns, stretches);
  const Point dilation = geometry_.dilation;
  const int64_t step = geometry_.stride[2];

  auto* const masks = mask_memory.reserve<uint32_t>(window_[2] * std::ssize(stretches));
  uint32_t* mask = masks;
  for (int64_t x = 0; x < window_[2]; ++x) {
    for (const Stretch& stretch : stretches) {
      const Span inside =
          steps_inside(stretch.corner[2] + x * dilation[2], step, stretch.count, input_.sizes[4]);
      *mask++ = lane_mask(stretch.first_lane + inside.begin, stretch.first_lane + inside.end, step);
    }
  }

  auto* const runs = run_memory.reserve<WindowRun>(1 + taps() * std::ssize(stretches));
  runs[0] = {.ends_vector = true};
  WindowRun* end = runs + 1;
  for (int64_t z = 0; z < window_[0] * dilation[0]; z += dilation[0]) {
    for (int64_t y = 0; y < window_[1] * dilation[1]; y += dilation[1]) {
      for (Stretch& stretch : stretches) {
        const bool is_inside = Span{0, input_.sizes[2]}.contains(stretch.corner[0] + z) &&
                               Span{0, input_.sizes[3]}.contains(stretch.corner[1] + y);
        stretch.allowed = is_inside ? UINT32_MAX : 0;
      }
      mask = masks;
      int64_t shift = z * input_.strides[2] + y * input_.strides[3];
      for (int64_t left = window_[2]; left > 0; --left, shift += dilation[2]) {
        // A masked load from unmapped memory is safe, but slow.
        for (const Stretch& stretch : stretches)
          end = append(end, {stretch.allowed != 0 ? stretch.source + shift : 0, *mask++ & stretch.allowed,
                             stretch.ends_vector});
      }
    }
  }
  return {static_cast<const float*>(input_.at(channels.begin * input_.strides[1])),
          channels.size(),
          input_.strides[1],
          step,
          runs + 1,
          taps() * ceil_div(columns.size(), kernels_.lanes)};
}

}  // namespace firesteel::cpu

// Finds the runs of steps that a CUDA graph can replay.
#include <algorithm>

#include <set>
#include "schedule/plan.h"

namespace firesteel {
namespace {

/// A graph keeps its temporaries in a pool of its own, and all else that it touches must exist from
/// its start to its end. This bounds what either costs. Work on more hides its launch anyway.
constexpr int64_t kMuchMemory = int64_t{64} << 20;
/// Fewer steps are launched as fast one by one.
constexpr size_t kFewestSteps = 3;
/// More results than a graph would copy out get memory of their own, so that their addresses recur. Other
/// work can use that only by way of the driver, and a step that saves more hides its launches anyway.
constexpr int64_t kFewResults = 8;
constexpr int64_t kMostKeptBytes = int64_t{2} << 30;

int64_t bytes_of(const Buffer& buffer) {
  return buffer.home == Buffer::Home::Input && !buffer.type.is_given_up ? 0 : buffer.bytes().hint();
}

class Segmenter {
 public:
  explicit Segmenter(const Program& program)
      : program_(program),
        first_use_(program.buffers.size(), kNone),
        last_use_(program.buffers.size(), kNone) {
    for (int position = 0; position < std::ssize(program.steps); ++position) {
      for (const int buffer : buffers_of(program.steps[position])) {
        if (first_use_[buffer] == kNone && program.buffers[buffer].home != Buffer::Home::Input)
          first_use_[buffer] = position;
        last_use_[buffer] = position;
      }
    }
    for (const View& result : program.results)
      last_use_[result.buffer] = static_cast<int>(program.steps.size());
  }

  /// From the last step to the first, since whether a step fits depends on where its segment ends.
  std::vector<Segment> run() const {
    std::vector<Segment> segments;
    for (int end = static_cast<int>(program_.steps.size()); end > 0;) {
      int begin = end;
      for (int64_t held = 0; begin > 0 && held < 4 * kMuchMemory && fits(begin - 1, end);)
        held += bytes_held(--begin, end);
      if (end - begin >= static_cast<int>(kFewestSteps)) segments.push_back(describe(begin, end));
      end = std::min(begin, end - 1);
    }
    std::ranges::reverse(segments);
    return segments;
  }

 private:
  bool fits(int position, int end) const {
    const Step& step = program_.steps[position];
    if (step.device == "cpu" || step.device != program_.steps[end - 1].device) return false;
    if (const auto* call = std::get_if<DispatcherCall>(&step.action)) {
      // A library allocates its own results. One that outlives the graph must be copied out of its pool.
      const auto outlives = [&](int result) {
        return last_use_[result] >= end && bytes_of(program_.buffers[result]) > kMuchMemory / 8;
      };
      if (call->has_effects || !call->bodies.empty() || !call->fallback_reason.empty() ||
          std::ranges::any_of(call->results, outlives))
        return false;
    }
    return std::ranges::all_of(buffers_of(step), [&](int id) {
      const Buffer& buffer = program_.buffers[id];
      const bool is_unused = first_use_[id] == last_use_[id];
      return (is_unused || buffer.type.device == step.device) && bytes_of(buffer) < kMuchMemory;
    });
  }

  int64_t bytes_held(int position, int end) const {
    int64_t bytes = 0;
    for (const int id : buffers_of(program_.steps[position])) {
      const bool is_made_early = first_use_[id] == position && last_use_[id] >= end;
      const bool is_freed_late = first_use_[id] == kNone && last_use_[id] == position;
      if (is_made_early || is_freed_late) bytes += bytes_of(program_.buffers[id]);
    }
    return bytes;
  }

  Segment describe(int begin, int end) const {
    Segment segment{.begin = static_cast<size_t>(begin), .end = static_cast<size_t>(end)};
    std::vector<int> place(program_.buffers.size(), kNone);
    for (const Step& step : std::span(program_.steps).subspan(begin, end - begin)) {
      for (const int id : buffers_of(step)) {
        if (place[id] != kNone || (first_use_[id] >= begin && last_use_[id] < end)) continue;
        place[id] = static_cast<int>(segment.boundary.size());
        segment.boundary.push_back(
            {.buffer = id, .is_created = first_use_[id] >= begin, .is_released = last_use_[id] < end});
      }
      for (const int id : step.written) {
        if (place[id] != kNone) segment.boundary[place[id]].is_written = true;
      }
    }
    return segment;
  }

  const Program& program_;
  std::vector<int> first_use_;  // none for an input
  std::vector<int> last_use_;
};

}  // namespace

void find_segments(Program& program) {
  program.segments = Segmenter(program).run();
  std::set<int> crossing;
  for (const Segment& segment : program.segments) {
    for (const Segment::Crossing& each : segment.boundary) {
      if (program.buffers[each.buffer].home != Buffer::Home::Input) crossing.insert(each.buffer);
    }
  }
  int64_t bytes = 0;
  for (const int id : crossing) bytes += program.buffers[id].bytes().hint();
  if (std::ssize(program.results) <= kFewResults || bytes > kMostKeptBytes) return;
  for (const int id : crossing) program.buffers[id].keeps_address = true;
}

}  // namespace firesteel

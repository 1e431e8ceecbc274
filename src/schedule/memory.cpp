// Buffers whose lives do not overlap share a slot of the call's scratch memory.
#include <algorithm>

#include "schedule/plan.h"

namespace firesteel {
namespace {

class Slots {
 public:
  explicit Slots(std::vector<Sizes>& slots) : slots_(slots) {}

  /// The tightest free slot, else the largest, which then grows. Ties go to the one last used,
  /// which is likeliest to be in cache.
  int take(const Expr& bytes) {
    const auto misfit = [&](int slot) {
      return std::pair(capacity_[slot] < bytes.hint(), std::abs(capacity_[slot] - bytes.hint()));
    };
    const auto best = std::ranges::min_element(free_, {}, misfit);
    int slot = static_cast<int>(slots_.size());
    // A small buffer that holds a large slot would make the next large buffer add another.
    constexpr int64_t kMostWaste = 16;
    if (best != free_.end() && capacity_[*best] <= std::max<int64_t>(bytes.hint(), 4096) * kMostWaste) {
      slot = *best;
      free_.erase(best);
    } else {
      slots_.emplace_back();
      capacity_.push_back(0);
    }
    capacity_[slot] = std::max(capacity_[slot], bytes.hint());
    if (std::ranges::count(slots_[slot], bytes) == 0) slots_[slot].push_back(bytes);
    return slot;
  }

  void give_back(int slot) { free_.insert(free_.begin(), slot); }

 private:
  std::vector<Sizes>& slots_;
  std::vector<int64_t> capacity_;
  std::vector<int> free_;
};

}  // namespace

void plan_memory(Program& program) {
  using Home = Buffer::Home;
  std::vector<Buffer>& buffers = program.buffers;
  const auto make_tensor = [&](int buffer) {
    if (buffers[buffer].home != Home::Input) buffers[buffer].home = Home::Tensor;
  };
  std::vector<const Step*> last_use(buffers.size());
  for (const Step& step : program.steps) {
    for (const int buffer : buffers_of(step)) {
      last_use[buffer] = &step;
      // PyTorch's CUDA allocator reuses memory well, and shares it with the rest of the process.
      if (std::holds_alternative<DispatcherCall>(step.action) || buffers[buffer].target == Target::Cuda ||
          buffers[buffer].bytes().is_late())
        make_tensor(buffer);
    }
  }
  for (const View& result : program.results) {
    make_tensor(result.buffer);
    last_use[result.buffer] = nullptr;
  }

  Slots slots(program.slots);
  std::vector<bool> exists(buffers.size());
  for (Step& step : program.steps) {
    if (const auto* call = std::get_if<DispatcherCall>(&step.action)) {
      for (const int result : call->results) exists[result] = true;
    }
    const std::vector<int> touched = buffers_of(step);
    for (const int id : touched) {
      Buffer& buffer = buffers[id];
      if (buffer.home == Home::Tensor && !exists[id]) step.allocate_before.push_back(id);
      if (buffer.home == Home::Unused) buffer = {buffer.type, Home::Slot, slots.take(buffer.bytes())};
      exists[id] = true;
    }
    for (const int id : touched) {
      if (last_use[id] != &step) continue;
      if (buffers[id].home != Home::Slot) step.release_after.push_back(id);
      if (buffers[id].home == Home::Slot) slots.give_back(buffers[id].place);
    }
  }
}

}  // namespace firesteel

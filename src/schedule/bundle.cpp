#include <algorithm>

#include "schedule/plan.h"

namespace firesteel {
namespace {

bool meet(const std::vector<int>& a, const std::vector<int>& b) {
  return std::ranges::find_first_of(a, b) != a.end();
}

bool reduces(const Task* task) {
  return std::ranges::any_of(task->definitions, [](const Definition& each) { return !each.folded.empty(); });
}

int64_t work_of(const Task* task) {
  int64_t work = 0;
  for (const Definition& definition : task->definitions)
    work = std::max(work, product(definition.extents).hint());
  return work;
}

class Bundler {
 public:
  explicit Bundler(Plan& plan) : plan_(plan), last_user_(plan.buffers.size()) {}

  std::vector<Bundle> run() && {
    for (Task& task : plan_.tasks) add(task);
    for (size_t position = 0; position < groups_.size(); ++position) {
      for (const auto* buffers : {&groups_[position].reads, &groups_[position].writes}) {
        for (const int buffer : *buffers) last_user_[buffer] = position;
      }
    }
    for (const View& result : plan_.results) last_user_[result.buffer] = groups_.size();

    std::vector<Bundle> bundles;
    for (size_t position = 0; position < groups_.size(); ++position) {
      const Task* prelude = is_prelude(position) ? groups_[position++].tasks[0] : nullptr;
      bundles.push_back({groups_[position].tasks, prelude});
    }
    return bundles;
  }

 private:
  struct Group {
    std::vector<Task*> tasks;
    std::vector<int> reads;
    std::vector<int> writes;
    size_t instructions = 0;
  };

  /// The device of a CUDA kernel. Other tasks have none.
  const std::string* device_of(const Task& task) const {
    if (task.call || task.contraction) return nullptr;
    const Buffer& written = plan_.buffers[task.definitions[0].stage.buffer];
    return written.target == Target::Cuda ? &written.type.device : nullptr;
  }

  /// Nests share the registers and the block size of their launch, so only like joins like.
  bool suits(const Group& group, const Group& joiner) const {
    constexpr size_t kMaxInstructions = 400;
    constexpr size_t kMaxBuffers = 256;
    const Task* first = group.tasks[0];
    const Task* task = joiner.tasks[0];
    if (device_of(*first) == nullptr || *device_of(*first) != *device_of(*task)) return false;
    return group.instructions + joiner.instructions <= kMaxInstructions &&
           group.reads.size() + group.writes.size() + joiner.reads.size() + joiner.writes.size() <=
               kMaxBuffers &&
           reduces(first) == reduces(task) && (!reduces(task) || meet(group.reads, joiner.reads));
  }

  void add(Task& task) {
    // Moving a task up holds its result for longer, which is harmless if that is small.
    constexpr int64_t kSmall = int64_t{1} << 22;
    constexpr size_t kFarthest = 8;
    Group joiner{{&task}, task.reads(), task.writes(), task.instruction_count()};
    const size_t reach = device_of(task) == nullptr ? 0 : work_of(&task) <= kSmall ? kFarthest : 1;
    for (size_t back = 1; back <= std::min(reach, groups_.size()); ++back) {
      Group& group = groups_[groups_.size() - back];
      const bool has_effects = group.tasks[0]->call && group.tasks[0]->call->has_effects;
      if (has_effects || meet(group.writes, joiner.reads) || meet(group.writes, joiner.writes) ||
          meet(group.reads, joiner.writes))
        break;
      if (!suits(group, joiner)) continue;
      group.tasks.push_back(&task);
      std::ranges::copy(joiner.reads, std::back_inserter(group.reads));
      std::ranges::copy(joiner.writes, std::back_inserter(group.writes));
      group.instructions += joiner.instructions;
      return;
    }
    groups_.push_back(std::move(joiner));
  }

  /// One short row that only the reductions after it need, such as the norm before a projection, is
  /// cheaper to repeat in each of their blocks than to launch.
  bool is_prelude(size_t position) const {
    constexpr int64_t kMaxBytes = int64_t{16} << 10;
    if (position + 1 == groups_.size()) return false;
    const Group& own = groups_[position];
    const Group& next = groups_[position + 1];
    const Task* task = own.tasks[0];
    if (own.tasks.size() > 1 || task->rows != 1 || work_of(task) > kMaxBytes / 2 || !device_of(*task) ||
        !device_of(*next.tasks[0]) || !reduces(next.tasks[0]) || !meet(own.writes, next.reads) ||
        meet(own.reads, next.writes) || meet(own.writes, next.writes))
      return false;
    int64_t bytes = 0;
    for (const Definition& definition : task->definitions) {
      const Buffer& buffer = plan_.buffers[definition.stage.buffer];
      const size_t last = last_user_[definition.stage.buffer];
      if (definition.stage.form > Stage::Form::Reduce || buffer.home == Buffer::Home::Input ||
          !buffer.type.span().is_constant() || last > position + 1)
        return false;
      if (last > position) bytes += buffer.type.span().constant() * byte_size(buffer.type.dtype);
    }
    return bytes <= kMaxBytes;
  }

  Plan& plan_;
  std::vector<Group> groups_;
  std::vector<size_t> last_user_;  // the position of a group, for each buffer
};

}  // namespace

std::vector<Bundle> bundle(Plan& plan) { return Bundler(plan).run(); }

}  // namespace firesteel

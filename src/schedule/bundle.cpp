#include <algorithm>

#include <ranges>
#include "ir/tiling.h"
#include "schedule/materialization.h"
#include "schedule/plan.h"

namespace firesteel {
namespace {

constexpr int64_t kTiny = int64_t{1} << 17;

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

/// What kernels of the same code have in common.
std::tuple<int64_t, int64_t> shape_of(const Task* task) { return {task->rows.hint(), work_of(task)}; }

/// Whether both only fill parts of one buffer, and those lie apart, as the parts of a concatenation do.
bool fill_apart(const Task& a, const Task& b, const std::vector<Buffer>& buffers) {
  const auto only_fills = [](const Task& task) {
    return !task.call && task.definitions[0].stage.form == Stage::Form::Scatter &&
           std::ranges::count(task.reads(), task.definitions[0].stage.buffer) == 1;
  };
  if (!only_fills(a) || !only_fills(b) || a.writes() != b.writes()) return false;
  const TensorType& type = buffers[a.writes()[0]].type;
  return std::ranges::any_of(all_dims(type.rank()), [&](int dim) {
    if (type.strides[dim] == 0 || type.sizes[dim] == 0) return false;
    const auto range_of = [&](const Task& task) {
      return mod(floordiv(task.definitions[0].stage.offset, type.strides[dim]), type.sizes[dim]).range();
    };
    return range_of(a).high < range_of(b).low || range_of(b).high < range_of(a).low;
  });
}

/// Products of one left factor, such as a query, a key and a value, can share a launch and its tiling.
bool are_siblings(const Contraction& a, const Contraction& b) {
  const auto is_plain = [](const Contraction& each) {
    return each.kind == Primitive::Matmul && divide_exactly(each.result_sizes[2], kLineAlignment);
  };
  const auto runs_along_columns = [](const Contraction& each) {
    return meets(each.operands[1], LayoutNeed::AlignedLast);
  };
  return is_plain(a) && is_plain(b) && a.operands[0] == b.operands[0] &&
         runs_along_columns(a) == runs_along_columns(b);
}

class Bundler {
 public:
  explicit Bundler(Plan& plan) : plan_(plan), last_user_(plan.buffers.size()) {}

  std::vector<Bundle> run() && {
    for (Task* task : with_small_ends_last()) add(*task);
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

  /// A backward ends each sum for a bias or a norm with a small reduction that nothing waits for. At the
  /// end, and sorted, those share a few launches.
  std::vector<Task*> with_small_ends_last() const {
    std::vector<Task*> others;
    std::vector<Task*> ends;
    std::vector<bool> is_read_later(plan_.buffers.size());
    std::vector<bool> is_written_later(plan_.buffers.size());
    for (Task& task : std::views::reverse(plan_.tasks)) {
      const std::vector<int> reads = task.reads();
      const std::vector<int> writes = task.writes();
      const bool is_end =
          device_of(task) && reduces(&task) && work_of(&task) <= kTiny &&
          std::ranges::none_of(writes, [&](int id) { return is_read_later[id] || is_written_later[id]; }) &&
          std::ranges::none_of(reads, [&](int id) {
            return is_written_later[id] || plan_.buffers[id].type.span().hint() > kTiny;
          });
      (is_end ? ends : others).push_back(&task);
      for (const int buffer : reads) is_read_later[buffer] = true;
      for (const int buffer : writes) is_written_later[buffer] = true;
    }
    std::ranges::stable_sort(ends, {}, shape_of);
    ends.insert(ends.end(), others.begin(), others.end());
    std::ranges::reverse(ends);
    return ends;
  }

  bool must_follow(const Group& group, const Group& joiner) const {
    const auto touch = [](const Group& a, const Group& b) {
      return meet(a.writes, b.reads) || meet(a.writes, b.writes) || meet(a.reads, b.writes);
    };
    return touch(group, joiner) && std::ranges::any_of(group.tasks, [&](Task* task) {
             return touch({{task}, task->reads(), task->writes()}, joiner) &&
                    !fill_apart(*task, *joiner.tasks[0], plan_.buffers);
           });
  }

  /// Nests share the registers and the block size of their launch, so only like joins like.
  bool suits(const Group& group, const Group& joiner) const {
    constexpr size_t kMaxInstructions = 400;
    constexpr size_t kMaxBuffers = 256;
    constexpr size_t kMostAlike = 6;  // each adds to the time that compiling takes
    const Task* first = group.tasks[0];
    const Task* task = joiner.tasks[0];
    if (task->contraction) {
      constexpr size_t kMostProducts = 4;
      return first->contraction && group.tasks.size() < kMostProducts &&
             are_siblings(*first->contraction, *task->contraction);
    }
    if (device_of(*first) == nullptr || *device_of(*first) != *device_of(*task)) return false;
    return group.instructions + joiner.instructions <= kMaxInstructions &&
           group.reads.size() + group.writes.size() + joiner.reads.size() + joiner.writes.size() <=
               kMaxBuffers &&
           reduces(first) == reduces(task) &&
           (!reduces(task) || meet(group.reads, joiner.reads) ||
            (shape_of(first) == shape_of(task) && group.tasks.size() < kMostAlike));
  }

  void add(Task& task) {
    // Moving a task up holds its result for longer, which is harmless if that is small.
    constexpr int64_t kSmall = int64_t{1} << 22;
    constexpr size_t kFarthest = 8;
    Group joiner{{&task}, task.reads(), task.writes(), task.instruction_count()};
    const bool is_on_cuda = !task.call && plan_.buffers[joiner.writes[0]].target == Target::Cuda;
    const size_t reach = !is_on_cuda ? 0 : work_of(&task) <= kSmall ? kFarthest : 1;
    for (size_t back = 1; back <= std::min(reach, groups_.size()); ++back) {
      Group& group = groups_[groups_.size() - back];
      const bool has_effects = group.tasks[0]->call && group.tasks[0]->call->has_effects;
      if (has_effects || must_follow(group, joiner)) break;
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

// Definitions fuse when they can be cut into the same number of rows, such that each reads from the
// others only within its own row. A row's values then stay in cache, or never reach memory at all.
#include <algorithm>

#include "schedule/epilogue.h"
#include "support/errors.h"

namespace firesteel {
namespace {

const Definition* find_producer(std::span<const Definition> members, int buffer) {
  const auto found =
      std::ranges::find_if(members, [&](const Definition& member) { return member.stage.buffer == buffer; });
  return found == members.end() ? nullptr : &*found;
}

bool stays_in_row(const Definition& consumer, std::span<const Definition> members, const Expr& rows) {
  if (!divide_exactly(consumer.parallel_count(), rows)) return false;
  const RowBinding binding(consumer, rows);
  for (size_t k = 0; k < consumer.stage.body.size(); ++k) {
    const Instruction& load = consumer.stage.body[k];
    const Definition* producer =
        load.kind == Instruction::Kind::Load ? find_producer(members, load.target) : nullptr;
    if (producer == nullptr) continue;
    if (!consumer.load_indices[k]) return false;
    const Expr place = binding.place_of(*consumer.load_indices[k], *producer);
    if (!provably_non_negative(place) ||
        !provably_non_negative(floordiv(producer->parallel_count(), rows) - 1 - place))
      return false;
  }
  return true;
}

/// The consumer's dimensions with those first that select a result of one of the group's reductions.
std::optional<Dims> order_by_reduction(const Definition& consumer, std::span<const Definition> members) {
  const Sizes indices = indices_over(consumer.extents);
  for (const Instruction& load : consumer.stage.body) {
    const Definition* producer =
        load.kind == Instruction::Kind::Load ? find_producer(members, load.target) : nullptr;
    if (producer == nullptr || producer->stage.form != Stage::Form::Reduce) continue;
    Dims order = consumer.order;
    std::ranges::stable_partition(order, [&](int dim) { return load.expr.uses(indices[dim]); });
    if (order != consumer.order) return order;
  }
  return std::nullopt;
}

bool can_share_rows(const Definition& definition) {
  return !definition.is_plain_copy &&
         (definition.stage.form == Stage::Form::Map || definition.stage.form == Stage::Form::Reduce);
}

/// A block works through a row alone. With few rows, that must take no longer than another launch.
bool suits_blocks(const Definition& definition, const Expr& rows, bool is_reordered) {
  const int64_t enough_rows = is_reordered ? 8192 : 256;
  const int64_t elements = product(definition.extents).hint();
  const int64_t most = definition.stage.form == Stage::Form::Reduce ? int64_t{1} << 16 : int64_t{1} << 14;
  return definition.parallel_count() == rows || rows.hint() >= enough_rows ||
         elements <= most * (is_reordered ? 8 : rows.hint());
}

/// Few rows leave threads idle, which matters only if there is work enough to share.
bool suits_threads(const Definition& definition, const Expr& rows) {
  constexpr int64_t kEnoughRows = 16;
  constexpr int64_t kLittleWork = int64_t{1} << 15;
  return definition.parallel_count() == rows || rows.hint() >= kEnoughRows ||
         product(definition.extents).hint() <= kLittleWork;
}

/// A large sum over columns, cut into rows of a few columns each, would use little of each line it reads.
bool cuts_lines(const Definition& definition, const Expr& rows, Target target) {
  constexpr int64_t kLarge = int64_t{1} << 18;
  const int64_t line = target == Target::Cuda ? 32 : 16;
  if (definition.folded.empty() || definition.parallel_count() == rows || definition.order.empty() ||
      product(definition.extents).hint() < kLarge ||
      definition.parallel_count().hint() >=
          std::min(line, definition.extents[definition.order.back()].hint()) * rows.hint())
    return false;
  return std::ranges::any_of(definition.stage.body, [&](const Instruction& load) {
    return load.kind == Instruction::Kind::Load && step_of(load.expr, definition.order.back()) == 1 &&
           step_of(load.expr, definition.folded.back()) > 1;
  });
}

bool is_worthwhile(const Task& group, const Definition& joiner, const Expr& rows, Target target) {
  constexpr size_t kMaxInstructions = 600;
  const auto suits = [&](const Definition& definition) {
    if (cuts_lines(definition, rows, target)) return false;
    return target == Target::Cuda ? suits_blocks(definition, rows, false) : suits_threads(definition, rows);
  };
  return group.instruction_count() + joiner.stage.body.size() <= kMaxInstructions && suits(joiner) &&
         std::ranges::all_of(group.definitions, suits);
}

bool try_join(Task& group, Definition& joiner, Target target) {
  if (group.contraction || group.call || !can_share_rows(group.definitions.front())) return false;
  const std::span<const Definition> members = group.definitions;
  for (const Expr& rows : {group.rows, joiner.parallel_count()}) {
    if (!is_worthwhile(group, joiner, rows, target)) continue;
    const auto fits = [&](const Definition& definition) { return stays_in_row(definition, members, rows); };
    if (rows != group.rows && !std::ranges::all_of(members, fits)) continue;
    if (!fits(joiner)) {
      const std::optional<Dims> order = order_by_reduction(joiner, members);
      if (!order || (target == Target::Cuda && !suits_blocks(joiner, rows, true))) continue;
      const Dims own = std::exchange(joiner.order, *order);
      if (!fits(joiner)) {
        joiner.order = own;
        continue;
      }
    }
    group.rows = rows;
    group.definitions.push_back(std::move(joiner));
    return true;
  }
  return false;
}

class Fuser {
 public:
  explicit Fuser(Plan& plan)
      : plan_(plan),
        readers_(plan.buffers.size()),
        writer_(plan.buffers.size(), kNone),
        is_read_(plan.buffers.size()) {
    for (const Task& task : plan.tasks) {
      std::vector<int> reads = task.reads();
      std::ranges::sort(reads);
      reads.erase(std::ranges::unique(reads).begin(), reads.end());
      for (const int buffer : reads) ++readers_[buffer];
    }
    for (const View& result : plan.results) ++readers_[result.buffer];
  }

  void run() {
    for (Task& task : std::exchange(plan_.tasks, {})) {
      if (task.contraction) {
        ensure(attach_epilogue(task, task.definitions[0], task.tile, plan_.buffers), describe(task.origin),
               ": its result cannot be stored");
      } else if (!task.call && can_share_rows(task.definitions[0])) {
        if (!become_epilogue(task) && (join_epilogue(task) || join_rows(task) || pull_rows(task))) continue;
      }
      if (task.call && !task.call->binds.empty()) last_binder_ = static_cast<int>(plan_.tasks.size());
      plan_.tasks.push_back(std::move(task));
      note_uses(static_cast<int>(plan_.tasks.size()) - 1);
    }
    std::erase_if(plan_.tasks, [](const Task& task) { return task.definitions.empty() && !task.call; });
  }

 private:
  void note_uses(int position) {
    for (const int buffer : plan_.tasks[position].writes())
      writer_[buffer] = std::max(writer_[buffer], position);
    const std::vector<int> own = plan_.tasks[position].writes();
    for (const int buffer : plan_.tasks[position].reads())
      is_read_[buffer] = is_read_[buffer] || std::ranges::count(own, buffer) == 0;
  }

  /// The contraction moves down to its consumer, since that may need values computed in between.
  bool become_epilogue(Task& task) {
    const Definition& consumer = task.definitions[0];
    if (consumer.stage.form != Stage::Form::Map) return false;
    std::vector<int> reads = consumer.reads();
    std::ranges::sort(reads, std::greater(), [&](int buffer) { return writer_[buffer]; });
    for (const int buffer : reads) {
      if (writer_[buffer] == kNone || readers_[buffer] != 1) continue;
      Task& producer = plan_.tasks[writer_[buffer]];
      // A contraction's own result is the buffer after its tile.
      if (!producer.contraction || buffer != producer.tile + 1 || !can_move(producer)) continue;
      if (!attach_epilogue(producer, consumer, buffer, plan_.buffers)) continue;
      task = std::exchange(producer, {});
      return true;
    }
    return false;
  }

  bool can_move(const Task& task) const {
    return std::ranges::none_of(task.writes(), [&](int buffer) { return is_read_[buffer]; });
  }

  int move_to_end(int position) {
    Task moved = std::exchange(plan_.tasks[position], {});
    plan_.tasks.push_back(std::move(moved));
    return static_cast<int>(plan_.tasks.size()) - 1;
  }

  /// On CUDA, the task that makes a large input waits for the small ones, as a norm does for its modulation.
  bool pull_rows(Task& task) {
    constexpr int64_t kManyRows = 64;
    Definition& joiner = task.definitions[0];
    if (plan_.buffers[joiner.stage.buffer].target != Target::Cuda) return false;
    for (const int buffer : joiner.reads()) {
      const int position = writer_[buffer];
      if (position <= last_binder_ || plan_.buffers[buffer].type.numel() != product(joiner.extents)) continue;
      Task& producer = plan_.tasks[position];
      if (producer.rows.hint() < kManyRows || !can_move(producer) ||
          !try_join(producer, joiner, Target::Cuda))
        continue;
      note_uses(move_to_end(position));
      return true;
    }
    return false;
  }

  /// Adds a stage to an epilogue on CUDA. That stays where it is if it is the last thing that the stage
  /// needs.
  bool join_epilogue(Task& task) {
    const Definition& consumer = task.definitions[0];
    if (consumer.stage.form != Stage::Form::Map ||
        plan_.buffers[consumer.stage.buffer].target != Target::Cuda)
      return false;
    std::vector<int> writers;
    for (const int buffer : consumer.reads()) writers.push_back(writer_[buffer]);
    std::ranges::sort(writers, std::greater());
    for (const int position : writers) {
      if (position <= last_binder_) break;
      Task& producer = plan_.tasks[position];
      const bool moves = position != writers[0];
      if (!producer.contraction || (moves && !can_move(producer)) ||
          !extend_epilogue(producer, consumer, plan_.buffers))
        continue;
      note_uses(moves ? move_to_end(position) : position);
      return true;
    }
    return false;
  }

  /// Joins the last task that it depends on, or else the very last one if both read the same data. A mere
  /// copy looks further back.
  bool join_rows(Task& task) {
    Definition& joiner = task.definitions[0];
    const std::vector<int> reads = joiner.reads();
    int dependency = kNone;
    for (const int buffer : reads) dependency = std::max(dependency, writer_[buffer]);
    const Target target = plan_.buffers[joiner.stage.buffer].target;
    const auto shares_large_input = [&](const Task& other) {
      // Sibling projections, such as a gate and what it gates, share only their small operand.
      const bool is_sibling = target == Target::Cuda && joiner.stage.form == Stage::Form::Reduce &&
                              other.rows == joiner.parallel_count();
      return std::ranges::any_of(other.reads(), [&](int buffer) {
        return (is_sibling || plan_.buffers[buffer].type.numel() == product(joiner.extents)) &&
               std::ranges::count(reads, buffer) != 0;
      });
    };
    const auto join = [&](int candidate) {
      if (candidate <= last_binder_ || !try_join(plan_.tasks[candidate], joiner, target)) return false;
      note_uses(candidate);
      return true;
    };
    if (join(dependency)) return true;
    const int end = static_cast<int>(plan_.tasks.size());
    const int reach = joiner.stage.body.size() == 1 && joiner.folded.empty() ? 8 : 1;
    for (int candidate = end - 1; candidate > dependency && candidate >= end - reach; --candidate) {
      if (shares_large_input(plan_.tasks[candidate]) && join(candidate)) return true;
    }
    return false;
  }

  Plan& plan_;
  std::vector<int> readers_;   // tasks and outputs, for each buffer
  std::vector<int> writer_;    // the last task so far, for each buffer
  std::vector<bool> is_read_;  // so far, by another task than its writer
  int last_binder_ = kNone;    // nothing moves above a task that finds out a size
};

}  // namespace

void fuse(Plan& plan) { Fuser(plan).run(); }

}  // namespace firesteel

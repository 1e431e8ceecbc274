// Lowering gives each update a fresh copy to work on, and each mutated input a final copy. Here
// those copies go where no one can tell: the two buffers become one.
#include <algorithm>
#include <numeric>

#include "schedule/plan.h"

namespace firesteel {
namespace {

class Merger {
 public:
  explicit Merger(Plan& plan) : plan_(plan), storages_(plan.buffers.size()), parent_(plan.buffers.size()) {
    std::iota(parent_.begin(), parent_.end(), 0);
    for (int position = 0; position < std::ssize(plan.tasks); ++position) {
      const Task& task = plan.tasks[position];
      for (const int buffer : task.reads()) storages_[buffer].last_use = position;
      if (is_write_back(position)) {
        storages_[task.reads()[0]].written_into = task.writes()[0];
        storages_[task.writes()[0]].is_overwritten = true;
        continue;
      }
      for (const int buffer : task.writes()) {
        storages_[buffer].first_write = std::min(storages_[buffer].first_write, position);
        storages_[buffer].last_use = position;
      }
    }
    for (const View& result : plan.results) storages_[result.buffer].is_result = true;
  }

  void run() {
    std::vector<bool> dropped(plan_.tasks.size());
    for (int position = 0; position < std::ssize(plan_.tasks); ++position) {
      const Task& task = plan_.tasks[position];
      if (task.definitions.empty() || !task.definitions[0].is_plain_copy) continue;
      const int source = find(task.reads()[0]);
      const int target = find(task.writes()[0]);
      if (is_write_back(position) ? source == target || can_compute_into(source, target)
                                  : can_take_over(source, target, position)) {
        is_write_back(position) ? merge(target, source) : merge(source, target);
        dropped[position] = true;
      }
    }
    for (size_t position = 0; Task& task : std::exchange(plan_.tasks, {})) {
      if (!dropped[position++]) rename(plan_.tasks.emplace_back(std::move(task)));
    }
    for (View& result : plan_.results) result.buffer = find(result.buffer);
  }

 private:
  struct Storage {
    int first_write = std::numeric_limits<int>::max();
    int last_use = kNone;
    int written_into = kNone;  // the input that its last contents go to
    bool is_overwritten = false;
    bool is_result = false;
  };

  bool is_write_back(int position) const { return position + plan_.write_backs >= plan_.tasks.size(); }
  bool is_input(int buffer) const { return plan_.buffers[buffer].home == Buffer::Home::Input; }
  int find(int buffer) {
    while (parent_[buffer] != buffer) buffer = parent_[buffer] = parent_[parent_[buffer]];
    return buffer;
  }

  void merge(int kept, int gone) {
    Storage& storage = storages_[kept];
    const Storage other = storages_[gone];
    parent_[gone] = kept;
    storage.last_use = std::max(storage.last_use, other.last_use);
    storage.written_into = other.written_into;
    storage.is_result |= other.is_result;
  }

  /// The source is dead after the copy. An input must also be about to be overwritten anyway.
  bool can_take_over(int source, int target, int position) const {
    const Storage& from = storages_[source];
    const Storage& to = storages_[target];
    if (from.last_use > position || from.is_result) return false;
    return !is_input(source) ||
           (from.is_overwritten && !to.is_result && (to.written_into == kNone || to.written_into == source));
  }

  /// The input's old contents are dead by the time the new ones are first written.
  bool can_compute_into(int source, int input) {
    const int first = storages_[source].first_write;
    if (is_input(source) || first >= std::ssize(plan_.tasks) || storages_[input].last_use > first)
      return false;
    const Task& task = plan_.tasks[first];
    if (task.call) return false;
    if (storages_[input].last_use < first) return true;
    // Within one task, each element must be read only where it is written, and before that.
    const auto is_this_input = [&](int buffer) { return find(buffer) == input; };
    if (task.contraction && std::ranges::any_of(task.contraction->operands, is_this_input, &View::buffer))
      return false;
    const auto writer = std::ranges::find_if(
        task.definitions, [&](const Definition& each) { return find(each.stage.buffer) == source; });
    if (writer == task.definitions.end() || writer->stage.form != Stage::Form::Map ||
        std::ranges::any_of(task.writes(), is_this_input))
      return false;
    for (auto reader = task.definitions.begin(); reader != task.definitions.end(); ++reader) {
      for (const Instruction& load : reader->stage.body) {
        if (load.kind != Instruction::Kind::Load || !is_this_input(load.target)) continue;
        if (reader > writer || reader->extents != writer->extents || reader->order != writer->order ||
            reader->tile_binding != writer->tile_binding || load.expr != writer->stage.offset)
          return false;
      }
    }
    return true;
  }

  void rename(Task& task) {
    for (Definition& definition : task.definitions) {
      definition.stage.buffer = find(definition.stage.buffer);
      for (Instruction& load : definition.stage.body) {
        if (load.kind == Instruction::Kind::Load) load.target = find(load.target);
      }
    }
    if (task.contraction || task.call) {
      for (View& operand : task.contraction ? task.contraction->operands : task.call->operands)
        operand.buffer = find(operand.buffer);
    }
    if (task.call) {
      for (int& buffer : task.call->mutated) buffer = find(buffer);
    }
  }

  Plan& plan_;
  std::vector<Storage> storages_;
  std::vector<int> parent_;
};

}  // namespace

void reuse_in_place(Plan& plan) { Merger(plan).run(); }

}  // namespace firesteel

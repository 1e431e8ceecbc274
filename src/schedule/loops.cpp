// Builds a task's loops. Each starts as flat as can be, and is cut only where an index divides it,
// so dimensions that lie together in every buffer share one long loop.
#include <algorithm>

#include "schedule/plan.h"

namespace firesteel {
namespace {

/// An inner extent at which cutting `loop` would take it out of a division.
std::optional<Expr> find_cut(std::span<Stage> stages, const Expr& loop) {
  std::optional<Expr> cut;
  const auto inspect = [&](const Atom& atom) {
    if (atom.kind != AtomKind::FloorDiv) return false;
    const Expr slope = atom.left.slope(loop).value_or(0);
    const std::optional<Expr> inner = divide_exactly(atom.right, slope.hint() < 0 ? -slope : slope);
    if (!inner || *inner == 1 || inner->uses(AtomKind::Index) ||
        divide_exactly(extent_of(loop), *inner).value_or(1) == 1)
      return false;
    cut = inner;
    return true;
  };
  for (Stage& stage : stages) {
    stage.for_each_expr([&](const Expr& expr) {
      if (!cut) expr.any_atom(inspect);
    });
  }
  return cut;
}

bool cut_one_loop(std::span<Stage> stages, Sizes& loops, int& next_id) {
  for (auto loop = loops.begin(); loop != loops.end(); ++loop) {
    const std::optional<Expr> cut = find_cut(stages, *loop);
    if (!cut) continue;
    const Expr outer = Expr::index(next_id++, floordiv(extent_of(*loop), *cut));
    const Expr inner = Expr::index(next_id++, *cut);
    for (Stage& stage : stages)
      stage.for_each_expr([&](Expr& expr) { expr = expr.with(*loop, outer * *cut + inner); });
    *loop = inner;
    loops.insert(loop, outer);
    return true;
  }
  return false;
}

void cut_loops(Nest& nest) {
  int next_id = 3;
  for (bool changed = true; changed;) {
    changed = cut_one_loop(nest.stages, nest.rows, next_id);
    for (Stage& stage : nest.stages) {
      for (Sizes* loops : {&stage.loops, &stage.folded})
        changed |= cut_one_loop(std::span(&stage, 1), *loops, next_id);
    }
  }
}

Sizes unless_trivial(const Expr& loop) { return loop.is_constant() ? Sizes() : Sizes{loop}; }

class KernelBuilder {
 public:
  KernelBuilder(const std::vector<Buffer>& buffers, const BufferFacts& facts, Launch& launch)
      : buffers_(buffers), facts_(facts), launch_(launch) {}

  Kernel build(const Bundle& bundle) && {
    const Task& first = *bundle.tasks.front();
    kernel_.is_epilogue = first.contraction.has_value();
    kernel_.target = buffers_[first.definitions[0].stage.buffer].target;
    if (bundle.prelude != nullptr) {
      kernel_.prelude = nest_of(*bundle.prelude);
      for (const Stage& stage : kernel_.prelude->stages) {
        KernelBuffer& buffer = kernel_.buffers[stage.buffer];
        if (buffer.role == KernelBuffer::Role::Written)
          buffer = {buffer.dtype, KernelBuffer::Role::Shared,
                    buffers_[launch_.buffers[stage.buffer]].type.span()};
      }
    }
    static_cast<Nest&>(kernel_) = nest_of(first);
    for (const Task* sibling : std::span(bundle.tasks).subspan(1))
      kernel_.siblings.push_back(nest_of(*sibling));
    for (size_t k = 0; k < kernel_.buffers.size(); ++k) {
      if (kernel_.buffers[k].role >= KernelBuffer::Role::Local) launch_.buffers[k] = kNone;
    }
    return std::move(kernel_);
  }

 private:
  Nest nest_of(const Task& task) {
    task_ = &task;
    Nest nest{.rows = kernel_.is_epilogue ? task.tile_loops : unless_trivial(Expr::index(0, task.rows))};
    for (const Definition& definition : task.definitions) {
      Stage& stage = nest.stages.emplace_back(definition.stage);
      if (kernel_.is_epilogue) {
        stage.for_each_expr([&](Expr& expr) { expr = expr.with_indices(definition.tile_binding); });
      } else {
        bind_to_rows(stage, definition);
      }
      number_buffers(stage, definition);
    }
    if (!kernel_.is_epilogue) cut_loops(nest);
    if (kernel_.is_epilogue && kernel_.target == Target::Cuda) nest.source = numbered(*task.contraction);
    return nest;
  }

  TileSource numbered(TileSource source) {
    for (View& operand : source.operands) operand.buffer = number_of(operand.buffer);
    if (source.log_totals == kNone) return source;
    source.log_totals = number_of(source.log_totals);
    kernel_.buffers[source.log_totals].role = KernelBuffer::Role::Written;
    return source;
  }

  void bind_to_rows(Stage& stage, const Definition& definition) {
    const RowBinding binding(definition, task_->rows);
    stage.for_each_expr([&](Expr& expr) { expr = expr.with_indices(binding.indices); });
    stage.loops = unless_trivial(binding.place);
    stage.folded = unless_trivial(binding.fold);
    if (finds_position(stage.combiner)) stage.position = binding.fold;
    if (facts_.is_local[stage.buffer]) stage.offset = binding.place;
    for (size_t k = 0; k < stage.body.size(); ++k) {
      Instruction& load = stage.body[k];
      if (load.kind != Instruction::Kind::Load || !facts_.is_local[load.target]) continue;
      const auto producer = std::ranges::find_if(
          task_->definitions, [&](const Definition& each) { return each.stage.buffer == load.target; });
      load.expr = binding.place_of(*definition.load_indices[k], *producer);
    }
  }

  int number_of(int buffer) {
    const auto found = std::ranges::find(launch_.buffers, buffer);
    if (found != launch_.buffers.end()) return static_cast<int>(found - launch_.buffers.begin());
    launch_.buffers.push_back(buffer);
    kernel_.buffers.push_back({buffers_[buffer].type.dtype,
                               buffer == task_->tile ? KernelBuffer::Role::Tile : KernelBuffer::Role::Read});
    if (kernel_.target == Target::Cuda) {
      kernel_.buffers.back().is_aligned = buffers_[buffer].type.is_aligned;
      kernel_.buffers.back().is_stable = !facts_.is_written[buffer];
    }
    return static_cast<int>(kernel_.buffers.size()) - 1;
  }

  void number_buffers(Stage& stage, const Definition& definition) {
    for (Instruction& instruction : stage.body) {
      if (instruction.kind == Instruction::Kind::Check)
        instruction.target += static_cast<int>(launch_.failures.size());
      if (instruction.kind != Instruction::Kind::Load) continue;
      if (instruction.target == task_->tile) instruction.expr = 0;
      instruction.target = number_of(instruction.target);
    }
    std::ranges::copy(definition.failures, std::back_inserter(launch_.failures));
    const bool local = facts_.is_local[stage.buffer];
    stage.buffer = number_of(stage.buffer);
    KernelBuffer& written = kernel_.buffers[stage.buffer];
    written.role = local ? KernelBuffer::Role::Local : KernelBuffer::Role::Written;
    if (local) written.size = trip_count(stage.loops);
  }

  const Task* task_ = nullptr;  // whose nest is being built
  const std::vector<Buffer>& buffers_;
  const BufferFacts& facts_;
  Launch& launch_;
  Kernel kernel_;
};

}  // namespace

Kernel build_kernel(const Bundle& bundle, const std::vector<Buffer>& buffers, const BufferFacts& facts,
                    Launch& launch) {
  return KernelBuilder(buffers, facts, launch).build(bundle);
}

}  // namespace firesteel

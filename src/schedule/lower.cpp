// Turns each value that needs memory into a task, and chooses its layout.
#include <algorithm>

#include <unordered_map>
#include "schedule/inliner.h"
#include "schedule/materialization.h"

namespace firesteel {
namespace {

/// How far each index moves an address, at the traced sizes.
std::vector<int64_t> steps_of(const Expr& address, size_t rank) {
  std::vector<int64_t> steps;
  for (int dim = 0; dim < static_cast<int>(rank); ++dim) steps.push_back(std::abs(step_of(address, dim)));
  return steps;
}

/// The dimensions whose index the instruction depends on.
Dims dims_behind(const Definition& definition, int instruction) {
  std::vector<bool> is_used(instruction + 1);
  is_used.back() = true;
  Dims dims;
  for (int k = instruction; k >= 0; --k) {
    if (!is_used[k]) continue;
    for (const int operand : definition.stage.body[k].operands) is_used[operand] = true;
    definition.stage.body[k].expr.any_atom([&](const Atom& atom) {
      if (atom.kind == AtomKind::Data) is_used[atom.id] = true;
      if (atom.kind == AtomKind::Index) dims.push_back(atom.id);
      return false;
    });
  }
  return dims;
}

class Lowerer {
 public:
  Lowerer(const Graph& graph, const Capabilities& capabilities)
      : graph_(graph),
        choices_(choose_materialization(graph, capabilities)),
        placements_(graph.value_count()),
        plan_{capabilities} {}

  Plan lower() && {
    for (const Value* input : graph_.inputs) {
      const View view = new_buffer(input->type, input->type.strides);
      plan_.buffers.back().home = Buffer::Home::Input;
      plan_.buffers.back().place = view.buffer;

      placements_[input->id] = view;
    }
    for (const auto& node : graph_.nodes) {
      try {
        lower_node(*node);
      } catch (const std::exception& error) {
        fail(describe(*node), ": ", error.what());
      }
    }
    lower_outputs();
    return std::move(plan_);
  }

 private:
  View new_buffer(TensorType type, Sizes strides) {
    type.strides = std::move(strides);
    type.offset = 0;
    type.is_aligned |= plan_.buffers.size() >= graph_.inputs.size();
    plan_.buffers.push_back({.type = type, .target = plan_.capabilities.target_for(type.device)});
    return {type, static_cast<int>(plan_.buffers.size()) - 1};
  }

  /// A definition over the dimensions of `value`, whose body computes an element of it.
  Definition elements_of(const Value* value) {
    Definition definition{.extents = value->type.sizes, .order = all_dims(value->type.rank())};
    Inliner inliner(definition, placements_, plan_.buffers);
    definition.stage.value = inliner.element(value, indices_over(definition.extents));
    if (definition.origins.empty() && value->producer != nullptr) inliner.credit(value->producer->origin);
    return definition;
  }

  /// Orders dimensions as the largest load does, so that one loop order suits it and the store.
  Dims follow_loads(const Definition& definition, Dims dims) const {
    std::vector<int64_t> best;
    std::pair<int64_t, bool> best_rank{1, true};
    for (const Instruction& load : definition.stage.body) {
      if (load.kind != Instruction::Kind::Load) continue;
      std::vector<int64_t> steps = steps_of(load.expr, definition.extents.size());
      // A dimension along which an index from data changes moves the address by that index's stride.
      for (const Term& term : load.expr.terms()) {
        if (term.atom->kind != AtomKind::Data) continue;
        for (const int dim : dims_behind(definition, term.atom->id))
          steps[dim] = std::max(steps[dim], std::abs(term.coefficient));
      }
      std::pair<int64_t, bool> rank{1, plan_.buffers[load.target].home != Buffer::Home::Input};
      for (size_t dim = 0; dim < steps.size(); ++dim)
        rank.first *= steps[dim] != 0 ? definition.extents[dim].hint() : 1;
      if (rank > best_rank) std::tie(best_rank, best) = std::pair(rank, std::move(steps));
    }
    if (best.empty()) return dims;
    // Dimensions that the load does not move along keep their places.
    Dims moving = dims;
    std::erase_if(moving, [&](int dim) { return best[dim] == 0; });
    std::ranges::stable_sort(moving, std::greater(), [&](int dim) { return best[dim]; });
    for (auto next = moving.begin(); int& dim : dims) {
      if (best[dim] != 0) dim = *next++;
    }
    return dims;
  }

  void add_task(Definition definition) {
    if (definition.parallel_count() == 0) return;
    Task& task = plan_.tasks.emplace_back(Task{.rows = definition.parallel_count()});
    task.definitions.push_back(std::move(definition));
  }

  void direct_to(Definition& definition, const View& target) const {
    Stage& stage = definition.stage;
    stage.buffer = target.buffer;
    stage.offset = target.address(indices_over(target.sizes));
    definition.order = memory_order(target);
    std::erase_if(definition.order, [&](int dim) { return std::ranges::count(definition.folded, dim) != 0; });
    const Instruction& first = stage.body.front();
    definition.is_plain_copy = stage.form == Stage::Form::Map && stage.body.size() == 1 &&
                               first.kind == Instruction::Kind::Load && first.expr == stage.offset &&
                               plan_.buffers[first.target].type.numel() == target.numel();
  }

  View store(Definition definition, const TensorType& type, std::optional<Sizes> strides,
             LayoutNeed need = LayoutNeed::None) {
    if (!strides)
      strides = strides_meeting(type.sizes, follow_loads(definition, all_dims(type.rank())), need);
    const View target = new_buffer(type, *std::move(strides));
    direct_to(definition, target);
    add_task(std::move(definition));
    return target;
  }

  View copy_of(const Value* value, std::optional<Sizes> strides, LayoutNeed need = LayoutNeed::None) {
    return store(elements_of(value), value->type, std::move(strides), need);
  }

  /// It cannot vanish, and so is free to fuse.
  View saved_copy(const Value* value) {
    const size_t first = plan_.tasks.size();
    const View copy = copy_of(value, std::nullopt);
    for (Task& task : std::span(plan_.tasks).subspan(first)) task.definitions[0].is_plain_copy = false;
    return copy;
  }

  View writable_copy(const Value* value, std::optional<Sizes> strides) {
    return made_by(value, Primitive::Empty) ? new_buffer(value->type, *strides)
                                            : copy_of(value, std::move(strides));
  }

  /// The value as strided memory, if it is that without a copy.
  std::optional<View> find_view(const Value* value) const {
    if (placements_[value->id] || !as_view(value)) return placements_[value->id];
    const Access access = access_of(*value->producer);
    const std::optional<View>& source = placements_[access.source->id];
    if (!source) return std::nullopt;
    const Expr address = source->address(access.index);
    View view{{value->type.sizes, {}, address.with_indices(Sizes(value->type.rank()))}, source->buffer};
    for (const Expr& index : indices_over(view.sizes)) {
      const std::optional<Expr> stride = address.slope(index);
      if (!stride || stride->uses(AtomKind::Index) || !provably_non_negative(*stride)) return std::nullopt;
      view.strides.push_back(*stride);
    }
    return view;
  }

  bool serves(const std::optional<View>& view, LayoutNeed need) const {
    return view && meets(*view, need) &&
           (need < LayoutNeed::AlignedInMatrix || plan_.buffers[view->buffer].type.is_aligned);
  }

  View view_meeting(const Value* value, LayoutNeed need) {
    const std::optional<View> view = find_view(value);
    return serves(view, need) ? *view : copy_of(value, std::nullopt, need);
  }

  View view_with_strides(const Value* value, const Sizes& strides) {
    std::optional<View> view = find_view(value);
    if (!view || !same_strides(view->sizes, view->strides, strides)) return writable_copy(value, strides);
    view->strides = strides;
    return *view;
  }

  void lower_node(const Node& node) {
    if (node.primitive == Primitive::None) return lower_call(node);
    const Value* result = node.result();
    const Materialization& choice = choices_[result->id];
    std::optional<View>& placement = placements_[result->id];
    switch (node.primitive) {
      case Primitive::Reduce:
      case Primitive::Scan: placement = lower_fold(node); return;
      case Primitive::Scatter: placement = lower_scatter(node); return;
      case Primitive::Restride: placement = view_with_strides(node.operand(0), result->type.strides); return;
      case Primitive::Matmul:
      case Primitive::Convolution:
      case Primitive::PixelConvolution:
      case Primitive::Attention:
      case Primitive::AttentionGradient: placement = lower_contraction(node); return;
      default: break;
    }
    if (choice.stored) {
      placement = copy_of(result, choice.strides, choice.need);
    } else if (choice.need != LayoutNeed::None && !serves(find_view(result), choice.need)) {
      placement = copy_of(result, std::nullopt, choice.need);
    }
  }

  View lower_fold(const Node& node) {
    const TensorType& type = node.result()->type;
    const bool reduces = node.primitive == Primitive::Reduce;
    Definition definition = elements_of(node.operand(1));
    definition.stage.form = reduces ? Stage::Form::Reduce : Stage::Form::Scan;
    definition.stage.combiner = combiner_of(node);
    definition.folded.assign(definition.order.begin() + type.rank() - (reduces ? 0 : 1),
                             definition.order.end());
    if (!finds_position(definition.stage.combiner))
      definition.folded = follow_loads(definition, definition.folded);
    Inliner(definition, placements_, plan_.buffers).credit(node.origin);
    if (std::optional<Definition> first = split_reduction(definition, type.device, plan_))
      add_task(*std::move(first));
    return store(std::move(definition), type, choices_[node.result()->id].strides);
  }

  View lower_scatter(const Node& node) {
    const Access access = access_of(node);
    std::optional<Sizes> strides = choices_[node.result()->id].strides;
    if (!strides && made_by(access.source, Primitive::Empty)) strides = access.source->type.strides;
    const View target = writable_copy(access.source, strides);
    const Value* updates = node.operand(2);
    if (updates->type.numel() == 0) return target;
    Definition definition{
        .stage = {.form = Stage::Form::Scatter, .combiner = combiner_of(node), .buffer = target.buffer},
        .extents = updates->type.sizes};
    Inliner inliner(definition, placements_, plan_.buffers);
    inliner.credit(node.origin);
    const Sizes index = indices_over(definition.extents);
    definition.stage.offset = target.address(inliner.source_index(access, index));
    definition.stage.value = inliner.element(updates, index);
    // On CUDA, as in eager, updates that meet do so in no set order.
    const bool may_race =
        plan_.buffers[target.buffer].target == Target::Cuda && !plan_.capabilities.deterministic;
    // Indices from data may repeat, so otherwise only dimensions that keep updates apart run in parallel.
    const std::vector<int64_t> steps = steps_of(definition.stage.offset, index.size());
    for (const int dim : all_dims(updates->type.rank())) {
      const bool separates =
          access.index_tensors.empty() || std::ranges::count(access.index, index[dim]) != 0;
      (separates || may_race ? definition.order : definition.folded).push_back(dim);
      definition.stage.is_atomic |= !separates && may_race && definition.stage.combiner != Combiner::Replace;
    }
    std::ranges::stable_sort(definition.order, std::greater(), [&](int dim) { return steps[dim]; });
    add_task(std::move(definition));
    return target;
  }

  View lower_contraction(const Node& node) {
    const TensorType& type = node.result()->type;
    const Sizes strides =
        is_attention(node.primitive) ? dense_strides(type.sizes, {0, 2, 1, 3}) : type.strides;
    if (type.numel() == 0) return new_buffer(type, strides);
    Contraction contraction{{.kind = node.primitive, .result_sizes = type.sizes}};
    for (size_t k = 0; k < node.args.size(); ++k) {
      if (node.args[k].is<Value*>()) {
        contraction.operands.push_back(
            view_meeting(node.operand(k), need_of_operand(node, k, plan_.capabilities)));
      } else if (!node.args[k].is_none()) {
        contraction.parameters.push_back(node.args[k]);
      }
    }
    if (node.results.size() > 1) {
      const Value* totals = node.results[1];
      placements_[totals->id] = new_buffer(totals->type, contiguous_strides(totals->type.sizes));
      contraction.log_totals = placements_[totals->id]->buffer;
    }
    // Until fusion finds a better one, the epilogue copies the result to memory.
    const View tile = new_buffer(type, strides);
    const View target = new_buffer(type, strides);
    Definition epilogue{.extents = type.sizes};
    epilogue.stage.value = Inliner(epilogue, placements_, plan_.buffers).load(tile, indices_over(type.sizes));
    direct_to(epilogue, target);
    epilogue.is_plain_copy = false;
    plan_.tasks.push_back({.definitions = {std::move(epilogue)},
                           .contraction = std::move(contraction),
                           .tile = tile.buffer,
                           .origin = node.origin});
    return target;
  }

  void lower_call(const Node& node) {
    Task task{.origin = node.origin};
    DispatcherCall call{.op = node.op,
                        .fallback_reason = node.fallback_reason,
                        .has_effects = node.ordered,
                        .binds = node.binds};
    std::vector<View> updated;
    for (int position = 0; position < std::ssize(node.args); ++position) {
      if (node.args[position].is<Subgraph>())
        call.bodies.push_back(
            std::make_shared<Program>(schedule(*node.args[position].as<Subgraph>(), plan_.capabilities)));
      const bool mutates = std::ranges::count(node.mutated_args, position) != 0;
      for (const Value* operand : node.args[position].values()) {
        const Sizes& strides = operand->type.strides;
        if (operand->type.is_number) call.numbers.push_back(static_cast<int>(call.operands.size()));
        call.operands.push_back(mutates ? updated.emplace_back(writable_copy(operand, strides))
                                        : view_with_strides(operand, strides));
        if (mutates) call.mutated.push_back(updated.back().buffer);
      }
    }
    // A collective reads its operands until it ends, so its wait counts as a use of them.
    if (node.op == kWaitOp)
      std::ranges::copy(in_flight_[call.operands[0].buffer], std::back_inserter(call.operands));
    Node without_values{.args = node.args};
    without_values.replace_operands([](Value*) { return nullptr; });
    if (call.bodies.empty()) call.args = std::move(without_values.args);
    const size_t returned = node.results.size() - updated.size();
    for (size_t k = 0; k < node.results.size(); ++k) {
      const Value* result = node.results[k];
      placements_[result->id] =
          k < returned ? new_buffer(result->type, result->type.strides) : updated[k - returned];
      if (k < returned) call.results.push_back(placements_[result->id]->buffer);
    }
    for (const int result : starts_collective(node.op) ? call.results : std::vector<int>())
      in_flight_[result] = call.operands;
    task.call = std::move(call);
    plan_.tasks.push_back(std::move(task));
  }

  /// Each output starts in a buffer of its own. Inputs are overwritten only when nothing is left to read.
  void lower_outputs() {
    std::vector<bool> taken(plan_.buffers.size() + graph_.outputs.size());
    std::vector<Definition> write_backs;
    for (const Output& output : graph_.outputs) {
      if (output.has_any_layout) {
        const std::optional<View> found = find_view(output.value);
        const bool is_private =
            found && !taken[found->buffer] && plan_.buffers[found->buffer].home != Buffer::Home::Input;
        plan_.results.push_back(is_private ? *found : saved_copy(output.value));
        continue;
      }
      View view = *placements_[output.value->id];
      const Buffer& buffer = plan_.buffers[view.buffer];
      const bool usable = !taken[view.buffer] && buffer.home != Buffer::Home::Input &&
                          static_cast<Layout&>(view) == buffer.type &&
                          same_strides(view.sizes, view.strides, output.strides);
      if (!usable) view = copy_of(output.value, output.strides);
      taken[view.buffer] = true;
      view.strides = output.strides;
      if (output.into_input == nullptr) {
        plan_.results.push_back(view);
      } else if (view.numel() != 0) {
        Definition& copy = write_backs.emplace_back(Definition{.extents = view.sizes});
        copy.stage.value = Inliner(copy, placements_, plan_.buffers).load(view, indices_over(view.sizes));
        direct_to(copy, *placements_[output.into_input->id]);
      }
    }
    plan_.write_backs = write_backs.size();
    for (Definition& copy : write_backs) add_task(std::move(copy));
  }

  const Graph& graph_;
  std::vector<Materialization> choices_;
  Placements placements_;
  std::unordered_map<int, std::vector<View>> in_flight_;  // the operands of each collective, by its result
  Plan plan_;
};

}  // namespace

Plan lower(const Graph& graph, const Capabilities& capabilities) {
  return Lowerer(graph, capabilities).lower();
}

}  // namespace firesteel

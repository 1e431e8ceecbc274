#include "passes/partition.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "ir/copy.h"
#include "ir/ops/op_table.h"
#include "passes/minimum_cut.h"
#include "passes/rewriter.h"

namespace firesteel {
namespace {

bool is_forward(const Value* value) {
  return value->producer == nullptr || !value->producer->origin.is_backward;
}

const Value* base_of(const Value* value) {
  while (value->producer != nullptr && is_view(*value->producer)) value = value->producer->operand(0);
  return value;
}

/// Whole, a log-softmax would have to be saved. In steps, its input and two numbers a row suffice.
void split_log_softmax(Graph& graph, PassContext& context) {
  rewrite(graph, context, [](Node& node, Builder& builder) -> std::vector<Value*> {
    if (node.op != "aten::_log_softmax" || node.origin.is_backward || !node.fallback_reason.empty() ||
        node.result()->type.rank() == 0 || node.result()->type.numel().is_late() ||
        node.result()->type.numel() == 0)
      return {};
    const auto convert = [&](Value* x, DType dtype) {
      return append_op(builder, "aten::_to_copy",
                       {x, dtype, {}, {}, {}, false, static_cast<int>(MemoryFormat::Contiguous)});
    };
    const DType dtype = node.result()->type.dtype;
    const Attributes dims{node.args[1]};
    Value* x = convert(node.operand(0), compute_type(dtype));
    Value* shifted =
        append_op(builder, "aten::sub.Tensor", {x, append_op(builder, "aten::amax", {x, dims, true}), 1});
    Value* total = append_op(builder, "aten::sum.dim_IntList",
                             {append_op(builder, "aten::exp", {shifted}), dims, true, {}});
    return {convert(
        append_op(builder, "aten::sub.Tensor", {shifted, append_op(builder, "aten::log", {total}), 1}),
        dtype)};
  });
}

class Partitioner {
 public:
  Partitioner(Joint& joint, PassContext& context)
      : joint_(joint), graph_(joint.graph), context_(context), roles_(graph_.value_count()) {
    for (const Value* tangent : joint.tangents) roles_[tangent->id].is_tangent = true;
    for (int position = 0; Value* input : graph_.inputs) {
      if (!roles_[input->id].is_tangent) roles_[input->id].place = {true, position++};
    }
    for (int position = 0; position < static_cast<int>(joint.forward_outputs); ++position) {
      const Output& output = graph_.outputs[position];
      if (output.into_input != nullptr) roles_[output.into_input->id].is_overwritten = true;
      if (output.into_input == nullptr && !roles_[output.value->id].place)
        roles_[output.value->id].place = {false, position};
      roles_[output.value->id].leaves_checkpoint = true;
    }
    for (const Value* input : joint.overwritten) roles_[input->id].is_overwritten = true;
    for (const auto& node : graph_.nodes) {
      const bool multiplies = node->op == "aten::mm" || node->op == "aten::addmm" || node->op == "aten::bmm";
      for (Value* operand : node->operands()) {
        if (multiplies) roles_[base_of(operand)->id].is_factor[node->origin.is_backward] = true;
        if (node->origin.is_backward) {
          need(operand);
        } else if (operand->producer != nullptr &&
                   operand->producer->origin.checkpoint != node->origin.checkpoint) {
          roles_[operand->id].leaves_checkpoint = true;
        } else if (operand->producer == nullptr && node->origin.checkpoint != 0) {
          roles_[operand->id].is_saved_by_eager = true;
        }
      }
    }
    for (const Output& gradient : std::span(graph_.outputs).subspan(joint.forward_outputs))
      need(gradient.value);
  }

  Partition run() const {
    GraphCopier forward(graph_);
    forward.graph.late.rules.resize(joint_.forward_rules);
    for (const Value* input : graph_.inputs) {
      if (!roles_[input->id].is_tangent) forward.add_input(input);
    }
    for (const auto& node : graph_.nodes) {
      if (!node->origin.is_backward) forward.copy(*node);
    }
    for (const Output& output : std::span(graph_.outputs).first(joint_.forward_outputs)) forward.copy(output);

    Partition parts;
    const auto keep = [&](const Value* value) {
      if (is_free(value)) return *roles_[value->id].place;
      forward.graph.outputs.push_back({.value = forward.image_of(value), .has_any_layout = true});
      return Saved{false, static_cast<int>(forward.graph.outputs.size()) - 1};
    };
    for (const Value* seed : joint_.seeds) parts.seeds.push_back(keep(seed));
    const std::vector<Value*> cut = choose_saved();
    for (const Value* value : cut) parts.saved.push_back(keep(value));
    for (const Role& role : roles_) {
      if (role.is_saved_by_eager && role.place && !role.is_overwritten) parts.watched.push_back(*role.place);
    }
    parts.forward = std::move(forward.graph);
    parts.backward = build_backward(cut);
    return parts;
  }

 private:
  struct Role {
    std::optional<Saved> place;  // if the caller sees it
    bool is_tangent = false;
    bool is_overwritten = false;
    bool is_needed = false;
    bool is_saved_by_eager = false;
    bool leaves_checkpoint = false;
    std::array<bool, 2> is_factor{};  // of a product, in the forward and in the backward
  };

  void need(const Value* value) {
    if (!is_forward(value) || roles_[value->id].is_tangent) return;
    roles_[value->id].is_needed = true;

    for (; !roles_[value->id].is_saved_by_eager; value = value->producer->operand(0)) {
      roles_[value->id].is_saved_by_eager = true;
      if (value->producer == nullptr || !is_view(*value->producer)) break;
    }
  }

  /// The caller may change any other input or output before the backward, as eager allows, so
  /// saving one of those takes a copy.
  bool is_free(const Value* value) const {
    const Role& role = roles_[value->id];
    return role.place && !role.is_overwritten && role.is_saved_by_eager;
  }

  bool may_recompute(const Node& node) const {
    if (node.ordered || !node.mutated_args.empty()) return false;
    return node.origin.checkpoint != 0 ||
           (is_cheap(node, graph_.default_float, context_.assume) && !is_stored_twice(node.results[0]));
  }

  /// Both directions need it in memory. On a GPU, a second pass over it would take as long as a product.
  bool is_stored_twice(const Value* value) const {
    return roles_[value->id].is_factor == std::array{true, true} &&
           context_.capabilities.target_for(value->type.device) == Target::Cuda;
  }

  int64_t cost_of_saving(const Value* value) const {
    if (is_free(value)) return 0;
    const Node* node = value->producer;
    const int64_t bytes = std::max<int64_t>(value->type.numel().hint(), 0) * byte_size(value->type.dtype);
    const bool must_recompute =
        node && node->origin.checkpoint != 0 && !roles_[value->id].leaves_checkpoint && may_recompute(*node);
    // Each saved tensor also has a cost of its own, in allocation and in time.
    constexpr int64_t kOverhead = 64;
    return must_recompute ? CutProblem::kUncuttable : bytes + kOverhead;
  }

  std::vector<Value*> choose_saved() const {
    CutProblem problem{.costs = std::vector<int64_t>(roles_.size())};
    std::vector<Value*> values(roles_.size());
    const auto add = [&](Value* value, bool is_source) {
      values[value->id] = value;
      problem.costs[value->id] = cost_of_saving(value);
      if (is_source) problem.sources.push_back(value->id);
      if (roles_[value->id].is_needed) problem.sinks.push_back(value->id);
    };
    for (Value* input : graph_.inputs) add(input, true);
    for (const auto& node : graph_.nodes) {
      if (node->origin.is_backward) continue;
      const bool is_source = !may_recompute(*node);
      for (Value* result : node->results) {
        add(result, is_source);
        for (const Value* operand : is_source ? std::vector<Value*>() : node->operands())
          problem.edges.emplace_back(operand->id, result->id);
      }
    }
    std::vector<Value*> cut;
    for (const int id : minimum_cut(problem)) cut.push_back(values[id]);
    return cut;
  }

  /// Each value is recomputed just before its first use, so that it lives no longer than it must.
  Graph build_backward(const std::vector<Value*>& cut) const {
    GraphCopier backward(graph_);
    backward.graph.inherited_rules = joint_.forward_rules;
    for (const Value* value : cut) backward.add_input(value);
    for (const Value* tangent : joint_.tangents) backward.add_input(tangent);
    const auto provide = [&](const Value* wanted) {
      for (std::vector<const Value*> pending{wanted}; !pending.empty();) {
        const Value* value = pending.back();
        const size_t waiting = pending.size();
        for (const Value* operand :
             backward.has(value) ? std::vector<Value*>() : value->producer->operands()) {
          if (!backward.has(operand)) pending.push_back(operand);
        }
        if (pending.size() > waiting) continue;
        if (!backward.has(value)) backward.copy(*value->producer)->origin.is_backward = true;
        pending.pop_back();
      }
    };
    for (const auto& node : graph_.nodes) {
      if (!node->origin.is_backward) continue;
      std::ranges::for_each(node->operands(), provide);
      backward.copy(*node);
    }
    for (const Output& gradient : std::span(graph_.outputs).subspan(joint_.forward_outputs)) {
      provide(gradient.value);
      backward.copy(gradient);
    }
    return std::move(backward.graph);
  }

  const Joint& joint_;
  const Graph& graph_;
  PassContext& context_;
  std::vector<Role> roles_;
};

}  // namespace

Partition partition(Joint joint, PassContext& context) {
  split_log_softmax(joint.graph, context);
  for (Value* seed : joint.seeds) joint.graph.outputs.push_back({seed});
  remove_dead_code(joint.graph, context);
  joint.graph.outputs.resize(joint.graph.outputs.size() - joint.seeds.size());
  return Partitioner(joint, context).run();
}

void drop_unused_saved_values(Partition& parts, size_t forward_outputs) {
  const std::vector<int> uses = count_uses(parts.backward);
  const size_t first_saved = forward_outputs + parts.seeds.size();
  const std::vector<Output> outputs = parts.forward.outputs;
  parts.forward.outputs.resize(first_saved);
  std::vector<Value*>& inputs = parts.backward.inputs;
  std::vector<Saved> kept;
  for (size_t k = 0; k < parts.saved.size(); ++k) {
    if (uses[inputs[k]->id] == 0) {
      inputs[k] = nullptr;
      continue;
    }
    Saved& saved = kept.emplace_back(parts.saved[k]);
    if (saved.is_input || saved.position < static_cast<int>(first_saved)) continue;
    parts.forward.outputs.push_back(outputs[saved.position]);
    saved.position = static_cast<int>(parts.forward.outputs.size()) - 1;
  }
  std::erase(inputs, nullptr);
  parts.saved = std::move(kept);
}

Pruned prune(const Graph& backward, const std::vector<bool>& is_given, PassContext& context) {
  // In this order, a node's results are as far along as the furthest of its operands.
  enum class Flow : uint8_t { Independent, Absent, Given };
  std::vector<Flow> flows(backward.value_count());
  GraphCopier pruned(backward);
  const auto make_zero = [&](const Value* value) {
    Builder builder(pruned.graph, context.assume, {}, value->type.device);
    flows[value->id] = Flow::Absent;
    const TensorType& type = value->type;
    pruned.set_image(value,
                     is_opaque(type.dtype)
                         ? builder.emit(Primitive::Empty, {}, type).value
                         : restride(builder.constant(0.0, type.dtype, type.sizes), type.strides).value);
  };
  const size_t first_tangent = backward.inputs.size() - is_given.size();
  for (size_t k = 0; k < backward.inputs.size(); ++k) {
    if (k >= first_tangent) flows[backward.inputs[k]->id] = Flow::Given;
    k < first_tangent || is_given[k - first_tangent] ? void(pruned.add_input(backward.inputs[k]))
                                                     : make_zero(backward.inputs[k]);
  }
  for (const auto& node : backward.nodes) {
    Flow flow = Flow::Independent;
    for (const Value* operand : node->operands()) flow = std::max(flow, flows[operand->id]);
    for (const Value* result : node->results) flows[result->id] = flow;
    flow == Flow::Absent ? void(std::ranges::for_each(node->results, make_zero)) : void(pruned.copy(*node));
  }
  std::vector<bool> has_output;
  for (const Output& output : backward.outputs) {
    if (has_output.emplace_back(flows[output.value->id] != Flow::Absent)) pruned.copy(output);
  }
  remove_dead_code(pruned.graph, context);
  return {std::move(pruned.graph), std::move(has_output)};
}

}  // namespace firesteel

// Traces the branches of `cond` and the parts of `while_loop` as graphs of their own.
#include <c10/util/ScopeExit.h>

#include "torch/trace/trace.h"

namespace firesteel {
namespace {

/// The subgraph of a branch or a loop cannot know in which layout another will hand it a tensor.
Sizes shared_strides(const TensorType& type, Assumptions& assume) {
  const bool is_late = std::ranges::any_of(type.sizes, &Expr::is_late);
  return is_late ? contiguous_strides(type.sizes) : preserved_strides(type, assume);
}

}  // namespace

Subgraph Trace::trace_subgraph(const std::vector<TensorType>& inputs, const Body& body) {
  const auto graph = std::make_shared<Graph>();
  subgraphs_.push_back(graph);
  graph->default_float = traced_.graph.default_float;
  graph->late = assume().late();
  const size_t outer_rules = graph->late.rules.size();
  const Assumptions::Scope facts(assume(), graph->late);
  Graph& outer = memory_.switch_to(*graph);
  const auto leave = c10::make_scope_exit([&] { memory_.switch_to(outer); });

  std::vector<at::Tensor> tensors;
  for (TensorType type : inputs) {
    type.offset = 0;
    type.is_aligned = false;
    tensors.push_back(memory_.new_tensor(graph->add_input(std::move(type))));
  }
  for (const at::Tensor& result : body(tensors)) {
    Value* value = value_of(result);
    graph->outputs.push_back({value, shared_strides(value->type, assume())});
  }
  for (const at::Tensor& tensor : tensors)
    require(TraceTensor::of(tensor)->memory->version == 0,
            "a branch or a loop writes to one of its operands");
  graph->inherited_rules = outer_rules;
  return graph;
}

std::vector<at::Tensor> Trace::append_control_flow(Node node, std::vector<TensorType> types) {
  const auto has_effects = [](const Attribute& arg) {
    return arg.is<Subgraph>() && std::ranges::any_of(arg.as<Subgraph>()->nodes, &Node::ordered);
  };
  node.ordered = !node.binds.empty() || std::ranges::any_of(node.args, has_effects);
  std::vector<at::Tensor> results;
  for (Value* value : memory_.append(std::move(node), std::move(types))->results)
    results.push_back(memory_.new_tensor(value));
  return results;
}

std::vector<at::Tensor> Trace::cond(const at::Tensor& predicate, const Body& if_true, const Body& if_false,
                                    const std::vector<at::Tensor>& operands) {
  Attributes values;
  std::vector<TensorType> inputs;
  for (const at::Tensor& operand : operands)
    inputs.push_back(values.emplace_back(value_of(operand)).as<Value*>()->type);
  const int first_inner = static_cast<int>(assume().symbols().size());
  const std::array branches{trace_subgraph(inputs, if_true), trace_subgraph(inputs, if_false)};
  require(branches[0]->outputs.size() == branches[1]->outputs.size(),
          "the branches return different numbers of tensors");

  Node node{.op = std::string(kBranchOp), .args = {value_of(predicate), branches[0], branches[1], values}};
  std::vector<TensorType> types;
  for (size_t k = 0; k < branches[0]->outputs.size(); ++k) {
    TensorType& type = types.emplace_back(branches[0]->outputs[k].value->type);
    const TensorType& other = branches[1]->outputs[k].value->type;
    require(type.dtype == other.dtype && type.rank() == other.rank() && type.device == other.device,
            "the branches return different types");
    const size_t bound = node.binds.size();
    for (int dim = 0; dim < type.rank(); ++dim) {
      const bool is_inner =
          type.sizes[dim].any_atom([&](const Atom& atom) { return atom.is_late && atom.id >= first_inner; });
      if (type.sizes[dim] == other.sizes[dim] && !is_inner) continue;
      type.sizes[dim] = assume().new_late_size({0, kLargestSize});
      node.binds.push_back(type.sizes[dim].as_atom()->id);
    }
    type.offset = 0;
    type.strides =
        node.binds.size() > bound ? contiguous_strides(type.sizes) : branches[0]->outputs[k].strides;
    for (const Subgraph& branch : branches) {
      Output& output = branch->outputs[k];
      output.strides =
          node.binds.size() > bound ? contiguous_strides(output.value->type.sizes) : type.strides;
    }
  }
  return append_control_flow(std::move(node), std::move(types));
}

std::vector<at::Tensor> Trace::while_loop(const Body& goes_on, const Body& body,
                                          const std::vector<at::Tensor>& operands, size_t carried) {
  Attributes values;
  std::vector<TensorType> inputs;
  for (const at::Tensor& operand : operands) {
    Value* value = value_of(operand);
    if (values.size() < carried) value = memory_.emit("aten::clone", {value, {}}, value->type.device);
    values.emplace_back(value);
    inputs.push_back(value->type);
  }
  const Subgraph condition = trace_subgraph(inputs, goes_on);
  const Subgraph step = trace_subgraph(inputs, body);
  inputs.resize(carried);
  require(step->outputs.size() == carried, "the body does not return what the loop carries");
  for (size_t k = 0; k < carried; ++k) {
    const TensorType& next = step->outputs[k].value->type;
    require(next.dtype == inputs[k].dtype && next.device == inputs[k].device &&
                assume().same(next.sizes, inputs[k].sizes),
            "the body changes the type of what the loop carries");
    step->outputs[k].strides = inputs[k].strides;
  }
  return append_control_flow({.op = std::string(kLoopOp), .args = {condition, step, values}},
                             std::move(inputs));
}

}  // namespace firesteel

#include "ir/ops/op_table.h"
#include "ir/text.h"
#include "passes/passes.h"

namespace firesteel {
namespace {

void verify_results(const Node& node, const Tensors& results) {
  ensure(results.size() == node.results.size(), "it has ", results.size(), " results, not ",
         node.results.size());
  for (size_t k = 0; k < results.size(); ++k) {
    const TensorType& declared = node.results[k]->type;
    ensure(can_stand_for(results[k].value->type, declared), "its result is ", results[k].value->type,
           ", not ", declared);
  }
}

Tensors decompose_node(Call& call, FunctionRef<Value*(Value*)> lowered) {
  const Node& node = call.node();
  const OpDef* definition = op_table().find(node.op);
  if (definition != nullptr && node.fallback_reason.empty()) {
    Tensors results = definition->decompose(call);
    verify_results(node, results);
    for (size_t k = 0; k < results.size(); ++k) results[k] = expand(results[k], node.results[k]->type.sizes);
    return results;
  }
  if (node.primitive == Primitive::None) return call.by_library();
  Node kept = node;
  kept.replace_operands(lowered);

  Tensors results;
  for (Value* result : call.graph().append(std::move(kept), types_of(node.results))->results)
    results.push_back(call.wrap(result));
  return results;
}

}  // namespace

// Rules read the strides that their operands have in eager, so nodes keep their traced operands
// here, and the rewriter, which replaces them, is not used.
void decompose(Graph& graph, PassContext& context) {
  const Assumptions::Scope facts(context.assume, graph.late);
  std::vector<Value*> replacements(graph.value_count());
  const auto lowered = [&](Value* value) {
    return replacements[value->id] ? replacements[value->id] : value;
  };
  Uses uses{count_uses(graph), std::vector<std::vector<const Node*>>(graph.value_count())};
  for (const auto& node : graph.nodes) {
    for (const Value* operand : node->operands()) uses.readers[operand->id].push_back(node.get());
  }
  const std::vector<std::unique_ptr<Node>> traced = std::exchange(graph.nodes, {});
  for (const auto& node : traced) {
    for (const Attribute& arg : node->args) {
      if (arg.is<Subgraph>()) decompose(*arg.as<Subgraph>(), context);
    }
    if (node->primitive == Primitive::None && node->fallback_reason.empty() && !op_table().find(node->op) &&
        !node->op.starts_with("flow::") && !is_collective(node->op))
      node->fallback_reason = "it has no lowering";

    Call call(Builder(graph, context.assume, {node->origin.source, node->op, node->origin.is_backward},
                      node->device()),
              *node, context.capabilities, lowered, &uses);
    context.assume.place = [&] { return describe(*node); };
    try {
      const Tensors results = decompose_node(call, lowered);
      for (size_t k = 0; k < results.size(); ++k) replacements[node->results[k]->id] = results[k].value;
    } catch (const std::exception& error) {
      fail(describe(*node), ": ", error.what());
    }
  }
  context.assume.place = nullptr;
  for (Output& output : graph.outputs) output.value = lowered(output.value);
}

}  // namespace firesteel

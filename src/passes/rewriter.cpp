#include "passes/rewriter.h"

namespace firesteel {

void rewrite(Graph& graph, PassContext& context, Visitor visit) {
  const Assumptions::Scope facts(context.assume, graph.late);
  std::vector<Value*> replacements(graph.value_count());
  const auto current = [&](Value* value) {
    return replacements[value->id] ? replacements[value->id] : value;
  };
  for (std::unique_ptr<Node>& node : std::exchange(graph.nodes, {})) {
    node->replace_operands(current);
    for (const Attribute& arg : node->args) {
      if (arg.is<Subgraph>()) rewrite(*arg.as<Subgraph>(), context, visit);
    }
    Builder builder(graph, context.assume, node->origin, node->device());
    const std::vector<Value*> values = visit(*node, builder);
    for (size_t k = 0; k < values.size(); ++k) replacements[node->results[k]->id] = values[k];
    if (values.empty()) graph.nodes.push_back(std::move(node));
  }
  for (Output& output : graph.outputs) output.value = current(output.value);
}

}  // namespace firesteel

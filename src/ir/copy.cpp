#include "ir/copy.h"

namespace firesteel {

GraphCopier::GraphCopier(const Graph& source) : images_(source.value_count()) {
  graph.symbols = source.symbols;
  graph.late = source.late;
  graph.inherited_rules = source.inherited_rules;
  graph.default_float = source.default_float;
}

Node* GraphCopier::copy(const Node& node) {
  Node copied = node;
  copied.replace_operands([&](Value* operand) { return image_of(operand); });
  for (Attribute& arg : copied.args) {
    if (arg.is<Subgraph>()) arg = std::make_shared<Graph>(copy_of(*arg.as<Subgraph>()));
  }
  Node* added = graph.append(std::move(copied), types_of(node.results));
  for (size_t k = 0; k < node.results.size(); ++k) {
    if (!has(node.results[k])) set_image(node.results[k], added->results[k]);
  }
  return added;
}

void GraphCopier::copy(const Output& output) {
  Output& copied = graph.outputs.emplace_back(output);
  copied.value = image_of(output.value);
  if (output.into_input != nullptr) copied.into_input = image_of(output.into_input);
}

Graph copy_of(const Graph& source) {
  GraphCopier copier(source);
  for (const Value* input : source.inputs) copier.add_input(input);
  for (const auto& node : source.nodes) copier.copy(*node);
  for (const Output& output : source.outputs) copier.copy(output);
  return std::move(copier.graph);
}

}  // namespace firesteel

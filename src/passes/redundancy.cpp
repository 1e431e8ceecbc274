// Removes work that nothing needs, or that is done twice.
#include <algorithm>
#include <unordered_set>

#include "passes/rewriter.h"
#include "support/numbers.h"

namespace firesteel {
namespace {

struct HashNode {
  size_t operator()(const Node* node) const {
    size_t seed = std::hash<std::string>()(node->op);
    for (const Attribute& arg : node->args) seed = hash_combine(seed, arg.hash());
    for (const Expr& size : node->result()->type.sizes) seed = hash_combine(seed, size.hash());
    return seed;
  }
};

struct SameComputation {
  bool operator()(const Node* a, const Node* b) const {
    // What the backward computes for itself must not become something to save.
    return a->origin.is_backward == b->origin.is_backward && a->origin.checkpoint == b->origin.checkpoint &&
           a->op == b->op && a->args == b->args &&
           std::ranges::equal(a->results, b->results, {}, &Value::type, &Value::type);
  }
};

void for_each_graph(Graph& graph, FunctionRef<void(Graph&)> visit) {
  for (const auto& node : graph.nodes) {
    for (const Attribute& arg : node->args) {
      if (arg.is<Subgraph>()) for_each_graph(*arg.as<Subgraph>(), visit);
    }
  }
  visit(graph);
}

}  // namespace

void remove_dead_code(Graph& graph, PassContext& /*context*/) {
  for_each_graph(graph, [](Graph& scope) {
    std::vector<bool> used(scope.value_count());
    for (const Output& output : scope.outputs) used[output.value->id] = true;
    for (size_t k = scope.nodes.size(); k-- > 0;) {
      std::unique_ptr<Node>& node = scope.nodes[k];
      if (node->ordered ||
          std::ranges::any_of(node->results, [&](const Value* result) { return used[result->id]; })) {
        for (const Value* operand : node->operands()) used[operand->id] = true;
      } else {
        node.reset();
      }
    }
    std::erase(scope.nodes, nullptr);
  });
}

void merge_common_subexpressions(Graph& graph, PassContext& context) {
  std::unordered_map<const Graph*, std::unordered_set<const Node*, HashNode, SameComputation>> seen;
  rewrite(graph, context, [&](Node& node, Builder& builder) {
    // Each Empty is about to be filled in its own way, and sharing one would force a copy.
    if (node.ordered || node.results.empty() || node.primitive == Primitive::Empty)
      return std::vector<Value*>();
    const auto [first, is_new] = seen[&builder.graph()].insert(&node);
    return is_new ? std::vector<Value*>() : (*first)->results;
  });
}

}  // namespace firesteel

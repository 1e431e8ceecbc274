#include <algorithm>

#include "ir/ops/op_table.h"
#include "passes/editor.h"
#include "passes/passes.h"

namespace firesteel {
namespace {

/// The position of the left factor, which follows the bias if there is one.
size_t left_of(const Node& product) { return product.op == "aten::addmm" ? 1 : 0; }
Value* weight_of(const Node& product) { return product.operand(left_of(product) + 1); }

bool can_merge(const Node& product) {
  const bool has_plain_bias =
      left_of(product) == 0 || (product.operand(0)->type.sizes == Sizes{weight_of(product)->type.sizes[1]} &&
                                product.args[3] == Attribute(1) && product.args[4] == Attribute(1));
  return product.fallback_reason.empty() && has_plain_bias && !weight_of(product)->type.numel().is_late();
}

/// The weights are joined on every call, since they may change. That costs less than a second call
/// only if they are small. Products of few rows are fused in other ways.
bool pays(const Node& product) {
  constexpr int64_t kSmallWeights = int64_t{1} << 14;
  constexpr int64_t kFewRows = 16;
  return weight_of(product)->type.numel().hint() <= kSmallWeights &&
         product.result()->type.sizes[0].hint() > kFewRows;
}

/// Takes the operands of each product in turn.
Graph merged(const Match& match, Assumptions& assume) {
  Graph graph;
  Builder builder(graph, assume, {}, match.outputs[0]->type.device);
  for (const Value* input : match.inputs) graph.add_input(input->type);
  const size_t left = left_of(*match.nodes[0]);
  const bool by_columns = weight_of(*match.nodes[0])->type.strides[0] == 1;
  const auto turned = [&](Value* x) { return by_columns ? append_op(builder, "aten::t", {x}) : x; };
  Attributes biases;
  Attributes weights;
  for (size_t first = 0; first < graph.inputs.size(); first += left + 2) {
    biases.emplace_back(graph.inputs[first]);
    weights.emplace_back(turned(graph.inputs[first + left + 1]));
  }
  Attributes args{graph.inputs[left], turned(append_op(builder, "aten::cat", {weights, by_columns ? 0 : 1}))};
  if (left > 0) args = {append_op(builder, "aten::cat", {biases, 0}), args[0], args[1], 1, 1};
  Value* whole = append_op(builder, match.nodes[0]->op, std::move(args));
  Expr start = 0;
  for (const Value* output : match.outputs) {
    const Expr end = start + output->type.sizes[1];
    graph.outputs.push_back(
        {append_op(builder, "aten::slice.Tensor", {whole, 1, std::exchange(start, end), end, 1})});
  }
  return graph;
}

}  // namespace

int64_t merge_matmuls(Graph& graph, PassContext& context) {
  constexpr size_t kMostProducts = 16;
  const auto suits = [&](const Node* node) {
    return (node->op == "aten::mm" || node->op == "aten::addmm") && can_merge(*node) &&
           (context.was_asked_for || pays(*node));
  };
  std::vector<Node*> products;
  for (const auto& node : graph.nodes) {
    if (suits(node.get())) products.push_back(node.get());
  }
  if (products.size() < 2) return 0;
  const Assumptions::Scope facts(context.assume, graph.late);
  Editor editor(graph, context.assume);
  int64_t count = 0;
  for (const Node* first : products) {
    if (!editor.is_alive(first)) continue;
    const Value* shared = first->operand(left_of(*first));
    Match match;
    for (Node* user : editor.users_of(shared)) {
      if (user == nullptr || !editor.is_alive(user) || user->op != first->op || !suits(user) ||
          user->operand(left_of(*user)) != shared || user->origin.checkpoint != first->origin.checkpoint ||
          std::ranges::count(products, user) == 0 || std::ranges::count(match.nodes, user) != 0)
        continue;
      Match larger = match;
      std::ranges::copy(user->operands(), std::back_inserter(larger.inputs));
      larger.outputs.push_back(user->result());
      larger.nodes.push_back(user);
      if (match.nodes.size() < kMostProducts && !editor.obstacle(larger)) match = std::move(larger);
    }
    if (match.nodes.size() < 2) continue;
    editor.replace(match, merged(match, context.assume));
    ++count;
  }
  editor.finish();
  return count;
}

}  // namespace firesteel

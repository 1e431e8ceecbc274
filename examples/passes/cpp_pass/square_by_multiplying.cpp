// Turns x ** 2 into x * x.
#include "passes/plugin.h"

using namespace firesteel;

int64_t square_by_multiplying(Graph& graph, PassContext& context) {
  int64_t count = 0;
  rewrite(graph, context, [&](Node& node, Builder& builder) -> std::vector<Value*> {
    if (node.op != "aten::pow.Tensor_Scalar" || node.args[1] != Attribute(2)) return {};
    ++count;
    return {append_op(builder, "aten::mul.Tensor", {node.operand(0), node.operand(0)})};
  });
  return count;
}

FIRESTEEL_PASS(square_by_multiplying);

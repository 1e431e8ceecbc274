#include "ir/accessors.h"
#include "passes/passes.h"
#include "passes/rewriter.h"

namespace firesteel {

void merge_gradient_sums(Graph& graph, PassContext& context) {
  const std::vector<int> uses = count_uses(graph);
  const auto only_use_of = [&](const Value* value, Primitive primitive) {
    return value->id < std::ssize(uses) && uses[value->id] == 1 ? made_by(value, primitive) : nullptr;
  };
  const auto sum_onto_zeros = [&](const Value* value) -> const Node* {
    // Between the two there may be a rounding to half precision and back, which need not stay.
    while (only_use_of(value, Primitive::Map) && scalar_op_of(*value->producer) == ScalarOp::Cast)
      value = value->producer->operand(1);
    const Node* scatter = only_use_of(value, Primitive::Scatter);
    return scatter && combiner_of(*scatter) == Combiner::Sum &&
                   constant_of(scatter->operand(1)) == Number(0.0)
               ? scatter
               : nullptr;
  };
  rewrite(graph, context, [&](Node& node, Builder& builder) -> std::vector<Value*> {
    if (&builder.graph() != &graph || !node.origin.is_backward || node.primitive != Primitive::Map ||
        scalar_op_of(node) != ScalarOp::Add)
      return {};
    for (const int side : {1, 2}) {
      const Node* scatter = sum_onto_zeros(node.operand(side));
      if (scatter == nullptr || scatter->result()->type.dtype != node.result()->type.dtype) continue;
      Attributes args = scatter->args;
      args[1] = node.operand(3 - side);
      return {builder.emit(Primitive::Scatter, std::move(args), scatter->result()->type).value};
    }
    return {};
  });
}

}  // namespace firesteel

#include "passes/passes.h"
#include "passes/rewriter.h"

namespace firesteel {
namespace {

bool is_reshape(const Node& node) { return node.op == "aten::view" || node.op == "aten::_unsafe_view"; }

/// cuBLASLt's GELU is the tanh form. PyTorch's CPU kernel, under the same flag, has the exact one.
bool has_epilogue(const Node& activation) {
  if (activation.op != "aten::gelu") return activation.op == "aten::relu";
  return activation.args[1] ==
         Attribute(std::string(activation.result()->type.device == "cpu" ? "none" : "tanh"));
}

}  // namespace

void fuse_activations(Graph& graph, PassContext& context) {
  const std::vector<int> uses = count_uses(graph);
  const auto used_once = [&](const Value* value) {
    return value->id < std::ssize(uses) && uses[value->id] == 1;
  };
  rewrite(graph, context, [&](Node& node, Builder& builder) -> std::vector<Value*> {
    if (&builder.graph() != &graph || !has_epilogue(node) || !node.fallback_reason.empty() ||
        context.capabilities.target_for(builder.device()) != Target::Cuda)
      return {};
    const Value* source = node.operand(0);
    if (source->producer && is_reshape(*source->producer) && used_once(source))
      source = source->producer->operand(0);
    Node* product = source->producer;
    if (product == nullptr || product->op != "aten::addmm" || !used_once(source) ||
        !product->fallback_reason.empty() || !is_float(source->type.dtype))
      return {};
    product->op = "aten::_addmm_activation";
    product->args.emplace_back(node.op == "aten::gelu");
    return {node.operand(0)};
  });
}

}  // namespace firesteel

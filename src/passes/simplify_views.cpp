#include "passes/rewriter.h"

namespace firesteel {
namespace {

/// Reads through the source, if that is a view. Views were joined earlier, so one step is enough.
void look_through_view(Attribute& source, Attribute& index) {
  const Node* view = as_view(source.as<Value*>());
  if (view == nullptr) return;
  index = with_indices(view->args[1].sizes(), index.sizes());
  source = view->args[0];
}

bool is_identity(const Sizes& index, const Sizes& from, const Sizes& to) {
  return from == to && index == indices_over(to);
}

}  // namespace

void simplify_views(Graph& graph, PassContext& context) {
  rewrite(graph, context, [](Node& node, Builder&) -> std::vector<Value*> {
    if (node.primitive == Primitive::Piecewise) {
      for (Attribute& piece : node.args)
        look_through_view(std::get<Attributes>(piece)[0], std::get<Attributes>(piece)[1]);
    }
    if (node.primitive == Primitive::Reindex) {
      look_through_view(node.args[0], node.args[1]);
      if (as_view(node.result()) &&
          is_identity(node.args[1].sizes(), node.operand(0)->type.sizes, node.result()->type.sizes)) {
        return {node.operand(0)};
      }
    }
    if (node.primitive == Primitive::Scatter && combiner_of(node) == Combiner::Replace) {
      const Access target = access_of(node);
      if (target.index_tensors.empty() &&
          is_identity(target.index, target.source->type.sizes, node.operand(2)->type.sizes)) {
        return {node.operand(2)};
      }
    }
    return {};
  });
}

}  // namespace firesteel

#include "ir/specialize.h"

#include <algorithm>

#include "ir/copy.h"

namespace firesteel {
namespace {

class Specializer {
 public:
  explicit Specializer(const FixedSizes& sizes) : sizes_(sizes) {}

  void change(Graph& graph) const {
    for (Value* input : graph.inputs) change(input->type);
    for (const auto& node : graph.nodes) {
      change(node->args);
      for (Value* result : node->results) change(result->type);
    }
    for (Output& output : graph.outputs) change(output.strides);
    for (SizeRule& rule : graph.late.rules) change(rule.expr);
    for (auto& [symbol, refinement] : graph.late.refinements) change(refinement);
    change(graph.late.non_negative);
  }

 private:
  void change(Expr& expr) const { expr = specialized(expr, sizes_); }

  void change(Layout& layout) const {
    change(layout.sizes);
    change(layout.strides);
    change(layout.offset);
  }

  void change(Attribute& attribute) const {
    if (auto* expr = std::get_if<Expr>(&attribute)) change(*expr);
    if (auto* list = std::get_if<Attributes>(&attribute)) change(*list);
    if (attribute.is<Subgraph>()) change(*attribute.as<Subgraph>());
  }

  template <class T>
  void change(std::vector<T>& items) const {
    for (T& item : items) change(item);
  }

  const FixedSizes& sizes_;
};

}  // namespace

Expr specialized(const Expr& expr, const FixedSizes& sizes) {
  if (expr.is_constant()) return expr;
  return expr.substitute([&](const Atom& atom) -> std::optional<Expr> {
    const auto found = std::ranges::find(sizes, atom.id, &FixedSizes::value_type::first);
    if (atom.kind != AtomKind::Size || found == sizes.end()) return std::nullopt;
    return found->second;
  });
}

Graph specialized(const Graph& graph, const FixedSizes& sizes) {
  Graph copy = copy_of(graph);
  Specializer(sizes).change(copy);
  return copy;
}

}  // namespace firesteel

#include "passes/freeze.h"

#include <algorithm>

#include "ir/accessors.h"
#include "ir/copy.h"
#include "passes/passes.h"

namespace firesteel {
namespace {

int64_t bytes_of(const Value* value) { return value->type.numel().hint() * byte_size(value->type.dtype); }

bool has_fixed_type(const Value* value) {
  return std::ranges::all_of(value->type.sizes, &Expr::is_constant) &&
         std::ranges::all_of(value->type.strides, &Expr::is_constant);
}

bool uses_sizes(const Attribute& arg) {
  if (arg.is<Attributes>()) return std::ranges::any_of(arg.as<Attributes>(), uses_sizes);
  return arg.is<Expr>() && arg.as<Expr>().uses(AtomKind::Size);
}

/// Whether it may be a weight's own memory, of which a copy would be a waste.
bool may_be_in_place(const Value* value) {
  const Node* node = made_by(value, Primitive::Restride);
  if (node == nullptr) return value->producer == nullptr || as_view(value);
  const Value* source = node->operand(0);
  return source->producer == nullptr ? source->type.strides == value->type.strides : may_be_in_place(source);
}

class Freezer {
 public:
  Freezer(const Graph& graph, std::span<const int> frozen) : weight_bytes_(graph.value_count(), kChanges) {
    for (const int input : frozen) {
      if (has_fixed_type(graph.inputs[input]))
        weight_bytes_[graph.inputs[input]->id] = bytes_of(graph.inputs[input]);
    }
    for (const auto& node : graph.nodes) {
      const std::vector<Value*> operands = node->operands();
      if (node->primitive == Primitive::None || !has_fixed_type(node->result()) ||
          std::ranges::any_of(node->args, uses_sizes) ||
          !std::ranges::all_of(operands, [&](const Value* operand) { return is_frozen(operand); }))
        continue;
      int64_t bytes = 0;
      for (const Value* operand : operands)
        bytes = node->primitive == Primitive::Piecewise
                    ? std::min(bytes + weight_bytes_[operand->id], kLargestSize)
                    : std::max(bytes, weight_bytes_[operand->id]);
      weight_bytes_[node->result()->id] = bytes;
    }
  }

  bool is_frozen(const Value* value) const { return weight_bytes_[value->id] != kChanges; }

  /// A value larger than its weights, as a dequantised one is, takes longer to read than to compute.
  bool is_worth_keeping(const Value* value) const {
    constexpr int64_t kLittle = 1 << 16;
    const int64_t weights = weight_bytes_[value->id];
    return weights > 0 && !may_be_in_place(value) &&
           bytes_of(value) <= weights + std::max(weights / 8, kLittle);
  }

 private:
  static constexpr int64_t kChanges = -1;
  std::vector<int64_t> weight_bytes_;  // for each value: of the weights that it comes from
};

}  // namespace

Graph split_frozen(Graph& graph, std::span<const int> frozen) {
  const Freezer freezer(graph, frozen);
  GraphCopier once(graph);
  once.graph.late = {};
  for (const Value* input : graph.inputs) once.add_input(input);
  for (const auto& node : graph.nodes) {
    if (!node->results.empty() && freezer.is_frozen(node->result())) once.copy(*node);
  }

  std::vector<Value*> kept(graph.value_count());
  std::vector<bool> is_used(graph.value_count());
  const auto use = [&](Value* value) {
    if (!freezer.is_worth_keeping(value)) {
      is_used[value->id] = true;
      return value;
    }
    if (kept[value->id] == nullptr) {
      kept[value->id] = graph.add_input(value->type);
      once.graph.outputs.push_back({.value = once.image_of(value), .has_any_layout = true});
    }
    return kept[value->id];
  };
  for (Output& output : graph.outputs) output.value = use(output.value);
  for (size_t k = graph.nodes.size(); k-- > 0;) {
    Node& node = *graph.nodes[k];
    if (node.results.empty() || !freezer.is_frozen(node.result()) || is_used[node.result()->id])
      node.replace_operands(use);
  }
  Assumptions assume;
  PassContext context{assume, {}};
  for (Graph* each : {&graph, &once.graph}) remove_dead_code(*each, context);
  return std::move(once.graph);
}

}  // namespace firesteel

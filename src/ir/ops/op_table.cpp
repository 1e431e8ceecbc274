#include "ir/ops/op_table.h"
#include <algorithm>
#include "ir/text.h"

namespace firesteel {

namespace strides {

Sizes contiguous(Call& /*call*/, const Sizes& sizes) { return contiguous_strides(sizes); }

Sizes elementwise(Call& call, const Sizes& sizes) {
  std::vector<Layout> operands;
  for (const Value* operand : call.node().operands()) {
    if (!operand->type.is_number) operands.push_back(operand->type);
  }
  if (call.node().op.starts_with("aten::rsub")) std::ranges::reverse(operands);
  return operands.empty() ? contiguous_strides(sizes) : elementwise_strides(sizes, operands, call.assume());
}

Sizes preserved(Call& call, const Sizes& /*sizes*/) { return preserved_strides(call.type(0), call.assume()); }

Sizes suggested(Call& call, const Sizes& sizes) { return suggested_by(0)(call, sizes); }

StrideRule suggested_by(int position) {
  return [position](Call& call, const Sizes& sizes) {
    if (std::ssize(sizes) != call.type(position).rank()) return contiguous_strides(sizes);
    return strides_for(sizes, suggested_format(call.type(position), call.assume()));
  };
}

StrideRule by_format(int position) {
  return [position](Call& call, const Sizes& sizes) {
    const MemoryFormat format = call.format_or(position, MemoryFormat::Preserve);
    return format == MemoryFormat::Preserve ? preserved(call, sizes) : strides_for(sizes, format);
  };
}

}  // namespace strides

std::vector<ViewIndex> view_indices(const Sizes& sizes, FunctionRef<std::vector<Layout>(Layout)> rule) {
  // With a symbol for each stride, the factor of that symbol in an address is the index.
  Sizes strides;
  for (size_t dim = 0; dim < sizes.size(); ++dim) strides.push_back(Expr::data(static_cast<int>(dim), 2));
  std::vector<ViewIndex> results;
  for (const Layout& view : rule({sizes, strides, 0})) {
    const Expr address = view.address(indices_over(view.sizes));
    Sizes index;
    for (const Expr& stride : strides) index.push_back(address.slope(stride).value_or(0));
    results.push_back({view.sizes, std::move(index)});
  }
  return results;
}

void OpTable::add(Names names, const OpDef& definition) {
  for (const std::string_view name : names) {
    const bool is_aten = name.find("::") == std::string_view::npos;
    ensure(ops_.emplace(concat(is_aten ? "aten::" : "", name), definition).second, name, " is defined twice");
  }
}

void OpTable::define(Names names, Decomposition decompose, StrideRule strides) {
  add(names, {.decompose = std::move(decompose), .strides = std::move(strides)});
}

void OpTable::define_view(Names names, ViewRule rule, Decomposition decompose) {
  if (!decompose) {
    decompose = [rule](Call& call) {
      const Tensor self = call.tensor(0);
      Tensors results;
      for (const ViewIndex& view :
           view_indices(self.sizes(), [&](Layout x) { return rule(call, std::move(x)); })) {
        results.push_back(reindex(self, view.sizes, view.index));
      }
      return results;
    };
  }
  add(names, {.decompose = std::move(decompose), .view = std::move(rule)});
}

void OpTable::define_library(Names names, Decomposition decompose) {
  add(names, {.decompose = std::move(decompose), .is_library = true});
}

void OpTable::define_sized(std::string_view name, TypeRule types) {
  add({name}, {.decompose = &Call::by_library, .is_library = true, .types = std::move(types)});
}

void OpTable::define_random(Names names, Decomposition decompose, StrideRule strides) {
  add(names, {.decompose = std::move(decompose), .strides = std::move(strides), .is_random = true});
}

const OpDef* OpTable::find(const std::string& op) const {
  const auto found = ops_.find(op);
  return found == ops_.end() ? nullptr : &found->second;
}

const OpTable& op_table() {
  static const OpTable kTable = [] {
    OpTable table;
    for (const auto define :
         {define_arithmetic, define_activations, define_views, define_creation, define_random,
          define_movement, define_indexing, define_data_dependent, define_reductions, define_normalization,
          define_pooling, define_resampling, define_matmul, define_convolution, define_attention,
          define_pointwise_gradients, define_normalization_gradients, define_movement_gradients}) {
      define(table);
    }
    return table;
  }();
  return kTable;
}

bool is_view(const Node& node) {
  const OpDef* definition = op_table().find(node.op);
  return definition != nullptr && definition->view;
}

void verify_types(const Graph& graph, Assumptions& assume) {
  for (const auto& node : graph.nodes) {
    const OpDef* definition = op_table().find(node->op);
    if (definition == nullptr || definition->is_library || !node->fallback_reason.empty()) continue;
    try {
      ensure(!node->results.empty(), "it has no result");
      const std::vector<TensorType> types =
          infer_types(*node, node->result()->type.device, graph.default_float, assume);
      ensure(std::ranges::equal(types, types_of(node->results), can_stand_for), "its result is ", types[0],
             ", not ", node->result()->type);
    } catch (const std::exception& error) {
      fail(describe(*node), ": ", error.what());
    }
  }
}

bool is_cheap(const Node& node, DType default_float, Assumptions& assume) {
  const OpDef* definition = op_table().find(node.op);
  if (definition == nullptr || definition->is_library || !node.fallback_reason.empty()) return false;
  if (definition->view) return true;
  Graph scratch;
  scratch.default_float = default_float;
  const auto as_input = [&](Value* operand) { return scratch.add_input(operand->type); };
  Call call(Builder(scratch, assume, {}, node.result()->type.device), node, {}, as_input);
  definition->decompose(call);
  return std::ranges::all_of(scratch.nodes, [](const auto& part) { return is_elementwise(part->primitive); });
}

Value* append_op(Builder& builder, std::string op, Attributes args) {
  Node node{.op = std::move(op), .args = std::move(args), .origin = builder.origin()};
  std::vector<TensorType> types =
      infer_types(node, builder.device(), builder.default_float(), builder.assume());
  return builder.graph().append(std::move(node), std::move(types))->result();
}

std::vector<TensorType> infer_types(const Node& node, const std::string& device, DType default_float,
                                    Assumptions& assume) {
  const OpDef* definition = op_table().find(node.op);
  require(definition != nullptr && (!definition->is_library || definition->types), "it has no lowering");
  Graph scratch;
  scratch.default_float = default_float;
  const auto as_input = [&](Value* operand) { return scratch.add_input(operand->type); };
  Call call(Builder(scratch, assume, {}, device), node, {}, as_input);
  if (definition->types) return definition->types(call);
  std::vector<TensorType> types;
  if (definition->view) {
    for (Layout& view : definition->view(call, call.type(0)))
      types.push_back({std::move(view), call.type(0).dtype, device});
    return types;
  }
  for (const Tensor& result : definition->decompose(call)) {
    types.push_back(call.type_for(result.dtype(), result.sizes(), definition->strides(call, result.sizes())));
  }
  return types;
}

}  // namespace firesteel

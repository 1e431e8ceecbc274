#include "ir/ops/adjoint.h"

#include <algorithm>
#include <map>

#include "ir/accessors.h"

namespace firesteel {
namespace {

/// For an access that only permutes and broadcasts: the gradient's dimensions that the source has, in its
/// order.
std::optional<Dims> kept_dims(const Access& access, const Sizes& sizes) {
  const Sizes indices = indices_over(sizes);
  Dims kept;
  for (size_t dim = 0; dim < access.index.size(); ++dim) {
    const Expr& extent = access.source->type.sizes[dim];
    if (extent == 1) continue;
    const int from = static_cast<int>(std::ranges::find(indices, access.index[dim]) - indices.begin());
    if (from == std::ssize(indices) || sizes[from] != extent || std::ranges::count(kept, from) != 0)
      return std::nullopt;
    kept.push_back(from);
  }
  return kept;
}

/// Adds each element of `gradient` to the place that the access took its value from.
Tensor gather_back(const Access& access, Tensor gradient) {
  Builder& builder = *gradient.builder;
  const Sizes& source = access.source->type.sizes;
  const Sizes indices = indices_over(gradient.sizes());
  if (access.index_tensors.empty() && access.conditions.empty()) {
    if (product(source) == gradient.numel() &&
        flatten(access.index, source) == flatten(indices, gradient.sizes()))
      return reshape(gradient, source);
    if (const std::optional<Dims> kept = kept_dims(access, gradient.sizes())) {
      Dims order = order_with_last(gradient.rank(), *kept);
      std::ranges::rotate(order, order.end() - std::ssize(*kept));
      const Dims all = all_dims(gradient.rank());
      return reshape(reduce(Combiner::Sum, permute(gradient, order),
                            Dims(all.begin() + std::ssize(*kept), all.end()), false),
                     source);
    }
  }
  for (const Expr& condition : access.conditions)
    gradient = where(builder.iota(condition, gradient.sizes()) >= 0, gradient, 0);
  // Places that may repeat go through index tensors, which is how a scatter knows of that.
  Tensors index_tensors;
  for (Value* tensor : access.index_tensors) index_tensors.push_back(builder.wrap(tensor));
  Sizes index = access.index;
  for (size_t dim = 0; dim < index.size(); ++dim) {
    if (index[dim].is_constant() || index[dim].uses(AtomKind::Data) ||
        std::ranges::count(indices, index[dim]) != 0)
      continue;
    index_tensors.push_back(builder.iota(min(max(index[dim], 0), source[dim] - 1), gradient.sizes()));
    index[dim] = Expr::data(static_cast<int>(index_tensors.size()) - 1, source[dim]);
  }
  return scatter(Combiner::Sum, builder.constant(0.0, gradient.dtype(), source), gradient, index,
                 index_tensors);
}

class Reverser {
 public:
  Reverser(Builder& builder, const Value* input) : builder_(builder), gradients_{{input, std::nullopt}} {}

  Tensor run(size_t first_node, const Value* input, const Value* result, Tensor seed) {
    const size_t end = builder_.graph().nodes.size();
    for (size_t k = first_node; k < end; ++k) {
      const Node& node = *builder_.graph().nodes[k];
      if (std::ranges::any_of(node.operands(), [&](const Value* operand) { return depends(operand); }))
        gradients_[node.result()];
    }
    add(result, seed);
    for (size_t k = end; k-- > first_node;) {
      const Node& node = *builder_.graph().nodes[k];
      if (const auto found = gradients_.find(node.result()); found != gradients_.end() && found->second)
        reverse(node, *found->second);
    }
    return gradients_[input].value_or(builder_.constant(0.0, seed.dtype(), input->type.sizes));
  }

 private:
  bool depends(const Value* value) const { return gradients_.contains(value); }

  void add(const Value* value, Tensor gradient) {
    if (!depends(value)) return;
    std::optional<Tensor>& total = gradients_[value];
    total = total ? *total + gradient : gradient;
  }

  void reverse(const Node& node, Tensor gradient) {
    if (node.primitive == Primitive::Reindex || node.primitive == Primitive::Piecewise) {
      const std::vector<Access> accesses =
          node.primitive == Primitive::Reindex ? std::vector{access_of(node)} : pieces_of(node);
      require(std::ranges::none_of(accesses.begin() + 1, accesses.end(),
                                   [&](const Access& later) { return depends(later.source); }),
              "its gradient is not lowered");
      return add(accesses[0].source, gather_back(accesses[0], gradient));
    }
    const std::vector<Value*> x = node.operands();
    if (node.primitive == Primitive::Reduce && combiner_of(node) == Combiner::Sum)
      return add(x[0], reindex(gradient, x[0]->type.sizes, indices_over(gradient.sizes())));
    require(node.primitive == Primitive::Map, "its gradient is not lowered");
    const ScalarOp op = scalar_op_of(node);
    if (op == ScalarOp::Add) {
      for (const Value* operand : x) add(operand, gradient);
      return;
    }
    require((op == ScalarOp::Mul || op == ScalarOp::Div) && !depends(x[1]), "its gradient is not lowered");
    add(x[0], map(op, {gradient, builder_.wrap(x[1])}));
  }

  Builder& builder_;
  std::map<const Value*, std::optional<Tensor>> gradients_;  // of the values that depend on the input
};

}  // namespace

Tensor adjoint(Call& call, const std::string& op, const Sizes& sizes, Attributes others) {
  const Tensor seed = call.floats(0);
  const Tensor input = call.emit(Primitive::Empty, {}, seed.dtype(), sizes);
  others.insert(others.begin(), input.value);
  const Node forward{.op = "aten::" + op, .args = std::move(others)};
  const size_t first_node = call.graph().nodes.size();
  const auto same = [](Value* value) { return value; };
  Call inner(call, forward, call.capabilities(), same);
  const Value* result = op_table().find(forward.op)->decompose(inner)[0].value;
  require(call.assume().same(result->type.sizes, seed.sizes()),
          "the gradient has other sizes than the result");
  return cast(
      Reverser(call, input.value).run(first_node, input.value, result, expand(seed, result->type.sizes)),
      call.type(0).dtype);
}

}  // namespace firesteel

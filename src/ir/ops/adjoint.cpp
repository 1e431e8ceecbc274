#include "ir/ops/adjoint.h"

#include <algorithm>
#include <map>

#include "ir/accessors.h"
#include "ir/ops/statistics.h"

namespace firesteel {
namespace {

/// Finds, for each element of an access's source, the few elements of the gradient that came from it.
class Inverter {
 public:
  Inverter(const Sizes& source, const Sizes& sizes)
      : indices_(indices_over(sizes)), index_(sizes.size()), sizes_(source), source_rank_(source.size()) {}

  std::optional<Tensor> sum_for(const Access& access, Tensor gradient) {
    for (size_t dim = 0; dim < source_rank_; ++dim) {
      if (!invert(access.index[dim], static_cast<int>(dim))) return std::nullopt;
    }
    Sizes index;
    for (size_t dim = 0; dim < index_.size(); ++dim) {
      if (!index_[dim]) index_[dim] = new_fold(gradient.size(static_cast<int>(dim)));
      index.push_back(*index_[dim]);
      inside_.insert(inside_.end(), {index.back(), gradient.size(static_cast<int>(dim)) - 1 - index.back()});
    }
    for (const Expr& condition : access.conditions) inside_.push_back(condition.with_indices(index));
    const Tensor zero = gradient.builder->constant(0.0, gradient.dtype());
    const Tensor terms = piecewise(sizes_, {{gradient, index, inside_}, {zero, {}, {}}});
    const int folds = static_cast<int>(sizes_.size() - source_rank_);
    if (folds == 0) return terms;
    return reduce(Combiner::Sum, terms, last_dims(terms.rank(), folds), false);
  }

 private:
  Expr new_fold(const Expr& extent) {
    if (extent == 1) return 0;
    sizes_.push_back(extent);
    return Expr::index(static_cast<int>(sizes_.size()) - 1, extent);
  }

  /// Solves for the gradient's indices, where `expr` is `floordiv(i, times)` or a window's `i * stride + tap
  /// + c`.
  bool invert(const Expr& expr, int source_dim) {
    const Expr extent = sizes_[source_dim];
    const Expr at = Expr::index(source_dim, extent);
    Dims used;
    for (int dim = 0; dim < std::ssize(indices_); ++dim) {
      if (expr.uses(indices_[dim])) used.push_back(dim);
    }
    if (used.empty()) return extent == 1;
    if (used.size() > 2 || std::ranges::any_of(used, [&](int dim) { return index_[dim].has_value(); }))
      return false;
    const Expr& outer = indices_[used.front()];
    const Expr times = divide_exactly(outer.as_atom()->left, extent).value_or(1);
    if (used.size() == 1 && times != 1 && expr == floordiv(outer, times)) {
      index_[used.front()] = at * times + new_fold(times);
      return true;
    }
    const Expr stride = expr.slope(outer).value_or(0);
    const Expr tap = used.size() == 2 ? indices_[used.back()] : 0;
    const Expr start = expr - outer * stride - tap;
    if (!stride.is_constant() || stride.constant() < 1 || start.uses(AtomKind::Index)) return false;
    const Expr window =
        floordiv(at - start, stride) - new_fold(ceildiv(used.size() == 2 ? tap.as_atom()->left : 1, stride));
    index_[used.front()] = window;
    const Expr rest = at - start - window * stride;
    if (used.size() == 2) {
      index_[used.back()] = rest;
    } else {
      inside_.push_back(-rest);
    }
    return true;
  }

  Sizes indices_;                           // of the gradient
  std::vector<std::optional<Expr>> index_;  // into the gradient
  Sizes sizes_;                             // of the source, and then of what is summed over
  size_t source_rank_;
  Sizes inside_;
};

/// Adds each element of `gradient` to the place that the access took its value from.
Tensor gather_back(const Access& access, Tensor gradient) {
  Builder& builder = *gradient.builder;
  const Sizes& source = access.source->type.sizes;
  const Sizes indices = indices_over(gradient.sizes());
  if (access.index_tensors.empty()) {
    if (access.conditions.empty() && product(source) == gradient.numel() &&
        flatten(access.index, source) == flatten(indices, gradient.sizes()))
      return reshape(gradient, source);
    if (const std::optional<Tensor> sums = Inverter(source, gradient.sizes()).sum_for(access, gradient))
      return *sums;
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
  Node forward{.op = "aten::" + op, .args = {input.value}};
  std::ranges::move(others, std::back_inserter(forward.args));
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

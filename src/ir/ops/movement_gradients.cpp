// The backward ops of views, look-ups, padding, pooling and resampling.
#include "ir/ops/adjoint.h"
#include "ir/ops/creation.h"
#include "ir/ops/indexing.h"
#include "ir/ops/statistics.h"

namespace firesteel {
namespace {

Attributes arguments_from(const Call& call, size_t first) {
  return {call.node().args.begin() + first, call.node().args.end()};
}

/// The gradient where the view was, and zeros around it. The arguments are (gradient, sizes, the view's
/// own...).
Tensor view_gradient(Call& call, const std::string& scatter_op) {
  const Tensor gradient = call.tensor(0);
  Attributes args = arguments_from(call, 2);
  args.insert(args.begin(),
              {call.constant(0.0, gradient.dtype(), checked_sizes(call, 1)).value, gradient.value});
  const Node node{.op = scatter_op, .args = std::move(args)};
  const auto same = [](Value* value) { return value; };
  Call inner(call, node, call.capabilities(), same);
  return call.wrap(op_table().find(scatter_op)->decompose(inner)[0].value);
}

/// The usual slice has a step of one. Its gradient is a padding, which fuses.
Tensor slice_gradient(Call& call) {
  const Tensor gradient = call.tensor(0);
  const Sizes sizes = checked_sizes(call, 1);
  const int dim = call.dim(2, gradient.rank());
  const Expr start = call.integer(3);
  if (call.integer(5) != 1 || !provably_non_negative(start) || !provably_non_negative(sizes[dim] - start))
    return view_gradient(call, "aten::slice_scatter");
  Sizes index = indices_over(sizes);
  index[dim] += -start;
  return piecewise(sizes, {{gradient, index, {index[dim], gradient.size(dim) - 1 - index[dim]}},
                           {call.constant(0.0, gradient.dtype()), {}, {}}});
}

/// Summed wide, so that a frequent token loses nothing to rounding.
Tensor embedding_gradient(Call& call) {
  const Tensor gradient = call.floats(0);
  const Expr rows = call.integer(2);
  Sizes sizes = call.type(1).sizes;
  sizes.push_back(1);
  const Tensor tokens = reshape(checked_index(call.tensor(1), rows, {false, "IndexError"}), sizes);
  Tensor terms = where(eq(tokens, call.iota(call.integer(3))), 0, gradient);
  const Expr row = Expr::data(0, rows);
  if (call.flag(4)) {
    const Tensor counts = scatter(Combiner::Sum, call.constant(0.0, terms.dtype(), {rows}),
                                  call.constant(1.0, terms.dtype(), sizes), {row}, {tokens});
    terms = terms / reindex(counts, sizes, {row}, {tokens});
  }
  const Tensor zeros = call.constant(0.0, terms.dtype(), {rows, gradient.size(-1)});
  return cast(scatter(Combiner::Sum, zeros, terms, {row, Expr::index(gradient.rank() - 1, gradient.size(-1))},
                      {tokens}),
              call.type(0).dtype);
}

/// The last argument holds, for each result, the position of the largest element in its plane.
Tensor max_pool_gradient(Call& call, int count) {
  const Tensor gradient = call.floats(0);
  Sizes sizes = call.type(1).sizes;
  const Expr plane = product(std::span(sizes).last(count));
  Sizes index = indices_over(gradient.sizes());
  for (Sizes* each : {&sizes, &index}) each->resize(each->size() - count);
  sizes.push_back(plane);
  index.push_back(Expr::data(0, plane));
  const Tensor positions = checked_index(call.tensor(call.node().args.back()), plane, {false, "IndexError"});
  // The sums are made in the input's layout.
  Dims order = all_dims(static_cast<int>(sizes.size()));
  if (order.size() == 3 && call.type(1).strides[1] == 1) std::swap(order[1], order[2]);
  const Tensor flat = scatter(Combiner::Sum, call.constant(0.0, gradient.dtype(), permuted(sizes, order)),
                              gradient, permuted(index, order), {positions});
  return cast(reshape(permute(flat, order), call.type(1).sizes), call.type(0).dtype);
}

/// Each element gets its own gradient, and those of its mirror images.
Tensor reflection_gradient(Call& call) {
  Tensor gradient = call.floats(0);
  const Sizes amounts = call.sizes(2);
  const Tensor zero = call.constant(0.0, gradient.dtype());
  require(gradient.rank() == call.type(1).rank() && std::ssize(amounts) < 2 * gradient.rank(),
          "the ranks do not fit");
  for (int k = 0; 2 * k < std::ssize(amounts); ++k) {
    const int dim = gradient.rank() - 1 - k;
    Sizes sizes = gradient.sizes();
    const Expr size = sizes[dim] = call.type(1).sizes[dim];
    const Expr& before = amounts[2 * k];
    require(call.assume().same(gradient.size(dim), before + size + amounts[2 * k + 1]),
            "the gradient has other sizes than the result");
    const Expr at = Expr::index(dim, size);
    const auto term = [&](const Expr& unpadded, const Expr& condition) {
      Sizes index = indices_over(sizes);
      index[dim] = unpadded + before;
      return piecewise(
          sizes,
          {{gradient, index, {condition, index[dim], gradient.size(dim) - 1 - index[dim]}}, {zero, {}, {}}});
    };
    gradient = term(-at, at - 1) + term(at, 0) + term(size * 2 - 2 - at, size - 2 - at);
  }
  return cast(gradient, call.type(0).dtype);
}

void define_pooling_and_padding(OpTable& table) {
  const auto like_input = [&](const std::string& name, const StrideRule& rule) {
    table.define(
        {name + "_backward"},
        [name](Call& call) { return adjoint(call, name, call.type(1).sizes, arguments_from(call, 2)); },
        rule);
  };
  for (const int count : {1, 2, 3}) {
    table.define({concat("reflection_pad", count, "d_backward")}, reflection_gradient,
                 strides::suggested_by(1));
    like_input(concat("replication_pad", count, 'd'), strides::suggested_by(1));
    if (count == 1) continue;
    const StrideRule rule = count == 2 ? strides::suggested_by(1) : strides::contiguous;
    like_input(concat("avg_pool", count, 'd'), rule);
    table.define(
        {concat("_adaptive_avg_pool", count, "d_backward")},
        [count](Call& call) {
          const Sizes& sizes = call.type(0).sizes;
          return adjoint(call, concat("_adaptive_avg_pool", count, 'd'), call.type(1).sizes,
                         {Sizes(sizes.end() - count, sizes.end())});
        },
        rule);
    const auto by_positions = [count](Call& call) { return max_pool_gradient(call, count); };
    table.define({concat("max_pool", count, "d_with_indices_backward")}, by_positions,
                 strides::suggested_by(1));
    table.define({concat("adaptive_max_pool", count, "d_backward")}, by_positions, rule);
  }
}

}  // namespace

void define_movement_gradients(OpTable& table) {
  table.define({"slice_backward"}, slice_gradient);
  table.define({"select_backward"}, [](Call& call) { return view_gradient(call, "aten::select_scatter"); });
  table.define({"diagonal_backward"},
               [](Call& call) { return view_gradient(call, "aten::diagonal_scatter"); });
  table.define({"embedding_dense_backward"}, embedding_gradient);
  table.define_library({"unfold_backward", "col2im", "masked_scatter_backward"});
  define_pooling_and_padding(table);
  // Their arguments are (gradient, result sizes, input sizes, the forward op's others...).
  for (const char* name :
       {"upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "_upsample_nearest_exact1d",
        "_upsample_nearest_exact2d", "_upsample_nearest_exact3d", "upsample_linear1d", "upsample_bilinear2d",
        "upsample_trilinear3d", "upsample_bicubic2d"}) {
    table.define(
        {concat(name, "_backward")},
        [name](Call& call) {
          Attributes others = arguments_from(call, 2);
          others[0] = call.arg(1);
          return adjoint(call, name, call.sizes(2), std::move(others));
        },
        strides::suggested);
  }
}

}  // namespace firesteel

// Ops whose results have a size that only the data tells. PyTorch runs them, and the program then
// reads that size off a result.
#include <algorithm>

#include "ir/ops/op_table.h"

namespace firesteel {
namespace {

using Types = std::vector<TensorType>;

Expr count_up_to(Call& call, const Expr& most) {
  return call.assume().new_late_size({0, std::min(most.range().high, kLargestSize)});
}

TensorType positions(Call& call, Sizes sizes) { return call.type_for(DType::I64, std::move(sizes)); }

Types nonzero(Call& call) {
  const Sizes sizes{count_up_to(call, call.type(0).numel()), call.type(0).rank()};
  return {call.type_for(DType::I64, sizes, dense_strides(sizes, {1, 0}))};
}

/// `flags` is the position of (return_inverse, return_counts).
Types unique(Call& call, int flags, std::optional<int> dim_position) {
  const TensorType& x = call.type(0);
  const bool has_dim = dim_position && call.has(*dim_position);
  require(x.rank() > 0 || !has_dim, "it needs a dimension");
  const int dim = has_dim ? call.dim(*dim_position, x.rank()) : 0;
  Sizes sizes = has_dim ? x.sizes : Sizes{x.numel()};
  const Expr count = sizes[dim] = count_up_to(call, sizes[dim]);
  // On the CPU that dimension ends up outermost, and nothing is left out.
  Dims order = order_with_last(static_cast<int>(sizes.size()), {dim});
  std::ranges::rotate(order, order.end() - 1);
  const bool gives_all = has_dim && call.on_cpu() && (x.rank() > 1 || call.node().op == "aten::unique_dim");
  return {
      call.type_for(x.dtype, sizes, call.on_cpu() ? dense_strides(sizes, order) : contiguous_strides(sizes)),
      positions(call, !call.flag(flags) && !gives_all ? Sizes{0}
                      : has_dim                       ? Sizes{x.sizes[dim]}
                                                      : x.sizes),
      positions(call, {call.flag(flags + 1) || gives_all ? count : 0})};
}

}  // namespace

void define_data_dependent(OpTable& table) {
  table.define_library({"_local_scalar_dense"});
  table.define_sized("nonzero", nonzero);
  table.define_sized("_unique2", [](Call& call) { return unique(call, 2, std::nullopt); });
  table.define_sized("unique_dim", [](Call& call) { return unique(call, 3, 1); });
  table.define_sized("unique_consecutive", [](Call& call) { return unique(call, 1, 3); });
  table.define_sized("masked_select", [](Call& call) -> Types {
    const Sizes sizes = broadcast_sizes(call.type(0).sizes, call.type(1).sizes, call.assume());
    return {call.type_for(call.type(0).dtype, {count_up_to(call, product(sizes))})};
  });
  table.define_sized("repeat_interleave.Tensor", [](Call& call) -> Types {
    return {call.type_for(call.type(0).dtype, {call.has(1) ? call.assume().as_size(call.integer(1))
                                                           : count_up_to(call, kLargestSize)})};
  });
  table.define_sized("bincount", [](Call& call) -> Types {
    const bool is_weighted = call.has(1) && call.type(0).numel() != 0;
    const DType dtype = !is_weighted                       ? DType::I64
                        : call.type(1).dtype == DType::F32 ? DType::F32
                                                           : DType::F64;
    return {call.type_for(dtype, {count_up_to(call, kLargestSize)})};
  });
}

}  // namespace firesteel

#include "ir/ops/matmul.h"

#include "ir/ops/pointwise.h"

namespace firesteel {
namespace {

/// With so little to sum, or so small a matrix, a plain loop that fuses beats a blocked kernel.
bool is_tiny(Tensor a, Tensor b) {
  constexpr int64_t kShortSum = 4;
  constexpr int64_t kSmallProduct = 512;
  return a.size(2).hint() <= kShortSum || (a.size(1) * a.size(2) * b.size(2)).hint() <= kSmallProduct;
}

/// A product with so few rows only streams its other operand, which matrix units do not speed up.
bool is_thin(Tensor a) {
  constexpr int64_t kFewRows = 4;
  return a.size(1).hint() <= kFewRows;
}

/// The shapes of the two factors, from the first argument that is one.
struct Form {
  int first;
  int left_rank;
  int right_rank;
};

Tensor product_op(Call& call, Form form) {
  Tensor a = call.tensor(form.first);
  Tensor b = call.tensor(form.first + 1);
  const DType dtype = a.dtype();
  require(a.rank() == form.left_rank && b.rank() == form.right_rank, "the ranks do not fit");
  require(b.dtype() == dtype && call.type(0).dtype == dtype && dtype != DType::Bool && !is_opaque(dtype),
          "it is lowered for operands of one real dtype");
  Sizes sizes(a.sizes().begin(), a.sizes().end() - 1);
  if (b.rank() > 1) sizes.push_back(b.size(-1));
  if (a.rank() < 3) {
    a = reshape(a, {1, a.rank() == 2 ? a.size(0) : 1, a.size(-1)});
    b = reshape(b, {1, b.size(0), b.rank() == 2 ? b.size(1) : 1});
  }
  require(call.assume().same(a.size(0), b.size(0)) && call.assume().same(a.size(2), b.size(1)),
          "the sizes do not fit");

  const bool streams = call.on_cpu() && is_half(dtype) && is_thin(a);
  if (is_float(dtype) && !is_tiny(a, b) && !streams && !has_own_matrix_kernels(call, dtype)) {
    return call.call_library(call.node().op, call.args_in_eager_layout(), {call.type_for(dtype, sizes)})[0];
  }
  Tensor result = reshape(batched_product(call, a, b), sizes);
  if (form.first == 0) return cast(result, dtype);
  result = scaled(call, result, 4);
  // A zero beta drops the addend, NaNs and all.
  if (call.real(3) != 0) result = result + expand(scaled(call, widen(call.tensor(0)), 3), sizes);
  return cast(result, dtype);
}

}  // namespace

bool has_own_matrix_kernels(const Call& call, DType dtype) {
  if (!call.on_cpu() || compute_type(dtype) != DType::F32) return false;
  return dtype != DType::BF16 || !call.capabilities().bfloat16_matrix_units;
}

Tensor batched_product(Call& call, Tensor a, Tensor b) {
  if (call.on_cpu() && compute_type(a.dtype()) == DType::F32 && !is_tiny(a, b)) {
    return call.emit(Primitive::Matmul, {a.value, b.value}, DType::F32, {a.size(0), a.size(1), b.size(2)});
  }
  const Tensor rows = reshape(widen(a), {a.size(0), a.size(1), 1, a.size(2)});
  const Tensor columns = reshape(transpose(widen(b), 1, 2), {b.size(0), 1, b.size(2), b.size(1)});
  return reduce(Combiner::Sum, rows * columns, {3}, false);
}

void define_matmul(OpTable& table) {
  const auto define = [&](OpTable::Names names, Form form) {
    table.define(names, [form](Call& call) { return product_op(call, form); });
  };
  define({"dot", "vdot"}, {0, 1, 1});
  define({"mv"}, {0, 2, 1});
  define({"mm"}, {0, 2, 2});
  define({"bmm"}, {0, 3, 3});
  define({"addmv"}, {1, 2, 1});
  define({"addmm"}, {1, 2, 2});
  define({"baddbmm"}, {1, 3, 3});
}

}  // namespace firesteel

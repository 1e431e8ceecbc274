#include "ir/ops/matmul.h"

#include <algorithm>
#include "ir/ops/pointwise.h"
#include "ir/ops/tiles.h"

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

/// Quantised weights as they are stored, if `x` only converts them, which is exact.
std::optional<Tensor> stored_bytes(Tensor x) {
  if (x.dtype() == DType::I8) return x;
  const Node* view = as_view(x.value);
  const Node* map = made_by(x.value, Primitive::Map);
  if (!is_float(x.dtype()) || (view == nullptr && (map == nullptr || scalar_op_of(*map) != ScalarOp::Cast)))
    return std::nullopt;
  const std::optional<Tensor> source =
      stored_bytes(x.builder->wrap(view ? view->operand(0) : map->operand(1)));
  return source && view ? reindex(*source, x.sizes(), view->args[1].sizes()) : source;
}

/// The memory that computing all of `value` reads.
int64_t bytes_behind(const Value* value, int depth) {
  if (constant_of(value)) return 0;
  if (depth == 0 || (!as_view(value) && !made_by(value, Primitive::Map)))
    return value->type.numel().hint() * byte_size(value->type.dtype);
  int64_t bytes = 0;
  for (const Value* operand : value->producer->operands()) bytes += bytes_behind(operand, depth - 1);
  return bytes;
}

/// Whether it is computed, with scales and zero points, from far less than it would take to store.
bool is_dequantised(const Value* value) {
  constexpr int kMostSteps = 12;
  while (const Node* view = as_view(value)) value = view->operand(0);
  return made_by(value, Primitive::Map) && 4 * bytes_behind(value, kMostSteps) <= 3 * bytes_behind(value, 0);
}

/// The shapes of the two factors, from the first argument that is one.
struct Form {
  int first;
  int left_rank;
  int right_rank;
};

/// On CUDA, loops of our own beat cuBLAS where a row or two meet weights that run along the sum, since
/// they fuse with what comes before and after, and where a launch costs more than the product.
bool suits_cuda_loops(const Call& call, Form form, Tensor a, Tensor b) {
  constexpr int64_t kSmallProduct = int64_t{1} << 18;
  const TensorType& right = call.type(form.first + 1);
  const bool runs_along_sum = right.strides[std::max(right.rank() - 2, 0)] == 1;
  return ((a.size(1) == 1 || (a.size(1) == 2 && a.size(0) == 1) || (is_thin(a) && is_dequantised(b.value))) &&
          runs_along_sum) ||
         (b.size(2) == 1 && call.type(form.first).strides.back() == 1) ||
         (a.numel() * b.size(2)).hint() <= kSmallProduct;
}

/// Our kernels use bfloat16 dot products only on pairs that lie together along the sum.
bool misses_dot_products(const Call& call, Form form, Tensor b) {
  if (b.dtype() != DType::BF16 || !call.capabilities().bfloat16_dot_products || stored_bytes(b)) return false;
  const TensorType& right = call.type(form.first + 1);
  return b.size(1).hint() % 2 != 0 ||
         (call.type(form.first).strides.back() != 1 && right.strides[std::max(right.rank() - 2, 0)] != 1);
}

/// The operand with zeros after the end of its last dimensions. A matrix and its transpose share one copy.
Tensor zero_padded(Call& call, int position, const Sizes& last_sizes) {
  const TensorType& type = call.type(position);
  const int last = type.rank() - 1;
  Tensor x = call.tensor(position);
  Sizes sizes = type.sizes;
  for (int back = 0; back <= std::min(last, 1); ++back) {
    if (sizes[last - back] != 1) sizes[last - back] = last_sizes[1 - back];
  }
  if (sizes == type.sizes) return restride(x, type.strides);
  const bool by_columns = last > 0 && type.strides[last] != 1 && type.strides[last - 1] == 1;
  if (by_columns) {
    x = transpose(x, last - 1, last);
    std::swap(sizes[last - 1], sizes[last]);
  }
  const Sizes index = indices_over(sizes);
  Sizes inside;
  for (int dim = 0; dim <= last; ++dim) inside.push_back(x.size(dim) - 1 - index[dim]);
  Sizes strides = contiguous_strides(sizes);
  x = restride(piecewise(sizes, {{x, index, inside}, {call.constant(0.0, x.dtype()), {}, {}}}), strides);
  if (!by_columns) return x;
  std::swap(strides[last - 1], strides[last]);
  return restride(transpose(x, last - 1, last), strides);
}

/// The whole vectors of columns, and then the last eight again, so that the weights need no copy.
Tensor in_two_products(Call& call, const Sizes& sizes) {
  const Tensor weights = call.tensor(1);
  const Sizes index = indices_over(sizes);
  const Attribute left = call.args_in_eager_layout()[0];
  const auto columns_from = [&](const Expr& first, const Expr& count) -> Piece {
    const Sizes part{weights.size(0), count};
    const Tensor right =
        restride(reindex(weights, part, {Expr::index(0, part[0]), Expr::index(1, count) + first}),
                 call.type(1).strides);
    return {call.call_library_into("aten::mm", {left, right.value},
                                   call.type_for(weights.dtype(), {sizes[0], count})),
            {index[0], index[1] - first},
            {first + count - 1 - index[1]}};
  };
  return piecewise(sizes, {columns_from(0, floordiv(sizes[1], 8) * 8), columns_from(sizes[1] - 8, 8)});
}

/// cuBLAS is several times slower unless each line of each matrix is a multiple of 16 bytes long.
Tensor by_cublas(Call& call, Form form, Tensor a, Tensor b, const Sizes& sizes) {
  // From here on the product takes far longer than a copy of its operands.
  constexpr int64_t kWorthPadding = 256;
  Attributes args = call.args_in_eager_layout();
  if (std::min({a.size(1).hint(), a.size(2).hint(), b.size(2).hint()}) < kWorthPadding || !is_half(a.dtype()))
    return call.call_library_into(call.node().op, std::move(args), call.type_for(a.dtype(), sizes));
  const auto aligned = [](const Expr& size) { return size.is_constant() ? ceildiv(size, 8) * 8 : size; };
  const bool rows_are_lines = call.type(form.first).strides.back() != 1;
  const Expr rows = rows_are_lines ? aligned(a.size(1)) : a.size(1);
  const Expr depth = aligned(a.size(2));
  const Expr columns = aligned(b.size(2));
  // A backward would want the padded weights too, and the result in one piece.
  const bool trains =
      call.origin().is_backward || std::ranges::any_of(call.graph().outputs, &Output::has_any_layout);
  if (call.node().op == "aten::mm" && !trains && rows == a.size(1) && depth == a.size(2) &&
      columns != b.size(2) && call.type(1).strides[0] == 1)
    return in_two_products(call, sizes);
  args[form.first] = zero_padded(call, form.first, {rows, depth}).value;
  args[form.first + 1] = zero_padded(call, form.first + 1, {depth, columns}).value;
  if (form.first > 0) args[0] = zero_padded(call, 0, {rows, columns}).value;
  Sizes padded = sizes;
  std::tie(padded[padded.size() - 2], padded.back()) = std::pair(rows, columns);
  return reindex(call.call_library_into(call.node().op, std::move(args), call.type_for(a.dtype(), padded)),
                 sizes, indices_over(sizes));
}

Tensor finish_product(Call& call, Form form, Tensor product) {
  if (form.first == 0) return product;
  product = scaled(call, product, 4);
  // A zero beta drops the addend, NaNs and all.
  if (call.real(3) != 0) product = product + expand(scaled(call, widen(call.tensor(0)), 3), product.sizes());
  if (!call.has(5)) return product;
  return call.flag(5) ? gelu(call, product, !call.on_cpu()) : maximum(product, 0);
}

Tensor on_tensor_cores(Call& call, Form form, Tensor a, Tensor b, const Sizes& sizes) {
  const std::optional<Tensor> own =
      tiles::product(call, a, b, call.type(form.first), call.type(form.first + 1));
  return own ? tiles::stored(finish_product(call, form, reshape(*own, sizes)), a.dtype())
             : by_cublas(call, form, a, b, sizes);
}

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
  require(call.assume().same({a.size(0), a.size(2)}, Sizes{b.size(0), b.size(1)}), "the sizes do not fit");

  const bool streams = is_half(dtype) && is_thin(a);
  if (is_float(dtype) && !is_tiny(a, b)) {
    if (call.generates_cuda()) {
      if (!suits_cuda_loops(call, form, a, b)) return on_tensor_cores(call, form, a, b, sizes);
    } else if (!streams && (!has_own_matrix_kernels(call, dtype) || misses_dot_products(call, form, b))) {
      return call.call_library(call.node().op, call.args_in_eager_layout(), {call.type_for(dtype, sizes)})[0];
    }
  }
  return cast(finish_product(call, form, reshape(batched_product(call, a, b), sizes)), dtype);
}

Tensor sum_of_products(Tensor a, Tensor b, DType dtype) {
  const Tensor rows = reshape(cast(a, dtype), {a.size(0), a.size(1), 1, a.size(2)});
  const Tensor columns = reshape(transpose(cast(b, dtype), 1, 2), {b.size(0), 1, b.size(2), b.size(1)});
  return reduce(Combiner::Sum, rows * columns, {3}, false);
}

Tensor integer_product(Call& call) {
  const Tensor a = call.tensor(0);
  const Tensor b = call.tensor(1);
  require(a.rank() == 2 && b.rank() == 2 &&
              (a.dtype() == DType::I8 || (a.dtype() == DType::U8 && call.on_cpu())) &&
              b.dtype() == DType::I8 && call.assume().same(a.size(1), b.size(0)),
          "it is lowered for int8 matrices that fit");
  const Sizes sizes{a.size(0), b.size(1)};
  const Tensor rows = reshape(a, {1, a.size(0), a.size(1)});
  if (!call.on_cpu() || !is_thin(rows))
    return call.call_library(call.node().op, call.args_in_eager_layout(),
                             {call.type_for(DType::I32, sizes)})[0];
  return reshape(sum_of_products(rows, reshape(b, {1, b.size(0), b.size(1)}), DType::I32), sizes);
}

}  // namespace

bool has_own_matrix_kernels(const Call& call, DType dtype) {
  if (call.generates_cuda() || compute_type(dtype) != DType::F32) return false;
  return dtype != DType::BF16 || !call.capabilities().bfloat16_matrix_units;
}

Tensor batched_product(Call& call, Tensor a, Tensor b) {
  const DType dtype = compute_type(a.dtype());
  a = stored_bytes(a).value_or(a);
  b = stored_bytes(b).value_or(b);
  // A loop of our own reads quantised weights in any format.
  if (call.generates_cuda() || dtype != DType::F32 || is_tiny(a, b) ||
      (is_thin(a) && is_dequantised(b.value)))
    return sum_of_products(a, b, dtype);
  return call.emit(Primitive::Matmul, {a.value, b.value}, DType::F32, {a.size(0), a.size(1), b.size(2)});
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
  define({"addmm", "_addmm_activation"}, {1, 2, 2});
  define({"baddbmm"}, {1, 3, 3});
  table.define({"_int_mm"}, integer_product);
  table.define_library({"_scaled_mm"});
}

}  // namespace firesteel

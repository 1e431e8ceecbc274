// Factories, fills and copies.
#include <cmath>

#include "ir/accessors.h"
#include "ir/ops/creation.h"

namespace firesteel {
namespace {

/// Defines `name(sizes, ...)`, `name_like(self, ...)` and `new_name(self, sizes, ...)`.
void define_filled(OpTable& table, std::string_view name, std::optional<double> fill) {
  const int extra = fill ? 0 : 1;  // for the argument that holds the value
  const auto filled = [=](Call& call, const Sizes& sizes, int after_sizes, DType otherwise) {
    const DType dtype = dtype_option(call, after_sizes + extra, otherwise);
    return fill ? call.constant(*fill, dtype, sizes) : expand(call.operand(after_sizes, dtype), sizes);
  };
  table.define(
      {name == "empty" ? "empty.memory_format" : name},
      [=](Call& call) {
        return filled(call, checked_sizes(call, 0), 1,
                      fill ? call.default_float() : result_type(call, std::array{1}));
      },
      [=](Call& call, const Sizes& sizes) {
        return strides_for(sizes, call.format_or(5 + extra, MemoryFormat::Contiguous));
      });
  table.define(
      {concat(name, "_like")},
      [=](Call& call) { return filled(call, call.type(0).sizes, 1, call.type(0).dtype); },
      strides::by_format(5 + extra));
  table.define({concat("new_", name)},
               [=](Call& call) { return filled(call, checked_sizes(call, 1), 2, call.type(0).dtype); });
}

void define_empty_strided(OpTable& table, std::string_view name, int first) {
  table.define(
      {name},
      [first](Call& call) {
        const DType dtype =
            dtype_option(call, first + 2, first == 0 ? call.default_float() : call.type(0).dtype);
        return call.constant(0.0, dtype, checked_sizes(call, first));
      },
      [first](Call& call, const Sizes&) { return call.sizes(first + 1); });
}

Tensor positions(Call& call, const Expr& count, DType dtype) {
  return call.iota(Expr::index(0, count), {count}, dtype);
}

/// `bounds` is the number of arguments among (start, end, step).
Tensor arange(Call& call, int bounds) {
  const Dims given = all_dims(bounds);
  const bool real = is_float(result_type(call, given));
  const DType dtype = dtype_option(call, bounds, real ? call.default_float() : DType::I64);
  require(dtype != DType::Bool && (!real || is_float(dtype)), "its bounds do not suit ", dtype);
  const int end = bounds == 1 ? 0 : 1;
  if (real) {
    const double start = bounds > 1 ? call.real(0) : 0;
    const double step = bounds > 2 ? call.real(2) : 1;
    const double count = std::ceil((call.real(end) - start) / step);
    require(count >= 0 && count < 0x1p60 && !std::signbit(count), "the bounds do not suit the step");
    return cast(positions(call, static_cast<int64_t>(count), DType::F64) * step + start, dtype);
  }
  const Expr start = bounds > 1 ? call.integer(0) : 0;
  const int64_t step = bounds > 2 ? call.fixed(2) : 1;
  const Expr distance = (call.integer(end) - start) * (step < 0 ? -1 : 1);
  require(step != 0, "the step is zero");
  require(!call.assume().below(distance, 0), "the bounds do not suit the step");
  const Expr count = call.assume().as_size(ceildiv(distance, std::abs(step)));
  return call.iota(start + Expr::index(0, count) * step, {count}, dtype);
}

Tensor linspace(Call& call) {
  const DType dtype = dtype_option(call, 3, call.default_float());
  const Expr count = call.integer(2);
  require(is_float(dtype) && !call.assume().below(count, 0), "it is lowered for floats");
  if (call.assume().same(count, 1)) return call.constant(call.real(0), dtype, {1});
  // Counting from the nearer end makes both ends exact.
  const DType wide = compute_type(dtype);
  const Tensor start = widen(call.operand(0, dtype));
  const Tensor end = widen(call.operand(1, dtype));
  const Tensor last = call.iota(count - 1, {}, wide);
  const Tensor step = (end - start) / last;
  const Tensor position = positions(call, count, wide);
  return cast(where(position < call.iota(floordiv(count, 2), {}, wide), fma(step, position, start),
                    fma(step, position - last, end)),
              dtype);
}

Tensor eye(Call& call, int size_count) {
  const Sizes sizes{call.integer(0), call.integer(size_count - 1)};
  const Sizes index = indices_over(sizes);
  return cast(eq(call.iota(index[0] - index[1], sizes), 0),
              dtype_option(call, size_count, call.default_float()));
}

Tensor triangle(Call& call, int sign) {
  const Tensor x = call.tensor(0);
  require(x.rank() >= 2, "it needs two dimensions");
  const Sizes matrix{x.size(-2), x.size(-1)};
  const Sizes index = indices_over(matrix);
  return where(call.iota((index[1] - index[0] - call.integer(1)) * sign, matrix) >= 0, x, 0);
}

}  // namespace

DType dtype_option(const Call& call, int position, DType otherwise) {
  require(!call.has(position + 1) || call.fixed(position + 1) == 0, "the layout is not strided");
  require(!call.flag(position + 3), "the memory is pinned");
  return call.dtype_or(position, otherwise);
}

Sizes checked_sizes(const Call& call, int position) {
  Sizes sizes = call.sizes(position);
  for (Expr& size : sizes) size = call.assume().as_size(size);
  return sizes;
}

Tensor copied(Call& call, int position, DType dtype, bool non_blocking) {
  if (!call.is_tensor(position) || call.type(position).device == call.device())
    return call.operand(position, dtype);
  const Tensor source = call.on_own_device(call.arg(position));
  if (const std::optional<Number> known = constant_of(source.value))
    return cast(call.constant(*known, source.dtype(), source.sizes()), dtype);
  // Our kernels may read the result at once, so a copy to the host always waits.
  return cast(call.transfer(source, non_blocking && !call.on_cpu()), dtype);
}

void define_creation(OpTable& table) {
  define_filled(table, "empty", 0);
  define_filled(table, "zeros", 0);
  define_filled(table, "ones", 1);
  define_filled(table, "full", std::nullopt);
  define_empty_strided(table, "empty_strided", 0);
  define_empty_strided(table, "new_empty_strided", 1);
  table.define({"scalar_tensor"},
               [](Call& call) { return call.operand(0, dtype_option(call, 1, call.default_float())); });
  table.define({"arange"}, [](Call& call) { return arange(call, 1); });
  table.define({"arange.start"}, [](Call& call) { return arange(call, 2); });
  table.define({"arange.start_step"}, [](Call& call) { return arange(call, 3); });
  table.define({"linspace"}, linspace);
  table.define({"eye"}, [](Call& call) { return eye(call, 1); });
  table.define({"eye.m"}, [](Call& call) { return eye(call, 2); });
  table.define({"triu"}, [](Call& call) { return triangle(call, 1); });
  table.define({"tril"}, [](Call& call) { return triangle(call, -1); });

  table.define(
      {"fill.Scalar", "fill.Tensor"},
      [](Call& call) { return expand(call.operand(1, call.type(0).dtype), call.type(0).sizes); },
      strides::preserved);
  table.define(
      {"zero"}, [](Call& call) { return call.constant(0.0, call.type(0).dtype, call.type(0).sizes); },
      strides::preserved);
  table.define({"clone"}, [](Call& call) { return call.tensor(0); }, strides::by_format(1));
  table.define(
      {"_to_copy"},
      [](Call& call) { return copied(call, 0, dtype_option(call, 1, call.type(0).dtype), call.flag(5)); },
      strides::by_format(6));
}

}  // namespace firesteel

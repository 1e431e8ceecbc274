// Nearest, linear and cubic interpolation, one dimension after the other.
#include <bit>

#include "ir/ops/indexing.h"

namespace firesteel {
namespace {

/// One dimension of a resampling.
struct Axis {
  int dim;
  Expr from;
  Expr to;
  double factor;  // the caller's scale factor, or zero

  Tensor positions(Builder& builder, DType dtype) const {
    return builder.iota(Expr::index(0, to), {to}, dtype);
  }

  /// The distance between outputs, in input elements.
  Tensor step(Builder& builder, DType dtype) const {
    return factor > 0 ? builder.constant(1 / factor, dtype)
                      : builder.iota(from, {}, dtype) / builder.iota(to, {}, dtype);
  }

  Tensor take(Tensor x, Tensor position) const {
    const Tensor index = minimum(maximum(cast(position, DType::I64), 0), x.builder->iota(from - 1));
    return select_along(x, dim, index);
  }
};

std::vector<Axis> axes_of(Call& call, int count, int first_factor) {
  const TensorType& x = call.type(0);
  const Sizes sizes = call.sizes(1);
  require(x.rank() == count + 2 && std::ssize(sizes) == count, "the rank does not fit");
  std::vector<Axis> axes;
  for (int k = count; k-- > 0;) {
    require(call.assume().below(0, x.sizes[k + 2] * sizes[k]), "a size is zero");
    axes.push_back(
        {k + 2, x.sizes[k + 2], sizes[k], call.has(first_factor + k) ? call.real(first_factor + k) : 0});
  }
  return axes;
}

Tensor nearest(Call& call, int count, bool centered) {
  Tensor x = call.tensor(0);
  require(is_float(x.dtype()) || x.dtype() == DType::U8, "it is not defined for ", x.dtype());
  for (const Axis& axis : axes_of(call, count, 2)) {
    // Float arithmetic is exact for a power of two, so plain division picks the same elements.
    const std::optional<Expr> ratio = divide_exactly(axis.to, axis.from);
    const int64_t times = ratio && ratio->is_constant() ? ratio->constant() : 0;
    if (std::has_single_bit(static_cast<uint64_t>(times)) &&
        (axis.factor == 0 || axis.factor == static_cast<double>(times))) {
      Sizes sizes = x.sizes();
      sizes[axis.dim] = axis.to;
      Sizes index = indices_over(sizes);
      index[axis.dim] = floordiv(index[axis.dim], times);
      x = reindex(x, sizes, index);
    } else {
      require(times != 1 && times != 2,
              "eager's kernels differ on a scale factor that contradicts the sizes");
      x = axis.take(
          x, floor((axis.positions(call, DType::F32) + (centered ? 0.5 : 0)) * axis.step(call, DType::F32)));
    }
  }
  return x;
}

Tensor source_position(Call& call, const Axis& axis, DType dtype) {
  const Tensor position = axis.positions(call, dtype);
  if (!call.flag(2)) return (position + 0.5) * axis.step(call, dtype) - 0.5;
  return position * (call.iota(axis.from - 1, {}, dtype) / call.iota(max(axis.to - 1, 1), {}, dtype));
}

/// Keys' cubic convolution kernel with a = -0.75, at a distance within one, or between one and two.
Tensor cubic_weight(Tensor distance, bool near) {
  constexpr double kA = -0.75;
  if (near) return ((kA + 2) * distance - (kA + 3)) * distance * distance + 1;
  return ((kA * distance - 5 * kA) * distance + 8 * kA) * distance - 4 * kA;
}

Tensor interpolate(Call& call, int count, bool cubic) {
  Tensor x = call.floats(0);
  for (const Axis& axis : axes_of(call, count, 3)) {
    if (!cubic && call.assume().same(axis.from, axis.to)) continue;
    Tensor position = source_position(call, axis, x.dtype());
    if (!cubic) position = maximum(position, 0);
    const Tensor below = floor(position);
    const Tensor past = along(position - below, axis.dim, x.rank());
    const auto tap = [&](double offset) { return axis.take(x, below + offset); };
    x = cubic ? tap(-1) * cubic_weight(past + 1, false) + tap(0) * cubic_weight(past, true) +
                    tap(1) * cubic_weight(1 - past, true) + tap(2) * cubic_weight(2 - past, false)
              : tap(0) * (1 - past) + tap(1) * past;
  }
  return cast(x, call.type(0).dtype);
}

}  // namespace

void define_resampling(OpTable& table) {
  table.define_library({"_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa",
                        "_upsample_bilinear2d_aa_backward", "_upsample_bicubic2d_aa_backward"});
  for (int count = 1;
       const char* linear : {"upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"}) {
    table.define(
        {concat("upsample_nearest", count, 'd')}, [=](Call& call) { return nearest(call, count, false); },
        strides::suggested);
    table.define(
        {concat("_upsample_nearest_exact", count, 'd')},
        [=](Call& call) { return nearest(call, count, true); }, strides::suggested);
    table.define({linear}, [=](Call& call) { return interpolate(call, count, false); }, strides::suggested);
    ++count;
  }
  table.define(
      {"upsample_bicubic2d"}, [](Call& call) { return interpolate(call, 2, true); }, strides::suggested);
}

}  // namespace firesteel

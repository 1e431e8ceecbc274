// Softmax, and layer, RMS, group, batch and weight normalisation.
#include "ir/ops/normalization.h"

#include <limits>

#include "ir/ops/op_table.h"
#include "ir/ops/statistics.h"

namespace firesteel {
namespace {

/// Multiplies by the weight at `position` and adds the bias after it, where they are given.
Tensor affine(Call& call, Tensor x, Tensor scale, int position, FunctionRef<Tensor(Tensor)> align) {
  const auto parameter = [&](int at) { return align(cast(call.floats(at), x.dtype())); };
  Tensor factor = scale;
  if (call.has(position)) {
    factor = parameter(position);
    // The two factors are joined first where their product is smaller than `x`.
    if (product(broadcast_sizes(scale.sizes(), factor.sizes(), call.assume())) == x.numel()) {
      x = x * scale;
    } else {
      factor = scale * factor;
    }
  }
  return call.has(position + 1) ? fma(x, factor, parameter(position + 1)) : x * factor;
}

/// The CPU keeps statistics in the parameters' dtype, and CUDA in the one that it computes in.
DType statistics_dtype(const Call& call, std::initializer_list<int> parameters) {
  const DType input = call.type(0).dtype;
  DType dtype = input;
  for (const int position : parameters) {
    if (call.has(position)) dtype = call.type(position).dtype;
    require(dtype == input || dtype == compute_type(input), "the parameters have another dtype");
  }
  return call.on_cpu() ? dtype : compute_type(input);
}

Results layer_norm(Call& call) {
  const Tensor x = call.floats(0);
  const Dims dims = last_dims(x.rank(), static_cast<int>(call.sizes(1).size()));
  require(!dims.empty() && call.assume().same(permuted(x.sizes(), dims), call.sizes(1)),
          "the rows have other sizes");
  require(call.assume().below(0, product(call.sizes(1))), "the rows are empty");
  const Moments parts = moments(x, dims);
  const Tensor scale = rsqrt(parts.squared_error / count_of(x, dims) + call.real(4));
  const Tensor result = affine(call, parts.centered, scale, 2, [](Tensor parameter) { return parameter; });
  const DType statistics = statistics_dtype(call, {2, 3});
  return {cast(result, call.type(0).dtype), cast(parts.mean, statistics), cast(scale, statistics)};
}

Results rms_norm(Call& call) {
  const Tensor x = call.floats(0);
  const double tiny = x.dtype() == DType::F64 ? std::numeric_limits<double>::epsilon()
                                              : std::numeric_limits<float>::epsilon();
  const Dims dims = last_dims(x.rank(), static_cast<int>(call.sizes(1).size()));
  const Tensor scale = rsqrt(mean(x * x, dims) + (call.has(3) ? call.real(3) : tiny));
  const Tensor result = call.has(2) ? x * scale * cast(call.floats(2), x.dtype()) : x * scale;
  return {cast(result, call.type(0).dtype), scale};
}

Results group_norm(Call& call) {
  const Expr batch = call.integer(3);
  const Expr groups = call.integer(6);
  const Expr channels = floordiv(call.integer(4), groups);
  const Tensor x = reshape(call.floats(0), {batch, groups, channels, call.integer(5)});
  const Moments parts = moments(x, {2, 3});
  const Tensor scale = rsqrt(parts.squared_error / count_of(x, {2, 3}) + call.real(7));
  const Tensor result = affine(call, parts.centered, scale, 1,
                               [&](Tensor parameter) { return reshape(parameter, {groups, channels, 1}); });
  const DType statistics = call.on_cpu() ? statistics_dtype(call, {1, 2}) : call.type(0).dtype;
  return {reshape(cast(result, call.type(0).dtype), call.type(0).sizes),
          cast(reshape(parts.mean, {batch, groups}), statistics),
          cast(reshape(scale, {batch, groups}), statistics)};
}

/// In training the running statistics are mutated, so their new values are the last results.
Results batch_norm(Call& call) {
  const Tensor x = call.floats(0);
  require(x.rank() >= 2 && call.assume().below(0, x.numel()), "it needs channels and elements");
  const DType dtype = call.type(0).dtype;
  const DType statistics = statistics_dtype(call, {1, 2, 3, 4});
  const auto align = [&](Tensor vector) { return along(vector, 1, x.rank()); };
  const auto flat = [&](Tensor aligned, DType as) { return cast(reshape(aligned, {x.size(1)}), as); };
  if (!call.flag(5)) {
    const Tensor center = align(cast(call.floats(3), x.dtype()));
    const Tensor scale = rsqrt(align(cast(call.floats(4), x.dtype())) + call.real(7));
    const Tensor result = cast(affine(call, x - center, scale, 1, align), dtype);
    if (!call.on_cpu()) return {result, flat(center, statistics), flat(scale, statistics)};
    return {result, call.constant(0.0, statistics, {0}), call.constant(0.0, statistics, {0})};
  }
  Dims dims = all_dims(x.rank());
  dims.erase(dims.begin() + 1);
  const Moments parts = moments(x, dims);
  const Tensor scale = rsqrt(parts.squared_error / count_of(x, dims) + call.real(7));
  Tensors results{cast(affine(call, parts.centered, scale, 1, align), dtype), flat(parts.mean, statistics),
                  flat(scale, statistics)};
  const double momentum = call.real(6);
  for (const int position : {3, 4}) {
    if (!call.has(position)) continue;
    const Tensor current = position == 3 ? parts.mean : parts.squared_error / (count_of(x, dims) - 1);
    const Tensor old = align(cast(call.floats(position), x.dtype()));
    results.push_back(flat(old * (1 - momentum) + current * momentum, call.type(position).dtype));
  }
  return results;
}

/// It also returns cuDNN's workspace, and outside training no statistics.
Results cudnn_batch_norm(Call& call) {
  Results results = batch_norm(call);
  if (!call.flag(5)) results[1] = results[2] = call.constant(0.0, results[1].dtype(), {0});
  results.insert(results.begin() + 3, call.constant(0.0, DType::U8, {0}));
  return results;
}

Results weight_norm(Call& call) {
  const Tensor direction = call.floats(0);
  Dims dims = all_dims(direction.rank());
  std::erase(dims, call.dim(2, direction.rank()));
  const Tensor norm = sqrt(sum(direction * direction, dims));
  const Tensor gain = reshape(cast(call.floats(1), norm.dtype()), norm.sizes());
  return {cast(direction * (gain / norm), call.type(0).dtype), reshape(norm, call.type(1).sizes)};
}

enum class Softmax : uint8_t { Plain, Log, ZeroIfMasked };

Tensor softmax(Call& call, Softmax kind) {
  DType dtype = call.type(0).dtype;
  if (kind == Softmax::ZeroIfMasked) {
    dtype = call.dtype_or(2, dtype);
  } else if (call.flag(2)) {
    require(!call.on_cpu(), "the CPU does not convert half to float here");
    dtype = DType::F32;
  }
  require(is_float(dtype), "it is defined for floats");
  const Tensor x = widen(call.operand(0, dtype));
  const Exponentials parts(x, call.dims(1, x.rank()), kind == Softmax::ZeroIfMasked);
  return cast(kind == Softmax::Log ? x - parts.shift - log(parts.total) : parts.weights * (1 / parts.total),
              dtype);
}

}  // namespace

Exponentials::Exponentials(Tensor x, const Dims& dims, bool zero_if_masked)
    : shift(reduce(Combiner::Max, x, dims, true)) {
  if (zero_if_masked) shift = where(eq(shift, -std::numeric_limits<double>::infinity()), 0, shift);
  weights = exp(x - shift);
  total = sum(weights, dims);
  if (zero_if_masked) total = where(eq(total, 0), 1, total);
}

void define_normalization(OpTable& table) {
  table.define({"_softmax"}, [](Call& call) { return softmax(call, Softmax::Plain); });
  table.define({"_log_softmax"}, [](Call& call) { return softmax(call, Softmax::Log); });
  table.define({"_safe_softmax"}, [](Call& call) { return softmax(call, Softmax::ZeroIfMasked); });
  table.define({"native_layer_norm"}, layer_norm);
  table.define({"_fused_rms_norm"}, rms_norm, [](Call& call, const Sizes& sizes) {
    return call.on_cpu() ? strides::suggested(call, sizes) : contiguous_strides(sizes);
  });
  table.define({"native_group_norm"}, group_norm, [](Call& call, const Sizes& sizes) {
    return call.on_cpu() ? strides::suggested(call, sizes) : contiguous_strides(sizes);
  });
  table.define(
      {"native_batch_norm", "_native_batch_norm_legit"}, batch_norm, [](Call& call, const Sizes& sizes) {
        const bool contiguous =
            same_strides(call.type(0).sizes, call.type(0).strides, contiguous_strides(call.type(0).sizes));
        return contiguous ? contiguous_strides(sizes) : strides::suggested(call, sizes);
      });
  table.define({"cudnn_batch_norm"}, cudnn_batch_norm, strides::suggested);
  table.define({"_weight_norm_interface"}, weight_norm);
}

}  // namespace firesteel

#include <numbers>

#include "ir/ops/pointwise.h"

namespace firesteel {
namespace {

Tensor elu(Tensor x, double negative_scale, double positive_scale, double input_scale) {
  return where(x > 0, x * positive_scale, map(ScalarOp::Expm1, {x * input_scale}) * negative_scale);
}

Tensor ramp(Tensor x) { return minimum(maximum(x + 3, 0), 6); }

/// A threshold is compared at the tensor's own precision.
Tensor limit(Call& call, int position) { return widen(call.operand(position, call.type(0).dtype)); }

Results glu(Call& call) {
  const Tensor x = call.floats(0);
  require(x.rank() > 0, "it needs a dimension");
  const int dim = call.dim(1, x.rank());
  require(call.assume().same(mod(x.size(dim), 2), 0), "the size is odd");
  Sizes sizes = x.sizes();
  sizes[dim] = floordiv(sizes[dim], 2);
  Sizes index = indices_over(sizes);
  const Tensor first = reindex(x, sizes, index);
  index[dim] += sizes[dim];
  return cast(first * sigmoid(reindex(x, sizes, index)), call.type(0).dtype);
}

Results log_sigmoid(Call& call) {
  const Tensor x = call.floats(0);
  const Tensor decay = exp(-abs(x));
  const DType dtype = call.type(0).dtype;
  return {cast(minimum(x, 0) - log1p(decay), dtype),
          call.on_cpu() ? cast(decay, dtype) : call.constant(0.0, dtype, {0})};
}

}  // namespace

Tensor sixth(Tensor x) { return x.builder->on_cpu() ? x / 6 : x * (1.0F / 6); }

Tensor gelu_gate(const Call& call, Tensor x) {
  constexpr double kScale = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  // A quarter of the instructions, which counts in a product's epilogue, and ample for half precision.
  if (call.generates_cuda() && is_half(call.type(0).dtype))
    return map(ScalarOp::Logistic, {x * fma(x * x, 2 * 0.044715 * kScale, 2 * kScale)});
  return fma(tanh(x * fma(x * x, 0.044715 * kScale, kScale)), 0.5, 0.5);
}

Tensor gelu(const Call& call, Tensor x, bool by_tanh) {
  return by_tanh ? x * gelu_gate(call, x)
                 : x * 0.5 * (1 + map(ScalarOp::Erf, {x * (std::numbers::sqrt2 / 2)}));
}

void define_activations(OpTable& table) {
  const auto floats = [&](OpTable::Names names, auto function) {
    define_pointwise(table, names, Domain::Floats, function);
  };
  define_pointwise(table, {"relu"}, Domain::Numbers, [](Tensor x) { return maximum(x, 0); });
  define_pointwise(table, {"sigmoid"}, Domain::ToFloat, [](Tensor x) { return sigmoid(x); });
  define_pointwise(table, {"hardtanh"}, Domain::Numbers,
                   [](Call& call, Tensor x) { return minimum(maximum(x, limit(call, 1)), limit(call, 2)); });
  define_pointwise(table, {"threshold"}, Domain::Numbers, [](Call& call, Tensor x) {
    return where(x <= call.operand(1, x.dtype()), limit(call, 2), x);
  });
  define_pointwise(table, {"logit"}, Domain::ToFloat, [](Call& call, Tensor x) {
    if (call.has(1) && call.real(1) >= 0)
      x = where(x < call.real(1), call.real(1), minimum(x, 1 - call.real(1)));
    return log(x / (1 - x));
  });
  floats({"gelu"}, [](Call& call, Tensor x) {
    require(call.text(1) == "none" || call.text(1) == "tanh", "the approximation is unknown");
    return gelu(call, x, call.text(1) == "tanh");
  });
  floats({"silu"}, [](Tensor x) { return x / (1 + exp(-x)); });
  floats({"mish"}, [](Tensor x) { return x * tanh(log1p(exp(x))); });
  floats({"hardsigmoid"}, [](Tensor x) { return sixth(ramp(x)); });
  floats({"hardswish"}, [](Tensor x) { return sixth(x * ramp(x)); });
  floats({"_prelu_kernel"}, [](Tensor x, Tensor slope) { return where(x > 0, x, x * slope); });
  floats({"leaky_relu"}, [](Call& call, Tensor x) { return where(x > 0, x, x * call.real(1)); });
  floats({"elu"}, [](Call& call, Tensor x) {
    return elu(x, call.real(1) * call.real(2), call.real(2), call.real(3));
  });
  floats({"celu"}, [](Call& call, Tensor x) {
    require(call.real(1) != 0, "alpha is zero");
    return elu(x, call.real(1), 1, 1 / call.real(1));
  });
  floats({"softplus"}, [](Call& call, Tensor x) {
    const Tensor steep = x * call.real(1);
    return where(steep > call.real(2), x, log1p(exp(steep)) / call.real(1));
  });
  floats({"hardshrink"}, [](Call& call, Tensor x) { return where(abs(x) <= limit(call, 1), 0, x); });
  floats({"softshrink"}, [](Call& call, Tensor x) {
    require(call.real(1) >= 0, "lambda is negative");
    return where(abs(x) <= limit(call, 1), 0, x - map(ScalarOp::CopySign, {limit(call, 1), x}));
  });
  table.define({"log_sigmoid_forward"}, log_sigmoid);
  table.define({"glu"}, glu, [](Call& call, const Sizes& sizes) {
    return elementwise_strides(sizes, std::array{Layout{sizes, call.type(0).strides, 0}}, call.assume());
  });
}

}  // namespace firesteel

// The backward ops of activations and losses. Each takes the gradient first.
#include <numbers>

#include "ir/ops/indexing.h"
#include "ir/ops/pointwise.h"

namespace firesteel {
namespace {

Tensor gelu_slope(Call& call, Tensor x) {
  constexpr double kScale = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  if (call.text(2) == "none")
    return 0.5 * (1 + map(ScalarOp::Erf, {x * (std::numbers::sqrt2 / 2)})) +
           x * exp(x * x * -0.5) * (kScale / 2);
  const Tensor gate = gelu_gate(call, x);
  return fma(x * gate * (1 - gate), fma(x * x, 6 * 0.044715 * kScale, 2 * kScale), gate);
}

Tensor elu_gradient(Call& call, const Tensors& x) {
  const double negative_scale = call.real(1) * call.real(2);
  const Tensor slope = call.flag(4) ? x[1] + negative_scale : exp(x[1] * call.real(3)) * negative_scale;
  return where(x[1] <= 0, x[0] * call.real(3) * slope, x[0] * call.real(2));
}

Tensor glu_gradient(Call& call) {
  const Tensor gradient = call.floats(0);
  const Tensor x = call.floats(1);
  const int dim = call.dim(2, x.rank());
  const auto shifted = [&](const Sizes& sizes, const Expr& by) {
    Sizes index = indices_over(sizes);
    index[dim] += by;
    return index;
  };
  const Expr& half = gradient.size(dim);
  const Tensor gate = sigmoid(reindex(x, gradient.sizes(), shifted(gradient.sizes(), half)));
  const Tensor of_gate =
      gradient * reindex(x, gradient.sizes(), shifted(gradient.sizes(), 0)) * gate * (1 - gate);
  const Sizes index = indices_over(x.sizes());
  return cast(piecewise(x.sizes(), {{gradient * gate, index, {half - 1 - index[dim]}},
                                    {of_gate, shifted(x.sizes(), -half), {}}}),
              call.type(0).dtype);
}

/// One element of each row is not zero, so nothing is stored until this meets the softmax before it.
Tensor likelihood_gradient(Call& call) {
  const TensorType& scores = call.type(1);
  const int classes = scores.rank() == 1 ? 0 : 1;
  Sizes rows = scores.sizes;
  rows[classes] = 1;
  const Tensor labels = reshape(call.tensor(2), rows);
  const Tensor counted = ne(labels, call.iota(call.integer(5)));
  Tensor gradient = -call.floats(0);
  if (gradient.rank() > 0 && scores.rank() > 1 && call.fixed(4) == 0) gradient = reshape(gradient, rows);
  if (call.fixed(4) == 1) gradient = gradient / call.floats(6);
  if (call.has(3)) {
    const Tensor index =
        checked_index(where(counted, labels, 0), scores.sizes[classes], {false, "IndexError"});
    gradient = gradient * reindex(call.floats(3), rows, {Expr::data(0, scores.sizes[classes])}, {index});
  }
  const Tensor is_label = eq(call.iota(Expr::index(classes, scores.sizes[classes]), scores.sizes), labels);
  return cast(where(is_label, where(counted, gradient, 0), 0), scores.dtype);
}

void define_loss(OpTable& table, std::string_view name, Tensor (*slope)(Call&, Tensor difference)) {
  define_pointwise(table, {name}, {0, 1, 2}, Domain::Floats, [slope](Call& call, const Tensors& x) {
    const Tensor gradient = slope(call, x[1] - x[2]) * x[0];
    return call.fixed(3) == 1 ? gradient / call.iota(x[1].numel(), {}, gradient.dtype()) : gradient;
  });
}

}  // namespace

void define_pointwise_gradients(OpTable& table) {
  const auto define = [&](OpTable::Names names, Tensor (*formula)(Call&, Tensor gradient, Tensor x)) {
    define_pointwise(table, names, {0, 1}, Domain::Floats,
                     [formula](Call& call, const Tensors& x) { return formula(call, x[0], x[1]); });
  };
  static const auto kLimit = [](Call& call, int position) {
    return widen(call.operand(position, call.type(1).dtype));
  };
  define({"threshold_backward"},
         [](Call& call, Tensor g, Tensor x) { return where(x <= call.operand(2, x.dtype()), 0, g); });
  define({"hardtanh_backward"}, [](Call& call, Tensor g, Tensor x) {
    return where((x <= kLimit(call, 2)) | (x >= kLimit(call, 3)), 0, g);
  });
  define({"hardshrink_backward", "softshrink_backward"},
         [](Call& call, Tensor g, Tensor x) { return where(abs(x) <= kLimit(call, 2), 0, g); });
  define({"leaky_relu_backward"}, [](Call& call, Tensor g, Tensor x) {
    require(!call.flag(3) || call.real(2) >= 0, "the sign of its result does not tell the sign of its input");
    return where(x > 0, g, g * call.real(2));
  });
  define({"sigmoid_backward"}, [](Call&, Tensor g, Tensor y) { return g * (1 - y) * y; });
  define({"tanh_backward"}, [](Call&, Tensor g, Tensor y) { return g * (1 - y * y); });
  define({"gelu_backward"}, [](Call& call, Tensor g, Tensor x) { return g * gelu_slope(call, x); });
  define({"silu_backward"},
         [](Call&, Tensor g, Tensor x) { return g * sigmoid(x) * (1 + x * (1 - sigmoid(x))); });
  define({"mish_backward"}, [](Call&, Tensor g, Tensor x) {
    const Tensor bend = tanh(log1p(exp(x)));
    return g * (bend + x * sigmoid(x) * (1 - bend * bend));
  });
  define({"hardsigmoid_backward"}, [](Call&, Tensor g, Tensor x) { return where(abs(x) < 3, sixth(g), 0); });
  define({"hardswish_backward"},
         [](Call&, Tensor g, Tensor x) { return where(x <= -3, 0, where(x < 3, g * (x / 3 + 0.5), g)); });
  define({"softplus_backward"}, [](Call& call, Tensor g, Tensor x) {
    return where(x * call.real(2) > call.real(3), g, g * sigmoid(x * call.real(2)));
  });
  define({"log_sigmoid_backward"}, [](Call&, Tensor g, Tensor x) { return g * sigmoid(-x); });
  define_pointwise(table, {"elu_backward"}, {0, 5}, Domain::Floats, elu_gradient);
  table.define(
      {"native_dropout_backward"},
      [](Call& call) {
        const Tensor gradient = call.floats(0);
        return cast(gradient * call.operand(1, gradient.dtype()) * call.real(2), call.type(0).dtype);
      },
      strides::elementwise);
  table.define(
      {"_prelu_kernel_backward"},
      [](Call& call) -> Results {
        const Tensor g = call.floats(0);
        const Tensor x = call.floats(1);
        return {cast(where(x > 0, g, g * call.floats(2)), call.type(0).dtype),
                cast(where(x > 0, 0, g * x), call.type(0).dtype)};
      },
      strides::elementwise);
  table.define({"glu_backward"}, glu_gradient);
  table.define({"nll_loss_backward", "nll_loss2d_backward"}, likelihood_gradient);
  define_loss(table, "mse_loss_backward", [](Call&, Tensor difference) { return difference * 2; });
  define_loss(table, "huber_loss_backward", [](Call& call, Tensor difference) {
    return minimum(maximum(difference, -call.real(4)), call.real(4));
  });
  define_loss(table, "smooth_l1_loss_backward", [](Call& call, Tensor difference) {
    return where(difference <= -call.real(4), -1,
                 where(difference >= call.real(4), 1, difference / call.real(4)));
  });
  table.define_library({"logit_backward", "binary_cross_entropy", "binary_cross_entropy_backward"});
}

}  // namespace firesteel

// The backward ops of softmax and of the normalisations.
#include "ir/ops/indexing.h"
#include "ir/ops/op_table.h"
#include "ir/ops/statistics.h"

namespace firesteel {
namespace {

/// `gradient` is that of `normalized`, which is (x - mean) * scale, with both taken over `dims`.
Tensor input_gradient(Tensor gradient, Tensor normalized, Tensor scale, const Dims& dims) {
  return (gradient - mean(gradient, dims) - normalized * mean(gradient * normalized, dims)) * scale;
}

/// A sum in the sizes and dtype of the parameter at `position`. Without one it is of no use.
Tensor parameter_gradient(Call& call, int position, Tensor terms, const Dims& dims, const Sizes& sizes) {
  return cast(reshape(sum(terms, dims), sizes), call.type(call.has(position) ? position : 0).dtype);
}

Tensor operand_like(Call& call, int position, Tensor like) {
  return cast(call.floats(position), like.dtype());
}

Results layer_norm_gradient(Call& call) {
  const Tensor gradient = call.floats(0);
  const Tensor x = operand_like(call, 1, gradient);
  const Sizes sizes = call.sizes(2);
  const Dims dims = last_dims(x.rank(), static_cast<int>(sizes.size()));
  const Dims rows = all_dims(x.rank() - static_cast<int>(sizes.size()));
  const Tensor scale = operand_like(call, 4, x);
  const Tensor normalized = (x - operand_like(call, 3, x)) * scale;
  const Tensor weighted = call.has(5) ? gradient * operand_like(call, 5, x) : gradient;
  return {cast(input_gradient(weighted, normalized, scale, dims), call.type(1).dtype),
          parameter_gradient(call, 5, gradient * normalized, rows, sizes),
          parameter_gradient(call, 6, gradient, rows, sizes)};
}

Results rms_norm_gradient(Call& call) {
  const Tensor gradient = call.floats(0);
  const Sizes sizes = call.sizes(2);
  const Dims dims = last_dims(gradient.rank(), static_cast<int>(sizes.size()));
  const Tensor scale = operand_like(call, 3, gradient);
  const Tensor normalized = operand_like(call, 1, gradient) * scale;
  const Tensor weighted = call.has(4) ? gradient * operand_like(call, 4, gradient) : gradient;
  return {cast((weighted - normalized * mean(weighted * normalized, dims)) * scale, call.type(1).dtype),
          parameter_gradient(call, 4, gradient * normalized,
                             all_dims(gradient.rank() - static_cast<int>(sizes.size())), sizes)};
}

Results group_norm_gradient(Call& call) {
  const Expr groups = call.integer(8);
  const Sizes sizes{call.integer(5), groups, floordiv(call.integer(6), groups), call.integer(7)};
  const Tensor gradient = reshape(call.floats(0), sizes);
  const auto per_group = [&](int position) {
    return reshape(operand_like(call, position, gradient), {sizes[0], groups, 1, 1});
  };
  const Tensor normalized = (reshape(operand_like(call, 1, gradient), sizes) - per_group(2)) * per_group(3);
  const Tensor weighted =
      call.has(4) ? gradient * reshape(operand_like(call, 4, gradient), {groups, sizes[2], 1}) : gradient;
  return {reshape(cast(input_gradient(weighted, normalized, per_group(3), {2, 3}), call.type(1).dtype),
                  call.type(1).sizes),
          parameter_gradient(call, 4, gradient * normalized, {0, 3}, {call.integer(6)}),
          parameter_gradient(call, 4, gradient, {0, 3}, {call.integer(6)})};
}

/// Both schemas go on with (weight, running mean, running variance, saved mean, saved scale).
Results batch_norm_gradient(Call& call, int gradient_position, bool is_training) {
  const Tensor gradient = call.floats(gradient_position);
  const Tensor x = operand_like(call, 1 - gradient_position, gradient);
  const auto per_channel = [&](int position) { return along(operand_like(call, position, x), 1, x.rank()); };
  Dims dims = all_dims(x.rank());
  dims.erase(dims.begin() + 1);
  const Tensor scale = is_training ? per_channel(6) : rsqrt(per_channel(4) + call.real(8));
  const Tensor normalized = (x - per_channel(is_training ? 5 : 3)) * scale;
  const Tensor factor = call.has(2) ? scale * per_channel(2) : scale;
  return {cast(is_training ? input_gradient(gradient, normalized, factor, dims) : gradient * factor,
               call.type(0).dtype),
          parameter_gradient(call, 2, gradient * normalized, dims, {x.size(1)}),
          parameter_gradient(call, 2, gradient, dims, {x.size(1)})};
}

Results weight_norm_gradient(Call& call) {
  const Tensor gradient = call.floats(0);
  const Tensor direction = operand_like(call, 1, gradient);
  Dims dims = all_dims(direction.rank());
  std::erase(dims, call.dim(4, direction.rank()));
  const Tensor overlap = sum(gradient * direction, dims);
  const Tensor norm = reshape(operand_like(call, 3, gradient), overlap.sizes());
  const Tensor gain = reshape(operand_like(call, 2, gradient), overlap.sizes());
  return {cast(gain / norm * (gradient - direction * (overlap / (norm * norm))), call.type(1).dtype),
          cast(reshape(overlap / norm, call.type(2).sizes), call.type(2).dtype)};
}

Tensor softmax_gradient(Call& call) {
  const Tensor gradient = call.floats(0);
  const Tensor y = operand_like(call, 1, gradient);
  return cast(y * (gradient - sum(gradient * y, call.dims(2, y.rank()))), call.dtype_or(3, DType::F32));
}

/// The gradient of a likelihood is zero but at the label, so its sum is that one element.
Tensor sum_over_classes(Call& call, Tensor gradient, const Dims& dims) {
  const Node* source = call.node().operand(0)->producer;
  if (source == nullptr || source->op != "aten::nll_loss_backward" || gradient.rank() != 2 ||
      dims != Dims{1} || !provably_non_negative(gradient.size(1) - 1))
    return sum(gradient, dims);
  const Tensor labels = reshape(cast(call.tensor(source->args[2]), DType::I64), {gradient.size(0), 1});
  return gather_along(gradient, 1, minimum(maximum(labels, 0), call.iota(gradient.size(1) - 1)));
}

Tensor log_softmax_gradient(Call& call) {
  const Tensor gradient = call.floats(0);
  const Tensor total = sum_over_classes(call, gradient, call.dims(2, gradient.rank()));
  return cast(gradient - exp(operand_like(call, 1, gradient)) * total, call.dtype_or(3, DType::F32));
}

}  // namespace

void define_normalization_gradients(OpTable& table) {
  table.define({"_softmax_backward_data"}, softmax_gradient);
  table.define({"_log_softmax_backward_data"}, log_softmax_gradient);
  table.define({"native_layer_norm_backward"}, layer_norm_gradient);
  table.define({"_fused_rms_norm_backward"}, rms_norm_gradient);
  table.define({"native_group_norm_backward"}, group_norm_gradient, strides::suggested_by(1));
  table.define(
      {"native_batch_norm_backward"}, [](Call& call) { return batch_norm_gradient(call, 0, call.flag(7)); },
      strides::suggested_by(1));
  table.define(
      {"cudnn_batch_norm_backward"}, [](Call& call) { return batch_norm_gradient(call, 1, true); },
      strides::suggested);
  table.define({"_weight_norm_interface_backward"}, weight_norm_gradient);
}

}  // namespace firesteel

#include "ir/ops/convolution.h"
#include "ir/ops/statistics.h"

namespace firesteel::convolution {
namespace {

/// Tensor cores want channels last, and cuDNN would otherwise transpose around each call.
bool wants_channels_last(const Call& call) {
  const DType dtype = call.type(0).dtype;
  return call.generates_cuda() && call.type(0).rank() == 4 &&
         (is_half(dtype) || (dtype == DType::F32 && call.capabilities().tf32_convolutions));
}

Value* channels_last(Call& call, int position) {
  return restride(call.tensor(position), strides_for(call.type(position).sizes, MemoryFormat::ChannelsLast))
      .value;
}

}  // namespace

/// The tracer corrects this where PyTorch picks a kernel that does not keep channels last.
Sizes result_strides(Call& call, const Sizes& sizes) {
  for (const int position : {kInput, kWeight}) {
    const MemoryFormat format = suggested_format(call.type(position), call.assume());
    if (format != MemoryFormat::Contiguous) return strides_for(sizes, format);
  }
  return contiguous_strides(sizes);
}

Tensor by_library(Call& call, const Sizes& sizes) {
  const TensorType type = call.type_for(call.type(kInput).dtype, sizes, result_strides(call, sizes));
  return call.call_library(call.node().op, call.args_in_eager_layout(), {type})[0];
}

Tensors gradients_by_library(Call& call, bool of_input, bool of_weight) {
  Attributes args = call.args_in_eager_layout();
  std::vector<TensorType> types = types_of(call.node().results);
  for (int position = 0; wants_channels_last(call) && position < 3; ++position) {
    args[position] = channels_last(call, position);
    if (types[position].rank() == 4)
      types[position].strides = strides_for(types[position].sizes, MemoryFormat::ChannelsLast);
  }
  args.back() = Attributes{of_input, of_weight, false};
  return call.call_library(call.node().op, std::move(args), std::move(types));
}

/// PyTorch adds the bias in a kernel of its own, whereas ours fuses with what follows.
Tensor by_cudnn(Call& call, const Sizes& sizes) {
  const DType dtype = call.type(kInput).dtype;
  Attributes args = call.args_in_eager_layout();
  Sizes strides = result_strides(call, sizes);
  if (wants_channels_last(call)) {
    for (const int position : {kInput, kWeight}) args[position] = channels_last(call, position);
    strides = strides_for(sizes, MemoryFormat::ChannelsLast);
  }
  args[kBias] = {};
  const Tensor result =
      call.call_library(call.node().op, std::move(args), {call.type_for(dtype, sizes, strides)})[0];
  return call.has(kBias) ? cast(widen(result) + along(call.floats(kBias), 1, result.rank()), dtype) : result;
}

}  // namespace firesteel::convolution

#include <algorithm>

#include "ir/ops/matmul.h"
#include "ir/ops/op_table.h"
#include "ir/ops/statistics.h"
#include "ir/ops/windows.h"

namespace firesteel {
namespace {

enum Argument : uint8_t {
  kInput,
  kWeight,
  kBias,
  kStride,
  kPadding,
  kDilation,
  kTransposed,
  kOutputPadding,
  kGroups
};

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

/// Its arguments start with (gradient, input, weight), and end with which of the three results are wanted.
Results gradient_by_library(Call& call) {
  Attributes args = call.args_in_eager_layout();
  std::vector<TensorType> types = types_of(call.node().results);
  for (int position = 0; wants_channels_last(call) && position < 3; ++position) {
    args[position] = channels_last(call, position);
    if (types[position].rank() == 4)
      types[position].strides = strides_for(types[position].sizes, MemoryFormat::ChannelsLast);
  }
  const Attribute wants_bias = std::exchange(std::get<Attributes>(args.back())[2], false);
  Tensors results = call.call_library(call.node().op, std::move(args), std::move(types));
  Dims dims = all_dims(call.type(0).rank());
  dims.erase(dims.begin() + 1);
  if (wants_bias == Attribute(true))
    results[2] = cast(reduce(Combiner::Sum, widen(call.tensor(0)), dims, false), results[2].dtype());
  return results;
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

Sizes transposed_sizes(Call& call, int count) {
  const Sizes& weight = call.type(kWeight).sizes;
  Sizes sizes = call.type(kInput).sizes;
  sizes[1] = weight[1] * call.integer(kGroups);
  for (int k = 0; k < count; ++k) {
    sizes[k + 2] =
        (sizes[k + 2] - 1) * call.per_dim(kStride, count)[k] - call.per_dim(kPadding, count)[k] * 2 +
        (weight[k + 2] - 1) * call.per_dim(kDilation, count)[k] + call.per_dim(kOutputPadding, count)[k] + 1;
  }
  return sizes;
}

/// One window that covers the whole image makes it a plain matrix product.
bool is_one_window(Tensor x, Tensor weight, const std::vector<Window>& windows) {
  const auto is_whole = [](const Window& window) { return window.padding == 0 && window.dilation == 1; };
  return std::ranges::all_of(windows, is_whole) &&
         std::ranges::equal(std::span(x.sizes()).subspan(1), std::span(weight.sizes()).subspan(1));
}

Tensor as_product(Call& call, Tensor x, Tensor weight) {
  const Expr depth = product(std::span(x.sizes()).subspan(1));
  return batched_product(call, reshape(x, {1, x.size(0), depth}),
                         transpose(reshape(weight, {1, weight.size(0), depth}), 1, 2));
}

/// Patches of an image with few channels, which cuDNN's kernels would pad, make a plain matrix product.
bool are_patches(Tensor weight, const std::vector<Window>& windows) {
  const auto tiles = [](const Window& window) {
    return window.padding == 0 && window.dilation == 1 && window.stride == window.length;
  };
  return is_half(weight.dtype()) && std::ranges::all_of(windows, tiles) &&
         !divide_exactly(weight.size(1), 8) &&
         divide_exactly(product(std::span(weight.sizes()).subspan(1)), 8);
}

Tensor patches_by_cublas(Call& call, const std::vector<Window>& windows, Sizes sizes) {
  const Tensor weight = call.tensor(kWeight);
  const int rank = weight.rank();
  Dims order = order_with_last(rank, {1});
  for (int dim = rank; dim < 2 * rank - 2; ++dim) order.push_back(dim);
  std::rotate(sizes.begin() + 1, sizes.begin() + 2, sizes.end());
  const Expr rows = product(std::span(sizes).first(rank - 1));
  const Expr depth = product(std::span(weight.sizes()).subspan(1));
  const Tensor patches =
      reshape(permute(extract_windows(call.tensor(kInput), windows, 0.0), order), {rows, depth});
  const Tensor columns = transpose(reshape(weight, {weight.size(0), depth}), 0, 1);
  Tensor result =
      reshape(call.call_library_into(
                  "aten::mm", {restride(patches, {depth, 1}).value, restride(columns, {1, depth}).value},
                  call.type_for(weight.dtype(), {rows, weight.size(0)})),
              sizes);
  if (call.has(kBias)) result = cast(widen(result) + call.floats(kBias), weight.dtype());
  order = all_dims(rank);
  std::rotate(order.begin() + 1, order.end() - 1, order.end());
  return permute(result, order);
}

Tensor blocked(Call& call, Tensor x, Tensor weight, std::vector<Window> windows) {
  const size_t missing = 3 - windows.size();
  const auto as_volume = [&](Tensor tensor) {
    Sizes sizes = tensor.sizes();
    sizes.insert(sizes.begin() + 2, missing, 1);
    return reshape(tensor, sizes).value;
  };
  windows.insert(windows.begin(), missing, Window{.count = 1, .length = 1});
  const auto each = [&](Expr Window::* field) {
    return Sizes{windows[0].*field, windows[1].*field, windows[2].*field};
  };
  Sizes sizes = each(&Window::count);
  sizes.insert(sizes.begin(), {x.size(0), weight.size(0)});
  return call.emit(Primitive::Convolution,
                   {as_volume(x), as_volume(weight), each(&Window::stride), each(&Window::padding),
                    each(&Window::dilation), call.integer(kGroups)},
                   DType::F32, sizes);
}

/// Only an input's layout is known here: what we compute ourselves lies as suits our kernels.
bool suits_loops(Call& call) {
  constexpr int64_t kMostTaps = 9;
  const Value* source = call.tensor(kInput).value;
  while (const Node* view = as_view(source)) source = view->operand(0);
  return source->producer == nullptr && call.type(kInput).strides[1] == 1 &&
         call.type(kInput).sizes[1] != 1 &&
         product(std::span(call.type(kWeight).sizes).subspan(1)).hint() <= kMostTaps;
}

/// With channels last, a loop of our own takes them as its lanes, and nothing is transposed.
Tensor depthwise_by_loops(Tensor x, Tensor weight, const std::vector<Window>& windows) {
  const int count = static_cast<int>(windows.size());
  Dims order = order_with_last(weight.rank(), {0});
  weight = restride(widen(weight), dense_strides(weight.sizes(), order));
  Sizes sizes = weight.sizes();
  sizes.insert(sizes.begin() + 1, count - 1, 1);
  const Tensor products = widen(extract_windows(x, windows, 0.0)) * reshape(weight, sizes);
  return reduce(Combiner::Sum, products, last_dims(products.rank(), count), false);
}

Tensor convolution(Call& call) {
  const Tensor x = call.tensor(kInput);
  const Tensor weight = call.tensor(kWeight);
  const int count = x.rank() - 2;
  const DType dtype = x.dtype();
  require(is_float(dtype) && weight.dtype() == dtype && (!call.has(kBias) || call.type(kBias).dtype == dtype),
          "it is lowered for operands of one float dtype");
  require(count >= 1 && count <= 3 && weight.rank() == x.rank(), "the ranks do not fit");
  require(call.assume().below(0, x.numel()) && call.assume().below(0, weight.numel()), "an operand is empty");
  if (call.flag(kTransposed))
    return (call.generates_cuda() ? by_cudnn : by_library)(call, transposed_sizes(call, count));

  const Expr groups = call.integer(kGroups);
  require(call.assume().same(x.size(1), weight.size(1) * groups) &&
              call.assume().same(mod(weight.size(0), groups), 0),
          "the channels do not fit");
  Sizes sizes{x.size(0), weight.size(0)};
  std::vector<Window> windows;
  for (int k = 0; k < count; ++k) {
    windows.push_back(Window::sliding(x.size(k + 2), weight.size(k + 2), call.per_dim(kStride, count)[k],
                                      call.per_dim(kPadding, count)[k], call.per_dim(kDilation, count)[k],
                                      false, call.assume()));
    sizes.push_back(windows.back().count);
  }
  if (call.generates_cuda())
    return groups == 1 && are_patches(weight, windows) ? patches_by_cublas(call, windows, sizes)
                                                       : by_cudnn(call, sizes);
  // Matrix units are no help where each output channel reads one input channel.
  const bool is_depthwise = weight.size(1) == 1 && weight.size(0) == groups;
  const bool library_is_faster =
      dtype == DType::BF16 && call.capabilities().bfloat16_dot_products && !is_depthwise;
  if (library_is_faster || !has_own_matrix_kernels(call, compute_type(dtype))) return by_library(call, sizes);

  Tensor result = reshape(is_one_window(x, weight, windows) ? as_product(call, x, weight)
                          : is_depthwise && suits_loops(call)
                              ? depthwise_by_loops(x, weight, windows)
                              : blocked(call, widen(x), is_depthwise ? widen(weight) : weight, windows),
                          sizes);
  if (call.has(kBias)) result = result + along(call.floats(kBias), 1, x.rank());
  return cast(result, dtype);
}

}  // namespace

void define_convolution(OpTable& table) {
  table.define({"convolution"}, convolution, result_strides);
  table.define_library({"convolution_backward"}, gradient_by_library);
}

}  // namespace firesteel

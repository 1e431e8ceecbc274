#include "ir/ops/convolution.h"

#include <algorithm>

#include "ir/ops/matmul.h"
#include "ir/ops/op_table.h"
#include "ir/ops/statistics.h"
#include "ir/ops/tiles.h"

namespace firesteel {
namespace convolution {
namespace {

/// The windows that slide over `image`. The backward has its settings `shift` places later.
Windows windows_over(Call& call, const Sizes& image, const Sizes& weight, int shift = 0) {
  const int count = static_cast<int>(image.size()) - 2;
  Windows windows;
  for (int k = 0; k < count; ++k) {
    windows.push_back(Window::sliding(image[k + 2], weight[k + 2], call.per_dim(kStride + shift, count)[k],
                                      call.per_dim(kPadding + shift, count)[k],
                                      call.per_dim(kDilation + shift, count)[k], false, call.assume()));
  }
  return windows;
}

bool is_depthwise(Tensor weight, const Expr& groups) {
  return weight.size(1) == 1 && weight.size(0) == groups;
}

bool has_own_kernels(const Call& call, Tensor weight, const Windows& windows, const Expr& groups) {
  if (!has_own_matrix_kernels(call, compute_type(weight.dtype()))) return false;
  // Matrix units are no help where each output channel reads one input channel.
  if (weight.dtype() != DType::BF16 || !call.capabilities().bfloat16_dot_products ||
      is_depthwise(weight, groups))
    return true;
  // Winograd's transforms save as much as dot products of pairs do.
  const auto suits_winograd = [](const Window& window) {
    return window.length == 3 && window.stride == 1 && window.dilation == 1;
  };
  return !call.capabilities().bfloat16_matrix_units && windows.size() == 2 &&
         std::ranges::all_of(windows, suits_winograd);
}

/// Multiplying the zeros in the gaps of a stride costs little only where a channel reads one other.
bool transposes_well(const Call& call, Tensor weight, const Windows& windows, const Expr& groups) {
  return has_own_kernels(call, weight, windows, groups) &&
         std::ranges::all_of(windows, [&](const Window& window) {
           return window.stride == 1 || (window.stride == 2 && is_depthwise(weight, groups));
         });
}

/// Otherwise PyTorch is as fast, without a copy of the windows.
bool has_own_weight_gradient(const Call& call, Tensor weight, const Windows& windows, const Expr& groups) {
  return has_own_kernels(call, weight, windows, groups) &&
         (groups == 1 ? product(std::span(weight.sizes()).subspan(2)) == 1
                      : is_depthwise(weight, groups) && call.type(1).strides[1] != 1);
}

Tensor with_bias(Call& call, Tensor result) {
  if (call.has(kBias)) result = widen(result) + along(call.floats(kBias), 1, result.rank());
  return cast(result, call.type(kInput).dtype);
}

Tensor transposed(Call& call, Tensor x, Tensor weight) {
  const int count = x.rank() - 2;
  const Expr groups = call.integer(kGroups);
  Sizes sizes{x.size(0), weight.size(1) * groups};
  Windows windows;
  bool is_plain = x.size(1) == weight.size(0) && divide_exactly(x.size(1), groups);
  for (int k = 0; k < count; ++k) {
    const Window& window =
        windows.emplace_back(Window{x.size(k + 2), weight.size(k + 2), call.per_dim(kStride, count)[k],
                                    call.per_dim(kPadding, count)[k], call.per_dim(kDilation, count)[k]});
    const Expr extra = call.per_dim(kOutputPadding, count)[k];
    sizes.push_back((window.count - 1) * window.stride - window.padding * 2 +
                    (window.length - 1) * window.dilation + extra + 1);
    // PyTorch is left to refuse what is out of range.
    is_plain =
        is_plain &&
        std::ranges::all_of(Sizes{window.padding, window.dilation - 1, extra, window.stride - 1 - extra},
                            provably_non_negative) &&
        call.assume().below(0, sizes.back());
  }
  if (call.generates_cuda()) return by_cudnn(call, sizes);
  if (!is_plain || !transposes_well(call, weight, windows, groups)) return by_library(call, sizes);
  return with_bias(call, transposed_by_own_kernels(call, x, weight, windows, groups, sizes));
}

/// Only an input's layout is known here: what we compute ourselves lies as suits our kernels.
bool has_channels_last(Call& call) {
  const Value* source = call.tensor(kInput).value;
  while (const Node* view = as_view(source)) source = view->operand(0);
  return source->producer == nullptr && call.type(kInput).strides[1] == 1 && call.type(kInput).sizes[1] != 1;
}

/// Whether the windows cover the image like tiles, and are then better copied out for a plain matrix product.
bool suits_patches(Call& call, Tensor x, Tensor weight, const Windows& windows) {
  const bool is_one_window =
      std::ranges::equal(std::span(x.sizes()).subspan(1), std::span(weight.sizes()).subspan(1));
  const auto tiles = [&](const Window& window) {
    return window.padding == 0 && window.dilation == 1 &&
           (window.stride == window.length || (is_one_window && !call.generates_cuda()));
  };
  if (!std::ranges::all_of(windows, tiles)) return false;
  // cuDNN's kernels would pad a few channels.
  if (call.generates_cuda()) {
    return is_half(weight.dtype()) && !divide_exactly(weight.size(1), 8) &&
           divide_exactly(product(std::span(weight.sizes()).subspan(1)), 8);
  }
  // Ours would gather the lanes of a longer stride one by one, and transpose channels that lie last.
  return (is_one_window || windows.back().stride.hint() > 2 || has_channels_last(call)) &&
         has_own_matrix_kernels(call, weight.dtype());
}

bool suits_loops(Call& call) {
  constexpr int64_t kMostTaps = 9;
  const Expr taps = product(std::span(call.type(kWeight).sizes).subspan(1));
  return has_channels_last(call) && taps.hint() <= kMostTaps;
}

Tensor forward(Call& call) {
  const Tensor x = call.tensor(kInput);
  const Tensor weight = call.tensor(kWeight);
  const DType dtype = x.dtype();
  require(is_float(dtype) && weight.dtype() == dtype && (!call.has(kBias) || call.type(kBias).dtype == dtype),
          "it is lowered for operands of one float dtype");
  require(x.rank() >= 3 && x.rank() <= 5 && weight.rank() == x.rank(), "the ranks do not fit");
  require(call.assume().below(0, x.numel()) && call.assume().below(0, weight.numel()), "an operand is empty");
  if (call.flag(kTransposed)) return transposed(call, x, weight);

  const Expr groups = call.integer(kGroups);
  require(call.assume().same(x.size(1), weight.size(1) * groups) &&
              call.assume().same(mod(weight.size(0), groups), 0),
          "the channels do not fit");
  const Windows windows = windows_over(call, x.sizes(), weight.sizes());
  Sizes sizes{x.size(0), weight.size(0)};
  for (const Window& window : windows) sizes.push_back(window.count);
  if (groups == 1 && suits_patches(call, x, weight, windows))
    return with_bias(call, by_patches(call, x, weight, windows));
  if (const std::optional<Tensor> own =
          groups == 1 ? tiles::convolution(call, x, weight, windows) : std::nullopt) {
    const Dims order = order_with_last(x.rank(), {1});
    return tiles::stored(with_bias(call, permute(*own, inverse(order))), dtype, order);
  }
  if (call.generates_cuda()) return by_cudnn(call, sizes);
  if (!has_own_kernels(call, weight, windows, groups)) return by_library(call, sizes);
  return with_bias(call, is_depthwise(weight, groups) && suits_loops(call)
                             ? depthwise_by_loops(x, weight, windows)
                             : by_own_kernels(call, x, weight, windows, groups));
}

/// The arguments are (gradient, input, weight, the bias's sizes, the forward's settings..., which are
/// wanted).
Results backward(Call& call) {
  const Tensor gradient = call.tensor(0);
  const Tensor x = call.tensor(1);
  const Tensor weight = call.tensor(2);
  const Expr groups = call.integer(kGroups + 1);
  const bool is_transposed = call.flag(kTransposed + 1);
  std::array<bool, 3> wanted{};
  for (size_t k = 0; k < wanted.size(); ++k)
    wanted[k] = call.node().args.back().as<Attributes>()[k] == Attribute(true);

  std::array<std::optional<Tensor>, 3> own;
  if (!call.generates_cuda() && is_float(x.dtype()) && x.rank() >= 3 && x.rank() <= 5 &&
      x.rank() == weight.rank() && std::ranges::all_of(Tensors{gradient, x, weight}, [&](Tensor each) {
        return call.assume().below(0, each.numel());
      })) {
    // A transposed convolution is the gradient of a plain one, and so the two swap their roles.
    const auto [image, placed] = is_transposed ? std::pair(gradient, x) : std::pair(x, gradient);
    Windows windows = windows_over(call, image.sizes(), weight.sizes(), 1);
    for (size_t k = 0; k < windows.size(); ++k) windows[k].count = placed.size(static_cast<int>(k) + 2);
    if (wanted[0] && is_transposed && has_own_kernels(call, weight, windows, groups))
      own[0] = by_own_kernels(call, gradient, weight, windows, groups);
    if (wanted[0] && !is_transposed && transposes_well(call, weight, windows, groups))
      own[0] = transposed_by_own_kernels(call, gradient, weight, windows, groups, x.sizes());
    if (wanted[1] && has_own_weight_gradient(call, weight, windows, groups))
      own[1] = weight_gradient(call, image, placed, windows, groups);
  }
  Dims places = all_dims(gradient.rank());
  places.erase(places.begin() + 1);
  if (wanted[2]) own[2] = reduce(Combiner::Sum, widen(gradient), places, false);
  Tensors results = gradients_by_library(call, wanted[0] && !own[0], wanted[1] && !own[1]);
  for (size_t k = 0; k < own.size(); ++k) {
    if (own[k]) results[k] = cast(*own[k], results[k].dtype());
  }
  return results;
}

}  // namespace
}  // namespace convolution

void define_convolution(OpTable& table) {
  table.define({"convolution"}, convolution::forward, convolution::result_strides);
  table.define_library({"convolution_backward"}, convolution::backward);
}

}  // namespace firesteel

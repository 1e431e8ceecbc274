// The ways to lower a convolution. convolution.cpp chooses among them.
#pragma once

#include "ir/ops/call.h"
#include "ir/ops/windows.h"

namespace firesteel::convolution {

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

using Windows = std::vector<Window>;

// In convolution_calls.cpp: what is left to PyTorch.

Sizes result_strides(Call& call, const Sizes& sizes);
Tensor by_library(Call& call, const Sizes& sizes);
Tensor by_cudnn(Call& call, const Sizes& sizes);
/// The gradients of the input and of the weight, as far as they are wanted.
Tensors gradients_by_library(Call& call, bool of_input, bool of_weight);

// In convolution_products.cpp: what becomes our own products and loops. None adds a bias.

/// With one group, and windows that cover the image without overlap. Channels lie last in the result.
Tensor by_patches(Call& call, Tensor x, Tensor weight, const Windows& windows);
Tensor by_own_kernels(Call& call, Tensor x, Tensor weight, Windows windows, const Expr& groups);
/// With channels last, a loop of our own takes them as its lanes, and nothing is transposed.
Tensor depthwise_by_loops(Tensor x, Tensor weight, const Windows& windows);

/// Spreads `x`, which has an element for each window, over an image of `sizes`. That is a plain convolution
/// with the taps reversed, once zeros fill the gaps of a stride.
Tensor transposed_by_own_kernels(Call& call, Tensor x, Tensor weight, const Windows& windows,
                                 const Expr& groups, const Sizes& sizes);
/// For one group, or one for each channel. `gradient` has an element for each window of `image`.
Tensor weight_gradient(Call& call, Tensor image, Tensor gradient, const Windows& windows, const Expr& groups);

}  // namespace firesteel::convolution

// Half-precision products, convolutions and attention on CUDA, as kernels of our own. Those take on the
// pointwise work that follows, and start while the kernel before them ends. Each function gives nothing where
// the GPU or the operands do not suit them, or where a library is likely to be faster.
#pragma once

#include "ir/ops/attention.h"
#include "ir/ops/windows.h"

namespace firesteel::tiles {

/// `a[B, M, K]` times `b[B, K, N]`, in float32. The types have the strides that the operands have in eager.
std::optional<Tensor> product(Call& call, Tensor a, Tensor b, const TensorType& left,
                              const TensorType& right);

/// With one group and without a bias, as `[N, windows..., channels]` in float32.
std::optional<Tensor> convolution(Call& call, Tensor x, Tensor weight, std::vector<Window> windows);

/// The result in float32 and, if it is asked for, the log of each row's total.
std::optional<Tensors> attention(Call& call, const Attention& attention, bool with_log_totals);

/// The gradients of the query, the key and the value, in their dtype.
std::optional<Tensors> attention_gradients(Call& call, const Attention& attention, Tensor gradient,
                                           Tensor result, Tensor log_totals);

/// A result as its kernel stores it, so that no reader makes it store float32 instead.
Tensor stored(Tensor result, DType dtype, std::optional<Dims> order = std::nullopt);

}  // namespace firesteel::tiles

#pragma once

#include "ir/ops/call.h"

namespace firesteel {

/// Whether our own matrix kernels, which accumulate in float32, are the fastest for this dtype.
bool has_own_matrix_kernels(const Call& call, DType dtype);

/// `a[B, M, K]` times `b[B, K, N]`, in the type that they are computed in.
Tensor batched_product(Call& call, Tensor a, Tensor b);

}  // namespace firesteel

#pragma once

#include "ir/builder.h"

namespace firesteel {

/// Softmax in two parts, so that a caller can divide after it has used the weights.
struct Exponentials {
  Tensor shift;
  Tensor weights;  // exp(x - shift)
  Tensor total;

  /// With `zero_if_masked`, a row of nothing but -inf gives zeros rather than NaN.
  Exponentials(Tensor x, const Dims& dims, bool zero_if_masked);
};

}  // namespace firesteel

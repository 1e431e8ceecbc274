// Sliding windows over the last dimensions of a tensor.
#pragma once

#include "ir/builder.h"

namespace firesteel {

/// The windows along one dimension.
struct Window {
  Expr count;
  Expr length;
  Expr stride = 1;
  Expr padding = 0;
  Expr dilation = 1;
  /// Adaptive windows cover the dimension evenly instead, and `length` is the longest.
  bool adaptive = false;

  static Window sliding(const Expr& size, const Expr& length, const Expr& stride, const Expr& padding,
                        const Expr& dilation, bool round_up, Assumptions& assume);
  static Window covering(const Expr& size, const Expr& count);

  /// The first and one past the last position of window `index`, padding included.
  Expr begin(const Expr& index, const Expr& size) const;
  Expr end(const Expr& index, const Expr& size) const;
};

/// `x[..., H, W]` as `[..., windows along H, windows along W, length along H, length along W]`.
Tensor extract_windows(Tensor x, const std::vector<Window>& windows, const Number& outside);

}  // namespace firesteel

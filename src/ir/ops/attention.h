#pragma once

#include "ir/ops/call.h"

namespace firesteel {

/// Scaled dot-product attention over [batch, head, position, feature].
struct Attention {
  Tensor query;
  Tensor key;
  Tensor value;
  std::optional<Tensor> bias;
  double scale;
  bool causal;

  Attribute bias_argument() const { return bias ? Attribute(bias->value) : Attribute(); }
  Sizes score_sizes() const { return {query.size(0), query.size(1), query.size(2), key.size(2)}; }
  Sizes result_sizes() const { return {query.size(0), query.size(1), query.size(2), value.size(3)}; }
};

}  // namespace firesteel

// A wrapper subclass is a tensor made of others, its parts. Programs see only the parts.
#pragma once

#include <ATen/core/TensorBody.h>

#include <functional>

#include "ir/layout.h"

namespace firesteel {

inline bool is_wrapper(const at::TensorBase& tensor) {
  return tensor.key_set().has(c10::DispatchKey::Python);
}

/// How to make a wrapper again, on each call.
struct Wrapping {
  size_t part_count = 0;
  Sizes sizes;  // the symbolic ones among its own sizes, strides and metadata
  std::function<at::Tensor(std::vector<at::Tensor> parts, std::vector<int64_t> sizes)> build;

  at::Tensor around(std::vector<at::Tensor> parts, std::span<const int64_t> symbols) const;
};

/// A write to either then counts for both. Autograd refuses those whose gradient it could not follow.
void mark_as_view(const at::Tensor& view, const at::Tensor& base, bool has_gradient);

}  // namespace firesteel

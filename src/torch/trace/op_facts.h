// What the tracer needs to know of an op, read from its schema.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "ir/ops/op_table.h"

namespace firesteel {

struct OpFacts {
  OpFacts(const c10::OperatorHandle& op, std::span<const std::string> splitting_ops);

  std::string name;
  const OpDef* definition;
  bool is_splitting;
  /// PyTorch defines it by other ops, and autograd, which would have expanded it, was skipped.
  bool is_composite;
  bool is_written_in_ops;  // likewise, but below autograd
  bool has_effects;
  bool returns_view;
  bool changes_layout;  // of its first argument, in place
  std::optional<size_t> device_argument;
  std::optional<size_t> mask_argument;     // says which of its results are wanted
  std::optional<size_t> dropout_argument;  // at zero, it draws no random number
  std::vector<int> written;
  /// For an in-place or `out=` op, the one that returns what this one writes.
  std::optional<c10::OperatorHandle> functional;
};

}  // namespace firesteel

// The tensors that a trace runs on. They have no data, only a place in a traced storage.
#pragma once

#include <ATen/core/TensorBody.h>

#include "ir/graph.h"
#include "torch/trace/sym_node.h"

namespace firesteel {

/// Memory that a tensor and its views share. A write replaces `contents` by a new value, and views
/// made earlier are taken from that again when they are next used.
struct TraceStorage {
  Value* contents;
  Layout layout;  // of `contents` within the storage
  int version = 0;
  int input = -1;  // the graph input that it came from
  /// Another storage holds the same memory, through a view that has no rule of ours.
  std::shared_ptr<TraceStorage> alias_of;
  bool is_aliased = false;
  c10::Storage identity = make_identity();

  static c10::Storage make_identity();
};

class TraceTensor final : public c10::TensorImpl {
 public:
  TraceTensor(std::shared_ptr<TraceStorage> storage, Layout place, Value* current, SharedAssumptions assume);

  static TraceTensor* of(const at::Tensor& tensor);
  /// A view is an inference tensor only if its base is.
  void inherit_keys(const TraceTensor& base) { key_set_ = base.key_set_; }
  void move_to(Layout place, Value* current);
  const SharedAssumptions& assumptions() const { return assume_; }

  std::shared_ptr<TraceStorage> memory;
  Layout layout;
  Value* value;  // what it held at `version` of its storage
  int version;

 private:
  using Pointer = c10::intrusive_ptr<TensorImpl>;
  Pointer shallow_copy_and_detach(const c10::VariableVersion& counter, bool allow_change) const override;
  Pointer shallow_copy_and_detach(c10::VariableVersion&& counter, bool allow_change) const override;
  void shallow_copy_from(const Pointer& other) override;

  // Code that cannot take symbolic sizes gets the traced ones, under a guard.
  c10::IntArrayRef sizes_custom() const override { return fix(layout.sizes, fixed_sizes_); }
  c10::IntArrayRef strides_custom() const override { return fix(layout.strides, fixed_strides_); }
  int64_t numel_custom() const override { return assume_->specialize(layout.numel()); }
  int64_t storage_offset_custom() const override { return assume_->specialize(layout.offset); }
  c10::IntArrayRef fix(const Sizes& exprs, std::vector<int64_t>& values) const;

  SharedAssumptions assume_;
  mutable std::vector<int64_t> fixed_sizes_;
  mutable std::vector<int64_t> fixed_strides_;
};

}  // namespace firesteel

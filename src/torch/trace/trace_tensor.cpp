#include "torch/trace/trace_tensor.h"

#include "support/errors.h"
#include "torch/conversions.h"

namespace firesteel {

c10::Storage TraceStorage::make_identity() {
  constexpr int64_t kAnySize = int64_t{1} << 50;
  c10::Storage storage(c10::Storage::use_byte_size_t(), kAnySize, c10::DataPtr(nullptr, c10::kMeta));
  // A kernel that reaches for the data must raise, not crash.
  storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
      "it reads a tensor's data outside the dispatcher");
  return storage;
}

// With the Meta key, PyTorch's composite ops and autograd formulas take their traceable paths.
TraceTensor::TraceTensor(std::shared_ptr<TraceStorage> storage, Layout place, Value* current,
                         SharedAssumptions assume)
    : TensorImpl(c10::DispatchKeySet({c10::DispatchKey::Meta, c10::DispatchKey::Fake}),
                 c10::scalarTypeToTypeMeta(to_scalar_type(current->type.dtype)),
                 c10::Device(current->type.device)),
      memory(std::move(storage)),
      value(current),
      version(memory->version),
      assume_(std::move(assume)) {
  key_set_ = key_set_ | c10::getAutocastRelatedKeySetFromBackend(
                            c10::toBackendComponent(c10::computeDispatchKey({}, {}, device_default())));
  move_to(std::move(place), current);
}

TraceTensor* TraceTensor::of(const at::Tensor& tensor) {
  return dynamic_cast<TraceTensor*>(tensor.unsafeGetTensorImpl());
}

void TraceTensor::move_to(Layout place, Value* current) {
  layout = std::move(place);
  value = current;
  version = memory->version;
  storage_ = memory->identity;
  const auto symbolic = [&](const Sizes& exprs) {
    c10::SymDimVector integers;
    for (const Expr& expr : exprs) integers.push_back(to_symint(expr, assume_));
    return integers;
  };
  set_sizes_and_strides(symbolic(layout.sizes), symbolic(layout.strides), to_symint(layout.offset, assume_));
}

TraceTensor::Pointer TraceTensor::shallow_copy_and_detach(const c10::VariableVersion& counter,
                                                          bool /*allow_change*/) const {
  auto copy = c10::make_intrusive<TraceTensor>(memory, layout, value, assume_);
  copy->version = version;
  copy->inherit_keys(*this);
  if (!copy->is_inference()) copy->set_version_counter(counter);
  return copy;
}

TraceTensor::Pointer TraceTensor::shallow_copy_and_detach(c10::VariableVersion&& counter,
                                                          bool allow_change) const {
  const c10::VariableVersion kept = std::move(counter);
  return shallow_copy_and_detach(kept, allow_change);
}

void TraceTensor::shallow_copy_from(const Pointer& /*other*/) {
  unsupported("it assigns to a tensor's .data");
}

c10::IntArrayRef TraceTensor::fix(const Sizes& exprs, std::vector<int64_t>& values) const {
  values.resize(exprs.size());
  std::ranges::transform(exprs, values.begin(), [&](const Expr& expr) { return assume_->specialize(expr); });
  return values;
}

}  // namespace firesteel

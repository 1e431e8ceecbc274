// Reads the arguments that the dispatcher hands over.
#pragma once

#include "torch/conversions.h"
#include "torch/trace/recorder.h"

namespace firesteel {

inline bool is_tensor(const c10::IValue& value) { return value.isTensor() && value.toTensor().defined(); }
inline bool is_number(const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl()->is_wrapped_number(); }

/// Reads a real tensor's one element without the dispatcher, which is ours for now.
inline c10::Scalar real_element_of(const at::Tensor& real) {
  const Interception real_ops(nullptr);
  return real.item();
}

inline Attribute number_attribute(const c10::Scalar& number) {
  require(!number.isComplex(), "complex numbers are not traced");
  if (number.isBoolean()) return number.toBool();
  return number.isFloatingPoint() ? Attribute(number.toDouble()) : Attribute(number.toLong());
}

inline Sizes sizes_of(const c10::IValue& list) { return to_exprs(list.toSymIntVector()); }

}  // namespace firesteel

// Between PyTorch's types and the IR's.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "ir/graph.h"
#include "schedule/program.h"

namespace firesteel {

/// Throws Unsupported for a type that the IR has no name for.
DType to_dtype(c10::ScalarType type);
c10::ScalarType to_scalar_type(DType dtype);

c10::OperatorHandle find_op(const std::string& name);

/// `traced` converts the leaves that only a trace knows: tensors and symbolic numbers.
Attribute to_attribute(const c10::IValue& value, const c10::TypePtr& type,
                       FunctionRef<Attribute(const c10::IValue&)> traced);
/// `next_operand` is asked once for each value in the attribute, in order.
c10::IValue to_ivalue(const Attribute& attribute, const c10::TypePtr& type, std::span<const int64_t> sizes,
                      FunctionRef<c10::IValue()> next_operand);

/// Calls `visit` on the value, or on each element if it is a list.
void for_each_leaf(const c10::IValue& value, FunctionRef<void(const c10::IValue&)> visit);
bool is_written(const c10::Argument& argument);

[[noreturn]] void raise(const Failure& failure);
/// Strides of size-one dimensions do not count.
bool has_strides(const at::Tensor& tensor, c10::IntArrayRef strides);
/// Along a stride of zero all elements are one, which `copy_` refuses to write more than once.
void copy_once(at::Tensor target, at::Tensor source);
c10::DimVector evaluate(const Sizes& exprs, std::span<const int64_t> sizes);

}  // namespace firesteel

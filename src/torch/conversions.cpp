#include "torch/conversions.h"

#include <ATen/ScalarOps.h>

#include "support/errors.h"

namespace firesteel {
namespace {

c10::TypePtr without_optional(const c10::TypePtr& type) {
  return type->kind() == c10::TypeKind::OptionalType ? type->containedType(0) : type;
}

c10::IValue number_as(const c10::Scalar& number, const c10::TypePtr& type) {
  if (type->kind() == c10::TypeKind::TensorType) return at::native::wrapped_scalar_tensor(number);
  if (type->kind() == c10::TypeKind::FloatType) return number.toDouble();
  return number;
}

}  // namespace

DType to_dtype(c10::ScalarType type) {
  switch (type) {
#define X(name, torch_name, text, bytes, kind) \
  case c10::ScalarType::torch_name: return DType::name;
    FIRESTEEL_DTYPES(X)
#undef X
    default: unsupported("tensors of type ", type, " are not traced");
  }
}

c10::ScalarType to_scalar_type(DType dtype) {
  static constexpr std::array kTypes = {
#define X(name, torch_name, text, bytes, kind) c10::ScalarType::torch_name,
      FIRESTEEL_DTYPES(X)
#undef X
  };
  return kTypes[static_cast<size_t>(dtype)];
}

c10::OperatorHandle find_op(const std::string& name) {
  const size_t dot = name.find('.');
  return c10::Dispatcher::singleton().findSchemaOrThrow(
      name.substr(0, dot).c_str(), dot == std::string::npos ? "" : name.c_str() + dot + 1);
}

Attribute to_attribute(const c10::IValue& value, const c10::TypePtr& type,
                       FunctionRef<Attribute(const c10::IValue&)> traced) {
  if (value.isNone()) return {};
  if (value.isTensor()) return value.toTensor().defined() ? traced(value) : Attribute();
  const c10::TypePtr plain = without_optional(type);
  if (plain->kind() == c10::TypeKind::ScalarTypeType) return to_dtype(value.toScalarType());
  if (value.isSymBool() || value.isSymInt() || value.isSymFloat()) return traced(value);
  if (value.isBool()) return value.toBool();
  if (value.isInt()) return value.toInt();
  if (value.isDouble()) return value.toDouble();
  if (value.isString()) return value.toStringRef();
  if (value.isDevice()) return value.toDevice().str();
  require(value.isList(), "an argument of type ", value.tagKind(), " is not traced");
  Attributes elements;
  for (const c10::IValue& element : value.toListRef())
    elements.push_back(to_attribute(element, plain->containedType(0), traced));
  return elements;
}

c10::IValue to_ivalue(const Attribute& attribute, const c10::TypePtr& type, std::span<const int64_t> sizes,
                      FunctionRef<c10::IValue()> next_operand) {
  if (attribute.is_none())
    return type->kind() == c10::TypeKind::TensorType ? c10::IValue(at::Tensor()) : c10::IValue();
  const c10::TypePtr plain = without_optional(type);
  if (attribute.is<Value*>()) {
    const c10::IValue operand = next_operand();
    return operand.isTensor() ? operand : number_as(operand.toScalar(), plain);
  }
  if (attribute.is<bool>()) return number_as(attribute.as<bool>(), plain);
  if (attribute.is<Expr>()) return number_as(attribute.as<Expr>().evaluate(sizes), plain);
  if (attribute.is<double>()) return number_as(attribute.as<double>(), plain);
  if (attribute.is<DType>()) return to_scalar_type(attribute.as<DType>());
  if (attribute.is<std::string>()) {
    const auto& text = attribute.as<std::string>();
    return plain->kind() == c10::TypeKind::DeviceObjType ? c10::IValue(c10::Device(text)) : c10::IValue(text);
  }
  c10::impl::GenericList list(plain->containedType(0));
  for (const Attribute& element : attribute.as<Attributes>())
    list.push_back(to_ivalue(element, plain->containedType(0), sizes, next_operand));
  return list;
}

void for_each_leaf(const c10::IValue& value, FunctionRef<void(const c10::IValue&)> visit) {
  if (!value.isList()) return visit(value);
  for (const c10::IValue& element : value.toListRef()) visit(element);
}

bool is_written(const c10::Argument& argument) {
  const c10::AliasInfo* alias = argument.alias_info();
  return alias != nullptr &&
         (alias->isWrite() || std::ranges::any_of(alias->containedTypes(), &c10::AliasInfo::isWrite));
}

void raise(const Failure& failure) {
  TORCH_CHECK_INDEX(failure.exception != "IndexError", failure.message);
  TORCH_CHECK(false, failure.message);
}

bool has_strides(const at::Tensor& tensor, c10::IntArrayRef strides) {
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) != strides[dim]) return false;
  }
  return true;
}

void copy_once(at::Tensor target, at::Tensor source) {
  for (int64_t dim = 0; dim < target.dim(); ++dim) {
    if (target.stride(dim) == 0 && target.size(dim) > 1)
      std::tie(target, source) = std::pair(target.narrow(dim, 0, 1), source.narrow(dim, 0, 1));
  }
  target.copy_(source);
}

c10::DimVector evaluate(const Sizes& exprs, std::span<const int64_t> sizes) {
  c10::DimVector values;
  for (const Expr& expr : exprs) values.push_back(expr.evaluate(sizes));
  return values;
}

}  // namespace firesteel

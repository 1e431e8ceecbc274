#include "ir/ops/call.h"

#include <algorithm>
#include "ir/accessors.h"

namespace firesteel {

const Attribute& Call::arg(size_t position) const {
  ensure(position < node_.args.size(), "argument ", position, " is missing");
  return node_.args[position];
}

const TensorType& Call::type(size_t position) const {
  require(is_tensor(position), "argument ", position, " is not a tensor");
  return node_.operand(position)->type;
}

Tensor Call::tensor(const Attribute& attribute) {
  require(attribute.is<Value*>(), "a number stands for a tensor");
  const Tensor operand = on_own_device(attribute);
  if (operand.value->type.device == device()) return operand;
  require(operand.rank() == 0 && operand.value->type.device == "cpu",
          "the operands are on different devices");
  if (const std::optional<Number> known = constant_of(operand.value))
    return constant(*known, operand.dtype());
  return transfer(operand, true);
}

Tensors Call::tensors(size_t position) {
  Tensors result;
  for (const Attribute& element : arg(position).as<Attributes>()) result.push_back(tensor(element));
  return result;
}

Tensor Call::floats(int position) {
  require(is_float(type(position).dtype), "it is lowered for floats, not for ", type(position).dtype);
  return widen(tensor(position));
}

Tensor Call::operand(int position, DType dtype) {
  const Attribute& given = arg(position);
  if (given.is<Value*>()) return cast(tensor(position), dtype);
  if (given.is<Expr>() && !given.as<Expr>().is_constant()) return iota(given.as<Expr>(), {}, dtype);
  const Number number =
      given.is<double>() ? Number(given.as<double>()) : Number(integer(position).constant());
  require(fits(number, dtype), "a number is out of range for ", dtype);
  return constant(number, dtype);
}

Attributes Call::args_in_eager_layout() {
  Node copy{.args = node_.args};
  copy.replace_operands([&](Value* operand) {
    TensorType type = operand->type;
    type.offset = 0;
    return emit(Primitive::Restride, {lowered_(operand)}, std::move(type)).value;
  });
  return std::move(copy.args);
}

Tensors Call::by_library_with(Attributes args) {
  Node kept = node_;
  kept.args = std::move(args);

  Tensors results;
  for (Value* result : graph().append(std::move(kept), types_of(node_.results))->results)
    results.push_back(wrap(result));
  return results;
}

Expr Call::integer(size_t position) const {
  const Attribute& given = arg(position);
  if (given.is<bool>()) return given.as<bool>() ? 1 : 0;
  require(given.is<Expr>(), "argument ", position, " is not an integer");
  return assume().refined(given.as<Expr>());
}

Sizes Call::sizes(size_t position) const {
  Sizes given = arg(position).sizes();
  for (Expr& size : given) size = assume().refined(size);
  return given;
}

bool Call::is_real(size_t position) const {
  return arg(position).is<double>() || (arg(position).is<Value*>() && !is_tensor(position));
}

Sizes Call::per_dim(size_t position, int count) const {
  const Sizes given = sizes(position);
  require(given.size() == 1 || std::ssize(given) == count, "argument ", position, " has the wrong length");
  return given.size() == 1 ? Sizes(count, given[0]) : given;
}

double Call::real(size_t position) const {
  return arg(position).is<double>() ? arg(position).as<double>() : static_cast<double>(fixed(position));
}

DType Call::dtype_or(size_t position, DType otherwise) const {
  return has(position) ? arg(position).as<DType>() : otherwise;
}

MemoryFormat Call::format_or(size_t position, MemoryFormat otherwise) const {
  return has(position) ? static_cast<MemoryFormat>(fixed(position)) : otherwise;
}

int Call::wrap_dim(int64_t dim, int rank) {
  rank = std::max(rank, 1);
  require(dim >= -rank && dim < rank, "dimension ", dim, " is out of range");
  return static_cast<int>(dim < 0 ? dim + rank : dim);
}

Dims Call::dims(size_t position, int rank) const {
  Dims result;
  for (const Expr& given : arg(position).is<Expr>() ? Sizes{integer(position)} : sizes(position)) {
    const int dim = wrap_dim(assume().specialize(given), rank);
    require(std::ranges::count(result, dim) == 0, "dimension ", dim, " is named twice");
    if (rank > 0) result.push_back(dim);
  }
  return result;
}

DType promote(DType a, DType b) {
  if (a == b) return a;
  require(!is_opaque(a) && !is_opaque(b), "no generated code mixes ", a, " and ", b);
  const auto [narrow, wide] = std::minmax(a, b);
  if (narrow == DType::U8 && wide == DType::I8) return DType::I16;
  return is_half(narrow) && is_half(wide) ? DType::F32 : wide;
}

DType result_type(const Call& call, std::span<const int> positions) {
  // Tensors with dimensions, then those without, then numbers: a later group matters only if it
  // is of a higher kind.
  std::array<std::optional<DType>, 3> groups;
  for (const int position : positions) {
    if (!call.has(position)) continue;
    const Attribute& arg = call.arg(position);
    size_t group = 2;
    DType dtype = arg.is<bool>() ? DType::Bool : DType::I64;
    if (call.is_real(position)) dtype = call.default_float();
    if (call.is_tensor(position)) {
      dtype = call.type(position).dtype;
      group = call.type(position).rank() > 0 ? 0 : 1;
    }
    require(!is_opaque(dtype), "no generated code computes with ", dtype);
    groups[group] = promote(groups[group].value_or(dtype), dtype);
  }
  std::optional<DType> result;
  for (const std::optional<DType>& group : groups) {
    if (group && (!result || info(*group).kind > info(*result).kind)) result = group;
  }
  return result.value_or(DType::Bool);
}

}  // namespace firesteel

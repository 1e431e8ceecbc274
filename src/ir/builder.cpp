#include "ir/builder.h"

#include <algorithm>
#include "ir/text.h"

namespace firesteel {
namespace {

Attributes expand_all(const Tensors& tensors, const Sizes& sizes) {
  Attributes values;
  for (const Tensor& tensor : tensors) values.emplace_back(expand(tensor, sizes).value);
  return values;
}

std::string name_of(Combiner combiner) { return std::string(info(combiner).name); }

}  // namespace

TensorType Builder::type_for(DType dtype, Sizes sizes, std::optional<Sizes> strides) const {
  if (!strides) strides = contiguous_strides(sizes);
  return {{std::move(sizes), *std::move(strides), 0}, dtype, device_};
}

Tensor Builder::emit(Primitive primitive, Attributes args, TensorType type) {
  std::vector<TensorType> types;
  types.push_back(std::move(type));
  return emit_all(primitive, std::move(args), std::move(types))[0];
}

Tensor Builder::emit(Primitive primitive, Attributes args, DType dtype, Sizes sizes) {
  return emit(primitive, std::move(args), type_for(dtype, std::move(sizes)));
}

Tensors Builder::call_library(std::string op, Attributes args, std::vector<TensorType> types) {
  return append({.op = std::move(op), .args = std::move(args)}, std::move(types));
}

Tensors Builder::emit_all(Primitive primitive, Attributes args, std::vector<TensorType> types) {
  return append({.op = std::string(info(primitive).name), .primitive = primitive, .args = std::move(args)},
                std::move(types));
}

Tensors Builder::append(Node node, std::vector<TensorType> types) {
  node.origin = origin_;
  Tensors results;
  for (Value* result : graph_.append(std::move(node), std::move(types))->results)
    results.push_back(wrap(result));
  return results;
}

Tensor Builder::call_library_into(const std::string& op, Attributes args, TensorType type) {
  args.emplace_back(emit(Primitive::Empty, {}, type).value);
  const Tensor result = call_library(op + ".out", std::move(args), {std::move(type)})[0];
  result.value->producer->mutated_args = {static_cast<int>(result.value->producer->args.size()) - 1};
  return result;
}

Tensor Builder::transfer(Tensor source, bool non_blocking) {
  const TensorType& type = source.value->type;
  const Tensor dense = emit(Primitive::Restride, {source.value},
                            {{type.sizes, contiguous_strides(type.sizes), 0}, type.dtype, type.device});
  return call_library("aten::_to_copy", {dense.value, {}, {}, device_, {}, non_blocking, {}},
                      {type_for(type.dtype, type.sizes)})[0];
}

Tensor Builder::constant(const Number& number, DType dtype, Sizes sizes) {
  require(!is_opaque(dtype), "no generated code computes with ", dtype);
  return emit(Primitive::Constant, {to_attribute(convert(number, dtype))}, dtype, std::move(sizes));
}

Tensor Builder::iota(const Expr& expr, Sizes sizes, DType dtype) {
  if (expr.is_constant()) return constant(expr.constant(), dtype, std::move(sizes));
  return cast(emit(Primitive::Iota, {expr}, DType::I64, std::move(sizes)), dtype);
}

Tensor map(ScalarOp op, std::initializer_list<Operand> operands) {
  const bool selects = op == ScalarOp::Where;
  Builder* builder = nullptr;
  Sizes sizes;
  std::optional<DType> dtype;
  for (const Operand& operand : operands) {
    if (!operand.tensor) continue;
    builder = operand.tensor->builder;
    sizes = broadcast_sizes(sizes, operand.tensor->sizes(), builder->assume());
    if (!selects || &operand != operands.begin()) dtype = operand.tensor->dtype();
  }
  if (builder == nullptr || !dtype) fail(info(op).name, " needs a tensor among its operands");
  require(accepts(op, *dtype), info(op).name, " is not defined for ", *dtype);
  Attributes args{std::string(info(op).name)};
  for (const Operand& operand : operands) {
    const Tensor full =
        operand.tensor ? expand(*operand.tensor, sizes) : builder->constant(operand.number, *dtype, sizes);
    args.emplace_back(full.value);
  }
  const bool compares = info(op).scalar_class == ScalarClass::Compare;
  return builder->emit(Primitive::Map, std::move(args), compares ? DType::Bool : *dtype, std::move(sizes));
}

Tensor cast(Tensor x, DType dtype) {
  if (x.dtype() == dtype) return x;
  require(!is_opaque(x.dtype()) && !is_opaque(dtype), "no generated code converts ", x.dtype(), " to ",
          dtype);
  return x.builder->emit(Primitive::Map, {std::string(info(ScalarOp::Cast).name), x.value}, dtype, x.sizes());
}

Tensor check(Tensor condition, const std::string& exception, const std::string& message) {
  return condition.builder->emit(Primitive::Check, {condition.value, exception, message}, DType::Bool,
                                 condition.sizes());
}

Sizes broadcast_sizes(const Sizes& a, const Sizes& b, Assumptions& assume) {
  if (a.size() < b.size()) return broadcast_sizes(b, a, assume);
  Sizes result = a;
  for (size_t dim = 0; dim < b.size(); ++dim) {
    Expr& size = result[dim + a.size() - b.size()];
    if (b[dim] == 1 || size == b[dim]) continue;
    if (size == 1 || ((size.is_late() || size.hint() != b[dim].hint()) && assume.same(size, 1))) {
      size = b[dim];
    } else if (!assume.same(size, b[dim]) && assume.same(b[dim], 1)) {
      continue;
    } else {
      require(assume.same(size, b[dim]), "sizes ", a, " and ", b, " do not broadcast");
      if (b[dim].is_constant() || (size.is_late() && !b[dim].is_late())) size = b[dim];
    }
  }
  return result;
}

Tensor reindex(Tensor source, const Sizes& sizes, const Sizes& index, const Tensors& index_tensors) {
  return source.builder->emit(Primitive::Reindex, {source.value, index, expand_all(index_tensors, sizes)},
                              source.dtype(), sizes);
}

Tensor expand(Tensor x, const Sizes& sizes) {
  if (x.sizes() == sizes) return x;
  const int added = static_cast<int>(sizes.size()) - x.rank();
  require(added >= 0, "sizes ", x.sizes(), " do not broadcast to ", sizes);
  Assumptions& assume = x.builder->assume();
  Sizes index(x.rank());
  for (int dim = 0; dim < x.rank(); ++dim) {
    const Expr& size = sizes[dim + added];
    if (x.size(dim) == 1 || (!assume.same(x.size(dim), size) && assume.same(x.size(dim), 1))) continue;
    require(assume.same(x.size(dim), size), "sizes ", x.sizes(), " do not broadcast to ", sizes);
    index[dim] = Expr::index(dim + added, size);
  }
  return reindex(x, sizes, index);
}

Tensor reshape(Tensor x, const Sizes& sizes) {
  if (x.sizes() == sizes) return x;
  if (x.numel() == 0) return reindex(x, sizes, Sizes(x.rank()));
  return reindex(x, sizes, unflatten(flatten(indices_over(sizes), sizes), x.sizes()));
}

Tensor permute(Tensor x, const Dims& order) {
  if (std::ranges::is_sorted(order)) return x;
  const Sizes sizes = permuted(x.sizes(), order);
  return reindex(x, sizes, permuted(indices_over(sizes), inverse(order)));
}

Tensor transpose(Tensor x, int a, int b) {
  Dims order = all_dims(x.rank());
  std::swap(order[a], order[b]);
  return permute(x, order);
}

Tensor along(Tensor vector, int dim, int rank) {
  Sizes sizes(rank, 1);
  sizes[dim] = vector.numel();
  return reshape(vector, sizes);
}

Dims order_with_last(int rank, const Dims& dims) {
  Dims order = all_dims(rank);
  std::erase_if(order, [&](int dim) { return std::ranges::count(dims, dim) != 0; });
  order.insert(order.end(), dims.begin(), dims.end());
  return order;
}

Tensor piecewise(const Sizes& sizes, const std::vector<Piece>& pieces) {
  Attributes args;
  for (const Piece& piece : pieces) {
    Sizes conditions = piece.conditions;
    const auto never = [](const Expr& condition) { return provably_non_negative(-condition - 1); };
    if (&piece == &pieces.back()) conditions.clear();
    if (std::ranges::any_of(conditions, never)) continue;
    std::erase_if(conditions, provably_non_negative);
    if (conditions.empty() && args.empty()) return reindex(piece.source, sizes, piece.index);
    args.emplace_back(Attributes{piece.source.value, piece.index, conditions});
    if (conditions.empty()) break;
  }
  const Tensor& first = pieces.front().source;
  return first.builder->emit(Primitive::Piecewise, std::move(args), first.dtype(), sizes);
}

Tensor reduce(Combiner combiner, Tensor x, const Dims& dims, bool keep) {
  require(accepts(info(combiner).op, x.dtype()), "no generated code reduces ", x.dtype());
  const Tensor moved = permute(x, order_with_last(x.rank(), dims));
  const Sizes sizes(moved.sizes().begin(), moved.sizes().end() - std::ssize(dims));
  const DType dtype = finds_position(combiner) ? DType::I64 : x.dtype();
  const Tensor result = x.builder->emit(Primitive::Reduce, {name_of(combiner), moved.value}, dtype, sizes);
  if (!keep) return result;
  Sizes kept = x.sizes();
  for (const int dim : dims) kept[dim] = 1;
  return reshape(result, kept);
}

Tensor scan(Combiner combiner, Tensor x, int dim) {
  if (x.rank() == 0) return x;
  const Dims order = order_with_last(x.rank(), {dim});
  const Tensor moved = permute(x, order);
  return permute(x.builder->emit(Primitive::Scan, {name_of(combiner), moved.value}, x.dtype(), moved.sizes()),
                 inverse(order));
}

Tensor scatter(Combiner combiner, Tensor base, Tensor updates, const Sizes& index,
               const Tensors& index_tensors) {
  require(base.dtype() == updates.dtype(), "the updates are ", updates.dtype(), ", not ", base.dtype());
  require(combiner == Combiner::Replace || !is_opaque(base.dtype()), "no generated code adds ", base.dtype());
  return base.builder->emit(
      Primitive::Scatter,
      {name_of(combiner), base.value, updates.value, index, expand_all(index_tensors, updates.sizes())},
      base.dtype(), base.sizes());
}

Value* standing_for(Builder& builder, Value* value, const Value& old) {
  if (!can_stand_for(value->type, old.type))
    fail(value->type, " cannot stand for ", old.type,
         old.producer ? ", the result of " + describe(*old.producer) : "");
  if (value->type.sizes == old.type.sizes && value->type.strides == old.type.strides) return value;
  return builder.graph()
      .append({.op = "aten::clone", .args = {value, {}}, .origin = builder.origin()}, {old.type})
      ->result();
}

Tensor restride(Tensor x, const Sizes& strides) {
  return x.builder->emit(Primitive::Restride, {x.value}, x.builder->type_for(x.dtype(), x.sizes(), strides));
}

}  // namespace firesteel

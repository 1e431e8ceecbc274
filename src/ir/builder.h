// Builds primitives with the look of tensor code: operands broadcast, and numbers take the
// tensor's dtype.
#pragma once

#include <optional>

#include "ir/accessors.h"
#include "ir/graph.h"

namespace firesteel {

class Builder;

struct Tensor {
  Builder* builder = nullptr;
  Value* value = nullptr;

  DType dtype() const { return value->type.dtype; }
  const Sizes& sizes() const { return value->type.sizes; }
  int rank() const { return value->type.rank(); }
  Expr numel() const { return value->type.numel(); }
  /// A negative `dim` counts from the end.
  const Expr& size(int dim) const { return sizes().at(dim < 0 ? dim + rank() : dim); }
};

using Tensors = std::vector<Tensor>;

class Builder {
 public:
  Builder(Graph& graph, Assumptions& assume, Origin origin, std::string device)
      : graph_(graph), assume_(assume), origin_(std::move(origin)), device_(std::move(device)) {}

  Tensor wrap(Value* value) { return {this, value}; }
  TensorType type_for(DType dtype, Sizes sizes, std::optional<Sizes> strides = {}) const;
  Tensor emit(Primitive primitive, Attributes args, TensorType type);
  Tensor emit(Primitive primitive, Attributes args, DType dtype, Sizes sizes);
  Tensors emit_all(Primitive primitive, Attributes args, std::vector<TensorType> types);
  /// Leaves an op to PyTorch's dispatcher, by choice.
  Tensors call_library(std::string op, Attributes args, std::vector<TensorType> types);
  /// Likewise for an op's `out=` form, so that its result goes where the memory plan puts it.
  Tensor call_library_into(const std::string& op, Attributes args, TensorType type);
  /// Copies a tensor to this builder's device.
  Tensor transfer(Tensor source, bool non_blocking);

  Tensor constant(const Number& number, DType dtype, Sizes sizes = {});
  /// The value of an expression of the indices over `sizes`.
  Tensor iota(const Expr& expr, Sizes sizes = {}, DType dtype = DType::I64);

  Graph& graph() const { return graph_; }
  const Origin& origin() const { return origin_; }
  Assumptions& assume() const { return assume_; }
  DType default_float() const { return graph_.default_float; }
  const std::string& device() const { return device_; }
  bool on_cpu() const { return device_ == "cpu"; }

 private:
  Tensors append(Node node, std::vector<TensorType> types);

  Graph& graph_;
  Assumptions& assume_;
  Origin origin_;
  std::string device_;
};

/// A tensor, or a number that takes the dtype of the tensors beside it.
struct Operand {
  Operand(Tensor operand) : tensor(operand) {}
  Operand(double operand) : number(operand) {}

  std::optional<Tensor> tensor;
  double number = 0;
};

Tensor map(ScalarOp op, std::initializer_list<Operand> operands);
Tensor cast(Tensor x, DType dtype);
inline Tensor widen(Tensor x) { return cast(x, compute_type(x.dtype())); }

using In = const Operand&;
inline Tensor operator+(In a, In b) { return map(ScalarOp::Add, {a, b}); }
inline Tensor operator-(In a, In b) { return map(ScalarOp::Sub, {a, b}); }
inline Tensor operator*(In a, In b) { return map(ScalarOp::Mul, {a, b}); }
inline Tensor operator/(In a, In b) { return map(ScalarOp::Div, {a, b}); }
inline Tensor operator&(In a, In b) { return map(ScalarOp::And, {a, b}); }
inline Tensor operator|(In a, In b) { return map(ScalarOp::Or, {a, b}); }
inline Tensor operator<(In a, In b) { return map(ScalarOp::Less, {a, b}); }
inline Tensor operator>(In a, In b) { return map(ScalarOp::Less, {b, a}); }
inline Tensor operator<=(In a, In b) { return map(ScalarOp::LessEqual, {a, b}); }
inline Tensor operator>=(In a, In b) { return map(ScalarOp::LessEqual, {b, a}); }
inline Tensor operator-(Tensor x) { return map(ScalarOp::Neg, {x}); }
inline Tensor operator~(Tensor x) { return map(ScalarOp::Not, {x}); }
inline Tensor eq(In a, In b) { return map(ScalarOp::Equal, {a, b}); }
inline Tensor ne(In a, In b) { return map(ScalarOp::NotEqual, {a, b}); }
inline Tensor where(Tensor condition, In a, In b) { return map(ScalarOp::Where, {condition, a, b}); }
inline Tensor maximum(In a, In b) { return map(ScalarOp::Max, {a, b}); }
inline Tensor minimum(In a, In b) { return map(ScalarOp::Min, {a, b}); }
inline Tensor fma(In a, In b, In c) { return map(ScalarOp::Fma, {a, b, c}); }
inline Tensor abs(Tensor x) { return map(ScalarOp::Abs, {x}); }
inline Tensor floor(Tensor x) { return map(ScalarOp::Floor, {x}); }
inline Tensor exp(Tensor x) { return map(ScalarOp::Exp, {x}); }
inline Tensor log(Tensor x) { return map(ScalarOp::Log, {x}); }
inline Tensor log1p(Tensor x) { return map(ScalarOp::Log1p, {x}); }
inline Tensor tanh(Tensor x) { return map(ScalarOp::Tanh, {x}); }
inline Tensor sqrt(Tensor x) { return map(ScalarOp::Sqrt, {x}); }
inline Tensor rsqrt(Tensor x) { return 1 / sqrt(x); }
inline Tensor sigmoid(Tensor x) { return 1 / (1 + exp(-x)); }
inline Tensor is_nan(Tensor x) { return ne(x, x); }

/// Yields `condition`, and makes the call raise Python's `exception` if it is false anywhere.
Tensor check(Tensor condition, const std::string& exception, const std::string& message);

Sizes broadcast_sizes(const Sizes& a, const Sizes& b, Assumptions& assume);
Tensor reindex(Tensor source, const Sizes& sizes, const Sizes& index, const Tensors& index_tensors = {});
Tensor expand(Tensor x, const Sizes& sizes);
Tensor reshape(Tensor x, const Sizes& sizes);
Tensor permute(Tensor x, const Dims& order);
Tensor transpose(Tensor x, int a, int b);
/// A vector laid along `dim` of a tensor of this rank.
Tensor along(Tensor vector, int dim, int rank);
/// Moves `dims` behind the others.
Dims order_with_last(int rank, const Dims& dims);

struct Piece {
  Tensor source;
  Sizes index;
  Sizes conditions;  // the piece applies where all are >= 0
};
Tensor piecewise(const Sizes& sizes, const std::vector<Piece>& pieces);

/// Folds `dims`, which stay as size one if `keep` is set.
Tensor reduce(Combiner combiner, Tensor x, const Dims& dims, bool keep);
Tensor scan(Combiner combiner, Tensor x, int dim);
Tensor scatter(Combiner combiner, Tensor base, Tensor updates, const Sizes& index,
               const Tensors& index_tensors = {});
Tensor restride(Tensor x, const Sizes& strides);

/// `value`, with the strides that the users of `old` were traced with. Throws CompileError if it
/// differs in more than those.
Value* standing_for(Builder& builder, Value* value, const Value& old);

}  // namespace firesteel

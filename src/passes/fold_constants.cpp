#include <algorithm>
#include <cmath>
#include <functional>

#include "passes/rewriter.h"

namespace firesteel {
namespace {

using enum ScalarOp;
using Folded = std::optional<Tensor>;

template <class T>
std::optional<Number> compute(ScalarOp op, T a, T b) {
  // Unsigned arithmetic wraps, as tensors of integers do.
  using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
  const auto arithmetic = [&](auto operation) {
    return static_cast<T>(operation(static_cast<Wrapping>(a), static_cast<Wrapping>(b)));
  };
  switch (op) {
    case Equal: return int64_t{a == b};
    case NotEqual: return int64_t{a != b};
    case Less: return int64_t{a < b};
    case LessEqual: return int64_t{a <= b};
    case Add: return arithmetic(std::plus());
    case Sub: return arithmetic(std::minus());
    case Mul: return arithmetic(std::multiplies());
    case Neg: return static_cast<T>(-static_cast<Wrapping>(a));
    default: break;
  }
  if constexpr (std::is_floating_point_v<T>) {
    if (op == Div) return a / b;
    if (op == Sqrt) return std::sqrt(a);
  }
  return std::nullopt;
}

/// Doubles have more than twice the precision of floats, so rounding twice is harmless here.
Folded fold_numbers(ScalarOp op, const std::vector<Value*>& operands, const TensorType& type,
                    Builder& builder) {
  const std::optional<Number> a = constant_of(operands.front());
  const std::optional<Number> b = constant_of(operands.back());
  if (!a || !b || operands.size() > 2) return std::nullopt;
  std::optional<Number> result;
  if (op == Cast) {
    if (is_float(type.dtype) || a->index() == 0 || fits(*a, type.dtype)) result = a;
  } else if (op == Not && type.dtype == DType::Bool) {
    result = int64_t{as_double(*a) == 0};
  } else {
    result = std::visit([&](auto left) { return compute(op, left, std::get<decltype(left)>(*b)); }, *a);
  }
  return result ? Folded(builder.constant(*result, type.dtype, type.sizes)) : std::nullopt;
}

/// Only identities that keep NaN, infinity and the sign of zero: not `x * 0`, nor `x + 0` for floats.
Value* fold_identity(ScalarOp op, const std::vector<Value*>& operands) {
  const DType dtype = operands.back()->type.dtype;
  const auto is = [&](size_t k, double wanted) {
    const std::optional<Number> number = constant_of(operands[k]);
    return number && as_double(*number) == wanted && !std::signbit(as_double(*number));
  };
  if (op == Where) {
    if (operands[1] == operands[2] || is(0, 1)) return operands[1];
    return is(0, 0) ? operands[2] : nullptr;
  }
  if (operands.size() != 2) return nullptr;
  if ((op == Div && is(1, 1)) || (op == Sub && is(1, 0))) return operands[0];
  for (const size_t k : {0, 1}) {
    if ((op == Mul && is(k, 1)) || (op == Add && !is_float(dtype) && is(k, 0))) return operands[1 - k];
    if (dtype != DType::Bool || (op != And && op != Or)) continue;
    if (is(k, op == And ? 1 : 0)) return operands[1 - k];
    if (is(k, op == And ? 0 : 1)) return operands[k];
  }
  return nullptr;
}

/// An int64 value as an expression of its indices, if it is small enough that nothing overflows.
std::optional<Expr> as_index_expr(const Value* value) {
  if (value->type.dtype != DType::I64) return std::nullopt;
  const Node* node = made_by(value, Primitive::Iota) ? value->producer : made_by(value, Primitive::Constant);
  if (node == nullptr) return std::nullopt;
  const auto& expr = node->args[0].as<Expr>();
  constexpr int64_t kSmall = int64_t{1} << 28;
  const bool small =
      std::abs(expr.constant() / 2) < kSmall &&
      std::ranges::all_of(
          expr.terms(), [](const Term& term) { return std::abs(term.coefficient / 2) < kSmall; });
  return small ? std::optional(expr) : std::nullopt;
}

Folded fold_indices(ScalarOp op, const std::vector<Value*>& operands, const TensorType& type,
                    Builder& builder) {
  const std::optional<Expr> a = as_index_expr(operands.front());
  const std::optional<Expr> b = as_index_expr(operands.back());
  if (!a || !b) return std::nullopt;
  const auto if_decided = [&](const Expr& condition) {
    return condition.is_constant() ? Folded(builder.constant(condition.constant(), DType::Bool, type.sizes))
                                   : std::nullopt;
  };
  switch (op) {
    case Add: return builder.iota(*a + *b, type.sizes);
    case Sub: return builder.iota(*a - *b, type.sizes);
    case Mul:
      return a->is_constant() || b->is_constant() ? Folded(builder.iota(*a * *b, type.sizes)) : std::nullopt;
    case Equal: return if_decided(equal(*a, *b));
    case NotEqual: return if_decided(1 - equal(*a, *b));
    case Less: return if_decided(less(*a, *b));
    case LessEqual: return if_decided(at_least(*b, *a));
    default: return std::nullopt;
  }
}

Folded fold_map(const Node& node, Builder& builder) {
  const ScalarOp op = scalar_op_of(node);
  const std::vector<Value*> operands = node.operands();
  const TensorType& type = node.result()->type;
  if (const Folded number = fold_numbers(op, operands, type, builder)) return number;
  if (Value* same = fold_identity(op, operands)) return expand(builder.wrap(same), type.sizes);
  return fold_indices(op, operands, type, builder);
}

/// Index tensors that are expressions move into the index, and a known source needs no memory.
Folded fold_reindex(const Node& node, Builder& builder) {
  Access access = access_of(node);
  const TensorType& type = node.result()->type;
  if (const std::optional<Number> number = constant_of(access.source);
      number && access.index_tensors.empty()) {
    return builder.constant(*number, type.dtype, type.sizes);
  }
  Sizes known;
  for (const Value* tensor : access.index_tensors) {
    const std::optional<Expr> expr = as_index_expr(tensor);
    if (!expr) return std::nullopt;
    known.push_back(*expr);
  }
  for (Expr& index : access.index) {
    index = index.substitute([&](const Atom& symbol) {
      return symbol.kind == AtomKind::Data ? std::optional(known[symbol.id]) : std::nullopt;
    });
  }
  if (const std::optional<Expr> source = as_index_expr(access.source)) {
    return builder.iota(source->with_indices(access.index), type.sizes);
  }
  return known.empty() ? std::nullopt
                       : Folded(reindex(builder.wrap(access.source), type.sizes, access.index));
}

Folded fold(const Node& node, Builder& builder) {
  switch (node.primitive) {
    case Primitive::Map: return fold_map(node, builder);
    case Primitive::Reindex: return fold_reindex(node, builder);
    case Primitive::Check:
      return constant_of(node.operand(0)) == Number(int64_t{1}) ? Folded(builder.wrap(node.operand(0)))
                                                                : std::nullopt;
    default: return std::nullopt;
  }
}

}  // namespace

void fold_constants(Graph& graph, PassContext& context) {
  rewrite(graph, context, [](Node& node, Builder& builder) {
    const Folded folded = fold(node, builder);
    return folded ? std::vector{folded->value} : std::vector<Value*>();
  });
}

}  // namespace firesteel

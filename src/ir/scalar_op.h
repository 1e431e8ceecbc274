// The operations on single elements that every target implements.
//
// Arithmetic follows IEEE 754 with no contraction, and integers wrap. Half-precision values can
// only be cast and selected.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "ir/dtype.h"

namespace firesteel {

enum class ScalarClass : uint8_t {
  Convert,     // the result type is given
  Select,      // (bool, T, T) -> T
  Compare,     // (T, T) -> bool
  Arithmetic,  // T -> T, for any computed type
  Bits,        // T -> T, for integers and bool
  Real,        // T -> T, for floats
};

// X(name, text form, operands, class, rough cost in cycles)
#define FIRESTEEL_SCALAR_OPS(X)                                                         \
  X(Cast, "cast", 1, Convert, 1)                                                        \
  X(Where, "where", 3, Select, 1)                                                       \
  X(Equal, "eq", 2, Compare, 1)                                                         \
  X(NotEqual, "ne", 2, Compare, 1)                                                      \
  X(Less, "lt", 2, Compare, 1)                                                          \
  X(LessEqual, "le", 2, Compare, 1)                                                     \
  X(Add, "add", 2, Arithmetic, 1) /* "or" for bool */                                   \
  X(Sub, "sub", 2, Arithmetic, 1)                                                       \
  X(Mul, "mul", 2, Arithmetic, 1)                                                       \
  X(Div, "div", 2, Arithmetic, 8)  /* integers truncate, and the divisor is not zero */ \
  X(Rem, "rem", 2, Arithmetic, 30) /* has the sign of the dividend */                   \
  X(Neg, "neg", 1, Arithmetic, 1)                                                       \
  X(Abs, "abs", 1, Arithmetic, 1)                                                       \
  X(Max, "max", 2, Arithmetic, 1) /* NaN if either is; the first operand on a tie */    \
  X(Min, "min", 2, Arithmetic, 1)                                                       \
  X(And, "and", 2, Bits, 1)                                                             \
  X(Or, "or", 2, Bits, 1)                                                               \
  X(Xor, "xor", 2, Bits, 1)                                                             \
  X(Not, "not", 1, Bits, 1)                                                             \
  X(ShiftLeft, "shl", 2, Bits, 1) /* a count outside the width shifts every bit out */  \
  X(ShiftRight, "shr", 2, Bits, 1)                                                      \
  X(Fma, "fma", 3, Real, 1)                                                             \
  X(CopySign, "copysign", 2, Real, 1)                                                   \
  X(Floor, "floor", 1, Real, 1)                                                         \
  X(Ceil, "ceil", 1, Real, 1)                                                           \
  X(Trunc, "trunc", 1, Real, 1)                                                         \
  X(Round, "rint", 1, Real, 1)                                                          \
  X(Sqrt, "sqrt", 1, Real, 8)                                                           \
  X(Exp, "exp", 1, Real, 12)                                                            \
  X(Tanh, "tanh", 1, Real, 14)                                                          \
  X(Erf, "erf", 1, Real, 16)                                                            \
  X(Logistic, "logistic", 1, Real, 4) /* 1 / (1 + e^-x), to five digits or more */      \
  X(Exp2, "exp2", 1, Real, 30)                                                          \
  X(Expm1, "expm1", 1, Real, 40)                                                        \
  X(Log, "log", 1, Real, 30)                                                            \
  X(Log2, "log2", 1, Real, 30)                                                          \
  X(Log10, "log10", 1, Real, 30)                                                        \
  X(Log1p, "log1p", 1, Real, 40)                                                        \
  X(Sin, "sin", 1, Real, 40)                                                            \
  X(Cos, "cos", 1, Real, 40)                                                            \
  X(Tan, "tan", 1, Real, 40)                                                            \
  X(Asin, "asin", 1, Real, 40)                                                          \
  X(Acos, "acos", 1, Real, 40)                                                          \
  X(Atan, "atan", 1, Real, 40)                                                          \
  X(Sinh, "sinh", 1, Real, 40)                                                          \
  X(Cosh, "cosh", 1, Real, 40)                                                          \
  X(Asinh, "asinh", 1, Real, 40)                                                        \
  X(Acosh, "acosh", 1, Real, 40)                                                        \
  X(Atanh, "atanh", 1, Real, 40)                                                        \
  X(Erfc, "erfc", 1, Real, 60)                                                          \
  X(Lgamma, "lgamma", 1, Real, 100)                                                     \
  X(Pow, "pow", 2, Real, 80)                                                            \
  X(Atan2, "atan2", 2, Real, 60)                                                        \
  X(Hypot, "hypot", 2, Real, 40)

enum class ScalarOp : uint8_t {
#define X(name, text, arity, scalar_class, cost) name,
  FIRESTEEL_SCALAR_OPS(X)
#undef X
};

struct ScalarOpInfo {
  std::string_view name;  // of a Real op, also the C library's if it has one
  int arity;
  ScalarClass scalar_class;
  int cost;
};

inline constexpr std::array kScalarOps = {
#define X(name, text, arity, scalar_class, cost) ScalarOpInfo{text, arity, ScalarClass::scalar_class, cost},
    FIRESTEEL_SCALAR_OPS(X)
#undef X
};

constexpr const ScalarOpInfo& info(ScalarOp op) { return kScalarOps[static_cast<size_t>(op)]; }

/// Whether `op` is defined where its last operand has this type.
constexpr bool accepts(ScalarOp op, DType operand) {
  const ScalarClass scalar_class = info(op).scalar_class;
  if (is_opaque(operand)) return false;
  if (scalar_class == ScalarClass::Convert || scalar_class == ScalarClass::Select) return true;
  if (is_half(operand)) return false;
  if (scalar_class == ScalarClass::Real) return is_float(operand);
  if (scalar_class == ScalarClass::Bits) return !is_float(operand);
  return true;
}

/// How a reduction, a scan or a scatter folds values together.
enum class Combiner : uint8_t { Replace, Sum, Product, Max, Min, ArgMax, ArgMin };

struct CombinerInfo {
  std::string_view name;
  ScalarOp op;
};

inline constexpr std::array kCombiners = {
    CombinerInfo{"replace", ScalarOp::Cast}, CombinerInfo{"sum", ScalarOp::Add},
    CombinerInfo{"product", ScalarOp::Mul},  CombinerInfo{"max", ScalarOp::Max},
    CombinerInfo{"min", ScalarOp::Min},      CombinerInfo{"argmax", ScalarOp::Max},
    CombinerInfo{"argmin", ScalarOp::Min},
};

constexpr const CombinerInfo& info(Combiner combiner) { return kCombiners[static_cast<size_t>(combiner)]; }
/// These give the position of the first extreme, where a NaN is the most extreme.
constexpr bool finds_position(Combiner combiner) { return combiner >= Combiner::ArgMax; }

}  // namespace firesteel

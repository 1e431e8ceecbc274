#include "codegen/cuda/expressions.h"

#include <bit>
#include <cmath>

#include "codegen/cuda/thread_plan.h"
#include "support/errors.h"

namespace firesteel::cuda {
namespace {

using enum ScalarOp;

std::string call(std::string_view function, const std::vector<std::string>& operands) {
  return concat(function, '(', join(operands), ')');
}

std::string convert_text(const std::string& value, DType from, DType to) {
  if (from == to) return value;
  if (is_half(from)) return convert_text(concat("from_", from, '(', value, ')'), DType::F32, to);
  if (is_half(to)) return concat("to_", to, '(', convert_text(value, from, DType::F32), ')');
  if (from == DType::I8 && to == DType::F32) return concat("from_i8(", value, ')');
  if (to == DType::Bool) return concat('(', value, " != 0)");
  // As in eager, a real reaches a byte by way of a wide integer, and so wraps.
  return concat(type_name(to), '(', is_float(from) && to == DType::U8 ? concat("i64(", value, ')') : value,
                ')');
}

std::string_view infix_of(ScalarOp op) {
  switch (op) {
    case Equal: return "==";
    case NotEqual: return "!=";
    case Less: return "<";
    case LessEqual: return "<=";
    case Add: return "+";
    case Neg:
    case Sub: return "-";
    case Mul: return "*";
    case Div: return "/";
    case And: return "&";
    case Or: return "|";
    case Xor: return "^";
    default: return "";
  }
}

std::string on_integers(ScalarOp op, DType dtype, const std::vector<std::string>& x) {
  const std::string type = type_name(dtype);
  // Unsigned arithmetic wraps.
  const auto wrapping = [&](const std::string& a, ScalarOp by, const std::string& b) {
    const std::string_view word = dtype == DType::I64 ? "u64(" : "u32(";
    return concat(type, '(', word, a, ") ", infix_of(by), ' ', word, b, "))");
  };
  switch (op) {
    case Div: return call("quotient", x);
    case Rem: return call("rest", x);
    case ShiftLeft: return call("shift_left", x);
    case ShiftRight: return call("shift_right", x);
    case Neg: return wrapping("0", Sub, x[0]);
    case Abs: return concat('(', x[0], " < 0 ? ", wrapping("0", Sub, x[0]), " : ", x[0], ')');
    case Not: return concat(type, dtype == DType::Bool ? "(!" : "(~", x[0], ')');
    default: return wrapping(x[0], op, x[1]);
  }
}

double magnitude(const Expr& expr);

double magnitude(const Atom& atom) {
  double own =
      std::max(std::abs(static_cast<double>(atom.range.low)), std::abs(static_cast<double>(atom.range.high)));
  if (atom.kind == AtomKind::Product) {
    own = 1;
    for (const AtomPtr& factor : atom.factors) own *= std::max(1.0, magnitude(*factor));
  }
  return own;
}

double magnitude(const Expr& expr) {
  double sum = std::abs(static_cast<double>(expr.constant()));
  for (const Term& term : expr.terms())
    sum += std::abs(static_cast<double>(term.coefficient)) * std::max(1.0, magnitude(*term.atom));
  return sum;
}

std::string integer_text(int64_t value) {
  return std::abs(value / 2) < INT32_MAX / 2 ? concat(value)
                                             : concat("i64(", static_cast<uint64_t>(value), "ULL)");
}

std::string atom_text(const Atom& atom) {
  if (atom.kind == AtomKind::Index) return std::string(symbol_name(atom.id));
  if (atom.kind == AtomKind::Data) return concat("Index(t", atom.id, ')');
  if (atom.kind == AtomKind::Size) return concat('s', atom.id);
  const std::string left = index_text(atom.left);
  const std::string right = index_text(atom.right);
  switch (atom.kind) {
    case AtomKind::FloorDiv:
      if (atom.right.is_constant() && std::has_single_bit(static_cast<uint64_t>(atom.right.constant())))
        return concat('(', left, " >> ", std::countr_zero(static_cast<uint64_t>(atom.right.constant())), ')');
      if (provably_non_negative(atom.left) && provably_non_negative(atom.right - 1))
        return concat("Index(Natural(", left, ") / Natural(", right, "))");
      return call("floor_divide<Index>", {left, right});
    case AtomKind::Min: return call("smaller<Index>", {left, right});
    case AtomKind::Max: return call("larger<Index>", {left, right});
    case AtomKind::IsNonNegative: return concat("Index(", left, " >= 0)");
    case AtomKind::IsZero: return concat("Index(", left, " == 0)");
    default: break;
  }
  std::string text;
  for (const AtomPtr& factor : atom.factors) text += (text.empty() ? "" : " * ") + atom_text(*factor);
  return text;
}

}  // namespace

std::string type_name(DType dtype) {
  if (is_half(dtype) || is_opaque(dtype))
    return byte_size(dtype) == 16 ? "Words<16>" : concat('u', 8 * byte_size(dtype));
  if (is_float(dtype)) return dtype == DType::F32 ? "float" : "double";
  return concat(dtype);
}

std::string literal(const Number& number, DType dtype) {
  if (is_opaque(dtype)) return type_name(dtype) + "()";
  if (is_half(dtype)) return convert_text(literal(number, DType::F32), DType::F32, dtype);
  if (!is_float(dtype)) return concat(type_name(dtype), '(', integer_text(std::get<int64_t>(number)), ')');
  const double real = as_double(number);
  if (!std::isfinite(real))
    return concat(type_name(dtype), "(bits_as<float>(", std::bit_cast<uint32_t>(static_cast<float>(real)),
                  "U))");
  std::ostringstream text;
  write_real(text << type_name(dtype) << '(', real);
  return text.str() + ')';
}

std::string apply(ScalarOp op, DType from, DType to, const std::vector<std::string>& x) {
  if (op == Cast) return convert_text(x[0], from, to);
  if (op == Where) return concat('(', x[0], " ? ", x[1], " : ", x[2], ')');
  if (op == Max || op == Min) return call(op == Max ? "larger" : "smaller", x);
  if (!is_float(from) && info(op).scalar_class != ScalarClass::Compare) return on_integers(op, from, x);
  if (!infix_of(op).empty())
    return concat('(', op == Neg ? "" : x[0] + ' ', infix_of(op), ' ', x.back(), ')');
  const std::string_view function = op == Abs ? "fabs" : op == Rem ? "fmod" : info(op).name;
  return call(concat(function, from == DType::F32 ? "f" : ""), x);
}

std::string_view symbol_name(int id) {
  static constexpr std::array kNames = {"row",  "slot",  "unit",     "fold",
                                        "lane", "batch", "tile_row", "tile_column"};
  ensure(id >= kRow && id <= kTileColumn, "a loop was not dealt to threads");
  return kNames[id - kRow];
}

std::string index_text(const Expr& expr) {
  if (const Atom* atom = expr.as_atom(); atom != nullptr && atom->kind != AtomKind::Product)
    return atom_text(*atom);
  std::string text;
  for (const Term& term : expr.terms()) {
    text += text.empty() ? "" : " + ";
    text += (term.coefficient == 1 ? "" : integer_text(term.coefficient) + " * ") + atom_text(*term.atom);
  }
  if (text.empty()) return concat("Index(", integer_text(expr.constant()), ')');
  return concat('(', text, expr.constant() == 0 ? "" : " + " + integer_text(expr.constant()), ')');
}

bool fits_32_bits(const Expr& expr) {
  // This leaves room for a loop to step past its end.
  constexpr double kLimit = INT32_MAX - (1 << 24);
  return magnitude(expr) < kLimit && !expr.any_atom([](const Atom& atom) {
    return !atom.is_symbol() && std::max(magnitude(atom.left), magnitude(atom.right)) >= kLimit;
  });
}

}  // namespace firesteel::cuda

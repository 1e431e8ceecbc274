// Floor division: takes out of the atom all that divides exactly or that ranges decide.
#include <algorithm>
#include <numeric>

#include "symbolic/expr.h"

namespace firesteel {
namespace {

struct Division {
  Expr quotient;
  Expr remainder;
};

std::optional<Expr> divide_term(const Term& term, const Term& divisor) {
  if (term.coefficient % divisor.coefficient != 0) return std::nullopt;
  Expr quotient = term.coefficient / divisor.coefficient;
  auto wanted = factors_of(divisor.atom);
  for (const AtomPtr& factor : factors_of(term.atom)) {
    if (!wanted.empty() && compare(*factor, *wanted[0]) == 0) {
      wanted = wanted.subspan(1);
    } else {
      quotient *= Expr(factor);
    }
  }
  return wanted.empty() ? std::optional(quotient) : std::nullopt;
}

/// Long division: `dividend == quotient * divisor + remainder` as polynomials.
Division divide(const Expr& dividend, const Expr& divisor) {
  Division result{0, dividend};
  if (divisor.is_constant()) {
    result.quotient = floor_divide(dividend.constant(), divisor.constant());
    for (const Term& term : dividend.terms()) {
      if (term.coefficient % divisor.constant() != 0) continue;
      result.quotient += Expr(term.atom) * (term.coefficient / divisor.constant());
    }
    result.remainder = dividend - result.quotient * divisor;
    return result;
  }
  for (size_t next = 0; next < result.remainder.terms().size();) {
    if (const auto step = divide_term(result.remainder.terms()[next], divisor.terms()[0])) {
      result.quotient += *step;
      result.remainder = result.remainder - *step * divisor;
    } else {
      ++next;
    }
  }
  return result;
}

bool provably_below(const Expr& value, const Expr& limit) {
  return provably_non_negative(value) && provably_non_negative(limit - 1 - value);
}

/// (g * a + b) / (g * d) is a / d where 0 <= b < g.
std::optional<Expr> cancel_common_factor(const Expr& dividend, const Expr& divisor) {
  for (const Term& term : dividend.terms()) {
    Expr factor = std::abs(term.coefficient);
    if (divisor.is_constant()) {
      factor = std::gcd(term.coefficient, divisor.constant());
    } else if (const AtomPtr& first = factors_of(term.atom)[0]; first->kind == AtomKind::Index) {
      factor = dividend.slope(Expr(first)).value_or(1);
    }
    if (factor == 1 || factor.range().low <= 0) continue;
    const std::optional<Expr> reduced = divide_exactly(divisor, factor);
    if (!reduced) continue;
    const Division parts = divide(dividend, factor);
    if (provably_below(parts.remainder, factor)) return floordiv(parts.quotient, *reduced);
  }
  return std::nullopt;
}

/// (x / a + y) / b is (x + a * y) / (a * b) for positive a and b.
std::optional<Expr> merge_nested_division(const Expr& dividend, const Expr& divisor) {
  for (const Term& term : dividend.terms()) {
    const Atom& inner = *term.atom;
    if (term.coefficient != 1 || inner.kind != AtomKind::FloorDiv || inner.right.range().low <= 0) continue;
    const Expr rest = dividend - Expr(term.atom);
    if (!rest.uses(AtomKind::FloorDiv))
      return floordiv(inner.left + inner.right * rest, inner.right * divisor);
  }
  return std::nullopt;
}

Range quotient_range(Range dividend, Range divisor) {
  if (divisor.low < 0) return {};
  const int64_t least = std::max<int64_t>(divisor.low, 1);
  const int64_t most = std::max<int64_t>(divisor.high, 1);
  Range range;
  if (dividend.low != Range::kLowest) range.low = floor_divide(dividend.low, dividend.low < 0 ? least : most);
  if (dividend.high != Range::kHighest)
    range.high = floor_divide(dividend.high, dividend.high < 0 ? most : least);
  return range;
}

Expr divide_remainder(const Expr& remainder, const Expr& divisor) {
  const Range range = quotient_range(remainder.range(), divisor.range());
  if (remainder == 0) return 0;
  if (range.low == range.high) return range.low;
  if (provably_below(remainder, divisor)) return 0;
  if (provably_non_negative(divisor)) {
    if (auto simpler = cancel_common_factor(remainder, divisor)) return *simpler;
    if (auto simpler = merge_nested_division(remainder, divisor)) return *simpler;
  }
  return make_atom(AtomKind::FloorDiv, remainder, divisor, range);
}

}  // namespace

int64_t floor_divide(int64_t dividend, int64_t divisor) {
  if (divisor == 0) return dividend;
  if (divisor == -1) return static_cast<int64_t>(-static_cast<uint64_t>(dividend));
  const bool rounded_up = dividend % divisor != 0 && (dividend < 0) != (divisor < 0);
  return dividend / divisor - (rounded_up ? 1 : 0);
}

Expr floordiv(const Expr& dividend, const Expr& divisor) {
  if (divisor == 0 || divisor == 1 || dividend == 0) return dividend;
  if (dividend.is_constant() && divisor.is_constant())
    return floor_divide(dividend.constant(), divisor.constant());
  if (divisor.range().high < 0) return floordiv(-dividend, -divisor);
  // Division by a sum would turn `s` into `(s + 1) - 1`, so look at the whole first.
  if (!divisor.is_constant() && provably_below(dividend, divisor)) return 0;
  const Division parts = divide(dividend, divisor);
  return parts.quotient + divide_remainder(parts.remainder, divisor);
}

Expr ceildiv(const Expr& dividend, const Expr& divisor) { return floordiv(dividend + divisor - 1, divisor); }

Expr mod(const Expr& dividend, const Expr& divisor) {
  return dividend - divisor * floordiv(dividend, divisor);
}

std::optional<Expr> divide_exactly(const Expr& dividend, const Expr& divisor) {
  if (divisor == 0) return std::nullopt;
  Division parts = divide(dividend, divisor);
  return parts.remainder == 0 ? std::optional(std::move(parts.quotient)) : std::nullopt;
}

}  // namespace firesteel

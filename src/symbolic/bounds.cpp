// Ranges, proofs of sign, and the atoms that they decide: min, max and conditions.
#include <algorithm>

#include "symbolic/expr.h"

namespace firesteel {
namespace {

bool is_unbounded(int64_t bound) { return bound == Range::kLowest || bound == Range::kHighest; }

int64_t multiply_bounds(int64_t a, int64_t b) {
  int64_t result = 0;
  if (a == 0 || b == 0) return 0;
  if (!is_unbounded(a) && !is_unbounded(b) && !__builtin_mul_overflow(a, b, &result)) return result;
  return (a < 0) == (b < 0) ? Range::kHighest : Range::kLowest;
}

Range operator*(Range a, Range b) {
  const auto [low, high] = std::minmax({multiply_bounds(a.low, b.low), multiply_bounds(a.low, b.high),
                                        multiply_bounds(a.high, b.low), multiply_bounds(a.high, b.high)});
  return {low, high};
}

Range operator+(Range a, Range b) {
  const auto add = [](int64_t x, int64_t y, int64_t unbounded) {
    int64_t sum = 0;
    return x == unbounded || y == unbounded || __builtin_add_overflow(x, y, &sum) ? unbounded : sum;
  };
  return {add(a.low, b.low, Range::kLowest), add(a.high, b.high, Range::kHighest)};
}

/// `expr` as `slope * atom + rest`, taking other atoms as independent. Nothing if it is not linear.
std::optional<Expr> slope_of_atom(const Expr& expr, const Atom& atom) {
  Expr slope = 0;
  for (const Term& term : expr.terms()) {
    int degree = 0;
    Expr others = term.coefficient;
    for (const AtomPtr& factor : factors_of(term.atom)) {
      if (compare(*factor, atom) == 0) {
        ++degree;
      } else {
        others *= Expr(factor);
      }
    }
    if (degree > 1) return std::nullopt;
    if (degree == 1) slope += others;
  }
  return slope;
}

/// The atom whose bounds may mention the others, so that it is eliminated before them.
AtomPtr atom_to_eliminate(const Expr& expr) {
  const auto priority = [](const AtomPtr& atom) {
    if (atom->kind == AtomKind::Size) return 0;
    const bool varies = Expr(atom).uses(AtomKind::Index) || Expr(atom).uses(AtomKind::Data);
    return (varies ? 3 : 1) + (atom->is_symbol() ? 0 : 1);
  };
  AtomPtr best;
  for (const Term& term : expr.terms()) {
    for (const AtomPtr& factor : factors_of(term.atom)) {
      if (!best || priority(factor) > priority(best)) best = factor;
    }
  }
  return best;
}

bool prove_non_negative(const Expr& expr, int depth) {
  const Range range = expr.range();
  if (range.low >= 0) return true;
  if (range.high < 0 || depth == 0 || expr.hint() < 0) return false;
  const auto prove = [&](const Expr& simpler) { return prove_non_negative(simpler, depth - 1); };

  const AtomPtr atom = atom_to_eliminate(expr);
  const std::optional<Expr> slope = slope_of_atom(expr, *atom);
  if (!slope) return false;
  const Expr rest = expr - *slope * Expr(atom);
  const auto prove_at = [&](const Expr& bound) { return prove(*slope * bound + rest); };
  const bool rising = prove(*slope);
  if (!rising && !prove(-*slope)) return false;

  if (atom->kind == AtomKind::FloorDiv && atom->right.range().low > 0) {
    const Expr& dividend = atom->left;
    const Expr& divisor = atom->right;
    if (*slope == -1) return prove(divisor * (rest + 1) - 1 - dividend);
    if (*slope == 1) return prove(dividend + divisor * rest);
    // A multiple of a remainder, which lies in [0, divisor).
    if (const auto count = divide_exactly(*slope, divisor)) {
      if (prove(rest + *count * (rising ? dividend - divisor + 1 : dividend))) return true;
    }
  }
  if (atom->kind == (rising ? AtomKind::Max : AtomKind::Min))
    return prove_at(atom->left) || prove_at(atom->right);
  if (atom->kind == (rising ? AtomKind::Min : AtomKind::Max))
    return prove_at(atom->left) && prove_at(atom->right);
  if (!rising && (atom->kind == AtomKind::Index || atom->kind == AtomKind::Data))
    return prove_at(atom->left - 1);
  const int64_t bound = rising ? atom->range.low : atom->range.high;
  // A bound this large says nothing, and its products would overflow.
  constexpr int64_t kUsefulBound = int64_t{1} << 31;
  return bound > -kUsefulBound && bound < kUsefulBound && prove_at(bound);
}

Expr commutative_atom(AtomKind kind, const Expr& a, const Expr& b, Range range) {
  return compare(a, b) < 0 ? make_atom(kind, a, b, range) : make_atom(kind, b, a, range);
}

}  // namespace

Range Expr::range() const {
  Range sum{constant_, constant_};
  for (const Term& term : terms()) {
    Range factor{term.coefficient, term.coefficient};
    for (const AtomPtr& atom : factors_of(term.atom)) factor = factor * atom->range;
    sum = sum + factor;
  }
  return sum;
}

bool provably_non_negative(const Expr& expr) {
  constexpr int kMaxDepth = 10;
  return prove_non_negative(expr, kMaxDepth);
}

Expr min(const Expr& a, const Expr& b) {
  if (a.is_constant() && b.is_constant()) return std::min(a.constant(), b.constant());
  if (provably_non_negative(b - a)) return a;
  if (provably_non_negative(a - b)) return b;
  const Range x = a.range();
  const Range y = b.range();
  return commutative_atom(AtomKind::Min, a, b, {std::min(x.low, y.low), std::min(x.high, y.high)});
}

Expr max(const Expr& a, const Expr& b) {
  if (a.is_constant() && b.is_constant()) return std::max(a.constant(), b.constant());
  if (provably_non_negative(a - b)) return a;
  if (provably_non_negative(b - a)) return b;
  const Range x = a.range();
  const Range y = b.range();
  return commutative_atom(AtomKind::Max, a, b, {std::max(x.low, y.low), std::max(x.high, y.high)});
}

Expr at_least(const Expr& a, const Expr& b) {
  if (a.is_constant() && b.is_constant()) return a.constant() >= b.constant() ? 1 : 0;
  const Expr difference = a - b;
  if (provably_non_negative(difference)) return 1;
  if (provably_non_negative(-difference - 1)) return 0;
  return make_atom(AtomKind::IsNonNegative, difference, 0, {0, 1});
}

Expr equal(const Expr& a, const Expr& b) {
  if (a == b) return 1;
  if (a.is_constant() && b.is_constant()) return 0;
  const Expr difference = a - b;
  if (provably_non_negative(difference - 1) || provably_non_negative(-difference - 1)) return 0;
  return make_atom(AtomKind::IsZero, difference.terms()[0].coefficient < 0 ? -difference : difference, 0,
                   {0, 1});
}

}  // namespace firesteel

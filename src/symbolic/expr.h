// Integer expressions for sizes and loop indices, kept as canonical polynomials over atoms.
//
// There is no atom for modulo: `a % b` is `a - b * floordiv(a, b)`. An index that a reshape split
// therefore joins up again by plain addition.
#pragma once

#include <compare>
#include <cstdint>
#include <iosfwd>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "support/function_ref.h"

namespace firesteel {

/// Inclusive bounds. The extremes of int64 stand for "unbounded".
struct Range {
  static constexpr int64_t kLowest = std::numeric_limits<int64_t>::min();
  static constexpr int64_t kHighest = std::numeric_limits<int64_t>::max();
  int64_t low = kLowest;
  int64_t high = kHighest;

  bool within(int64_t least, int64_t most) const { return low >= least && high <= most; }
};

/// Sizes stay far enough from the limits of int64 that their sums do not overflow.
inline constexpr int64_t kLargestSize = int64_t{1} << 48;

enum class AtomKind : uint8_t {
  Index,  // a loop variable, in [0, extent)
  Data,   // an index read from a tensor, in [0, extent)
  Size,   // fixed for one run of a program
  FloorDiv,
  Min,
  Max,
  IsNonNegative,
  IsZero,
  Product,
};

struct Atom;
using AtomPtr = std::shared_ptr<const Atom>;

struct Term {
  int64_t coefficient;
  AtomPtr atom;
};

class Expr {
 public:
  Expr(int64_t constant = 0) : constant_(constant) {}
  explicit Expr(const AtomPtr& atom);

  static Expr size(int id, Range range, int64_t hint, bool is_late = false);
  static Expr index(int id, const Expr& extent);
  static Expr data(int id, const Expr& extent);

  bool is_constant() const { return terms_ == nullptr; }
  /// The part that multiplies no atom.
  int64_t constant() const { return constant_; }
  std::span<const Term> terms() const { return terms_ ? std::span(*terms_) : std::span<const Term>(); }
  /// The atom, when the expression is nothing else.
  const Atom* as_atom() const;

  Range range() const;
  /// The value at the sizes that were traced, with every index at zero.
  int64_t hint() const;
  size_t hash() const;

  int64_t evaluate(FunctionRef<int64_t(const Atom&)> symbol_value) const;
  int64_t evaluate(std::span<const int64_t> sizes) const {
    return is_constant() ? constant_ : evaluate_sizes(sizes);
  }

  /// Replaces symbols, all at once, and simplifies the result.
  Expr substitute(FunctionRef<std::optional<Expr>(const Atom&)> replacement) const;
  /// Replaces index `k` by `values[k]`.
  Expr with_indices(std::span<const Expr> values) const;
  Expr with(const Expr& symbol, const Expr& value) const;

  /// Searches nested atoms too.
  bool any_atom(FunctionRef<bool(const Atom&)> predicate) const;
  bool uses(AtomKind kind) const;
  bool uses(const Expr& symbol) const;
  /// Whether it uses a size that depends on data.
  bool is_late() const;
  /// `c` where this is `c * symbol + rest` and neither `c` nor `rest` uses the symbol.
  std::optional<Expr> slope(const Expr& symbol) const;

  friend Expr operator+(const Expr& a, const Expr& b);
  friend Expr operator*(const Expr& a, const Expr& b);
  friend Expr operator-(const Expr& a) { return a * -1; }
  friend Expr operator-(const Expr& a, const Expr& b) { return a + -b; }
  Expr& operator+=(const Expr& other) { return *this = *this + other; }
  Expr& operator*=(const Expr& other) { return *this = *this * other; }

  /// Compares structure, not value.
  friend bool operator==(const Expr& a, const Expr& b) { return compare(a, b) == 0; }
  friend std::strong_ordering compare(const Expr& a, const Expr& b);

 private:
  Expr(int64_t constant, std::vector<Term> sorted_terms);
  int64_t evaluate_sizes(std::span<const int64_t> sizes) const;

  int64_t constant_;
  std::shared_ptr<const std::vector<Term>> terms_;
};

struct Atom {
  AtomKind kind;
  int id = 0;
  Expr left;   // an operand; the extent of an Index or Data symbol
  Expr right;  // the second operand
  std::vector<AtomPtr> factors;
  Range range;
  int64_t hint = 0;
  bool is_late = false;

  bool is_symbol() const { return kind <= AtomKind::Size; }
};

using Sizes = std::vector<Expr>;

std::strong_ordering compare(const Atom& a, const Atom& b);
/// The factors of a product, or the atom itself.
std::span<const AtomPtr> factors_of(const AtomPtr& atom);
Expr make_atom(AtomKind kind, const Expr& left, const Expr& right, Range range);

/// Rounds toward negative infinity. A zero divisor, which only an empty tensor brings, gives some
/// value and no error.
int64_t floor_divide(int64_t dividend, int64_t divisor);
Expr floordiv(const Expr& dividend, const Expr& divisor);
Expr ceildiv(const Expr& dividend, const Expr& divisor);
Expr mod(const Expr& dividend, const Expr& divisor);
std::optional<Expr> divide_exactly(const Expr& dividend, const Expr& divisor);
Expr min(const Expr& a, const Expr& b);
Expr max(const Expr& a, const Expr& b);

// Conditions are expressions whose value is 0 or 1.
Expr at_least(const Expr& a, const Expr& b);
Expr equal(const Expr& a, const Expr& b);
inline Expr less(const Expr& a, const Expr& b) { return at_least(b, a + 1); }
inline Expr select(const Expr& condition, const Expr& a, const Expr& b) { return b + condition * (a - b); }

/// False means "not shown", never "shown to be negative".
bool provably_non_negative(const Expr& expr);

Expr product(std::span<const Expr> factors);
Expr dot(std::span<const Expr> a, std::span<const Expr> b);
/// One index symbol for each extent, numbered from `first_id`.
Sizes indices_over(std::span<const Expr> extents, int first_id = 0);
/// The row-major position of `index`, and its inverse.
Expr flatten(std::span<const Expr> index, std::span<const Expr> extents);
Sizes unflatten(const Expr& position, std::span<const Expr> extents);
Sizes with_indices(std::span<const Expr> exprs, std::span<const Expr> values);

std::ostream& operator<<(std::ostream& out, const Expr& expr);
std::ostream& operator<<(std::ostream& out, const Sizes& sizes);

}  // namespace firesteel

// Polynomial arithmetic, traversal and printing.
#include "symbolic/expr.h"

#include <algorithm>
#include <ostream>

#include "support/errors.h"
#include "support/numbers.h"

namespace firesteel {
namespace {

int64_t checked_add(int64_t a, int64_t b) {
  int64_t sum = 0;
  require(!__builtin_add_overflow(a, b, &sum), "a size expression overflows int64");
  return sum;
}

int64_t checked_multiply(int64_t a, int64_t b) {
  int64_t result = 0;
  require(!__builtin_mul_overflow(a, b, &result), "a size expression overflows int64");
  return result;
}

/// Graded lexicographic order, which long division needs.
std::strong_ordering compare_monomials(const AtomPtr& a, const AtomPtr& b) {
  const auto left = factors_of(a);
  const auto right = factors_of(b);
  if (left.size() != right.size()) return right.size() <=> left.size();
  for (size_t k = 0; k < left.size(); ++k) {
    if (const auto order = compare(*left[k], *right[k]); order != 0) return order;
  }
  return std::strong_ordering::equal;
}

AtomPtr multiply_monomials(const AtomPtr& a, const AtomPtr& b) {
  Atom result{.kind = AtomKind::Product};
  std::ranges::merge(factors_of(a), factors_of(b), std::back_inserter(result.factors),
                     [](const AtomPtr& x, const AtomPtr& y) { return compare(*x, *y) < 0; });
  return std::make_shared<const Atom>(std::move(result));
}

Expr bounded_symbol(AtomKind kind, int id, const Expr& extent) {
  if (extent == 1) return 0;
  const int64_t most = extent.range().high;
  const Range range{0, most == Range::kHighest ? most : std::max<int64_t>(most - 1, 0)};
  return Expr(std::make_shared<const Atom>(Atom{.kind = kind, .id = id, .left = extent, .range = range}));
}

int64_t evaluate_atom(const Atom& atom, FunctionRef<int64_t(const Atom&)> symbol_value) {
  if (atom.is_symbol()) return symbol_value(atom);
  const int64_t left = atom.left.evaluate(symbol_value);
  const int64_t right = atom.right.evaluate(symbol_value);
  switch (atom.kind) {
    case AtomKind::FloorDiv: return floor_divide(left, right);
    case AtomKind::Min: return std::min(left, right);
    case AtomKind::Max: return std::max(left, right);
    case AtomKind::IsNonNegative: return left >= 0 ? 1 : 0;
    case AtomKind::IsZero: return left == 0 ? 1 : 0;
    default: break;
  }
  int64_t result = 1;
  for (const AtomPtr& factor : atom.factors) {
    result = checked_multiply(result, evaluate_atom(*factor, symbol_value));
  }
  return result;
}

Expr substitute_atom(const AtomPtr& atom, FunctionRef<std::optional<Expr>(const Atom&)> replacement) {
  if (atom->is_symbol()) {
    std::optional<Expr> value = replacement(*atom);
    return value ? *std::move(value) : Expr(atom);
  }
  const Expr left = atom->left.substitute(replacement);
  const Expr right = atom->right.substitute(replacement);
  switch (atom->kind) {
    case AtomKind::FloorDiv: return floordiv(left, right);
    case AtomKind::Min: return min(left, right);
    case AtomKind::Max: return max(left, right);
    case AtomKind::IsNonNegative: return at_least(left, 0);
    case AtomKind::IsZero: return equal(left, 0);
    default: break;
  }
  Expr result = 1;
  for (const AtomPtr& factor : atom->factors) result *= substitute_atom(factor, replacement);
  return result;
}

bool same_symbol(const Atom& a, const Atom& b) { return a.kind == b.kind && a.id == b.id; }

void print_atom(std::ostream& out, const Atom& atom) {
  switch (atom.kind) {
    case AtomKind::Index: out << 'i' << atom.id << '<' << atom.left << '>'; return;
    case AtomKind::Data: out << 't' << atom.id << '<' << atom.left << '>'; return;
    case AtomKind::Size: out << 's' << atom.id; return;
    case AtomKind::FloorDiv: out << "floordiv(" << atom.left << ", " << atom.right << ')'; return;
    case AtomKind::Min: out << "min(" << atom.left << ", " << atom.right << ')'; return;
    case AtomKind::Max: out << "max(" << atom.left << ", " << atom.right << ')'; return;
    case AtomKind::IsNonNegative: out << "ge(" << atom.left << ", 0)"; return;
    case AtomKind::IsZero: out << "eq(" << atom.left << ", 0)"; return;
    case AtomKind::Product:
      for (size_t k = 0; k < atom.factors.size(); ++k) print_atom(k ? out << '*' : out, *atom.factors[k]);
  }
}

}  // namespace

Expr::Expr(const AtomPtr& atom) : Expr(0, {Term{1, atom}}) {}

Expr::Expr(int64_t constant, std::vector<Term> sorted_terms) : constant_(constant) {
  if (!sorted_terms.empty()) terms_ = std::make_shared<const std::vector<Term>>(std::move(sorted_terms));
}

Expr Expr::size(int id, Range range, int64_t hint, bool is_late) {
  return Expr(std::make_shared<const Atom>(
      Atom{.kind = AtomKind::Size, .id = id, .range = range, .hint = hint, .is_late = is_late}));
}

bool Expr::is_late() const {
  return !is_constant() && any_atom([](const Atom& atom) { return atom.is_late; });
}

Expr Expr::index(int id, const Expr& extent) { return bounded_symbol(AtomKind::Index, id, extent); }
Expr Expr::data(int id, const Expr& extent) { return bounded_symbol(AtomKind::Data, id, extent); }

Expr make_atom(AtomKind kind, const Expr& left, const Expr& right, Range range) {
  return Expr(std::make_shared<const Atom>(Atom{.kind = kind, .left = left, .right = right, .range = range}));
}

std::span<const AtomPtr> factors_of(const AtomPtr& atom) {
  return atom->kind == AtomKind::Product ? std::span(atom->factors) : std::span(&atom, 1);
}

const Atom* Expr::as_atom() const {
  const bool alone = constant_ == 0 && terms().size() == 1 && terms()[0].coefficient == 1;
  return alone ? terms()[0].atom.get() : nullptr;
}

std::strong_ordering compare(const Atom& a, const Atom& b) {
  if (&a == &b) return std::strong_ordering::equal;
  if (a.kind != b.kind) return a.kind <=> b.kind;
  if (a.is_symbol()) return a.id <=> b.id;
  const auto order = compare(a.left, b.left);
  return order != 0 ? order : compare(a.right, b.right);
}

std::strong_ordering compare(const Expr& a, const Expr& b) {
  if (a.constant_ != b.constant_ || a.terms_ == b.terms_) return a.constant_ <=> b.constant_;
  const auto left = a.terms();
  const auto right = b.terms();
  if (left.size() != right.size()) return left.size() <=> right.size();
  for (size_t k = 0; k < left.size(); ++k) {
    if (left[k].coefficient != right[k].coefficient) return left[k].coefficient <=> right[k].coefficient;
    if (const auto order = compare_monomials(left[k].atom, right[k].atom); order != 0) return order;
  }
  return std::strong_ordering::equal;
}

Expr operator+(const Expr& a, const Expr& b) {
  const int64_t constant = checked_add(a.constant_, b.constant_);
  if (a.is_constant() || b.is_constant()) {
    Expr sum = a.is_constant() ? b : a;
    sum.constant_ = constant;
    return sum;
  }
  auto left = a.terms();
  auto right = b.terms();
  std::vector<Term> terms;
  terms.reserve(left.size() + right.size());
  while (!left.empty() && !right.empty()) {
    const auto order = compare_monomials(left[0].atom, right[0].atom);
    Term term = order <= 0 ? left[0] : right[0];
    if (order == 0) term.coefficient = checked_add(term.coefficient, right[0].coefficient);
    if (term.coefficient != 0) terms.push_back(std::move(term));
    if (order <= 0) left = left.subspan(1);
    if (order >= 0) right = right.subspan(1);
  }
  terms.insert(terms.end(), left.begin(), left.end());
  terms.insert(terms.end(), right.begin(), right.end());
  return {constant, std::move(terms)};
}

Expr operator*(const Expr& a, const Expr& b) {
  if (a.is_constant() && !b.is_constant()) return b * a;
  if (b.is_constant()) {
    if (b.constant_ == 0) return 0;
    if (b.constant_ == 1) return a;
    std::vector<Term> terms(a.terms().begin(), a.terms().end());
    for (Term& term : terms) term.coefficient = checked_multiply(term.coefficient, b.constant_);
    return {checked_multiply(a.constant_, b.constant_), std::move(terms)};
  }
  Expr result = a * b.constant_;
  for (const Term& right : b.terms()) {
    result += Expr(0, {right}) * a.constant_;
    for (const Term& left : a.terms()) {
      result += Expr(0, {Term{checked_multiply(left.coefficient, right.coefficient),
                              multiply_monomials(left.atom, right.atom)}});
    }
  }
  return result;
}

size_t Expr::hash() const {
  auto seed = static_cast<size_t>(constant_);
  for (const Term& term : terms()) {
    seed = hash_combine(seed, static_cast<size_t>(term.coefficient));
    for (const AtomPtr& atom : factors_of(term.atom)) {
      seed = hash_combine(seed, atom->is_symbol() ? static_cast<size_t>(atom->id) : atom->left.hash());
    }
  }
  return seed;
}

int64_t Expr::evaluate(FunctionRef<int64_t(const Atom&)> symbol_value) const {
  int64_t sum = constant_;
  for (const Term& term : terms()) {
    sum = checked_add(sum, checked_multiply(term.coefficient, evaluate_atom(*term.atom, symbol_value)));
  }
  return sum;
}

int64_t Expr::evaluate_sizes(std::span<const int64_t> sizes) const {
  return evaluate([&](const Atom& symbol) { return sizes[symbol.id]; });
}

int64_t Expr::hint() const {
  return is_constant() ? constant_ : evaluate([](const Atom& symbol) { return symbol.hint; });
}

Expr Expr::substitute(FunctionRef<std::optional<Expr>(const Atom&)> replacement) const {
  Expr sum = constant_;
  for (const Term& term : terms()) sum += substitute_atom(term.atom, replacement) * term.coefficient;
  return sum;
}

Expr Expr::with_indices(std::span<const Expr> values) const {
  return substitute([&](const Atom& symbol) {
    return symbol.kind == AtomKind::Index ? std::optional(values[symbol.id]) : std::nullopt;
  });
}

Expr Expr::with(const Expr& symbol, const Expr& value) const {
  if (!uses(symbol)) return *this;
  return substitute([&](const Atom& other) {
    return same_symbol(other, *symbol.as_atom()) ? std::optional(value) : std::nullopt;
  });
}

bool Expr::any_atom(FunctionRef<bool(const Atom&)> predicate) const {
  for (const Term& term : terms()) {
    for (const AtomPtr& atom : factors_of(term.atom)) {
      if (predicate(*atom)) return true;
      if (!atom->is_symbol() && (atom->left.any_atom(predicate) || atom->right.any_atom(predicate)))
        return true;
    }
  }
  return false;
}

bool Expr::uses(AtomKind kind) const {
  return any_atom([&](const Atom& atom) { return atom.kind == kind; });
}

bool Expr::uses(const Expr& symbol) const {
  const Atom* wanted = symbol.as_atom();
  return wanted != nullptr && any_atom([&](const Atom& atom) { return same_symbol(atom, *wanted); });
}

std::optional<Expr> Expr::slope(const Expr& symbol) const {
  const Atom* wanted = symbol.as_atom();
  Expr sum = 0;
  if (wanted == nullptr) return sum;
  for (const Term& term : terms()) {
    int degree = 0;
    for (const AtomPtr& atom : factors_of(term.atom)) {
      degree += same_symbol(*atom, *wanted) ? 1 : 0;
      if (!atom->is_symbol() && (atom->left.uses(symbol) || atom->right.uses(symbol))) return std::nullopt;
    }
    if (degree > 1) return std::nullopt;
    if (degree == 0) continue;
    Expr others = term.coefficient;
    for (const AtomPtr& atom : factors_of(term.atom)) {
      if (!same_symbol(*atom, *wanted)) others *= Expr(atom);
    }
    sum += others;
  }
  return sum;
}

Expr product(std::span<const Expr> factors) {
  Expr result = 1;
  for (const Expr& factor : factors) result *= factor;
  return result;
}

Expr dot(std::span<const Expr> a, std::span<const Expr> b) {
  Expr sum = 0;
  for (size_t k = 0; k < a.size(); ++k) sum += a[k] * b[k];
  return sum;
}

Sizes indices_over(std::span<const Expr> extents, int first_id) {
  Sizes indices;
  for (const Expr& extent : extents) indices.push_back(Expr::index(first_id++, extent));
  return indices;
}

Expr flatten(std::span<const Expr> index, std::span<const Expr> extents) {
  Expr position = 0;
  for (size_t k = 0; k < index.size(); ++k) position = position * extents[k] + index[k];
  return position;
}

Sizes unflatten(const Expr& position, std::span<const Expr> extents) {
  Sizes index(extents.size());
  size_t outermost = 0;
  while (outermost + 1 < extents.size() && extents[outermost] == 1) ++outermost;
  Expr rest = position;
  Expr stride = 1;
  for (size_t k = extents.size(); k-- > outermost + 1;) {
    if (extents[k] == 1) continue;
    stride *= extents[k];
    Expr outer = floordiv(position, stride);
    index[k] = rest - outer * extents[k];
    rest = std::move(outer);
  }
  if (!extents.empty() && extents[outermost] != 1) index[outermost] = rest;
  return index;
}

Sizes with_indices(std::span<const Expr> exprs, std::span<const Expr> values) {
  Sizes result;
  result.reserve(exprs.size());
  for (const Expr& expr : exprs) result.push_back(expr.with_indices(values));
  return result;
}

std::ostream& operator<<(std::ostream& out, const Expr& expr) {
  if (expr.is_constant()) return out << expr.constant();
  bool first = true;
  // Returns the magnitude that is left to write.
  const auto write_sign = [&](int64_t value) {
    if (first || value == Range::kLowest) return out << (std::exchange(first, false) ? "" : " + "), value;
    out << (value < 0 ? " - " : " + ");
    return std::abs(value);
  };
  for (const Term& term : expr.terms()) {
    if (const int64_t coefficient = write_sign(term.coefficient); coefficient != 1) out << coefficient << '*';
    print_atom(out, *term.atom);
  }
  if (expr.constant() == 0) return out;
  const int64_t constant = write_sign(expr.constant());
  return out << constant;
}

std::ostream& operator<<(std::ostream& out, const Sizes& sizes) {
  write_list(out << '[', sizes, [&](const Expr& size) { out << size; });
  return out << ']';
}

}  // namespace firesteel

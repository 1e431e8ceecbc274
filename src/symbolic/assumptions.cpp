#include "symbolic/assumptions.h"

#include <algorithm>

namespace firesteel {
namespace {

/// A late size has no traced value. Choices of layout and of loops go by a made-up one.
Expr late_symbol(int id, Range range) {
  constexpr int64_t kTypical = 128;
  constexpr int64_t kUsefulBound = int64_t{1} << 24;
  if (range.low == range.high) return range.low;
  const int64_t hint = range.high > 2 * kTypical && range.high < kUsefulBound ? range.high / 2 : kTypical;
  return Expr::size(id, range, std::clamp(hint, range.low, range.high), true);
}

bool is_condition(const Atom& atom) {
  return atom.kind == AtomKind::IsNonNegative || atom.kind == AtomKind::IsZero;
}

}  // namespace

Question::operator bool() const {
  return std::ranges::all_of(conditions_, [&](const Expr& condition) { return assume_->holds(condition); }) !=
         is_negated_;
}

Question Question::operator!() const {
  Question opposite = *this;
  opposite.is_negated_ = !is_negated_;
  return opposite;
}

bool Question::expect(FunctionRef<std::string()> why_not) const {
  if (is_negated_) return assume_->expect(1 - product(conditions_), why_not);
  return std::ranges::all_of(conditions_,
                             [&](const Expr& condition) { return assume_->expect(condition, why_not); });
}

Question Assumptions::same(const Sizes& a, const Sizes& b) {
  if (a.size() != b.size()) return {*this, {0}};
  Sizes conditions;
  for (size_t k = 0; k < a.size(); ++k) {
    if (a[k] != b[k]) conditions.push_back(equal(a[k], b[k]));
  }
  return {*this, std::move(conditions)};
}

Expr Assumptions::refined(const Expr& expr) const {
  if (late_->refinements.empty() || !expr.is_late()) return expr;
  return expr.substitute([&](const Atom& symbol) -> std::optional<Expr> {
    const auto found = std::ranges::find(late_->refinements, symbol.id, &std::pair<int, Expr>::first);
    return symbol.is_late && found != late_->refinements.end() ? std::optional(found->second) : std::nullopt;
  });
}

bool Assumptions::proves_non_negative(const Expr& expr) const {
  return provably_non_negative(expr) || std::ranges::any_of(late_->non_negative, [&](const Expr& fact) {
           return provably_non_negative(expr - refined(fact));
         });
}

/// Replaces each comparison in the condition that the facts settle.
Expr Assumptions::resolve(const Expr& condition, bool generally) const {
  const auto settle = [&](const AtomPtr& atom) {
    if (!is_condition(*atom) || !atom->left.is_late()) return Expr(atom);
    const Expr operand = !generally ? atom->left : atom->left.substitute([](const Atom& symbol) {
      const bool is_size = symbol.is_late && symbol.range.low >= 0 && symbol.range.high > 2;
      return is_size ? std::optional(late_symbol(symbol.id,
                                                 {std::max<int64_t>(symbol.range.low, 2), symbol.range.high}))
                     : std::nullopt;
    });
    if (proves_non_negative(-operand - 1)) return Expr(0);
    if (atom->kind == AtomKind::IsNonNegative) return proves_non_negative(operand) ? Expr(1) : Expr(atom);
    if (proves_non_negative(atom->left) && proves_non_negative(-atom->left)) return Expr(1);
    return generally || proves_non_negative(operand - 1) ? Expr(0) : Expr(atom);
  };
  const Expr known = refined(condition);
  Expr result = known.constant();
  for (const Term& term : known.terms()) {
    Expr value = term.coefficient;
    for (const AtomPtr& factor : factors_of(term.atom)) value *= settle(factor);
    result += value;
  }
  return result;
}

std::optional<bool> Assumptions::decide(const Expr& condition) {
  if (condition.is_constant()) return condition.constant() != 0;
  if (condition.is_late()) {
    const Expr rest = resolve(condition, false);
    return rest.is_late() ? std::nullopt : decide(rest);
  }
  const bool answer = condition.hint() != 0;
  const Expr guard = answer ? condition : 1 - condition;
  if (std::ranges::find(guards_, guard) == guards_.end()) guards_.push_back(guard);
  return answer;
}

bool Assumptions::holds(const Expr& condition) {
  std::optional<bool> answer = decide(condition);
  if (!answer) answer = decide(resolve(condition, true));
  if (!answer) unsupported("whether ", condition, " holds depends on data");
  return *answer;
}

bool Assumptions::expect(const Expr& condition, FunctionRef<std::string()> why_not) {
  if (const std::optional<bool> answer = decide(condition)) return *answer;
  const Expr rest = resolve(condition, false);
  const auto is_same_check = [&](const SizeRule& rule) { return rule.symbol < 0 && rule.expr == rest; };
  if (std::ranges::none_of(late_->rules, is_same_check))
    late_->rules.push_back({.expr = rest, .message = why_not() + (place ? ", in " + place() : "")});
  learn(rest);
  return true;
}

void Assumptions::learn(const Expr& condition) {
  const Atom* whole = condition.as_atom();
  if (const Atom* denied = (1 - condition).as_atom(); whole == nullptr && denied != nullptr) {
    if (denied->kind == AtomKind::IsNonNegative) learn_non_negative(-denied->left - 1);
    if (denied->kind == AtomKind::IsZero && proves_non_negative(denied->left))
      learn_non_negative(denied->left - 1);
  }
  if (whole == nullptr) return;
  for (const AtomPtr& factor : whole->factors) learn(Expr(factor));
  if (!is_condition(*whole)) return;
  learn_non_negative(whole->left);
  if (whole->kind != AtomKind::IsZero) return;
  learn_non_negative(-whole->left);
  // The newest symbol gives way to what it equals, if that is as simple and as good a size.
  const Term& newest = std::ranges::max(
      whole->left.terms(), {}, [](const Term& term) { return term.atom->is_late ? term.atom->id : -1; });
  const Expr value = Expr(newest.atom) - whole->left * newest.coefficient;
  if (!newest.atom->is_late || std::abs(newest.coefficient) != 1 || value.range().low < 0 ||
      (value.is_late() && !value.as_atom()) || value.uses(Expr(newest.atom)))
    return;
  for (auto& [id, known] : late_->refinements) known = known.with(Expr(newest.atom), value);
  late_->refinements.emplace_back(newest.atom->id, value);
}

void Assumptions::learn_non_negative(const Expr& given) {
  const Expr expr = refined(given);
  if (expr.terms().size() != 1 || !expr.terms()[0].atom->is_late) return late_->non_negative.push_back(expr);
  const auto& [slope, symbol] = expr.terms()[0];
  Range range = symbol->range;
  if (slope > 0) range.low = std::clamp(-floor_divide(expr.constant(), slope), range.low, range.high);
  if (slope < 0) range.high = std::clamp(floor_divide(expr.constant(), -slope), range.low, range.high);
  const Expr narrower = late_symbol(symbol->id, range);
  for (auto& [id, known] : late_->refinements) known = known.with(Expr(symbol), narrower);
  late_->refinements.emplace_back(symbol->id, narrower);
}

int64_t Assumptions::specialize(const Expr& expr) {
  const Expr known = refined(expr);
  if (known.is_late()) unsupported("it needs the value of a size that depends on data");
  holds(equal(known, known.hint()));
  return known.hint();
}

Expr Assumptions::new_late_size(Range range) {
  // With a range of one value it would be a constant, which nothing could bind.
  range.high = std::max(range.high, range.low + 1);
  return symbols_.emplace_back(late_symbol(static_cast<int>(symbols_.size()), range));
}

Expr Assumptions::define(const Expr& expr, const Expr& most) {
  if (!expr.is_late()) return expr;
  const auto known = std::ranges::find_if(
      late_->rules, [&](const SizeRule& rule) { return rule.symbol >= 0 && refined(rule.expr) == expr; });
  if (known != late_->rules.end()) return refined(symbols_[known->symbol]);
  Expr symbol = new_late_size({0, std::min(most.range().high, kLargestSize)});
  late_->rules.push_back({.expr = expr, .symbol = symbol.as_atom()->id});
  if (!most.is_constant()) late_->non_negative.push_back(most - symbol);
  return symbol;
}

Expr Assumptions::as_size(const Expr& expr) {
  require(!below(expr, 0), "a size is negative");
  const Expr size = refined(expr);
  return size.range().low >= 0 && (size.hint() >= 2 || size.range().high < 2) ? size
                                                                              : define(size, kLargestSize);
}

}  // namespace firesteel

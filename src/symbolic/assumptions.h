#pragma once

#include <algorithm>
#include <vector>

#include "symbolic/expr.h"

namespace firesteel {

/// Answers questions about sizes. What cannot be proved is answered from the traced sizes, and
/// becomes a guard that every call must meet.
class Assumptions {
 public:
  bool holds(const Expr& condition) {
    if (condition.is_constant()) return condition.constant() != 0;
    const bool answer = condition.hint() != 0;
    const Expr guard = answer ? condition : 1 - condition;
    if (std::ranges::find(guards_, guard) == guards_.end()) guards_.push_back(guard);
    return answer;
  }
  bool same(const Expr& a, const Expr& b) { return holds(equal(a, b)); }
  bool same(const Sizes& a, const Sizes& b) {
    return std::ranges::equal(a, b, [&](const Expr& x, const Expr& y) { return same(x, y); });
  }
  bool below(const Expr& a, const Expr& b) { return holds(less(a, b)); }

  /// Fixes an expression to its traced value.
  int64_t specialize(const Expr& expr) {
    holds(equal(expr, expr.hint()));
    return expr.hint();
  }

  const std::vector<Expr>& guards() const { return guards_; }

 private:
  std::vector<Expr> guards_;
};

}  // namespace firesteel

// Answers questions about sizes.
//
// A size that comes with the arguments has a traced value. What cannot be proved of it is answered
// from that value, and becomes a guard that every call must meet. A late size is known only once the
// program has read it from data, so it has no guards. What an op needs of it is checked at run time,
// and is a fact from then on.
#pragma once

#include <functional>
#include <string>
#include <utility>

#include "support/errors.h"
#include "symbolic/expr.h"

namespace firesteel {

/// Something that a program does as soon as it knows the late sizes in `expr`.
struct SizeRule {
  Expr expr;
  int symbol = -1;      // takes the value of `expr`; without one, `expr` is a condition that must hold
  std::string message;  // what a failed check says
};

/// What is known of the late sizes in one graph.
struct LateSizes {
  std::vector<SizeRule> rules;
  std::vector<std::pair<int, Expr>> refinements;  // a symbol's narrower self, or what it equals
  Sizes non_negative;
};

class Assumptions;

/// A question that has not been settled yet, since that depends on how it is used.
class Question {
 public:
  Question(Assumptions& assume, Sizes conditions) : assume_(&assume), conditions_(std::move(conditions)) {}

  /// To choose a path. See Assumptions::holds.
  operator bool() const;
  Question operator!() const;
  /// To demand it. Gives false only if it is known to be false.
  bool expect(FunctionRef<std::string()> why_not) const;

 private:
  Assumptions* assume_;
  Sizes conditions_;  // all of which must hold
  bool is_negated_ = false;
};

template <class... Parts>
void require(const Question& question, const Parts&... why_not) {
  if (!question.expect([&] { return concat(why_not...); })) unsupported(why_not...);
}

class Assumptions {
 public:
  /// While it lives, `late` is what is known and added to.
  class Scope {
   public:
    Scope(Assumptions& assume, LateSizes& late)
        : assume_(assume), outer_(std::exchange(assume.late_, &late)) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { assume_.late_ = outer_; }

   private:
    Assumptions& assume_;
    LateSizes* outer_;
  };

  /// Late sizes are numbered after those of the arguments.
  explicit Assumptions(Sizes symbols = {}) : symbols_(std::move(symbols)) {}
  Assumptions(const Assumptions&) = delete;
  Assumptions& operator=(const Assumptions&) = delete;

  /// Late sizes get the general case: they count as more than one, and as unequal unless shown equal.
  /// Throws Unsupported if even that does not settle it.
  bool holds(const Expr& condition);
  /// Gives nothing where only the data could tell.
  std::optional<bool> decide(const Expr& condition);
  bool expect(const Expr& condition, FunctionRef<std::string()> why_not);

  Question same(const Expr& a, const Expr& b) { return {*this, {equal(a, b)}}; }
  Question same(const Sizes& a, const Sizes& b);
  Question below(const Expr& a, const Expr& b) { return {*this, {less(a, b)}}; }
  /// Fixes an expression to its traced value.
  int64_t specialize(const Expr& expr);

  Expr new_late_size(Range range);
  /// A late size that the program computes as `expr`, which lies in [0, most].
  Expr define(const Expr& expr, const Expr& most);
  /// The expression with all that has been learnt of its symbols.
  Expr refined(const Expr& expr) const;
  /// Demands that it is not negative, and gives a form of it that a tensor may have as its size.
  Expr as_size(const Expr& expr);

  const std::vector<Expr>& guards() const { return guards_; }
  const Sizes& symbols() const { return symbols_; }
  LateSizes& late() const { return *late_; }

  /// The op and the user's line that a new check will name.
  std::function<std::string()> place;

 private:
  bool proves_non_negative(const Expr& expr) const;
  Expr resolve(const Expr& condition, bool generally) const;
  void learn(const Expr& condition);
  void learn_non_negative(const Expr& expr);

  Sizes symbols_;
  std::vector<Expr> guards_;
  LateSizes outermost_;
  LateSizes* late_ = &outermost_;
};

}  // namespace firesteel

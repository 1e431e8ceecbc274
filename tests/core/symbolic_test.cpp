#include <random>

#include "support.h"
#include "symbolic/assumptions.h"

namespace firesteel {
namespace {

const Expr kN = Expr::size(0, {2, 1 << 20}, 10);
const Expr kM = Expr::size(1, {2, 1 << 20}, 7);

TEST(Expr, EqualPolynomialsAreEqualExpressions) {
  EXPECT_EQ((kN + 1) * (kN - 1), kN * kN - 1);
  EXPECT_EQ(kN * kM - kM * kN, 0);
  EXPECT_EQ(concat(kM * 2 - kN * kM + 3), "-1*s0*s1 + 2*s1 + 3");
}

TEST(Expr, ASplitIndexJoinsUpAgain) {
  for (const Sizes& sizes : {Sizes{3, 5, 7}, Sizes{kN, kM + 1, 4}}) {
    const Expr position = Expr::index(0, product(sizes));
    EXPECT_EQ(flatten(unflatten(position, sizes), sizes), position);
    EXPECT_EQ(unflatten(flatten(indices_over(sizes), sizes), sizes), indices_over(sizes));
  }
}

TEST(Expr, RangesDecideWhatTheyCan) {
  const Expr index = Expr::index(0, kN);
  EXPECT_EQ(less(index, kN), 1);
  EXPECT_EQ(at_least(kN * kM, kM), 1);
  EXPECT_EQ(equal(kN, 1), 0);
  EXPECT_EQ(min(index, kN), index);
  EXPECT_EQ(less(mod(kN, 4), 4), 1);
  EXPECT_FALSE(less(kN, kM).is_constant());
  EXPECT_FALSE(less(index, kN - 1).is_constant());
}

TEST(Expr, OverflowIsRefusedRatherThanWrapped) { EXPECT_THROW(kN * (int64_t{1} << 62) * 4, Unsupported); }

TEST(Assumptions, AnAnswerFromHintsBecomesAGuard) {
  Assumptions assume;
  EXPECT_TRUE(assume.below(1, kN));
  EXPECT_TRUE(assume.guards().empty());
  EXPECT_FALSE(assume.below(kN, kM));
  ASSERT_EQ(assume.guards().size(), 1);
  EXPECT_EQ(assume.guards()[0].evaluate(std::array<int64_t, 2>{5, 5}), 1);
  EXPECT_EQ(assume.guards()[0].evaluate(std::array<int64_t, 2>{4, 5}), 0);
}

/// An expression, with its value at each point as plain arithmetic gives it.
struct Sample {
  Expr expr;
  std::vector<__int128> values;
};

class RandomExpressions {
 public:
  using Point = std::array<int64_t, 4>;  // s0, s1, i0, i1

  RandomExpressions() {
    for (const int64_t size : {1, 2, 3, 6, 1 << 20}) {
      for (const int64_t signed_size : {-7, -1, 0, 4}) {
        for (const int64_t row : {int64_t{0}, size / 2, size - 1}) {
          for (const int64_t column : {0, 2, 3, 5}) points.push_back({size, signed_size, row, column});
        }
      }
    }
  }

  Sample draw(int depth) {
    if (depth == 0) return leaf();
    const Sample a = draw(depth - 1);
    const Sample b = draw(static_cast<int>(random_() % depth));
    const auto combine = [&](const Expr& expr, auto operation) {
      Sample result{expr, a.values};
      std::ranges::transform(a.values, b.values, result.values.begin(), operation);
      const bool overflows = std::ranges::any_of(
          result.values, [](__int128 value) { return value > INT64_MAX || value < -INT64_MAX; });
      return overflows ? a : result;
    };
    const auto quotient = [](__int128 x, __int128 y) {
      return x / y - (x % y != 0 && (x < 0) != (y < 0) ? 1 : 0);
    };
    const bool divides = std::ranges::count(b.values, 0) == 0;
    switch (random_() % 10) {
      case 0: return combine(a.expr - b.expr, std::minus());
      case 1: return combine(a.expr * b.expr, std::multiplies());
      case 2: return combine(min(a.expr, b.expr), [](auto x, auto y) { return std::min(x, y); });
      case 3: return combine(max(a.expr, b.expr), [](auto x, auto y) { return std::max(x, y); });
      case 4:
        return combine(select(less(a.expr, b.expr), a.expr + 1, equal(a.expr, b.expr)),
                       [](auto x, auto y) { return x < y ? x + 1 : x == y; });
      case 5:
      case 6: return divides ? combine(floordiv(a.expr, b.expr), quotient) : a;
      case 7:
        return divides ? combine(mod(a.expr, b.expr), [&](auto x, auto y) { return x - y * quotient(x, y); })
                       : a;
      default: return combine(a.expr + b.expr, std::plus());
    }
  }

  std::vector<Point> points;

 private:
  Sample leaf() {
    const Expr size = Expr::size(0, {1, 1 << 20}, 3);
    const Sizes symbols{size, Expr::size(1, {-7, 4}, -1), Expr::index(0, size), Expr::index(1, 6)};
    const std::array<int64_t, 10> factors{1, 1, 1, 2, 3, 6, 12, -1, -4, int64_t{1} << 40};
    const size_t which = random_() % 6;
    const int64_t factor = factors[random_() % factors.size()];
    Sample sample{which < 4 ? symbols[which] * factor : factor};
    for (const Point& point : points)
      sample.values.push_back(__int128{factor} * (which < 4 ? point[which] : 1));
    return sample;
  }

  std::mt19937_64 random_{2027};  // NOLINT(bugprone-random-generator-seed)
};

TEST(Expr, AgreesWithBruteForce) {
  RandomExpressions source;
  int compared = 0;
  for (int round = 0; round < 20000; ++round) {
    try {
      const Sample sample = source.draw(1 + round % 4);
      const Range range = sample.expr.range();
      const bool proved = provably_non_negative(sample.expr);
      for (size_t k = 0; k < source.points.size(); ++k) {
        const int64_t value = sample.expr.evaluate([&](const Atom& atom) {
          return source.points[k][atom.id + (atom.kind == AtomKind::Index ? 2 : 0)];
        });
        ASSERT_EQ(value, static_cast<int64_t>(sample.values[k])) << sample.expr;
        ASSERT_TRUE(value >= range.low && value <= range.high && (!proved || value >= 0))
            << sample.expr << " is " << value;
      }
      ++compared;
    } catch (const Unsupported&) {
      continue;  // an overflow may be refused, but never wrapped
    }
  }
  EXPECT_GT(compared, 15000);
}

TEST(Assumptions, ALateSizeIsCheckedOnceAndThenKnown) {
  const Expr length = Expr::size(0, {2, kLargestSize}, 10);
  Assumptions assume({length});
  const Expr count = assume.new_late_size({});
  EXPECT_EQ(assume.decide(at_least(count, 0)), std::nullopt);
  EXPECT_THROW(assume.holds(less(count, length)), Unsupported);
  for (int twice = 0; twice < 2; ++twice) {
    require(!assume.below(count, 0), "negative");
    require(assume.below(count, length), "too large");
  }
  EXPECT_EQ(assume.late().rules.size(), 2);
  EXPECT_EQ(assume.decide(at_least(length, count)), true);
  EXPECT_EQ(assume.decide(equal(count, -1)), false);
  EXPECT_EQ(assume.decide(equal(count, 1)), std::nullopt);
  EXPECT_TRUE(assume.guards().empty());
}

TEST(Assumptions, WhatFactsDecideHoldsForEveryValueThatPassesTheChecks) {
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed): a failure must repeat
  const auto pick = [&](int low, int high) { return std::uniform_int_distribution(low, high)(random); };
  int decided = 0;
  for (int round = 0; round < 3000; ++round) {
    Assumptions assume;
    const std::array symbols{assume.new_late_size({}), assume.new_late_size({0, 6})};
    const auto condition = [&] {
      const Expr sum = symbols[0] * pick(-2, 2) + symbols[1] * pick(-1, 1) + pick(-4, 4);
      return pick(0, 3) == 0 ? equal(sum, 0) : pick(0, 5) == 0 ? 1 - equal(sum, 0) : at_least(sum, 0);
    };
    Sizes facts;
    for (int k = 0; k < 3; ++k) {
      if (const Expr fact = condition(); assume.expect(fact, [] { return std::string(); }))
        facts.push_back(fact);
    }
    const Expr question = condition();
    const std::optional<bool> answer = assume.decide(question);
    decided += answer ? 1 : 0;
    for (int64_t point = 0; point < 25 * 7; ++point) {
      const std::array<int64_t, 2> values{point / 7 - 12, point % 7};
      const auto holds = [&](const Expr& expr) { return expr.evaluate(values) != 0; };
      const bool passes = std::ranges::all_of(assume.late().rules, holds, &SizeRule::expr);
      ASSERT_EQ(passes, std::ranges::all_of(facts, holds)) << facts;
      ASSERT_TRUE(!passes || !answer || *answer == holds(question)) << question << " after " << facts;
    }
  }
  EXPECT_GT(decided, 1000);
}

}  // namespace
}  // namespace firesteel

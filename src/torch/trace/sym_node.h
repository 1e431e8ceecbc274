// Our size expressions, in the form that PyTorch's C++ code computes with.
#pragma once

#include <c10/core/SymInt.h>
#include <c10/core/SymNodeImpl.h>

#include <c10/core/SymIntArrayRef.h>
#include "ir/layout.h"

namespace firesteel {

using SharedAssumptions = std::shared_ptr<Assumptions>;

/// An integer or a condition. A question about it is answered at the traced sizes, under a guard.
class ExprNode final : public c10::SymNodeImpl {
 public:
  ExprNode(Expr expr, bool is_condition, SharedAssumptions assume)
      : expr_(std::move(expr)), is_condition_(is_condition), assume_(std::move(assume)) {}

  const Expr& expr() const { return expr_; }
  static Expr expr_of(const c10::SymNode& node);

  bool is_int() override { return !is_condition_; }
  bool is_bool() override { return is_condition_; }
  bool is_float() override { return false; }
  bool has_hint() override { return true; }
  std::string str() override;
  std::optional<int64_t> maybe_as_int() override;
  c10::SymNode clone() override { return make(expr_, is_condition_); }
  c10::SymNode wrap_int(int64_t value) override { return make(value); }
  c10::SymNode wrap_bool(bool value) override { return make(value ? 1 : 0, true); }
  c10::SymNode wrap_float(double value) override;
  c10::SymNode sym_float() override;

  using Other = const c10::SymNode&;
  c10::SymNode neg() override { return make(-expr_); }
  c10::SymNode add(Other other) override { return make(expr_ + expr_of(other)); }
  c10::SymNode sub(Other other) override { return make(expr_ - expr_of(other)); }
  c10::SymNode mul(Other other) override { return make(expr_ * expr_of(other)); }
  c10::SymNode floordiv(Other other) override { return make(firesteel::floordiv(expr_, divisor(other))); }
  c10::SymNode mod(Other other) override { return make(firesteel::mod(expr_, divisor(other))); }
  c10::SymNode truediv(Other other) override;
  c10::SymNode pow(Other other) override;
  c10::SymNode sym_min(Other other) override { return make(min(expr_, expr_of(other))); }
  c10::SymNode sym_max(Other other) override { return make(max(expr_, expr_of(other))); }
  c10::SymNode eq(Other other) override { return make(equal(expr_, expr_of(other)), true); }
  c10::SymNode ne(Other other) override { return eq(other)->sym_not(); }
  c10::SymNode ge(Other other) override { return make(at_least(expr_, expr_of(other)), true); }
  c10::SymNode le(Other other) override { return make(at_least(expr_of(other), expr_), true); }
  c10::SymNode lt(Other other) override { return make(less(expr_, expr_of(other)), true); }
  c10::SymNode gt(Other other) override { return make(less(expr_of(other), expr_), true); }
  c10::SymNode sym_not() override { return make(1 - expr_, true); }
  c10::SymNode sym_and(Other other) override { return make(expr_ * expr_of(other), true); }
  c10::SymNode sym_or(Other other) override { return make(1 - (1 - expr_) * (1 - expr_of(other)), true); }
  c10::SymNode sym_ite(Other yes, Other no) override {
    return make(select(expr_, expr_of(yes), expr_of(no)), yes->is_bool());
  }

  using Nodes = c10::ArrayRef<c10::SymNode>;
  c10::SymNode is_contiguous(Nodes sizes, Nodes strides) override {
    return is_dense_as(sizes, strides, MemoryFormat::Contiguous);
  }
  c10::SymNode is_channels_last_contiguous_2d(Nodes sizes, Nodes strides) override {
    return is_dense_as(sizes, strides, MemoryFormat::ChannelsLast);
  }
  c10::SymNode is_channels_last_contiguous_3d(Nodes sizes, Nodes strides) override {
    return is_dense_as(sizes, strides, MemoryFormat::ChannelsLast3d);
  }
  c10::SymNode is_channels_last_strides_2d(Nodes sizes, Nodes strides) override {
    return suggests(sizes, strides, MemoryFormat::ChannelsLast);
  }
  c10::SymNode is_channels_last_strides_3d(Nodes sizes, Nodes strides) override {
    return suggests(sizes, strides, MemoryFormat::ChannelsLast3d);
  }
  c10::SymNode is_non_overlapping_and_dense(Nodes sizes, Nodes strides) override;

  int64_t int_() override { return assume_->specialize(expr_); }
  bool bool_() override { return assume_->holds(expr_); }
  int64_t guard_int(const char* /*file*/, int64_t /*line*/) override { return int_(); }
  bool guard_bool(const char* /*file*/, int64_t /*line*/) override { return bool_(); }
  bool guard_or_false(const char* /*file*/, int64_t /*line*/) override {
    return assume_->decide(expr_).value_or(false);
  }
  bool guard_or_true(const char* /*file*/, int64_t /*line*/) override {
    return assume_->decide(expr_).value_or(true);
  }
  bool expect_true(const char* file, int64_t line) override;
  bool statically_known_true(const char* /*file*/, int64_t /*line*/) override { return expr_ == 1; }

 private:
  c10::SymNode make(Expr expr, bool is_condition = false) const;
  Expr divisor(Other other) const;
  c10::SymNode is_dense_as(Nodes sizes, Nodes strides, MemoryFormat format);
  c10::SymNode suggests(Nodes sizes, Nodes strides, MemoryFormat format);

  Expr expr_;
  bool is_condition_;
  SharedAssumptions assume_;
};

c10::SymInt to_symint(const Expr& expr, const SharedAssumptions& assume);
Expr to_expr(const c10::SymInt& integer);
Sizes to_exprs(c10::SymIntArrayRef integers);
/// A float or a condition that has been through Python comes back wrapped. This is defined with the bindings.
c10::SymNode unwrapped(const c10::SymNode& node);

}  // namespace firesteel

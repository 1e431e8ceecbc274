#include "torch/trace/sym_node.h"

#include <cmath>

#include "support/errors.h"

namespace firesteel {
namespace {

/// A known real. PyTorch's C++ code needs a node for whatever it derives from a symbolic integer.
class RealNode final : public c10::SymNodeImpl {
 public:
  explicit RealNode(double value) : value_(value) {}

  using Other = const c10::SymNode&;
  bool is_int() override { return false; }
  bool is_bool() override { return false; }
  bool is_float() override { return true; }
  bool has_hint() override { return true; }
  std::string str() override { return concat(value_); }
  double guard_float(const char* /*file*/, int64_t /*line*/) override { return value_; }
  c10::SymNode wrap_float(double value) override { return c10::make_intrusive<RealNode>(value); }
  c10::SymNode clone() override { return wrap_float(value_); }
  c10::SymNode sym_float() override { return clone(); }
  c10::SymNode neg() override { return wrap_float(-value_); }
  c10::SymNode add(Other other) override { return wrap_float(value_ + value_of(other)); }
  c10::SymNode sub(Other other) override { return wrap_float(value_ - value_of(other)); }
  c10::SymNode mul(Other other) override { return wrap_float(value_ * value_of(other)); }
  c10::SymNode truediv(Other other) override { return wrap_float(value_ / value_of(other)); }
  c10::SymNode pow(Other other) override { return wrap_float(std::pow(value_, value_of(other))); }

 private:
  static double value_of(Other other) { return other->guard_float(__FILE__, __LINE__); }

  double value_;
};

Layout layout_of(ExprNode::Nodes sizes, ExprNode::Nodes strides) {
  Layout layout;
  for (const c10::SymNode& size : sizes) layout.sizes.push_back(ExprNode::expr_of(size));
  for (const c10::SymNode& stride : strides) layout.strides.push_back(ExprNode::expr_of(stride));
  return layout;
}

}  // namespace

Expr ExprNode::expr_of(const c10::SymNode& node) {
  if (const auto* ours = dynamic_cast<const ExprNode*>(node.get())) return ours->expr_;
  if (const std::optional<bool> known = node->constant_bool()) return *known ? 1 : 0;
  const std::optional<int64_t> known = node->constant_int();
  if (!known) unsupported("the symbolic size ", node->str(), " is not of this trace");
  return *known;
}

c10::SymNode ExprNode::make(Expr expr, bool is_condition) const {
  return c10::make_intrusive<ExprNode>(std::move(expr), is_condition, assume_);
}

std::string ExprNode::str() { return concat(expr_); }

std::optional<int64_t> ExprNode::maybe_as_int() {
  return expr_.is_constant() && !is_condition_ ? std::optional(expr_.constant()) : std::nullopt;
}

c10::SymNode ExprNode::wrap_float(double value) { return c10::make_intrusive<RealNode>(value); }

Expr ExprNode::divisor(Other other) const {
  require(!assume_->same(expr_of(other), 0), "a size is divided by zero");
  return expr_of(other);
}

c10::SymNode ExprNode::pow(Other other) {
  constexpr int64_t kMaxPower = 8;
  const int64_t exponent = assume_->specialize(expr_of(other));
  require(exponent >= 0 && exponent < 64, "a size is raised to the power ", exponent);
  return make(product(Sizes(exponent, exponent <= kMaxPower ? expr_ : Expr(int_()))));
}

c10::SymNode ExprNode::is_dense_as(Nodes sizes, Nodes strides, MemoryFormat format) {
  const Layout layout = layout_of(sizes, strides);
  if (format != MemoryFormat::Contiguous && layout.rank() != (format == MemoryFormat::ChannelsLast ? 4 : 5))
    return wrap_bool(false);
  if (format == MemoryFormat::Contiguous && assume_->same(layout.numel(), 0)) return wrap_bool(true);
  const Sizes expected = strides_for(layout.sizes, format);
  return wrap_bool(std::ranges::all_of(all_dims(layout.rank()), [&](int dim) {
    return layout.strides[dim] == expected[dim] || assume_->same(layout.sizes[dim], 1) ||
           assume_->same(layout.strides[dim], expected[dim]);
  }));
}

c10::SymNode ExprNode::suggests(Nodes sizes, Nodes strides, MemoryFormat format) {
  return wrap_bool(suggested_format(layout_of(sizes, strides), *assume_) == format);
}

c10::SymNode ExprNode::is_non_overlapping_and_dense(Nodes sizes, Nodes strides) {
  return wrap_bool(is_dense(layout_of(sizes, strides), *assume_));
}

c10::SymInt to_symint(const Expr& expr, const SharedAssumptions& assume) {
  return expr.is_constant() ? c10::SymInt(expr.constant())
                            : c10::SymInt(c10::SymNode(c10::make_intrusive<ExprNode>(expr, false, assume)));
}

Sizes to_exprs(c10::SymIntArrayRef integers) {
  Sizes exprs;
  for (const c10::SymInt& integer : integers) exprs.push_back(to_expr(integer));
  return exprs;
}

Expr to_expr(const c10::SymInt& integer) {
  return integer.is_heap_allocated() ? ExprNode::expr_of(integer.toSymNode()) : integer.as_int_unchecked();
}

}  // namespace firesteel

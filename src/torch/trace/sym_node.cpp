#include "torch/trace/sym_node.h"

#include <cmath>

#include "support/errors.h"
#include "torch/trace/memory_model.h"
#include "torch/trace/real_node.h"

namespace firesteel {
namespace {

Layout layout_of(ExprNode::Nodes sizes, ExprNode::Nodes strides) {
  Layout layout;
  for (const c10::SymNode& size : sizes) layout.sizes.push_back(ExprNode::expr_of(size));
  for (const c10::SymNode& stride : strides) layout.strides.push_back(ExprNode::expr_of(stride));
  return layout;
}

}  // namespace

Expr ExprNode::expr_of(const c10::SymNode& node) {
  const c10::SymNode inner = unwrapped(node);
  if (const auto* ours = dynamic_cast<const ExprNode*>(inner.get())) return ours->expr_;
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
  const Expr known = assume_->refined(expr_);
  return known.is_constant() && !is_condition_ ? std::optional(known.constant()) : std::nullopt;
}

c10::SymNode ExprNode::wrap_float(double value) { return c10::make_intrusive<RealNode>(value); }

c10::SymNode ExprNode::sym_float() {
  if (expr_.is_constant()) return wrap_float(static_cast<double>(expr_.constant()));
  return c10::make_intrusive<RealNode>(
      [expr = expr_](MemoryModel& memory) { return memory.scalar(expr, DType::F64); },
      [expr = expr_, assume = assume_] { return static_cast<double>(assume->specialize(expr)); });
}

c10::SymNode ExprNode::truediv(Other other) {
  c10::SymNode quotient = sym_float()->truediv(other->sym_float());
  if (other->is_int()) dynamic_cast<RealNode&>(*quotient).ratio.emplace(clone(), other);
  return quotient;
}

bool ExprNode::expect_true(const char* /*file*/, int64_t /*line*/) {
  return assume_->expect(expr_, [] { return std::string("a size that depends on data does not fit"); });
}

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

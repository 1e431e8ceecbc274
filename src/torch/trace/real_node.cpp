#include "torch/trace/real_node.h"

#include <cmath>

#include "torch/trace/memory_model.h"

namespace firesteel {

RealNode::RealNode(double constant)
    : compute_([constant](MemoryModel& memory) { return memory.scalar(constant, DType::F64); }),
      fix_([constant] { return constant; }),
      is_constant_(true) {}

Attribute RealNode::as_attribute(MemoryModel& memory) const {
  if (is_constant_) return fix_();
  Value* value = compute_(memory);
  TensorType type = value->type;
  type.is_number = true;
  return memory.append({.op = "aten::clone", .args = {value, {}}}, {type})->result();
}

c10::SymNode RealNode::apply(const char* op, Other other, double (*formula)(double, double),
                             const Attributes& extra) {
  using Pointer = c10::intrusive_ptr<RealNode>;
  const Pointer a = Pointer::reclaim_copy(this);
  const c10::SymNode second = other ? unwrapped(other)->sym_float() : clone();
  const Pointer b = Pointer::reclaim_copy(dynamic_cast<RealNode*>(second.get()));
  require(b.defined(), "a symbolic float is not of this trace");
  const Fix fix = [=] { return formula(a->fix_(), b->fix_()); };
  if (a->is_constant_ && b->is_constant_) return wrap_float(fix());
  const Compute compute = [=, is_binary = other.defined()](MemoryModel& memory) {
    Attributes args{a->compute_(memory)};
    if (is_binary) args.emplace_back(b->compute_(memory));
    const std::string& first = args.front().as<Value*>()->type.device;
    const std::string device = first == "cpu" ? args.back().as<Value*>()->type.device : first;
    args.insert(args.end(), extra.begin(), extra.end());
    return memory.emit(concat("aten::", op), std::move(args), device);
  };
  return c10::make_intrusive<RealNode>(compute, fix);
}

c10::SymNode RealNode::neg() {
  return apply("neg", {}, [](double a, double) { return -a; });
}
c10::SymNode RealNode::abs() {
  return apply("abs", {}, [](double a, double) { return std::abs(a); });
}
c10::SymNode RealNode::sqrt() {
  return apply("sqrt", {}, [](double a, double) { return std::sqrt(a); });
}
c10::SymNode RealNode::add(Other other) {
  return apply("add.Tensor", other, [](double a, double b) { return a + b; }, {1});
}
c10::SymNode RealNode::sub(Other other) {
  return apply("sub.Tensor", other, [](double a, double b) { return a - b; }, {1});
}
c10::SymNode RealNode::mul(Other other) {
  return apply("mul.Tensor", other, [](double a, double b) { return a * b; });
}
c10::SymNode RealNode::truediv(Other other) {
  return apply("div.Tensor", other, [](double a, double b) { return a / b; });
}
c10::SymNode RealNode::pow(Other other) {
  return apply("pow.Tensor_Tensor", other, [](double a, double b) { return std::pow(a, b); });
}
c10::SymNode RealNode::sym_min(Other other) {
  return apply("minimum", other, [](double a, double b) { return std::min(a, b); });
}
c10::SymNode RealNode::sym_max(Other other) {
  return apply("maximum", other, [](double a, double b) { return std::max(a, b); });
}

}  // namespace firesteel

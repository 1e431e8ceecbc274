// Python floats that change from call to call, in the form that PyTorch computes with.
#pragma once

#include <c10/core/SymNodeImpl.h>

#include <functional>

#include "ir/graph.h"

namespace firesteel {

class MemoryModel;

/// It is either of two things, whichever its user needs: a float64 value in the graph, or its traced
/// value under a guard.
class RealNode final : public c10::SymNodeImpl {
 public:
  using Compute = std::function<Value*(MemoryModel&)>;
  /// Throws Unsupported if the value comes from data.
  using Fix = std::function<double()>;
  using Other = const c10::SymNode&;

  explicit RealNode(double constant);
  RealNode(Compute compute, Fix fix) : compute_(std::move(compute)), fix_(std::move(fix)) {}

  /// The number, or a value that takes part in type promotion as a number does.
  Attribute as_attribute(MemoryModel& memory) const;

  bool is_int() override { return false; }
  bool is_bool() override { return false; }
  bool is_float() override { return true; }
  bool has_hint() override { return true; }
  std::string str() override { return "a float that changes"; }
  double guard_float(const char* /*file*/, int64_t /*line*/) override { return fix_(); }
  double fixed() const { return fix_(); }
  c10::SymNode wrap_float(double value) override { return c10::make_intrusive<RealNode>(value); }
  c10::SymNode clone() override { return c10::intrusive_ptr<RealNode>::reclaim_copy(this); }
  c10::SymNode sym_float() override { return clone(); }

  c10::SymNode neg() override;
  c10::SymNode abs();
  c10::SymNode sqrt();
  c10::SymNode add(Other other) override;
  c10::SymNode sub(Other other) override;
  c10::SymNode mul(Other other) override;
  c10::SymNode truediv(Other other) override;
  c10::SymNode pow(Other other) override;
  c10::SymNode sym_min(Other other) override;
  c10::SymNode sym_max(Other other) override;

  /// The two integers that it is the quotient of, if it is one. Rounding it then fixes no size.
  std::optional<std::pair<c10::SymNode, c10::SymNode>> ratio;

 private:
  /// `extra` are the op's arguments after the two operands. A unary op has no `other`.
  c10::SymNode apply(const char* op, Other other, double (*formula)(double, double),
                     const Attributes& extra = {});

  Compute compute_;
  Fix fix_;
  bool is_constant_ = false;
};

}  // namespace firesteel

// Scalar ops as LLVM IR, on scalars and vectors alike.
#pragma once

#include <llvm/IR/IRBuilder.h>

#include <span>

#include "ir/number.h"
#include "library/cpu/microkernels.h"
#include "support/function_ref.h"

namespace firesteel::cpu {

using llvm::Value;

/// One for a scalar.
int lane_count(const Value* value);

class Arithmetic {
 public:
  Arithmetic(llvm::IRBuilder<>& builder, Isa isa) : ir_(builder), isa_(isa) {}

  Isa isa() const { return isa_; }
  /// Half-precision and opaque values are carried as their bits.
  llvm::Type* register_type(DType dtype, int lanes = 1) const;
  /// As `register_type`, but a bool is a byte.
  llvm::Type* memory_type(DType dtype, int lanes = 1) const;

  Value* constant(const Number& number, DType dtype);
  /// Copies a scalar to each lane. A vector stays as it is.
  Value* spread(Value* value, int lanes);
  /// The operands, of type `from`, may mix scalars and vectors.
  Value* apply(ScalarOp op, DType from, DType to, std::vector<Value*> operands);
  Value* cast(Value* value, DType from, DType to);
  /// `count` lanes from `first` on.
  Value* slice(Value* vector, int first, int count);
  /// A branch, so only one side is computed.
  Value* either(Value* condition, FunctionRef<Value*()> if_so, FunctionRef<Value*()> if_not);

 private:
  Value* on_floats(ScalarOp op, DType dtype, const std::vector<Value*>& x);
  Value* on_integers(ScalarOp op, DType dtype, const std::vector<Value*>& x);
  Value* round_to_bfloat16(Value* value);

  // In math.cpp.
  Value* fma(Value* a, Value* b, Value* c);
  Value* polynomial(Value* x, std::span<const float> coefficients);
  Value* exp(Value* x);
  Value* log(Value* x);
  Value* log1p(Value* x);
  Value* sine(Value* x, bool is_cosine);
  Value* remainder(Value* x, Value* y, DType dtype);
  /// Whether the magnitude is below the limit in all lanes.
  Value* all_below(Value* x, double limit);
  Value* odd_rational(Value* x, float limit, std::span<const float> numerator,
                      std::span<const float> denominator);
  Value* math_function(ScalarOp op, DType dtype, const std::vector<Value*>& x);
  Value* call_library(ScalarOp op, DType dtype, const std::vector<Value*>& x);
  Value* call_in_parts(const std::string& name, int lanes, const std::vector<Value*>& x);

  llvm::IRBuilder<>& ir_;
  Isa isa_;
};

}  // namespace firesteel::cpu

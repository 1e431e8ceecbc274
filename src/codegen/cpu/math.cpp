// Elementary functions. The ones that models spend their time in are inlined for float32. The rest
// call SLEEF's vector functions, which PyTorch exports and uses itself, or else the C library.
#include <dlfcn.h>
#include <llvm/Analysis/VectorUtils.h>
#include <llvm/IR/Module.h>

#include <bit>
#include <cmath>
#include <numbers>

#include "codegen/cpu/arithmetic.h"
#include "codegen/cpu/vector_plan.h"
#include "library/cpu/approximations.h"
#include "support/text.h"

namespace firesteel::cpu {

using llvm::ConstantFP;

Value* Arithmetic::fma(Value* a, Value* b, Value* c) {
  return ir_.CreateIntrinsic(llvm::Intrinsic::fmuladd, {a->getType()}, {a, b, c});
}

Value* Arithmetic::polynomial(Value* x, std::span<const float> coefficients) {
  Value* sum = ConstantFP::get(x->getType(), coefficients.back());
  for (size_t k = coefficients.size() - 1; k-- > 0;)
    sum = fma(sum, x, ConstantFP::get(x->getType(), coefficients[k]));
  return sum;
}

Value* Arithmetic::exp(Value* x) {
  llvm::Type* floats = x->getType();
  llvm::Type* ints = register_type(DType::I32, lane_count(x));
  const auto real = [&](double value) { return ConstantFP::get(floats, value); };
  // Masked scores are -inf, and letting them underflow by arithmetic is slow on many CPUs.
  Value* underflows = ir_.CreateFCmpOLT(x, real(kExpUnderflow));
  x = ir_.CreateSelect(underflows, real(0),
                       ir_.CreateSelect(ir_.CreateFCmpOLT(real(kExpOverflow), x), real(kExpOverflow), x));
  // Adding this leaves the nearest integer in the low bits.
  Value* rounder = real(0x1.8p23);
  Value* shifted = fma(x, real(kLog2E), rounder);
  Value* n = ir_.CreateFSub(shifted, rounder);
  Value* result = polynomial(fma(n, real(-kLn2Low), fma(n, real(-kLn2High), x)), kExpPolynomial);
  Value* exponent = ir_.CreateSub(ir_.CreateBitCast(shifted, ints), ir_.CreateBitCast(rounder, ints));
  if (isa_ == Isa::Avx512) {
    result = ir_.CreateLdexp(result, exponent);
  } else {
    // Two steps reach the results whose power of two is not itself a normal number.
    Value* half = ir_.CreateAShr(exponent, 1);
    for (Value* part : {half, ir_.CreateSub(exponent, half)}) {
      result = ir_.CreateFMul(
          result, ir_.CreateBitCast(ir_.CreateShl(ir_.CreateAdd(part, llvm::ConstantInt::get(ints, 127)), 23),
                                    floats));
    }
  }
  return ir_.CreateSelect(underflows, real(0), result);
}

Value* Arithmetic::log(Value* x) {
  llvm::Type* floats = x->getType();
  llvm::Type* ints = register_type(DType::I32, lane_count(x));
  const auto real = [&](double value) { return ConstantFP::get(floats, value); };
  Value* is_tiny = ir_.CreateFCmpOLT(x, real(0x1p-126));
  Value* bits = ir_.CreateBitCast(ir_.CreateSelect(is_tiny, ir_.CreateFMul(x, real(0x1p23)), x), ints);
  constexpr auto kRootOfHalf = std::bit_cast<uint32_t>(std::numbers::sqrt2_v<float> / 2);
  Value* exponent = ir_.CreateAShr(ir_.CreateSub(bits, llvm::ConstantInt::get(ints, kRootOfHalf)), 23);
  Value* f =
      ir_.CreateFSub(ir_.CreateBitCast(ir_.CreateSub(bits, ir_.CreateShl(exponent, 23)), floats), real(1));
  Value* n = ir_.CreateFSub(ir_.CreateSIToFP(exponent, floats), ir_.CreateSelect(is_tiny, real(23), real(0)));
  Value* small = fma(ir_.CreateFMul(f, f), polynomial(f, kLogPolynomial), ir_.CreateFMul(n, real(kLn2Low)));
  Value* result = fma(n, real(kLn2High), ir_.CreateFAdd(f, small));
  result = ir_.CreateSelect(ir_.CreateFCmpOLT(x, real(INFINITY)), result, x);
  result = ir_.CreateSelect(ir_.CreateFCmpOEQ(x, real(0)), real(-INFINITY), result);
  return ir_.CreateSelect(ir_.CreateFCmpOLT(x, real(0)), real(NAN), result);
}

Value* Arithmetic::log1p(Value* x) {
  Value* one = ConstantFP::get(x->getType(), 1);
  Value* sum = ir_.CreateFAdd(x, one);
  // What the sum has lost by rounding. It is a NaN where the logarithm is infinite.
  Value* lost = ir_.CreateFDiv(ir_.CreateFSub(x, ir_.CreateFSub(sum, one)), sum);
  Value* rough = log(sum);
  return ir_.CreateCopySign(
      ir_.CreateSelect(ir_.CreateFCmpORD(lost, lost), ir_.CreateFAdd(rough, lost), rough), x);
}

Value* Arithmetic::all_below(Value* x, double limit) {
  Value* below = ir_.CreateFCmpOLT(ir_.CreateUnaryIntrinsic(llvm::Intrinsic::fabs, x),
                                   ConstantFP::get(x->getType(), limit));
  return lane_count(x) > 1 ? ir_.CreateAndReduce(below) : below;
}

Value* Arithmetic::sine(Value* x, bool is_cosine) {
  llvm::Type* floats = x->getType();
  llvm::Type* ints = register_type(DType::I32, lane_count(x));
  const auto real = [&](double value) { return ConstantFP::get(floats, value); };
  // The cosine is the sine of a quarter turn later.
  Value* rounder = real(0x1.8p23);
  Value* shifted = ir_.CreateFAdd(fma(x, real(std::numbers::inv_pi), real(is_cosine ? 0.5 : 0)), rounder);
  Value* n = ir_.CreateFSub(ir_.CreateFSub(shifted, rounder), real(is_cosine ? 0.5 : 0));
  Value* r = x;
  for (const float part : kPiInParts) r = ir_.CreateFMA(n, real(-part), r);
  Value* square = ir_.CreateFMul(r, r);
  Value* result = fma(ir_.CreateFMul(r, square), polynomial(square, kSinePolynomial), r);
  Value* sign = ir_.CreateShl(ir_.CreateBitCast(shifted, ints), 31);
  result = ir_.CreateBitCast(ir_.CreateXor(ir_.CreateBitCast(result, ints), sign), floats);
  if (!is_cosine) result = ir_.CreateSelect(ir_.CreateFCmpOEQ(x, real(0)), x, result);
  // A lane's result must not depend on its neighbours.
  return either(
      all_below(x, kSineLimit), [&] { return result; },
      [&] {
        return ir_.CreateSelect(
            ir_.CreateFCmpOLT(ir_.CreateUnaryIntrinsic(llvm::Intrinsic::fabs, x), real(kSineLimit)), result,
            call_library(is_cosine ? ScalarOp::Cos : ScalarOp::Sin, DType::F32, {x}));
      });
}

/// It is exact while the quotient is an integer that the type can hold.
Value* Arithmetic::remainder(Value* x, Value* y, DType dtype) {
  Value* quotient = ir_.CreateUnaryIntrinsic(llvm::Intrinsic::trunc, ir_.CreateFDiv(x, y));
  const auto by_quotient = [&] {
    const auto magnitude = [&](Value* value) {
      return ir_.CreateUnaryIntrinsic(llvm::Intrinsic::fabs, value);
    };
    Value* rest = ir_.CreateFMA(ir_.CreateFNeg(magnitude(quotient)), magnitude(y), magnitude(x));
    // The division may have rounded up to an integer.
    Value* went_past = ir_.CreateFCmpOLT(rest, ConstantFP::get(x->getType(), 0));
    return ir_.CreateCopySign(ir_.CreateSelect(went_past, ir_.CreateFAdd(rest, magnitude(y)), rest), x);
  };
  return either(
      ir_.CreateAnd(all_below(quotient, dtype == DType::F32 ? 0x1p23 : 0x1p52), all_below(y, INFINITY)),
      by_quotient, [&] { return call_library(ScalarOp::Rem, dtype, {x, y}); });
}

Value* Arithmetic::odd_rational(Value* x, float limit, std::span<const float> numerator,
                                std::span<const float> denominator) {
  Value* one = ConstantFP::get(x->getType(), 1);
  Value* size = ir_.CreateUnaryIntrinsic(llvm::Intrinsic::fabs, x);
  Value* square = ir_.CreateFMul(x, x);
  Value* ratio =
      ir_.CreateFDiv(ir_.CreateFMul(size, polynomial(square, numerator)), polynomial(square, denominator));
  Value* bounded = ir_.CreateSelect(ir_.CreateFCmpOLT(one, ratio), one, ratio);
  return ir_.CreateCopySign(
      ir_.CreateSelect(ir_.CreateFCmpOGT(size, ConstantFP::get(x->getType(), limit)), one, bounded), x);
}

Value* Arithmetic::math_function(ScalarOp op, DType dtype, const std::vector<Value*>& x) {
  const bool single = dtype == DType::F32;
  if (single && op == ScalarOp::Exp) return exp(x[0]);
  if (single && op == ScalarOp::Tanh)
    return odd_rational(x[0], kTanh.limit, kTanh.numerator, kTanh.denominator);
  if (single && op == ScalarOp::Erf) return odd_rational(x[0], kErf.limit, kErf.numerator, kErf.denominator);
  if (op == ScalarOp::Logistic) {
    Value* one = ConstantFP::get(x[0]->getType(), 1);
    return ir_.CreateFDiv(one,
                          ir_.CreateFAdd(one, math_function(ScalarOp::Exp, dtype, {ir_.CreateFNeg(x[0])})));
  }
  if (single && op == ScalarOp::Log) return log(x[0]);
  if (single && op == ScalarOp::Log1p) return log1p(x[0]);
  // These need a multiply-add that rounds once.
  if (isa_ != Isa::Baseline) {
    if (single && (op == ScalarOp::Sin || op == ScalarOp::Cos)) return sine(x[0], op == ScalarOp::Cos);
    if (op == ScalarOp::Rem) return remainder(x[0], x[1], dtype);
  }
  return call_library(op, dtype, x);
}

Value* Arithmetic::call_library(ScalarOp op, DType dtype, const std::vector<Value*>& x) {
  const bool single = dtype == DType::F32;
  const std::string_view name = op == ScalarOp::Rem ? "fmod" : info(op).name;
  const int lanes = std::min(lane_count(x[0]), native_lanes(isa_) / (single ? 1 : 2));
  // SLEEF's fmod, sinh, cosh, asinh and acosh give up on large arguments, where eager does not.
  const bool is_limited = op == ScalarOp::Rem || (op >= ScalarOp::Sinh && op <= ScalarOp::Acosh);
  if (lanes * byte_size(dtype) >= 16 && !is_limited) {
    for (const char* error_bound : {"_u05", "_u10", "_u15"}) {
      const std::string symbol = concat("Sleef_", name, single ? 'f' : 'd', lanes, error_bound);
      if (dlsym(RTLD_DEFAULT, symbol.c_str()) != nullptr) return call_in_parts(symbol, lanes, x);
    }
  }
  return call_in_parts(concat(name, single ? "f" : ""), 1, x);
}

Value* Arithmetic::call_in_parts(const std::string& name, int lanes, const std::vector<Value*>& x) {
  llvm::Type* element = x[0]->getType()->getScalarType();
  llvm::Type* part_type = lanes == 1 ? element : llvm::FixedVectorType::get(element, lanes);
  auto* signature = llvm::FunctionType::get(part_type, std::vector(x.size(), part_type), false);
  const llvm::FunctionCallee function =
      ir_.GetInsertBlock()->getModule()->getOrInsertFunction(name, signature);
  std::vector<Value*> parts;
  for (int first = 0; first < lane_count(x[0]); first += lanes) {
    std::vector<Value*> arguments;
    arguments.reserve(x.size());
    for (Value* operand : x) arguments.push_back(slice(operand, first, lanes));
    llvm::CallInst* call = ir_.CreateCall(function, arguments);
    call->setDoesNotAccessMemory();
    call->setDoesNotThrow();
    call->addFnAttr(llvm::Attribute::WillReturn);
    call->addFnAttr(llvm::Attribute::NoBuiltin);
    parts.push_back(call);
  }
  if (parts.size() == 1) return parts[0];
  if (lanes > 1) return llvm::concatenateVectors(ir_, parts);
  Value* result = llvm::PoisonValue::get(x[0]->getType());
  for (size_t lane = 0; lane < parts.size(); ++lane)
    result = ir_.CreateInsertElement(result, parts[lane], lane);
  return result;
}

}  // namespace firesteel::cpu

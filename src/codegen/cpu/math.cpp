// Elementary functions. The ones that models spend their time in are inlined for float32. The rest
// call SLEEF's vector functions, which PyTorch exports and uses itself, or else the C library.
#include <dlfcn.h>
#include <llvm/Analysis/VectorUtils.h>
#include <llvm/IR/Module.h>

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

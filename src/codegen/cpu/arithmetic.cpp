#include "codegen/cpu/arithmetic.h"

#include <llvm/Analysis/VectorUtils.h>

#include <algorithm>

#include "support/errors.h"

namespace firesteel::cpu {

using enum ScalarOp;
using llvm::ConstantInt;
namespace intrinsic = llvm::Intrinsic;

int lane_count(const Value* value) {
  const auto* vector = llvm::dyn_cast<llvm::FixedVectorType>(value->getType());
  return vector ? static_cast<int>(vector->getNumElements()) : 1;
}

llvm::Type* Arithmetic::register_type(DType dtype, int lanes) const {
  llvm::Type* element = ir_.getIntNTy(dtype == DType::Bool ? 1 : 8 * byte_size(dtype));
  if (dtype == DType::F32) element = ir_.getFloatTy();
  if (dtype == DType::F64) element = ir_.getDoubleTy();
  return lanes == 1 ? element : llvm::FixedVectorType::get(element, lanes);
}

llvm::Type* Arithmetic::memory_type(DType dtype, int lanes) const {
  return register_type(dtype == DType::Bool ? DType::U8 : dtype, lanes);
}

Value* Arithmetic::constant(const Number& number, DType dtype) {
  if (is_half(dtype)) return cast(constant(number, DType::F32), DType::F32, dtype);
  if (is_float(dtype)) return llvm::ConstantFP::get(register_type(dtype), as_double(number));
  return ConstantInt::get(register_type(dtype), static_cast<uint64_t>(std::get<int64_t>(number)),
                          !is_unsigned(dtype));
}

Value* Arithmetic::spread(Value* value, int lanes) {
  return lane_count(value) >= lanes ? value : ir_.CreateVectorSplat(lanes, value);
}

Value* Arithmetic::either(Value* condition, FunctionRef<Value*()> if_so, FunctionRef<Value*()> if_not) {
  llvm::Function* function = ir_.GetInsertBlock()->getParent();
  const auto new_block = [&] { return llvm::BasicBlock::Create(function->getContext(), "", function); };
  const std::array starts{new_block(), new_block()};
  llvm::BasicBlock* after = new_block();
  ir_.CreateCondBr(condition, starts[0], starts[1]);
  llvm::PHINode* result = nullptr;
  for (llvm::BasicBlock* start : starts) {
    ir_.SetInsertPoint(start);
    Value* value = start == starts[0] ? if_so() : if_not();
    if (result == nullptr) result = llvm::PHINode::Create(value->getType(), 2, "", after);
    result->addIncoming(value, ir_.GetInsertBlock());
    ir_.CreateBr(after);
  }
  ir_.SetInsertPoint(after);
  return result;
}

Value* Arithmetic::slice(Value* vector, int first, int count) {
  if (count == lane_count(vector)) return vector;
  if (count == 1) return ir_.CreateExtractElement(vector, first);
  return ir_.CreateShuffleVector(vector, llvm::createSequentialMask(first, count, 0));
}

Value* Arithmetic::round_to_bfloat16(Value* value) {
  const int lanes = lane_count(value);
  llvm::Type* words = register_type(DType::I32, lanes);
  Value* bits = ir_.CreateBitCast(value, words);
  Value* to_even = ir_.CreateAdd(ir_.CreateAnd(ir_.CreateLShr(bits, 16), 1), ConstantInt::get(words, 0x7FFF));
  Value* rounded = ir_.CreateSelect(ir_.CreateFCmpUNO(value, value), ConstantInt::get(words, 0x7FC00000),
                                    ir_.CreateAdd(bits, to_even));
  return ir_.CreateTrunc(ir_.CreateLShr(rounded, 16), register_type(DType::BF16, lanes));
}

Value* Arithmetic::cast(Value* value, DType from, DType to) {
  if (from == to) return value;
  const int lanes = lane_count(value);
  llvm::Type* target = register_type(to, lanes);
  llvm::Type* floats = register_type(DType::F32, lanes);
  llvm::Type* halves = floats->getWithNewType(ir_.getHalfTy());
  if (from == DType::F16)
    return cast(ir_.CreateFPExt(ir_.CreateBitCast(value, halves), floats), DType::F32, to);
  if (from == DType::BF16) {
    return cast(
        ir_.CreateBitCast(ir_.CreateShl(ir_.CreateZExt(value, register_type(DType::I32, lanes)), 16), floats),
        DType::F32, to);
  }
  if (to == DType::F16)
    return ir_.CreateBitCast(ir_.CreateFPTrunc(cast(value, from, DType::F32), halves), target);
  if (to == DType::BF16) return round_to_bfloat16(cast(value, from, DType::F32));
  if (to == DType::Bool) {
    Value* zero = llvm::Constant::getNullValue(value->getType());
    return is_float(from) ? ir_.CreateFCmpUNE(value, zero) : ir_.CreateICmpNE(value, zero);
  }
  if (!is_float(from)) {
    if (!is_float(to)) return ir_.CreateIntCast(value, target, !is_unsigned(from));
    return is_unsigned(from) ? ir_.CreateUIToFP(value, target) : ir_.CreateSIToFP(value, target);
  }
  if (is_float(to)) return ir_.CreateFPCast(value, target);
  // Narrow integers wrap from a wider conversion, as in eager. Freezing tames a value out of range.
  Value* wide = ir_.CreateFPToSI(
      value, register_type(to == DType::I64 || to == DType::U8 ? DType::I64 : DType::I32, lanes));
  return ir_.CreateTrunc(ir_.CreateFreeze(wide), target);
}

Value* Arithmetic::apply(ScalarOp op, DType from, DType to, std::vector<Value*> operands) {
  if (op == Cast) return cast(operands[0], from, to);
  const int lanes = lane_count(std::ranges::max(operands, {}, lane_count));
  for (Value*& operand : operands) operand = spread(operand, lanes);
  if (op == Where) return ir_.CreateSelect(operands[0], operands[1], operands[2]);
  return is_float(from) ? on_floats(op, from, operands) : on_integers(op, from, operands);
}

Value* Arithmetic::on_floats(ScalarOp op, DType dtype, const std::vector<Value*>& x) {
  Value* a = x.front();
  Value* b = x.back();
  const auto unary = [&](intrinsic::ID id) { return ir_.CreateUnaryIntrinsic(id, a); };
  // The inner select is one instruction, and keeps a NaN in `a`.
  const auto extreme = [&](Value* takes_b) {
    return ir_.CreateSelect(ir_.CreateFCmpUNO(b, b), b, ir_.CreateSelect(takes_b, b, a));
  };
  switch (op) {
    case Equal: return ir_.CreateFCmpOEQ(a, b);
    case NotEqual: return ir_.CreateFCmpUNE(a, b);
    case Less: return ir_.CreateFCmpOLT(a, b);
    case LessEqual: return ir_.CreateFCmpOLE(a, b);
    case Add: return ir_.CreateFAdd(a, b);
    case Sub: return ir_.CreateFSub(a, b);
    case Mul: return ir_.CreateFMul(a, b);
    case Div: return ir_.CreateFDiv(a, b);
    case Neg: return ir_.CreateFNeg(a);
    case Max: return extreme(ir_.CreateFCmpOGT(b, a));
    case Min: return extreme(ir_.CreateFCmpOLT(b, a));
    case Fma: return fma(a, x[1], b);
    case CopySign: return ir_.CreateCopySign(a, b);
    case Abs: return unary(intrinsic::fabs);
    case Floor: return unary(intrinsic::floor);
    case Ceil: return unary(intrinsic::ceil);
    case Trunc: return unary(intrinsic::trunc);
    case Round: return unary(intrinsic::rint);
    case Sqrt: return unary(intrinsic::sqrt);
    default: return math_function(op, dtype, x);
  }
}

Value* Arithmetic::on_integers(ScalarOp op, DType dtype, const std::vector<Value*>& x) {
  Value* a = x.front();
  Value* b = x.back();
  const bool is_signed = !is_unsigned(dtype);
  llvm::Type* type = a->getType();
  Value* zero = ConstantInt::get(type, 0);
  const auto divide = [&](bool remainder) -> Value* {
    // Lanes that are masked off may hold zero, and the lowest integer over -1 would trap too.
    Value* negates = is_signed ? ir_.CreateICmpEQ(b, llvm::Constant::getAllOnesValue(type))
                               : ConstantInt::getFalse(type->getWithNewBitWidth(1));
    Value* divisor =
        ir_.CreateSelect(ir_.CreateOr(negates, ir_.CreateICmpEQ(b, zero)), ConstantInt::get(type, 1), b);
    if (!is_signed) return remainder ? ir_.CreateURem(a, divisor) : ir_.CreateUDiv(a, divisor);
    return remainder ? ir_.CreateSRem(a, divisor)
                     : ir_.CreateSelect(negates, ir_.CreateNeg(a), ir_.CreateSDiv(a, divisor));
  };
  const auto shift = [&](llvm::Instruction::BinaryOps kind) {
    Value* last = ConstantInt::get(type, type->getScalarSizeInBits() - 1);
    Value* shifted = ir_.CreateBinOp(kind, a, ir_.CreateBinaryIntrinsic(intrinsic::umin, b, last));
    return kind == llvm::Instruction::AShr ? shifted
                                           : ir_.CreateSelect(ir_.CreateICmpUGT(b, last), zero, shifted);
  };
  const bool is_bool = dtype == DType::Bool;
  switch (op) {
    case Equal: return ir_.CreateICmpEQ(a, b);
    case NotEqual: return ir_.CreateICmpNE(a, b);
    case Less: return is_signed ? ir_.CreateICmpSLT(a, b) : ir_.CreateICmpULT(a, b);
    case LessEqual: return is_signed ? ir_.CreateICmpSLE(a, b) : ir_.CreateICmpULE(a, b);
    case Add: return is_bool ? ir_.CreateOr(a, b) : ir_.CreateAdd(a, b);
    case Sub: return ir_.CreateSub(a, b);
    case Mul: return is_bool ? ir_.CreateAnd(a, b) : ir_.CreateMul(a, b);
    case Div: return divide(false);
    case Rem: return divide(true);
    case Neg: return ir_.CreateNeg(a);
    case Abs: return is_signed ? ir_.CreateBinaryIntrinsic(intrinsic::abs, a, ir_.getFalse()) : a;
    case Max:
      return is_bool ? ir_.CreateOr(a, b)
                     : ir_.CreateBinaryIntrinsic(is_signed ? intrinsic::smax : intrinsic::umax, a, b);
    case Min:
      return is_bool ? ir_.CreateAnd(a, b)
                     : ir_.CreateBinaryIntrinsic(is_signed ? intrinsic::smin : intrinsic::umin, a, b);
    case And: return ir_.CreateAnd(a, b);
    case Or: return ir_.CreateOr(a, b);
    case Xor: return ir_.CreateXor(a, b);
    case Not: return ir_.CreateNot(a);
    case ShiftLeft: return shift(llvm::Instruction::Shl);
    case ShiftRight: return shift(is_signed ? llvm::Instruction::AShr : llvm::Instruction::LShr);
    default: fail(info(op).name, " is not defined for ", dtype);
  }
}

}  // namespace firesteel::cpu

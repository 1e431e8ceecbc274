#include "codegen/cpu/lanes.h"

#include <llvm/Analysis/VectorUtils.h>
#include <llvm/IR/Module.h>

#include <llvm/IR/IntrinsicsX86.h>
#include <bit>

namespace firesteel::cpu {
namespace {

using llvm::ConstantInt;

/// Sums and products may wrap on the way. What is divided or compared may not.
bool fits_int32(const Expr& expr) {
  const auto fits = [](const Expr& part) { return part.range().within(INT32_MIN / 2, INT32_MAX / 2); };
  return fits(expr) && !expr.any_atom([&](const Atom& atom) {
    return !atom.is_symbol() && !(fits(atom.left) && fits(atom.right));
  });
}

void mark_constant(Value* load) {
  auto* instruction = llvm::dyn_cast<llvm::LoadInst>(load);
  if (instruction)
    instruction->setMetadata(llvm::LLVMContext::MD_invariant_load, llvm::MDNode::get(load->getContext(), {}));
}

llvm::Align alignment_of(DType dtype) { return llvm::Align(std::min(byte_size(dtype), 4)); }

}  // namespace

void LaneEmitter::bind(const Expr& loop, Value* value) {
  if (!loop.is_constant()) loops_[loop.as_atom()->id] = value;
}

void LaneEmitter::enter(const Lanes& lanes, Value* tail) {
  lanes_ = lanes;
  tail_ = tail;
}

bool LaneEmitter::varies(const Expr& expr) const {
  return expr.uses(lanes_.loop) || expr.any_atom([&](const Atom& atom) {
    return atom.kind == AtomKind::Data && lane_count(instructions_[atom.id]) > 1;
  });
}

std::optional<int64_t> LaneEmitter::lane_stride(const Expr& offset) const {
  const std::optional<Expr> slope = offset.slope(lanes_.loop);
  if (!slope || !slope->is_constant() || varies(offset - *slope * lanes_.loop)) return std::nullopt;
  return slope->constant();
}

Value* LaneEmitter::lane_numbers(llvm::Type* element, int count) {
  std::vector<llvm::Constant*> numbers(count);
  for (int lane = 0; lane < count; ++lane) numbers[lane] = ConstantInt::get(element, lane);
  return llvm::ConstantVector::get(numbers);
}

Value* LaneEmitter::index(const Expr& expr) {
  if (!varies(expr)) return scalar(expr);
  return evaluate(expr, arithmetic_.register_type(fits_int32(expr) ? DType::I32 : DType::I64, lanes()));
}

Value* LaneEmitter::evaluate(const Expr& expr, llvm::Type* type) {
  const auto number = [](llvm::Type* as, int64_t value) { return ConstantInt::get(as, value, true, true); };
  // Terms that are the same in every lane are summed as scalars.
  Value* uniform = nullptr;
  Value* varying = nullptr;
  const auto add = [&](Value*& sum, Value* term) { sum = sum ? ir_.CreateAdd(sum, term) : term; };
  for (const Term& term : expr.terms()) {
    const bool is_vector = type->isVectorTy() && varies(Expr(term.atom));
    llvm::Type* as = is_vector ? type : ir_.getInt64Ty();
    Value* value = evaluate(*term.atom, as);
    add(is_vector ? varying : uniform,
        term.coefficient == 1 ? value : ir_.CreateMul(value, number(as, term.coefficient)));
  }
  if (expr.constant() != 0 || expr.is_constant()) add(uniform, ir_.getInt64(expr.constant()));
  if (uniform && type->isVectorTy())
    uniform = arithmetic_.spread(ir_.CreateTrunc(uniform, type->getScalarType()), lanes());
  if (uniform) add(varying, uniform);
  return varying;
}

Value* LaneEmitter::symbol(const Atom& atom, llvm::Type* type) {
  Value* value = nullptr;
  if (atom.kind == AtomKind::Size) {
    value = ir_.CreateLoad(ir_.getInt64Ty(), ir_.CreateConstGEP1_64(ir_.getInt64Ty(), sizes_, atom.id));
    mark_constant(value);
  } else {
    value = atom.kind == AtomKind::Data ? instructions_[atom.id] : loops_.at(atom.id);
  }
  if (!type->isVectorTy()) return value;
  value = arithmetic_.spread(ir_.CreateTrunc(value, value->getType()->getWithNewType(type->getScalarType())),
                             lanes());
  const bool counts_lanes = !lanes_.loop.is_constant() && compare(atom, *lanes_.loop.as_atom()) == 0;
  return counts_lanes ? ir_.CreateAdd(value, lane_numbers(type->getScalarType(), lanes())) : value;
}

Value* LaneEmitter::evaluate(const Atom& atom, llvm::Type* type) {
  if (atom.is_symbol()) return symbol(atom, type);
  if (atom.kind == AtomKind::Product) {
    Value* product = evaluate(Expr(atom.factors[0]), type);
    for (const AtomPtr& factor : std::span(atom.factors).subspan(1))
      product = ir_.CreateMul(product, evaluate(Expr(factor), type));
    return product;
  }
  Value* left = evaluate(atom.left, type);
  Value* right = evaluate(atom.right, type);
  switch (atom.kind) {
    case AtomKind::Min: return ir_.CreateBinaryIntrinsic(llvm::Intrinsic::smin, left, right);
    case AtomKind::Max: return ir_.CreateBinaryIntrinsic(llvm::Intrinsic::smax, left, right);
    case AtomKind::IsNonNegative: return ir_.CreateZExt(ir_.CreateICmpSGE(left, right), type);
    case AtomKind::IsZero: return ir_.CreateZExt(ir_.CreateICmpEQ(left, right), type);
    default: return floor_divide(atom, left, right);
  }
}

Value* LaneEmitter::floor_divide(const Atom& division, Value* dividend, Value* divisor) {
  const auto fixed = static_cast<uint64_t>(division.right.is_constant() ? division.right.constant() : 0);
  if (std::has_single_bit(fixed)) return ir_.CreateAShr(dividend, std::countr_zero(fixed));
  if (provably_non_negative(division.left) && provably_non_negative(division.right - 1))
    return ir_.CreateUDiv(dividend, divisor);
  const DType dtype = dividend->getType()->getScalarSizeInBits() == 32 ? DType::I32 : DType::I64;
  Value* quotient = arithmetic_.apply(ScalarOp::Div, dtype, dtype, {dividend, divisor});
  Value* rest = ir_.CreateSub(dividend, ir_.CreateMul(quotient, divisor));
  Value* rounded_up = ir_.CreateAnd(ir_.CreateIsNotNull(rest), ir_.CreateIsNeg(ir_.CreateXor(rest, divisor)));
  return ir_.CreateSub(quotient, ir_.CreateZExt(rounded_up, quotient->getType()));
}

Value* LaneEmitter::both(Value* a, Value* b) {
  if (a == nullptr || b == nullptr) return a ? a : b;
  return arithmetic_.apply(ScalarOp::And, DType::Bool, DType::Bool, {a, b});
}

Value* LaneEmitter::element_address(Value* base, DType dtype, Value* offset) {
  return ir_.CreateGEP(arithmetic_.memory_type(dtype), base, offset);
}

Value* LaneEmitter::from_memory(Value* bits, DType dtype) {
  return dtype == DType::Bool ? ir_.CreateIsNotNull(bits) : bits;
}

Value* LaneEmitter::to_memory(Value* value, DType dtype) {
  value = arithmetic_.spread(value, lanes());
  return dtype == DType::Bool ? ir_.CreateZExt(value, arithmetic_.memory_type(dtype, lanes())) : value;
}

Value* LaneEmitter::read(Value* address, DType dtype, int count, Value* mask) {
  llvm::Type* type = arithmetic_.memory_type(dtype, count);
  if (mask != nullptr && count > 1) {
    return ir_.CreateMaskedLoad(type, address, alignment_of(dtype), arithmetic_.spread(mask, count),
                                llvm::Constant::getNullValue(type));
  }
  if (mask != nullptr) {
    // Some readable word stands in for an address that may be out of bounds.
    address = ir_.CreateSelect(lane_count(mask) > 1 ? ir_.CreateOrReduce(mask) : mask, address, sizes_);
  }
  return ir_.CreateAlignedLoad(type, address, alignment_of(dtype));
}

void LaneEmitter::write(Value* address, DType dtype, Value* bits, Value* mask) {
  if (mask != nullptr) {
    ir_.CreateMaskedStore(bits, address, alignment_of(dtype), mask);
  } else {
    ir_.CreateAlignedStore(bits, address, alignment_of(dtype));
  }
}

Value* LaneEmitter::load_adjacent(Value* address, DType dtype, Value* mask) {
  return from_memory(read(address, dtype, lanes(), mask), dtype);
}

void LaneEmitter::store_adjacent(Value* address, DType dtype, Value* value, Value* mask) {
  write(address, dtype, to_memory(value, dtype), mask);
}

Value* LaneEmitter::space_out(Value* vector, int stride, Value* filler) {
  std::vector<int> picks(static_cast<size_t>(lanes()) * stride, lanes());
  for (int lane = 0; lane < lanes(); ++lane) picks[static_cast<size_t>(lane) * stride] = lane;
  return ir_.CreateShuffleVector(vector, filler, picks);
}

Value* LaneEmitter::spaced_mask(Value* mask, int stride) {
  return space_out(arithmetic_.spread(mask ? mask : ir_.getTrue(), lanes()), stride,
                   arithmetic_.spread(ir_.getFalse(), lanes()));
}

/// Padding and resampling take elements that lie near each other. Two loads and a permutation get
/// those several times faster than a gather.
Value* LaneEmitter::gather(Value* base, DType dtype, Value* offsets, Value* mask, bool may_be_near) {
  constexpr int kLanes = 16;
  llvm::Type* type = arithmetic_.memory_type(dtype, lanes());
  const auto one_by_one = [&] {
    return ir_.CreateMaskedGather(type, element_address(base, dtype, offsets), alignment_of(dtype), mask,
                                  llvm::Constant::getNullValue(type));
  };
  const int bytes = byte_size(dtype);
  if (!may_be_near || arithmetic_.isa() != Isa::Avx512 || lanes() != kLanes || (bytes != 2 && bytes != 4))
    return one_by_one();
  llvm::Type* integers = offsets->getType();
  Value* first = ir_.CreateIntMinReduce(
      ir_.CreateSelect(
          mask, offsets,
          ConstantInt::get(integers, llvm::APInt::getSignedMaxValue(integers->getScalarSizeInBits()))),
      true);
  Value* picks = ir_.CreateSelect(mask, ir_.CreateSub(offsets, arithmetic_.spread(first, kLanes)),
                                  llvm::Constant::getNullValue(integers));
  Value* last = ir_.CreateIntMaxReduce(picks, false);
  const auto permuted = [&] {
    llvm::Type* word = ir_.getIntNTy(8 * bytes);
    llvm::Type* words = integers->getWithNewType(word);
    Value* wanted = ir_.CreateICmpULE(lane_numbers(word, 2 * kLanes),
                                      arithmetic_.spread(ir_.CreateTrunc(last, word), 2 * kLanes));
    Value* run = read(element_address(base, dtype, first), dtype, 2 * kLanes, wanted);
    llvm::Type* halves = bytes == 4 ? words->getWithNewType(ir_.getFloatTy()) : words;
    const auto half = [&](int begin) {
      return ir_.CreateBitCast(arithmetic_.slice(run, begin, kLanes), halves);
    };
    return ir_.CreateBitCast(ir_.CreateIntrinsic(bytes == 4 ? llvm::Intrinsic::x86_avx512_vpermi2var_ps_512
                                                            : llvm::Intrinsic::x86_avx512_vpermi2var_hi_256,
                                                 {half(0), ir_.CreateTrunc(picks, words), half(kLanes)}),
                             type);
  };
  Value* are_near = ir_.CreateICmpULT(last, ConstantInt::get(last->getType(), uint64_t{2} * kLanes));
  return arithmetic_.either(ir_.CreateAnd(ir_.CreateOrReduce(mask), are_near), permuted, one_by_one);
}

/// As in a reflection or a roll, away from the ends.
bool LaneEmitter::is_mostly_adjacent(const Expr& offset) const {
  if (offset.uses(AtomKind::Data)) return false;
  const int64_t middle = extent_of(lanes_.loop).hint() / 2;
  const auto at = [&](int64_t step) { return offset.with(lanes_.loop, middle + step); };
  return middle >= lanes() && (at(lanes() - 1) - at(0)).hint() == lanes() - 1;
}

Value* LaneEmitter::load(Value* base, DType dtype, const Expr& offset, Value* mask, bool is_constant) {
  const std::optional<int64_t> stride = lane_stride(offset);
  // The first lane is always within the loop, so a load that is the same for all ignores the tail.
  if (stride != 0 || mask != nullptr) mask = both(mask, tail_);
  const auto address = [&](int64_t shift) { return element_address(base, dtype, scalar(offset + shift)); };
  Value* bits = nullptr;
  if (stride == 0 || stride == 1) {
    bits = read(address(0), dtype, stride == 0 ? 1 : lanes(), mask);
    if (is_constant) mark_constant(bits);
  } else if (stride == -1) {
    if (mask != nullptr) mask = ir_.CreateVectorReverse(arithmetic_.spread(mask, lanes()));
    bits = ir_.CreateVectorReverse(read(address(1 - lanes()), dtype, lanes(), mask));
  } else if (stride > 1 && stride <= kMaxShuffledStride) {
    const auto step = static_cast<int>(*stride);
    bits = ir_.CreateShuffleVector(read(address(0), dtype, lanes() * step, spaced_mask(mask, step)),
                                   llvm::createStrideMask(0, step, lanes()));
  } else {
    // A step that is the same from lane to lane is known to be long by now.
    const std::optional<Expr> slope = offset.slope(lanes_.loop);
    const bool may_be_near = !slope || varies(offset - *slope * lanes_.loop);
    Value* offsets = index(offset);
    mask = arithmetic_.spread(mask ? mask : ir_.getTrue(), lanes());
    const auto apart = [&] { return gather(base, dtype, offsets, mask, may_be_near); };
    if (!is_mostly_adjacent(offset)) return from_memory(apart(), dtype);
    Value* first = ir_.CreateExtractElement(offsets, uint64_t{0});
    Value* adjacent =
        ir_.CreateAdd(arithmetic_.spread(first, lanes()), lane_numbers(first->getType(), lanes()));
    bits = arithmetic_.either(
        ir_.CreateOrReduce(ir_.CreateAnd(mask, ir_.CreateICmpNE(offsets, adjacent))), apart,
        [&] { return read(element_address(base, dtype, first), dtype, lanes(), mask); });
  }
  return from_memory(bits, dtype);
}

void LaneEmitter::store(Value* base, DType dtype, const Expr& offset, Value* value) {
  const std::optional<int64_t> stride = lanes() == 1 ? 1 : lane_stride(offset);
  if (stride == 1) return store_adjacent(element_address(base, dtype, scalar(offset)), dtype, value, tail_);
  Value* bits = to_memory(value, dtype);
  if (stride > 1 && stride <= kMaxShuffledStride) {
    const auto step = static_cast<int>(*stride);
    return write(element_address(base, dtype, scalar(offset)), dtype, space_out(bits, step, bits),
                 spaced_mask(tail_, step));
  }
  ir_.CreateMaskedScatter(bits, element_address(base, dtype, arithmetic_.spread(index(offset), lanes())),
                          alignment_of(dtype), tail_);
}

}  // namespace firesteel::cpu

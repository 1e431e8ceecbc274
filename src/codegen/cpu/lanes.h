// Index expressions and memory accesses for the current step of a vector loop.
#pragma once

#include <unordered_map>

#include "codegen/cpu/arithmetic.h"
#include "codegen/cpu/vector_plan.h"

namespace firesteel::cpu {

/// Values that are the same in every lane stay scalars.
class LaneEmitter {
 public:
  LaneEmitter(llvm::IRBuilder<>& builder, Arithmetic& arithmetic, Value* sizes)
      : ir_(builder), arithmetic_(arithmetic), sizes_(sizes) {}

  /// The value of a loop's index, in the first lane if it is the vector loop.
  void bind(const Expr& loop, Value* value);
  /// `tail` marks the lanes within the loop's extent, or is null if all are.
  void enter(const Lanes& lanes, Value* tail);
  int lanes() const { return lanes_.count; }
  Value* tail() const { return tail_; }
  /// The values of the body's instructions so far, which data symbols name.
  std::vector<Value*>& instructions() { return instructions_; }

  /// As int64. If the expression varies along the lanes, its value in the first.
  Value* scalar(const Expr& expr) { return evaluate(expr, ir_.getInt64Ty()); }
  /// A scalar, or a vector of the narrowest integers that hold it.
  Value* index(const Expr& expr);
  Value* lane_numbers(llvm::Type* element, int count);

  /// Either may be null, for "always".
  Value* both(Value* a, Value* b);
  /// Lanes that `mask` or the tail switch off touch no memory.
  Value* load(Value* base, DType dtype, const Expr& offset, Value* mask, bool is_constant);
  void store(Value* base, DType dtype, const Expr& offset, Value* value);
  /// One element for each lane, side by side from `address` on.
  Value* load_adjacent(Value* address, DType dtype, Value* mask = nullptr);
  void store_adjacent(Value* address, DType dtype, Value* value, Value* mask = nullptr);
  Value* element_address(Value* base, DType dtype, Value* offset);

 private:
  bool varies(const Expr& expr) const;
  /// The step from lane to lane, if it is a constant.
  std::optional<int64_t> lane_stride(const Expr& offset) const;
  Value* evaluate(const Expr& expr, llvm::Type* type);
  Value* evaluate(const Atom& atom, llvm::Type* type);
  Value* symbol(const Atom& atom, llvm::Type* type);
  Value* floor_divide(const Atom& division, Value* dividend, Value* divisor);
  Value* read(Value* address, DType dtype, int count, Value* mask);
  bool is_mostly_adjacent(const Expr& offset) const;
  Value* gather(Value* base, DType dtype, Value* offsets, Value* mask, bool may_be_near);
  void write(Value* address, DType dtype, Value* bits, Value* mask);
  Value* from_memory(Value* bits, DType dtype);
  Value* to_memory(Value* value, DType dtype);
  /// Puts lane k at `k * stride`, and `filler` between.
  Value* space_out(Value* vector, int stride, Value* filler);
  Value* spaced_mask(Value* mask, int stride);

  llvm::IRBuilder<>& ir_;
  Arithmetic& arithmetic_;
  Value* sizes_;
  std::unordered_map<int, Value*> loops_;
  std::vector<Value*> instructions_;
  Lanes lanes_;
  Value* tail_ = nullptr;
};

}  // namespace firesteel::cpu

// The variables, branches and loops of a function that is being emitted.
#pragma once

#include "codegen/cpu/lanes.h"

namespace firesteel::cpu {

class ControlFlow {
 protected:
  using Body = FunctionRef<void()>;

  ControlFlow(llvm::Function* function, Value* sizes, Isa isa)
      : function_(function),
        ir_(llvm::BasicBlock::Create(function->getContext(), "", function)),
        math_(ir_, isa),
        at_(ir_, math_, sizes) {}

  // Variables are stack slots, which LLVM turns into registers.
  llvm::AllocaInst* stack_slot(llvm::Type* type);
  llvm::AllocaInst* variable(Value* initial);
  Value* get(llvm::AllocaInst* slot) { return ir_.CreateLoad(slot->getAllocatedType(), slot); }
  Value* least(Value* a, Value* b) { return ir_.CreateBinaryIntrinsic(llvm::Intrinsic::smin, a, b); }
  Value* plus(Value* a, int64_t b) { return ir_.CreateNSWAdd(a, ir_.getInt64(b)); }

  void when(Value* condition, Body body);
  /// Runs at least once.
  void loop(Value* begin, Value* end, int64_t step, FunctionRef<void(Value*)> body);
  /// `begin` is below `end`. With `is_whole`, the lanes divide their distance.
  void index_loop(const Expr& index, const Lanes& lanes, Value* begin, Value* end, bool is_whole, Body body);
  /// Short loops are unrolled while the copies of the body stay within `budget`.
  void nest(std::span<const Expr> loops, const Lanes& lanes, int64_t budget, Body body);
  static bool divides(const Lanes& lanes) {
    return divide_exactly(extent_of(lanes.loop), lanes.count).has_value();
  }

  llvm::Function* function_;
  llvm::IRBuilder<> ir_;
  Arithmetic math_;
  LaneEmitter at_;

 private:
  llvm::BasicBlock* new_block() { return llvm::BasicBlock::Create(function_->getContext(), "", function_); }
};

}  // namespace firesteel::cpu

#include "codegen/cpu/control_flow.h"

#include <llvm/IR/InlineAsm.h>

#include <algorithm>

namespace firesteel::cpu {

llvm::AllocaInst* ControlFlow::stack_slot(llvm::Type* type) {
  llvm::BasicBlock& entry = function_->getEntryBlock();
  return llvm::IRBuilder<>(&entry, entry.begin()).CreateAlloca(type);
}

llvm::AllocaInst* ControlFlow::variable(Value* initial) {
  llvm::AllocaInst* slot = stack_slot(initial->getType());
  ir_.CreateStore(initial, slot);
  return slot;
}

void ControlFlow::when(Value* condition, Body body) {
  if (const auto* known = llvm::dyn_cast<llvm::ConstantInt>(condition))
    return known->isOne() ? body() : void();
  llvm::BasicBlock* inside = new_block();
  llvm::BasicBlock* after = new_block();
  ir_.CreateCondBr(condition, inside, after);
  ir_.SetInsertPoint(inside);
  body();
  ir_.CreateBr(after);
  ir_.SetInsertPoint(after);
}

void ControlFlow::loop(Value* begin, Value* end, int64_t step, FunctionRef<void(Value*)> body) {
  const auto* span = llvm::dyn_cast<llvm::ConstantInt>(ir_.CreateSub(end, begin));
  if (span != nullptr && span->getSExtValue() <= step) return body(begin);
  llvm::BasicBlock* before = ir_.GetInsertBlock();
  llvm::BasicBlock* top = new_block();
  ir_.CreateBr(top);
  ir_.SetInsertPoint(top);
  llvm::PHINode* index = ir_.CreatePHI(ir_.getInt64Ty(), 2);
  index->addIncoming(begin, before);
  body(index);
  Value* next = plus(index, step);
  index->addIncoming(next, ir_.GetInsertBlock());
  llvm::BasicBlock* after = new_block();
  ir_.CreateCondBr(ir_.CreateICmpSLT(next, end), top, after);
  ir_.SetInsertPoint(after);
}

void ControlFlow::index_loop(const Expr& index, const Lanes& lanes, Value* begin, Value* end, bool is_whole,
                             Body body) {
  const bool is_vector = !index.is_constant() && index == lanes.loop;
  const auto step = [&](Value* first, bool masked) {
    at_.bind(index, first);
    if (!is_vector) return body();
    Value* tail = nullptr;
    if (masked) {
      Value* left =
          ir_.CreateTrunc(least(ir_.CreateSub(end, first), ir_.getInt64(lanes.count)), ir_.getInt32Ty());
      // The count is hidden, since LLVM 22 stores too wide an element if it sees that a narrowing store has
      // one lane.
      left = ir_.CreateCall(
          llvm::InlineAsm::get(llvm::FunctionType::get(left->getType(), {left->getType()}, false), "", "=r,0",
                               false),
          {left});
      llvm::cast<llvm::CallInst>(left)->setDoesNotAccessMemory();
      tail =
          ir_.CreateICmpSLT(at_.lane_numbers(ir_.getInt32Ty(), lanes.count), math_.spread(left, lanes.count));
    }
    at_.enter(lanes, tail);
    body();
    at_.enter({}, nullptr);
  };
  // One masked copy of the body compiles in half the time, and runs up to a third slower.
  if (!is_vector || is_whole || (math_.isa() == Isa::Avx512 && extent_of(index).hint() < 3 * lanes.count)) {
    return loop(begin, end, is_vector ? lanes.count : 1, [&](Value* first) { step(first, !is_whole); });
  }
  Value* split = ir_.CreateSub(end, ir_.CreateURem(ir_.CreateSub(end, begin), ir_.getInt64(lanes.count)));
  when(ir_.CreateICmpSLT(begin, split),
       [&] { loop(begin, split, lanes.count, [&](Value* first) { step(first, false); }); });
  when(ir_.CreateICmpSLT(split, end), [&] { step(split, true); });
}

void ControlFlow::nest(std::span<const Expr> loops, const Lanes& lanes, int64_t budget, Body body) {
  if (loops.empty()) return body();
  const auto inner = [&] { nest(loops.subspan(1), lanes, budget, body); };
  const Expr extent = extent_of(loops[0]);
  const Expr copies = trip_count({loops.begin(), loops.end()});
  if (copies.is_constant() && copies.constant() <= budget && std::ranges::count(loops, lanes.loop) == 0) {
    for (int64_t step = 0; step < extent.constant(); ++step) {
      at_.bind(loops[0], ir_.getInt64(step));
      inner();
    }
    return;
  }
  Value* end = at_.scalar(extent);
  when(provably_non_negative(extent - 1) ? ir_.getTrue() : ir_.CreateICmpSGT(end, ir_.getInt64(0)),
       [&] { index_loop(loops[0], lanes, ir_.getInt64(0), end, divides(lanes), inner); });
}

}  // namespace firesteel::cpu

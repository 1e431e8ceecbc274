// Emits a kernel's rows and stages.
#include "codegen/cpu/emitter.h"

#include <llvm/IR/Module.h>

#include <algorithm>

#include "codegen/cpu/control_flow.h"
#include "support/scratch.h"

namespace firesteel::cpu {
namespace {

using Role = KernelBuffer::Role;

enum Parameter : uint8_t { kBuffers, kSizes, kFailure, kScratchOrTile, kBegin, kEnd };

bool is_in_register(const KernelBuffer& buffer) { return buffer.role == Role::Local && buffer.size == 1; }

/// A running result, with the position that it came from in an arg reduction.
struct Partial {
  Value* value;
  Value* position = nullptr;
};

class Emitter : ControlFlow {
 public:
  Emitter(llvm::Function* function, const Kernel& kernel, const VectorPlan& plan, Isa isa)
      : ControlFlow(function, function->getArg(kSizes), isa), kernel_(kernel), plan_(plan) {}

  void emit() {
    find_buffers();
    failure_ = variable(ir_.getInt32(0));
    if (kernel_.is_epilogue) {
      emit_tile();
    } else {
      loop(function_->getArg(kBegin), function_->getArg(kEnd), 1, [&](Value* unit) { emit_unit(unit); });
    }
    if (has_checks_) {
      Value* failure = get(failure_);
      when(ir_.CreateIsNotNull(failure), [&] {
        ir_.CreateStore(failure, function_->getArg(kFailure))->setAtomic(llvm::AtomicOrdering::Monotonic);
      });
    }
    ir_.CreateRetVoid();
  }

 private:
  void find_buffers() {
    const Sizes starts = scratch_layout(kernel_, plan_);
    for (const KernelBuffer& buffer : kernel_.buffers) {
      const size_t number = bases_.size();
      if (is_in_register(buffer)) {
        bases_.push_back(stack_slot(math_.memory_type(buffer.dtype, plan_.row_lanes.count)));
      } else if (buffer.role == Role::Local) {
        bases_.push_back(ir_.CreatePtrAdd(function_->getArg(kScratchOrTile), at_.scalar(starts[number])));
      } else {
        bases_.push_back(ir_.CreateLoad(
            ir_.getPtrTy(), ir_.CreateConstGEP1_64(ir_.getPtrTy(), function_->getArg(kBuffers), number)));
      }
    }
  }

  // Rows.

  void emit_tile() {
    Value* tile = function_->getArg(kScratchOrTile);
    const auto field = [&](int word) {
      return ir_.CreateLoad(ir_.getInt64Ty(), ir_.CreateConstGEP1_64(ir_.getInt64Ty(), tile, word));
    };
    Value* data = ir_.CreateLoad(ir_.getPtrTy(), tile);
    const std::array<Value*, 6> words{field(1), field(2), field(3), field(4), field(5), field(6)};
    Value* first_row = words[2];
    Value* first_column = words[4];
    at_.bind(kernel_.rows[0], words[1]);
    loop(first_row, words[3], 1, [&](Value* row) {
      at_.bind(kernel_.rows[1], row);
      Value* row_data = at_.element_address(
          data, DType::F32,
          ir_.CreateSub(ir_.CreateMul(ir_.CreateSub(row, first_row), words[0]), first_column));
      index_loop(kernel_.rows[2], plan_.row_lanes, first_column, words[5], false, [&] {
        tile_element_ = at_.element_address(row_data, DType::F32, at_.scalar(kernel_.rows[2]));
        emit_stages();
      });
    });
  }

  void emit_unit(Value* unit) {
    const Sizes& rows = plan_.rows;
    if (rows.empty()) return emit_stages();
    const Sizes counts = plan_.unit_counts();
    std::vector<Value*> place(rows.size());
    for (size_t k = rows.size(); k-- > 0;) {
      Value* count = at_.scalar(counts[k]);
      place[k] = counts[k] == 1 ? ir_.getInt64(0) : k == 0 ? unit : ir_.CreateURem(unit, count);
      if (k > 0 && counts[k] != 1) unit = ir_.CreateUDiv(unit, count);
      at_.bind(rows[k], place[k]);
    }
    const auto bounds = [&](size_t k, int64_t size) {
      Value* begin = ir_.CreateMul(place[k], ir_.getInt64(size));
      Value* extent = at_.scalar(extent_of(rows[k]));
      return std::pair(begin, counts[k] == 1 ? extent : least(plus(begin, size), extent));
    };
    const auto chunk = bounds(rows.size() - 1, plan_.chunk);
    const auto along_chunk = [&](Body body) {
      index_loop(rows.back(), plan_.row_lanes, chunk.first, chunk.second, divides(plan_.row_lanes), body);
    };
    if (plan_.folds_outside)
      return nest(plan_.stages[0].folded, {}, 0,
                  [&] { along_chunk([&] { emit_update(kernel_.stages[0]); }); });
    if (plan_.strip == 0) return along_chunk([&] { emit_stages(); });
    const auto strip = bounds(rows.size() - 2, plan_.strip);
    transpose_strips(strip, chunk);
    loop(strip.first, strip.second, 1, [&](Value* row) {
      at_.bind(rows[rows.size() - 2], row);
      Value* start = ir_.CreateSub(ir_.CreateMul(ir_.CreateSub(row, strip.first), ir_.getInt64(plan_.chunk)),
                                   chunk.first);
      along_chunk([&] {
        strip_offset_ = ir_.CreateAdd(start, at_.scalar(rows.back()));
        emit_stages();
      });
    });
  }

  /// Copies what is contiguous across the lanes, so that it is contiguous along them.
  void transpose_strips(std::pair<Value*, Value*> across, std::pair<Value*, Value*> along) {
    llvm::Type* word = ir_.getInt64Ty();
    const llvm::FunctionCallee transpose = function_->getParent()->getOrInsertFunction(
        kTransposeSymbol, ir_.getVoidTy(), ir_.getPtrTy(), word, word, word, word, ir_.getPtrTy(), word);
    at_.bind(plan_.rows[plan_.rows.size() - 2], across.first);
    at_.bind(plan_.rows.back(), along.first);
    for (const Stage& stage : kernel_.stages) {
      for (const Instruction& load : stage.body) {
        if (!plan_.transposes(kernel_, load)) continue;
        llvm::AllocaInst* strip =
            stack_slot(llvm::ArrayType::get(math_.memory_type(load.dtype), plan_.strip * plan_.chunk));
        strip->setAlignment(llvm::Align(kCacheLine));
        ir_.CreateCall(transpose,
                       {at_.element_address(bases_[load.target], load.dtype, at_.scalar(load.expr)),
                        at_.scalar(load.expr.slope(plan_.rows.back()).value_or(0)),
                        ir_.CreateSub(along.second, along.first), ir_.CreateSub(across.second, across.first),
                        ir_.getInt64(byte_size(load.dtype)), strip, ir_.getInt64(plan_.chunk)});
        strips_[&load] = strip;
      }
    }
  }

  // Stages.

  void emit_stages() {
    for (size_t k = 0; k < kernel_.stages.size(); ++k) {
      const Stage& stage = kernel_.stages[k];
      const StagePlan& plan = plan_.stages[k];
      nest(plan.loops, plan.lanes, 0, [&] {
        if (stage.form == Stage::Form::Map) return write(stage, emit_body(stage));
        if (stage.form == Stage::Form::Scatter) return nest(plan.folded, {}, 0, [&] { emit_update(stage); });
        emit_fold(stage, plan);
      });
    }
  }

  void emit_update(const Stage& stage) {
    Value* value = emit_body(stage);
    if (stage.combiner == Combiner::Replace) return write(stage, value);
    const DType dtype = stage.body[stage.value].dtype;
    const DType wide = compute_type(dtype);
    Value* old = math_.cast(read(stage.buffer, stage.offset, nullptr), dtype, wide);
    write(stage,
          math_.cast(math_.apply(info(stage.combiner).op, wide, wide, {old, math_.cast(value, dtype, wide)}),
                     wide, dtype));
  }

  Partial combine(Combiner combiner, DType dtype, Partial a, Partial b, bool b_is_later = false) {
    if (!finds_position(combiner)) return {math_.apply(info(combiner).op, dtype, dtype, {a.value, b.value})};
    const auto test = [&](ScalarOp op, Value* x, Value* y) {
      return math_.apply(op, dtype, DType::Bool, {x, y});
    };
    const auto beats = [&](Value* x, Value* y) {
      Value* only_nan = ir_.CreateAnd(test(ScalarOp::NotEqual, x, x), test(ScalarOp::Equal, y, y));
      return ir_.CreateOr(
          only_nan, combiner == Combiner::ArgMax ? test(ScalarOp::Less, y, x) : test(ScalarOp::Less, x, y));
    };
    Value* takes_b = beats(b.value, a.value);
    if (!b_is_later) {
      takes_b = ir_.CreateOr(takes_b, ir_.CreateAnd(ir_.CreateNot(beats(a.value, b.value)),
                                                    ir_.CreateICmpSLT(b.position, a.position)));
    }
    return {ir_.CreateSelect(takes_b, b.value, a.value), ir_.CreateSelect(takes_b, b.position, a.position)};
  }

  Partial combine_lanes(Combiner combiner, DType dtype, Partial partial) {
    for (int half = lane_count(partial.value) / 2; half > 0; half /= 2) {
      const auto part = [&](int first) {
        return Partial{math_.slice(partial.value, first, half),
                       partial.position ? math_.slice(partial.position, first, half) : nullptr};
      };
      partial = combine(combiner, dtype, part(0), part(half));
    }
    return partial;
  }

  /// A float32 sum drifts once it is long, so such a sum runs in float64.
  static DType running_type(const Stage& stage, int lanes_folded) {
    constexpr int64_t kLongSum = 256;
    const DType dtype = stage.body[stage.value].dtype;
    const bool is_long = !provably_non_negative(kLongSum * lanes_folded - trip_count(stage.folded));
    return dtype == DType::F32 && stage.combiner == Combiner::Sum && is_long ? DType::F64 : dtype;
  }

  void emit_fold(const Stage& stage, const StagePlan& plan) {
    const bool folds_lanes = std::ranges::count(plan.folded, plan.lanes.loop) != 0;
    const int lanes = folds_lanes ? plan.lanes.count : at_.lanes();
    const Instruction& last = stage.body[stage.value];
    const DType running = running_type(stage, folds_lanes ? lanes : 1);
    const bool tracks = finds_position(stage.combiner);
    const bool sums_products = stage.combiner == Combiner::Sum && last.kind == Instruction::Kind::Map &&
                               last.op == ScalarOp::Mul && is_float(running) && running == last.dtype;
    llvm::AllocaInst* value =
        variable(math_.spread(math_.constant(identity_of(stage.combiner, running), running), lanes));
    // If nothing beats the identity, the first element is as good as any.
    llvm::Type* position_type =
        stage.position.range().within(0, INT32_MAX) ? ir_.getInt32Ty() : ir_.getInt64Ty();
    llvm::AllocaInst* position =
        tracks ? variable(math_.spread(llvm::ConstantInt::get(position_type, 0), lanes)) : nullptr;
    const auto current = [&] { return Partial{get(value), tracks ? get(position) : nullptr}; };

    constexpr int64_t kUnrolledCost = 200;
    constexpr int64_t kMostCopies = 9;
    nest(plan.folded, plan.lanes, std::min(kUnrolledCost / stage.body_cost(), kMostCopies), [&] {
      Partial next{math_.spread(math_.cast(emit_body(stage), last.dtype, running), lanes)};
      if (tracks) {
        Value* index = at_.index(stage.position);
        next.position = math_.spread(
            ir_.CreateSExtOrTrunc(index, index->getType()->getWithNewType(position_type)), lanes);
      }
      const Partial old = current();
      const auto factor = [&](int k) { return at_.instructions()[last.operands[k]]; };
      next = sums_products
                 ? Partial{math_.apply(ScalarOp::Fma, running, running, {factor(0), factor(1), old.value})}
                 : combine(stage.combiner, running, old, next, plan.folded == stage.folded);
      const auto update = [&](llvm::AllocaInst* slot, Value* fresh, Value* before) {
        ir_.CreateStore(folds_lanes && at_.tail() ? ir_.CreateSelect(at_.tail(), fresh, before) : fresh,
                        slot);
      };
      update(value, next.value, old.value);
      if (tracks) update(position, next.position, old.position);
      if (stage.form == Stage::Form::Scan) write(stage, math_.cast(next.value, running, last.dtype));
    });
    if (stage.form == Stage::Form::Scan) return;
    const Partial result = folds_lanes ? combine_lanes(stage.combiner, running, current()) : current();
    write(stage, tracks ? as_int64(result.position) : math_.cast(result.value, running, last.dtype));
  }

  // Bodies.

  Value* as_int64(Value* index) { return ir_.CreateSExt(index, index->getType()->getWithNewBitWidth(64)); }

  /// When rows run along the lanes, each element of a local is a whole vector.
  Value* local_vector(int buffer, const Expr& offset) {
    const KernelBuffer& local = kernel_.buffers[buffer];
    if (is_in_register(local)) return bases_[buffer];
    if (local.role != Role::Local || plan_.row_lanes.count == 1) return nullptr;
    Value* element = at_.index(offset);
    return lane_count(element) == 1 ? at_.element_address(bases_[buffer], local.dtype,
                                                          ir_.CreateMul(element, ir_.getInt64(at_.lanes())))
                                    : nullptr;
  }

  Value* read(int buffer, const Expr& offset, Value* mask) {
    const KernelBuffer& source = kernel_.buffers[buffer];
    if (source.role == Role::Tile) return at_.load_adjacent(tile_element_, source.dtype, at_.tail());
    if (source.role != Role::Local || plan_.row_lanes.count == 1) {
      return at_.load(bases_[buffer], source.dtype, is_in_register(source) ? 0 : offset,
                      is_in_register(source) ? nullptr : mask, source.role == Role::Read);
    }
    if (Value* address = local_vector(buffer, offset)) return at_.load_adjacent(address, source.dtype);
    // The place in the row differs from lane to lane.
    Value* first_lane =
        at_.element_address(bases_[buffer], source.dtype, ir_.CreateNeg(at_.scalar(plan_.row_lanes.loop)));
    return at_.load(first_lane, source.dtype, offset * at_.lanes() + plan_.row_lanes.loop, mask, false);
  }

  void write(const Stage& stage, Value* value) {
    const DType dtype = kernel_.buffers[stage.buffer].dtype;
    if (Value* address = local_vector(stage.buffer, stage.offset))
      return at_.store_adjacent(address, dtype, value);
    at_.store(bases_[stage.buffer], dtype, stage.offset, value);
  }

  Value* emit_instruction(const Stage& stage, const Instruction& instruction) {
    const std::vector<Value*>& values = at_.instructions();
    Value* mask = instruction.mask == kNone ? nullptr : values[instruction.mask];
    std::vector<Value*> operands;
    operands.reserve(instruction.operands.size());
    for (const int operand : instruction.operands) operands.push_back(values[operand]);
    switch (instruction.kind) {
      case Instruction::Kind::Constant: return math_.constant(instruction.number, instruction.dtype);
      case Instruction::Kind::Index:
        return instruction.dtype == DType::Bool ? ir_.CreateIsNotNeg(at_.index(instruction.expr))
                                                : as_int64(at_.index(instruction.expr));
      case Instruction::Kind::Load:
        if (const auto strip = strips_.find(&instruction); strip != strips_.end()) {
          return at_.load_adjacent(at_.element_address(strip->second, instruction.dtype, strip_offset_),
                                   instruction.dtype);
        }
        return read(instruction.target, instruction.expr, mask);
      case Instruction::Kind::Map:
        return math_.apply(instruction.op, stage.body[instruction.operands.back()].dtype, instruction.dtype,
                           operands);
      case Instruction::Kind::Check: break;
    }
    Value* fails = at_.both(ir_.CreateNot(operands[0]), mask);
    if (lane_count(fails) > 1) fails = ir_.CreateOrReduce(at_.both(fails, at_.tail()));
    ir_.CreateStore(ir_.CreateSelect(fails, ir_.getInt32(instruction.target + 1), get(failure_)), failure_);
    has_checks_ = true;
    return operands[0];
  }

  Value* emit_body(const Stage& stage) {
    at_.instructions().clear();
    for (const Instruction& instruction : stage.body)
      at_.instructions().push_back(emit_instruction(stage, instruction));
    return at_.instructions()[stage.value];
  }

  const Kernel& kernel_;
  const VectorPlan& plan_;
  std::vector<Value*> bases_;
  llvm::AllocaInst* failure_ = nullptr;
  bool has_checks_ = false;
  Value* tile_element_ = nullptr;
  std::unordered_map<const Instruction*, Value*> strips_;
  Value* strip_offset_ = nullptr;
};

}  // namespace

Sizes scratch_layout(const Kernel& kernel, const VectorPlan& plan) {
  Sizes starts{0};
  for (const KernelBuffer& buffer : kernel.buffers) {
    const Expr elements =
        buffer.role == Role::Local && !is_in_register(buffer) ? buffer.size * plan.row_lanes.count : 0;
    starts.push_back(starts.back() + ceildiv(elements * byte_size(buffer.dtype), kCacheLine) * kCacheLine);
  }
  return starts;
}

llvm::Function* emit_kernel(llvm::Module& module, const std::string& name, const Kernel& kernel,
                            const VectorPlan& plan, Isa isa) {
  llvm::LLVMContext& context = module.getContext();
  std::vector<llvm::Type*> parameters(kBegin, llvm::PointerType::get(context, 0));
  if (!kernel.is_epilogue) parameters.resize(kEnd + 1, llvm::Type::getInt64Ty(context));
  auto* function =
      llvm::Function::Create(llvm::FunctionType::get(llvm::Type::getVoidTy(context), parameters, false),
                             llvm::Function::ExternalLinkage, name, module);
  function->setDoesNotThrow();
  // Without these, LLVM halves 512-bit vectors on CPUs where it prefers narrower ones.
  function->addFnAttr("min-legal-vector-width", "512");
  function->addFnAttr("prefer-vector-width", "512");
  Emitter(function, kernel, plan, isa).emit();
  return function;
}

}  // namespace firesteel::cpu

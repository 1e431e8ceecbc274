// The code of one stage: its loops, its body over the lanes of a vector, and its store.
#include <algorithm>

#include "codegen/cuda/emitter.h"
#include "support/function_ref.h"

namespace firesteel::cuda {
namespace {

using Along = Lanes::Along;
using Kind = Instruction::Kind;
using Form = Stage::Form;
using Conditions = std::vector<std::string>;

class StageEmitter {
 public:
  StageEmitter(CodeWriter& out, const Kernel& kernel, const NestPlan& nest, const StagePlan& plan)
      : out_(out),
        kernel_(kernel),
        nest_(nest),
        plan_(plan),
        stage_(plan.stage),
        lanes_(plan.lanes),
        dtype_(stage_.body[stage_.value].dtype) {
    for (const Instruction& instruction : stage_.body) {
      const auto is_varying = [&](int operand) { return operand != kNone && varies_[operand]; };
      const int held = plan.reads[varies_.size()];
      varies_.push_back((held != kNone && nest.registers[held].lanes > 1) || varies(expr_of(instruction)) ||
                        is_varying(instruction.mask) ||
                        std::ranges::any_of(instruction.operands, is_varying));
    }
  }

  void emit() {
    const bool holds_turns = !plan_.is_scalar() && uses_registers();
    const auto turn = turns_of(plan_.loops, "turn", holds_turns);
    Conditions exists;
    Conditions writes;
    (plan_.is_harmless ? writes : exists).emplace_back("active");
    if (!divide_exactly(plan_.loops.units, plan_.loops.threads))
      exists.push_back(concat(symbol_name(plan_.loops.symbol), " < ", out_.index(plan_.loops.units)));
    if (lanes_.along == Along::Loops) add_any_lane(exists);
    if (stage_.form == Form::Reduce) return emit_reduction(exists);
    if (stage_.form == Form::Scan) return emit_scan(exists);
    // Every thread of the group computes a scalar that they all want.
    const bool by_all = plan_.is_scalar() && plan_.result != kNone;
    if (plan_.is_scalar() && !by_all) add_leader(nest_.group, exists);
    const auto guard = out_.block_if(exists);
    const auto fold = steps_of(plan_.folded, false);
    if (by_all) add_leader(nest_.group, writes);
    const bool is_direct =
        stage_.form == Form::Scatter && (stage_.combiner != Combiner::Replace || !is_vector(stage_.offset));
    out_.line(type_name(dtype_), " values[", lanes_.count, "];");
    emit_body([&] { is_direct ? emit_update() : out_.line("values[lane] = t", stage_.value, ';'); });
    if (!is_direct) emit_store(writes, lanes_, "turn");
  }

 private:
  bool uses_registers() const {
    const auto is_array = [&](int place) { return place != kNone && nest_.registers[place].turns > 1; };
    return is_array(plan_.result) || std::ranges::any_of(plan_.reads, is_array) ||
           std::ranges::any_of(plan_.fills, is_array);
  }

  /// A condition that changes only between vectors is asked once for all their lanes.
  Expr expr_of(const Instruction& instruction) const {
    if (instruction.kind != Kind::Index || instruction.dtype != DType::Bool) return instruction.expr;
    const Expr coarse = floordiv(instruction.expr, lanes_.count);
    return varies(coarse) ? instruction.expr : coarse;
  }

  bool varies(const Expr& expr) const {
    return expr.any_atom([&](const Atom& atom) {
      return (atom.kind == AtomKind::Index && atom.id == kLane) ||
             (atom.kind == AtomKind::Data && varies_[atom.id]);
    });
  }

  bool is_vector(const Expr& address) const { return lanes_.count > 1 && !varies(address - lanes_.symbol()); }

  void add_any_lane(Conditions& conditions) {
    if (lanes_.first != 0 || !provably_non_negative(lanes_.end - 1))
      conditions.push_back(
          concat(out_.index(lanes_.end), " > larger<Index>(", out_.index(lanes_.first), ", 0)"));
  }

  static void add_leader(const Spread& spread, Conditions& conditions) {
    if (spread.threads > 1) conditions.push_back(thread_in(spread) + " == 0");
  }

  /// Unrolling keeps several loads in flight, as far as the size of the code allows.
  void unroll(const Expr& turns, bool fully) {
    constexpr int64_t kMaxUnrolledCost = 1024;
    int64_t times = 8;
    while (times > 1 && times * lanes_.count * stage_.body_cost() > kMaxUnrolledCost) times /= 2;
    const bool is_short = turns.is_constant() && turns.constant() <= times + times / 2;
    out_.line("#pragma unroll", fully || is_short ? "" : concat(' ', times));
  }

  /// A loop in which all threads take equally many turns, so that they can meet within it.
  struct Turns {
    CodeWriter::Block block;
    Turns(StageEmitter& owner, const Spread& spread, std::string_view turn)
        : block(spread.turns() == 1 ? owner.out_.block()
                                    : owner.out_.block("for (Index ", turn, " = 0; ", turn, " < ",
                                                       owner.out_.index(spread.turns()), "; ++", turn, ')')) {
      if (spread.units == 1 && spread.threads == 1) return;
      owner.out_.index(spread.units);
      owner.out_.line("const Index ", symbol_name(spread.symbol), " = ",
                      spread.turns() == 1 ? "" : concat(turn, " * ", spread.threads, " + "),
                      thread_in(spread), ';');
    }
  };

  Turns turns_of(const Spread& spread, std::string_view turn, bool fully) {
    if (spread.turns() != 1) {
      const bool is_outer = &spread == &plan_.loops && plan_.folded.turns().hint() > 2;
      is_outer ? out_.line("#pragma unroll 1") : unroll(spread.turns(), fully);
    }
    return {*this, spread, turn};
  }

  /// A loop over just this thread's steps.
  CodeWriter::Block steps_of(const Spread& spread, bool unrolls) {
    if (spread.units == 1 && spread.threads == 1) return out_.block();
    if (unrolls) unroll(spread.turns(), false);
    const std::string_view name = symbol_name(spread.symbol);
    return out_.block("for (Index ", name, " = ", thread_in(spread), "; ", name, " < ",
                      out_.index(spread.units), "; ", name, " += ", spread.threads, ')');
  }

  CodeWriter::Block each_lane(const Lanes& lanes) {
    if (lanes.count > 1) out_.line("#pragma unroll");
    const std::string exists = lanes.is_whole() ? ""
                                                : concat(" if (lane >= ", out_.index(lanes.first),
                                                         " && lane < ", out_.index(lanes.end), ')');
    return out_.block("for (Index lane = 0; lane < ", lanes.count, "; ++lane)", exists);
  }

  std::string in_registers(int place, std::string_view turn) const {
    const Registers& registers = nest_.registers[place];
    return concat("held", place, '[', registers.turns > 1 ? turn : "0", "][",
                  registers.lanes > 1 ? "lane" : "0", ']');
  }

  bool is_aligned(int buffer, const Expr& address) const {
    return kernel_.buffers[buffer].is_aligned && divide_exactly(address - lanes_.symbol(), lanes_.count);
  }

  bool is_streamed(size_t k) const {
    const Instruction& load = stage_.body[k];
    return std::ranges::count(plan_.streams, static_cast<int>(k)) != 0 &&
           is_aligned(load.target, load.expr) && lanes_.count * byte_size(load.dtype) == kVectorBytes;
  }

  /// The arguments that say where a vector lies.
  std::string vector_call(std::string_view function, int buffer, const Expr& address,
                          std::string_view lanes) {
    const Expr start = address - lanes_.symbol();

    const std::string memory = concat('b', buffer, " + ", out_.index(start));
    return concat(function, '<', is_aligned(buffer, address) ? "true" : "false", ">(",
                  function == "load" ? concat(lanes, ", ", memory) : concat(memory, ", ", lanes), ", ",
                  out_.index(lanes_.first), ", ", out_.index(lanes_.end), ");");
  }

  bool loads_vector(size_t k) const {
    const Instruction& load = stage_.body[k];
    return load.kind == Kind::Load && plan_.reads[k] == kNone && is_vector(load.expr) &&
           (load.mask == kNone || !varies_[load.mask]);
  }

  std::string value_of(size_t k) {
    const Instruction& instruction = stage_.body[k];
    std::vector<std::string> operands;
    for (const int operand : instruction.operands) operands.push_back(concat('t', operand));
    const std::string mask = instruction.mask == kNone ? "true" : concat('t', instruction.mask);
    switch (instruction.kind) {
      case Kind::Constant: return literal(instruction.number, instruction.dtype);
      case Kind::Index:
        return out_.index(expr_of(instruction)) + (instruction.dtype == DType::Bool ? " >= 0" : "");
      case Kind::Check: return concat("check(", operands[0], ", ", mask, ')');
      case Kind::Map:
        return apply(instruction.op, stage_.body[instruction.operands.back()].dtype, instruction.dtype,
                     operands);
      case Kind::Load: break;
    }
    if (plan_.reads[k] != kNone) return in_registers(plan_.reads[k], "turn");
    if (loads_vector(k)) return concat("vector", k, "[lane]");
    const std::string element = concat('b', instruction.target, '[', out_.index(instruction.expr), ']');
    return instruction.mask == kNone
               ? element
               : concat(mask, " ? ", element, " : ", type_name(instruction.dtype), "()");
  }

  /// What all lanes share comes first, then whole vectors, and then the rest lane by lane.
  void emit_body(FunctionRef<void()> consume) {
    const auto is_per_lane = [&](size_t k) { return varies_[k] || lanes_.count == 1; };
    const auto define = [&](bool per_lane) {
      for (size_t k = 0; k < stage_.body.size(); ++k) {
        if (is_per_lane(k) == per_lane)
          out_.line("const ", type_name(stage_.body[k].dtype), " t", k, " = ", value_of(k), ';');
      }
    };
    define(false);
    for (size_t k = 0; k < stage_.body.size(); ++k) {
      if (!loads_vector(k)) continue;
      const Instruction& load = stage_.body[k];
      out_.line(type_name(load.dtype), " vector", k, '[', lanes_.count,
                load.mask == kNone ? "];" : "] = {};");
      if (is_streamed(k)) {
        out_.line("stream(vector", k, ", b", load.target, " + ", out_.index(load.expr - lanes_.symbol()),
                  ");");
        continue;
      }
      out_.line(load.mask == kNone ? "" : concat("if (t", load.mask, ") "),
                vector_call("load", load.target, load.expr, concat("vector", k)));
    }
    const auto lane = each_lane(lanes_);
    define(true);
    for (size_t k = 0; k < stage_.body.size(); ++k) {
      if (plan_.fills[k] != kNone) out_.line(in_registers(plan_.fills[k], "turn"), " = t", k, ';');
    }
    consume();
  }

  void emit_store(const Conditions& writes, const Lanes& lanes, std::string_view turn) {
    if (plan_.result != kNone) {
      const auto lane = each_lane(lanes);
      out_.line(in_registers(plan_.result, turn), " = values[lane];");
    }
    if (!plan_.stores) return;
    const auto guard = out_.block_if(writes);
    if (lanes.count > 1 && is_vector(stage_.offset))
      return out_.line(vector_call("store", stage_.buffer, stage_.offset, "values"));
    const auto lane = each_lane(lanes);
    out_.line('b', stage_.buffer, '[', out_.index(stage_.offset), "] = values[lane];");
  }

  std::string combined(const std::string& a, const std::string& b) const {
    if (finds_position(stage_.combiner))
      return concat("more_extreme<", stage_.combiner == Combiner::ArgMax ? "true" : "false", ">(", a, ", ", b,
                    ')');
    const DType wide = compute_type(dtype_);
    const auto widened = [&](const std::string& x) { return apply(ScalarOp::Cast, dtype_, wide, {x}); };
    return apply(ScalarOp::Cast, wide, dtype_,
                 {apply(info(stage_.combiner).op, wide, wide, {widened(a), widened(b)})});
  }

  void emit_update() {
    const std::string element = concat('b', stage_.buffer, '[', out_.index(stage_.offset), ']');
    const std::string value = concat('t', stage_.value);
    const bool has_instruction = dtype_ == DType::F32 || dtype_ == DType::F64 || dtype_ == DType::I32;
    if (!stage_.is_atomic) {
      out_.line(element, " = ", stage_.combiner == Combiner::Replace ? value : combined(element, value), ';');
    } else if (stage_.combiner == Combiner::Sum && has_instruction) {
      out_.line("atomicAdd(&", element, ", ", value, ");");
    } else if (stage_.combiner == Combiner::Sum && dtype_ == DType::I64) {
      out_.line("atomicAdd(reinterpret_cast<u64*>(&", element, "), u64(", value, "));");
    } else if (stage_.combiner == Combiner::Sum && is_half(dtype_)) {
      out_.line("add_atomically<", dtype_ == DType::BF16 ? "true" : "false", ">(&", element, ", ", value,
                ");");
    } else {
      out_.line("update_atomically(&", element, ", [&](", type_name(dtype_), " old) { return ",
                combined("old", value), "; });");
    }
  }

  std::string total_type() const {
    return finds_position(stage_.combiner) ? concat("Found<", type_name(dtype_), '>') : type_name(dtype_);
  }

  void declare_totals(std::string_view name) {
    std::string identity = literal(identity_of(stage_.combiner, dtype_), dtype_);
    if (finds_position(stage_.combiner))
      identity = concat('{', identity, ", ", literal(Range::kHighest, DType::I64), '}');
    out_.line(total_type(), ' ', name, "[] = {", join(std::vector(lanes_.count, identity)), "};");
  }

  void declare_combine() {
    out_.line("const auto combine = [](", total_type(), " a, ", total_type(), " b) { return ",
              combined("a", "b"), "; };");
  }

  void accumulate() {
    const Instruction& last = stage_.body[stage_.value];
    std::string total = concat("combine(totals[lane], t", stage_.value, ')');
    if (finds_position(stage_.combiner)) {
      total = concat("combine(totals[lane], {t", stage_.value, ", ", out_.index(stage_.position), "})");
    } else if (stage_.combiner == Combiner::Sum && is_float(dtype_) && last.kind == Kind::Map &&
               last.op == ScalarOp::Mul) {
      total = apply(ScalarOp::Fma, dtype_, dtype_,
                    {concat('t', last.operands[0]), concat('t', last.operands[1]), "totals[lane]"});
    }
    out_.line("totals[lane] = ", total, ';');
  }

  void emit_fold() {
    Conditions exists;
    if (lanes_.along == Along::Folded) add_any_lane(exists);
    const auto body = [&] {
      const auto guard = out_.block_if(exists);
      emit_body([&] { accumulate(); });
    };
    const Spread& folded = plan_.folded;
    const bool is_even = divide_exactly(folded.units, folded.threads).has_value();
    if (!is_even && !uses_registers() && !(folded.turns().is_constant() && folded.turns().constant() <= 8)) {
      const auto step = steps_of(folded, true);
      return body();
    }
    const auto turn = turns_of(folded, folded.symbol == kUnit ? "turn" : "inner_turn", uses_registers());
    if (!is_even) exists.push_back(concat(symbol_name(folded.symbol), " < ", out_.index(folded.units)));
    body();
  }

  void emit_reduction(const Conditions& exists) {
    declare_combine();
    declare_totals("totals");
    {
      const auto guard = out_.block_if(exists);
      emit_fold();
    }
    const Lanes kept = lanes_.along == Along::Folded ? Lanes() : lanes_;
    std::vector<std::string> results;
    for (int lane = 0; lane < lanes_.count; ++lane) results.push_back(concat("totals[", lane, ']'));
    for (; std::ssize(results) > kept.count; results.erase(results.begin(), results.begin() + 2))
      results.push_back(concat("combine(", results[0], ", ", results[1], ')'));
    out_.line(total_type(), " results[] = {", join(results), "};");

    Conditions writes;
    add_leader(plan_.folded, writes);
    if (plan_.folded.threads > 1) {
      out_.line("combine_threads<", plan_.folded.first_bit, ", ", plan_.folded.threads,
                ">(results, exchange, ", plan_.result != kNone ? "true" : writes[0], ", combine);");
    }
    results.clear();
    for (int lane = 0; lane < kept.count; ++lane)
      results.push_back(concat("results[", lane, finds_position(stage_.combiner) ? "].position" : "]"));
    const auto guard = out_.block_if(exists);
    out_.line("const ", type_name(kernel_.buffers[stage_.buffer].dtype), " values[] = {", join(results),
              "};");
    emit_store(writes, kept, "turn");
  }

  void emit_scan(Conditions exists) {
    declare_combine();
    declare_totals("carry");
    const auto turn = turns_of(plan_.folded, "inner_turn", false);
    exists.push_back(concat(symbol_name(plan_.folded.symbol), " < ", out_.index(plan_.folded.units)));
    if (plan_.folded.units == 1) exists.pop_back();
    declare_totals("values");
    {
      const auto guard = out_.block_if(exists);
      emit_body([&] { out_.line("values[lane] = t", stage_.value, ';'); });
    }
    out_.line("scan_threads<", plan_.folded.threads, ">(values, carry, combine);");
    emit_store(exists, lanes_, "turn");
  }

  CodeWriter& out_;
  const Kernel& kernel_;
  const NestPlan& nest_;
  const StagePlan& plan_;
  const Stage& stage_;
  const Lanes& lanes_;
  DType dtype_;               // of the body's value
  std::vector<bool> varies_;  // from lane to lane, for each instruction
};

}  // namespace

void emit_stage(CodeWriter& out, const Kernel& kernel, const NestPlan& nest, const StagePlan& stage) {
  StageEmitter(out, kernel, nest, stage).emit();
}

}  // namespace firesteel::cuda

#include "schedule/loop_ir.h"

#include <algorithm>
#include <map>

#include "support/text.h"

namespace firesteel {
namespace {

void print_instruction(std::ostream& out, const Instruction& instruction) {
  using enum Instruction::Kind;
  switch (instruction.kind) {
    case Constant:
      if (is_float(instruction.dtype)) return write_real(out, as_double(instruction.number));
      out << std::get<int64_t>(instruction.number);
      break;
    case Index: out << instruction.expr << (instruction.dtype == DType::Bool ? " >= 0" : ""); break;
    case Load: out << 'b' << instruction.target << '[' << instruction.expr << ']'; break;
    case Map: out << info(instruction.op).name; break;
    case Check: out << "check" << instruction.target; break;
  }
  for (const int operand : instruction.operands) out << " t" << operand;
  if (instruction.mask != kNone) out << " if t" << instruction.mask;
}

void print_stage(std::ostream& out, const Stage& stage) {
  static constexpr std::array kForms = {"map", "reduce", "scan", "scatter"};
  out << "  " << kForms[static_cast<size_t>(stage.form)] << ' ' << stage.loops;
  if (stage.form != Stage::Form::Map) out << ' ' << info(stage.combiner).name << ' ' << stage.folded;
  if (finds_position(stage.combiner)) out << " at " << stage.position;
  for (size_t k = 0; k < stage.body.size(); ++k) {
    print_instruction(out << "\n    t" << k << ": " << stage.body[k].dtype << " = ", stage.body[k]);
  }
  out << "\n    b" << stage.buffer << '[' << stage.offset << "] <- t" << stage.value << '\n';
}

/// Code may rely on the ranges of sizes, so they are part of the key.
void print_size_ranges(std::ostream& out, Kernel kernel) {
  std::map<int, Range> ranges;
  const auto collect = [&](const Expr& expr) {
    expr.any_atom([&](const Atom& atom) {
      if (atom.kind == AtomKind::Size) ranges[atom.id] = atom.range;
      return false;
    });
  };
  collect(trip_count(kernel.rows));
  for (Stage& stage : kernel.stages) {
    collect(trip_count(stage.loops) * trip_count(stage.folded));
    stage.for_each_expr(collect);
  }
  for (const auto& [id, range] : ranges)
    out << " s" << id << " in (" << range.low << ", " << range.high << ')';
}

}  // namespace

void Stage::for_each_expr(FunctionRef<void(Expr&)> visit) {
  for (Instruction& instruction : body) {
    if (!instruction.expr.is_constant()) visit(instruction.expr);
  }
  visit(offset);
  visit(position);
}

int64_t Stage::body_cost() const {
  int64_t cost = 1;
  for (const Instruction& instruction : body) {
    if (instruction.kind != Instruction::Kind::Constant) cost += info(instruction.op).cost;
  }
  return cost;
}

Expr trip_count(const Sizes& loops) {
  Expr count = 1;
  for (const Expr& loop : loops) count *= extent_of(loop);
  return count;
}

std::ostream& operator<<(std::ostream& out, const Kernel& kernel) {
  static constexpr std::array kRoles = {"read", "written", "local", "tile"};
  out << (kernel.is_epilogue ? "epilogue(" : "kernel(");
  write_list(out, kernel.buffers, [&](const KernelBuffer& buffer) {
    out << 'b' << &buffer - kernel.buffers.data() << ": " << kRoles[static_cast<size_t>(buffer.role)] << ' '
        << buffer.dtype;
    if (buffer.role == KernelBuffer::Role::Local) out << '[' << buffer.size << ']';
  });
  print_size_ranges(out << ") rows " << kernel.rows, kernel);
  out << '\n';
  for (const Stage& stage : kernel.stages) print_stage(out, stage);
  return out;
}

}  // namespace firesteel

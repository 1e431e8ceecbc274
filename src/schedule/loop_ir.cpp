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
  out << "  " << name_of(stage.form) << ' ' << stage.loops;
  if (stage.form != Stage::Form::Map) out << ' ' << info(stage.combiner).name << ' ' << stage.folded;
  if (finds_position(stage.combiner)) out << " at " << stage.position;
  if (stage.is_atomic) out << " atomic";
  for (size_t k = 0; k < stage.body.size(); ++k) {
    print_instruction(out << "\n    t" << k << ": " << stage.body[k].dtype << " = ", stage.body[k]);
  }
  out << "\n    b" << stage.buffer << '[' << stage.offset << "] <- t" << stage.value << '\n';
}

/// Code may rely on the ranges of sizes, so they are part of the key.
void print_size_ranges(std::ostream& out, Nest nest) {
  std::map<int, Range> ranges;
  const auto collect = [&](const Expr& expr) {
    expr.any_atom([&](const Atom& atom) {
      if (atom.kind == AtomKind::Size) ranges[atom.id] = atom.range;
      return false;
    });
  };
  collect(trip_count(nest.rows));
  for (Stage& stage : nest.stages) {
    collect(trip_count(stage.loops) * trip_count(stage.folded));
    stage.for_each_expr(collect);
  }
  for (const auto& [id, range] : ranges)
    out << " s" << id << " in (" << range.low << ", " << range.high << ')';
}

void print_source(std::ostream& out, const TileSource& source) {
  out << "  " << info(source.kind).name << ' ' << source.result_sizes << " of ";
  write_list(out, source.operands, [&](const View& view) {
    out << 'b' << view.buffer << view.sizes << " by " << view.strides << " from " << view.offset;
  });
  for (const Attribute& parameter : source.parameters) {
    out << ", ";
    if (parameter.is<double>()) write_real(out, parameter.as<double>());
    if (parameter.is<bool>()) out << (parameter.as<bool>() ? "true" : "false");
    if (parameter.is<Attributes>()) out << parameter.sizes();
  }
  out << (source.log_totals == kNone ? "" : concat(", log totals to b", source.log_totals)) << '\n';
}

void print_nest(std::ostream& out, std::string_view title, const Nest& nest) {
  print_size_ranges(out << title << " rows " << nest.rows, nest);
  out << '\n';
  if (nest.source) print_source(out, *nest.source);
  for (const Stage& stage : nest.stages) print_stage(out, stage);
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

std::vector<const Nest*> Kernel::nests() const {
  std::vector<const Nest*> all;
  if (prelude) all.push_back(&*prelude);
  all.push_back(this);
  for (const Nest& sibling : siblings) all.push_back(&sibling);
  return all;
}

std::string_view name_of(Stage::Form form) {
  static constexpr std::array kForms = {"map", "reduce", "scan", "scatter"};
  return kForms[static_cast<size_t>(form)];
}

int64_t step_of(const Expr& expr, int loop_id) {
  const auto at = [&](int moved) {
    return expr.evaluate([&](const Atom& atom) {
      return atom.kind == AtomKind::Index ? int64_t{atom.id == moved} : atom.hint;
    });
  };
  return at(loop_id) - at(kNone);
}

Expr trip_count(const Sizes& loops) {
  Expr count = 1;
  for (const Expr& loop : loops) count *= extent_of(loop);
  return count;
}

std::ostream& operator<<(std::ostream& out, const Kernel& kernel) {
  static constexpr std::array kRoles = {"read", "written", "local", "tile", "shared"};
  out << (kernel.target == Target::Cuda ? "cuda " : "") << (kernel.is_epilogue ? "epilogue(" : "kernel(");
  write_list(out, kernel.buffers, [&](const KernelBuffer& buffer) {
    out << 'b' << &buffer - kernel.buffers.data() << ": " << kRoles[static_cast<size_t>(buffer.role)] << ' '
        << buffer.dtype;
    if (buffer.size != 0) out << '[' << buffer.size << ']';
    out << (buffer.is_aligned ? "" : " unaligned") << (buffer.is_stable ? " stable" : "");
  });
  print_nest(out, ")", kernel);
  for (const Nest& sibling : kernel.siblings) print_nest(out, "beside", sibling);
  if (kernel.prelude) print_nest(out, "prelude", *kernel.prelude);
  return out;
}

}  // namespace firesteel

#include "codegen/cpu/vector_plan.h"

#include <algorithm>
#include <bit>

#include "support/numbers.h"

namespace firesteel::cpu {
namespace {

using Kind = Instruction::Kind;

// The transposed strips of a kernel together fill most of the L1 cache.
constexpr int64_t kStripRows = 32;
constexpr int64_t kStripLength = 256;

double steps(const Expr& loop) { return static_cast<double>(extent_of(loop).hint()); }
double steps(const Sizes& loops) { return static_cast<double>(trip_count(loops).hint()); }

bool uses_varying_data(const Expr& expr, const std::vector<bool>& varies) {
  return expr.any_atom([&](const Atom& atom) { return atom.kind == AtomKind::Data && varies[atom.id]; });
}

/// The instructions whose value changes along `loop`.
std::vector<bool> find_varying(const Kernel& kernel, const Stage& stage, const Expr& loop, bool across_rows) {
  std::vector<bool> varies;
  for (const Instruction& instruction : stage.body) {
    const bool is_local = instruction.kind == Kind::Load &&
                          kernel.buffers[instruction.target].role == KernelBuffer::Role::Local;
    varies.push_back((is_local && across_rows) || instruction.expr.uses(loop) ||
                     uses_varying_data(instruction.expr, varies) ||
                     std::ranges::any_of(instruction.operands, [&](int operand) { return varies[operand]; }));
  }
  return varies;
}

/// Whether the load is contiguous along `across` and far apart along `along`.
bool is_transposed(const Kernel& kernel, const Instruction& load, const Expr& along, const Expr& across) {
  if (load.kind != Kind::Load || load.mask != kNone || byte_size(load.dtype) > 4 ||
      load.expr.uses(AtomKind::Data) || kernel.buffers[load.target].role != KernelBuffer::Role::Read)
    return false;
  const std::optional<Expr> stride = load.expr.slope(along);
  return load.expr.slope(across) == 1 && stride && !stride->uses(AtomKind::Index) &&
         stride->hint() > kMaxShuffledStride;
}

class Planner {
 public:
  Planner(const Kernel& kernel, Isa isa) : kernel_(kernel), native_(native_lanes(isa)) {}

  VectorPlan plan() const {
    VectorPlan plan{.rows = kernel_.rows};
    for (const Stage& stage : kernel_.stages) plan.stages.push_back({stage.loops, stage.folded, {}});
    if (kernel_.is_epilogue) {
      plan.row_lanes = {kernel_.rows.back(), native_};
      return plan;
    }
    double best = 0;
    Sizes inner_choices;
    for (const Stage& stage : kernel_.stages) {
      inner_choices.push_back(best_inner_loop(stage));
      best += cost(stage, inner_choices.back(), false, 0);
    }
    Expr along;
    Expr across;
    for (const Expr& loop : kernel_.rows) {
      const Expr partner = partner_for(loop);
      double total = 0;
      for (const Stage& stage : kernel_.stages) total += cost(stage, loop, true, partner);
      if (total <= best) std::tie(best, along, across) = std::tuple(total, loop, partner);
    }
    if (along.is_constant()) {
      for (size_t k = 0; k < plan.stages.size(); ++k)
        vectorize_within(plan.stages[k], kernel_.stages[k], inner_choices[k]);
    } else {
      vectorize_across(plan, along, across);
    }
    plan.folds_outside = suits_folding_outside(plan);
    plan.chunk = chunk_for(plan);
    return plan;
  }

 private:
  static void move_last(Sizes& loops, const Expr& loop) {
    if (std::erase(loops, loop) != 0) loops.push_back(loop);
  }

  /// Several registers at once hide the latency of a running sum, and use more of each cache page.
  int lanes_for(const Expr& loop, int registers) const {
    const Expr extent = extent_of(loop);
    while (registers > 1 && extent.hint() < int64_t{2} * registers * native_) registers /= 2;
    if (!extent.is_constant()) return registers * native_;
    return static_cast<int>(
        std::clamp<int64_t>(static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(extent.constant()))), 2,
                            int64_t{registers} * native_));
  }

  /// A long chain of dependent steps needs a second one beside it. That is not worth compiling for few
  /// elements.
  int registers_for_body(const Stage& stage) const {
    constexpr int64_t kLongBody = 50;
    constexpr double kManyElements = 1 << 16;
    const double elements = steps(kernel_.rows) * steps(stage.loops) * steps(stage.folded);
    return stage.body_cost() >= kLongBody && elements >= kManyElements ? 2 : 1;
  }

  static int registers_for(const Stage& stage, int most) {
    constexpr int64_t kLightBody = 12;
    return stage.form != Stage::Form::Map && stage.form != Stage::Form::Scatter &&
                   stage.body_cost() <= kLightBody
               ? most
               : 1;
  }

  void vectorize_within(StagePlan& plan, const Stage& stage, const Expr& loop) const {
    if (loop.is_constant()) return;
    move_last(plan.loops, loop);
    move_last(plan.folded, loop);
    plan.lanes = {loop, lanes_for(loop, std::max(registers_for(stage, 2), registers_for_body(stage)))};
  }

  void vectorize_across(VectorPlan& plan, const Expr& along, const Expr& across) const {
    plan.strip = across.is_constant() ? 0 : kStripRows;
    move_last(plan.rows, across);
    move_last(plan.rows, along);
    constexpr double kLongColumn = 32;
    int registers = 1;
    for (const Stage& stage : kernel_.stages) {
      if (plan.strip == 0) registers = std::max(registers, registers_for_body(stage));
      if (steps(stage.folded) >= kLongColumn) registers = std::max(registers, registers_for(stage, 4));
    }
    plan.row_lanes = {along, lanes_for(along, registers)};
  }

  bool suits_folding_outside(const VectorPlan& plan) const {
    const Stage& stage = kernel_.stages[0];
    return stage.form == Stage::Form::Scatter && !stage.folded.empty() && stage.loops.empty() &&
           plan.row_lanes.count > 1 && stage.offset.slope(plan.row_lanes.loop) == 1;
  }

  int64_t transposed_loads(const VectorPlan& plan) const {
    int64_t count = 0;
    for (const Stage& stage : kernel_.stages) {
      for (const Instruction& load : stage.body) count += plan.transposes(kernel_, load) ? 1 : 0;
    }
    return count;
  }

  int64_t chunk_for(const VectorPlan& plan) const {
    if (plan.folds_outside) {
      // Threads would fight over the cache lines at the ends of shorter stretches.
      constexpr int64_t kLeastStretch = 128;
      const int64_t extent = std::max<int64_t>(extent_of(plan.row_lanes.loop).hint(), 1);
      const auto parts = static_cast<int64_t>(
          std::bit_floor(static_cast<uint64_t>(std::max<int64_t>(extent / kLeastStretch, 1))));
      return round_up(ceil_div(extent, parts), plan.row_lanes.count);
    }
    constexpr double kUnitElements = 2048;
    if (plan.strip > 0)
      return std::max<int64_t>(kStripLength / transposed_loads(plan) / native_, 1) * native_;
    double per_step = 0;
    for (const Stage& stage : kernel_.stages) per_step += steps(stage.loops) * steps(stage.folded);
    return round_up(static_cast<int64_t>(kUnitElements / std::max(per_step, 1.0)) + 1, plan.row_lanes.count);
  }

  Expr best_inner_loop(const Stage& stage) const {
    Sizes candidates = stage.loops;
    if (stage.form == Stage::Form::Reduce)
      candidates.insert(candidates.end(), stage.folded.begin(), stage.folded.end());
    candidates.emplace_back(0);
    return std::ranges::min(candidates, {}, [&](const Expr& loop) { return cost(stage, loop, false, 0); });
  }

  /// A row loop along which the loads that are far apart along `along` are contiguous.
  Expr partner_for(const Expr& along) const {
    constexpr double kLeastSquare = 3;
    for (const Stage& stage : kernel_.stages) {
      if (!stage.loops.empty() || !stage.folded.empty()) return 0;
    }
    for (const Expr& across : kernel_.rows) {
      for (const Stage& stage : kernel_.stages) {
        const auto benefits = [&](const Instruction& load) {
          return is_transposed(kernel_, load, along, across);
        };
        if (steps(across) >= kLeastSquare && std::ranges::any_of(stage.body, benefits)) return across;
      }
    }
    return 0;
  }

  double access_cost(int buffer, const Expr& offset, const Expr& loop, bool across_rows,
                     const std::vector<bool>& varies) const {
    if (across_rows && kernel_.buffers[buffer].role == KernelBuffer::Role::Local) return 1;
    const std::optional<Expr> stride = uses_varying_data(offset, varies) ? std::nullopt : offset.slope(loop);
    const bool is_near = stride && stride->is_constant() && stride->constant() >= -1 &&
                         stride->constant() <= kMaxShuffledStride;
    // Steps that vary are mostly short, as in padding and resampling.
    if (!is_near) return stride || offset.uses(AtomKind::Data) ? 2.0 * native_ : native_;
    return *stride == 0 || *stride == 1 ? 1 : 2.0 * static_cast<double>(std::abs(stride->constant()));
  }

  /// For one row. A constant `loop` gives the cost of scalar code.
  double cost(const Stage& stage, const Expr& loop, bool across_rows, const Expr& partner) const {
    const std::vector<bool> varies = find_varying(kernel_, stage, loop, across_rows);
    auto body = static_cast<double>(stage.body_cost());
    for (const Instruction& load : stage.body) {
      constexpr double kTransposed = 5;
      if (load.kind != Kind::Load) continue;
      body += is_transposed(kernel_, load, loop, partner)
                  ? kTransposed
                  : access_cost(load.target, load.expr, loop, across_rows, varies);
    }
    const double share = loop.is_constant() || steps(loop) == 0
                             ? 1
                             : static_cast<double>(ceil_div(extent_of(loop).hint(), native_)) / steps(loop);
    // Scattering the lanes costs more than gathering them, and an update loads the element too.
    const double access = access_cost(stage.buffer, stage.offset, loop, across_rows, varies);
    const bool updates = stage.form == Stage::Form::Scatter && stage.combiner != Combiner::Replace;
    const double store = access * ((access >= native_ ? 3 : 1.5) + (updates ? 1.5 : 0));
    if (stage.form != Stage::Form::Reduce)
      return steps(stage.loops) * steps(stage.folded) * share * (body + store);
    constexpr double kAcrossLanes = 12;
    const bool folds_lanes = std::ranges::count(stage.folded, loop) != 0;
    return steps(stage.loops) *
           (steps(stage.folded) * share * body + (folds_lanes ? kAcrossLanes : share * store));
  }

  const Kernel& kernel_;
  int native_;
};

}  // namespace

int native_lanes(Isa isa) { return static_cast<int>(microkernels_for(isa).lanes); }

bool VectorPlan::transposes(const Kernel& kernel, const Instruction& load) const {
  return strip > 0 && is_transposed(kernel, load, rows.back(), rows[rows.size() - 2]);
}

Sizes VectorPlan::unit_counts() const {
  Sizes counts;
  for (const Expr& loop : rows) counts.push_back(extent_of(loop));
  if (!counts.empty()) counts.back() = ceildiv(counts.back(), chunk);
  if (strip > 0) counts[counts.size() - 2] = ceildiv(counts[counts.size() - 2], strip);
  return counts;
}

VectorPlan plan_vectors(const Kernel& kernel, Isa isa) { return Planner(kernel, isa).plan(); }

Expr estimate_cycles(const Kernel& kernel, const VectorPlan& plan, Isa isa) {
  Expr cycles = 0;
  for (size_t k = 0; k < kernel.stages.size(); ++k) {
    const Stage& stage = kernel.stages[k];
    // A short loop leaves lanes idle.
    const Lanes& lanes = plan.row_lanes.count > 1 ? plan.row_lanes : plan.stages[k].lanes;
    cycles += floordiv(
        trip_count(kernel.rows) * trip_count(stage.loops) * trip_count(stage.folded) * stage.body_cost(),
        std::clamp<int64_t>(extent_of(lanes.loop).hint(), 1, native_lanes(isa)));
  }
  return cycles;
}

}  // namespace firesteel::cpu

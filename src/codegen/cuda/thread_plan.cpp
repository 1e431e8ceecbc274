#include "codegen/cuda/thread_plan.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace firesteel::cuda {
namespace {

using Along = Lanes::Along;
using Form = Stage::Form;

constexpr int kMaxThreads = 1024;
constexpr int kMaxLanes = 8;
constexpr int64_t kFewVectors = 4;
constexpr int kMaxExchangeBytes = 16 << 10;
/// About as many as a large GPU runs at once.
constexpr int64_t kEnoughThreads = int64_t{1} << 17;

int bits_of(int threads) { return std::countr_zero(static_cast<unsigned>(threads)); }
int threads_for(int64_t units, int most) {
  return static_cast<int>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(units, 1, most)));
}
int id_of(const Expr& loop) { return loop.as_atom()->id; }

/// A load or a store of memory that callers see.
struct Traffic {
  Expr address;
  int bytes;
  double weight;  // the bytes that it touches in all

  bool runs_along(const Sizes& loops) const {
    return !loops.empty() && std::abs(step_of(address, id_of(loops.back()))) == 1;
  }
};

std::vector<Traffic> traffic_of(const Kernel& kernel, const Sizes& rows, const Stage& stage) {
  std::vector<Traffic> traffic;
  const auto add = [&](int buffer, const Expr& address) {
    if (kernel.buffers[buffer].role == KernelBuffer::Role::Local) return;
    const int bytes = byte_size(kernel.buffers[buffer].dtype);
    double weight = bytes;
    for (const Sizes* loops : {&rows, &stage.loops, &stage.folded}) {
      for (const Expr& loop : *loops)
        weight *= address.uses(loop) ? static_cast<double>(extent_of(loop).hint()) : 1;
    }
    traffic.push_back({address, bytes, weight});
  };
  add(stage.buffer, stage.offset);
  for (const Instruction& load : stage.body) {
    if (load.kind == Instruction::Kind::Load) add(load.target, load.expr);
  }
  return traffic;
}

double weight_along(const std::vector<Traffic>& traffic, const Sizes& loops) {
  double weight = 0;
  for (const Traffic& each : traffic) weight += each.runs_along(loops) ? each.weight : 0;
  return weight;
}

/// The heaviest access that runs along the last of `loops`. On a tie it is the store.
const Traffic* leading(const std::vector<Traffic>& traffic, const Sizes& loops) {
  const Traffic* best = nullptr;
  for (const Traffic& each : traffic) {
    if (each.runs_along(loops) && (best == nullptr || each.weight > best->weight)) best = &each;
  }
  return best;
}

/// A short loop gets vectors that divide it. A long one can afford a partial vector at its ends.
int lanes_within(const Expr& extent, int lanes) {
  return extent.hint() >= 16 * lanes ? lanes
         : extent.is_constant()      ? std::gcd<int64_t>(extent.constant(), lanes)
                                     : threads_for(extent.hint() / 4, lanes);
}

void substitute(Stage& stage, const Sizes& loops, const Sizes& values) {
  stage.for_each_expr([&](Expr& expr) {
    expr = expr.substitute([&](const Atom& symbol) -> std::optional<Expr> {
      const auto found = std::ranges::find(loops, symbol.id, id_of);
      return symbol.kind == AtomKind::Index && found != loops.end()
                 ? std::optional(values[found - loops.begin()])
                 : std::nullopt;
    });
  });
}

Sizes extents_of(const Sizes& loops) {
  Sizes extents;
  for (const Expr& loop : loops) extents.push_back(extent_of(loop));
  return extents;
}

/// Gives the values of `loops` in terms of the spread's symbol, and sets its units.
Sizes number_steps(const Sizes& extents, Spread& spread) {
  spread.units = product(extents);
  return unflatten(Expr::index(spread.symbol, spread.units), extents);
}

/// Likewise, with the last loop cut into vectors. `start` is an address at that loop's first step.
/// The cuts fall where it is aligned, so rows of any length get whole vectors.
Sizes number_vectors(const Sizes& loops, Spread& spread, Lanes& lanes, Expr start) {
  Sizes extents = extents_of(loops);
  const Expr length = extents.back();
  const bool shifts =
      !start.uses(AtomKind::Data) && length.hint() >= 16 * lanes.count && !divide_exactly(start, lanes.count);
  extents.back() = ceildiv(length + (shifts ? lanes.count - 1 : 0), lanes.count);
  Sizes values = number_steps(extents, spread);
  for (size_t k = 0; k + 1 < loops.size(); ++k) start = start.with(loops[k], values[k]);
  const Expr position = values.back() * lanes.count - (shifts ? mod(start, lanes.count) : 0);
  values.back() = position + lanes.symbol();
  lanes.first = shifts ? -position : 0;
  lanes.end = shifts || !divide_exactly(length, lanes.count) ? length - position : lanes.count;
  return values;
}

/// Whether it sums the products of a row of weights with what all rows share.
bool is_matrix_vector(const Kernel& kernel, const Sizes& rows, const Stage& stage) {
  bool has_weights = false;
  bool has_vector = false;
  for (const Instruction& load : stage.body) {
    if (load.kind != Instruction::Kind::Load || stage.folded.empty() || !load.expr.uses(stage.folded.back()))
      continue;
    const bool by_row = !rows.empty() && std::ranges::all_of(rows, [&](const Expr& row) {
      return extent_of(row).hint() <= kFewVectors || load.expr.uses(row);
    });
    has_weights |= by_row && kernel.buffers[load.target].is_stable;
    has_vector |= !by_row && kernel.buffers[load.target].role != KernelBuffer::Role::Local;
  }
  return stage.form == Form::Reduce && stage.combiner == Combiner::Sum && stage.loops.empty() &&
         has_weights && has_vector;
}

std::vector<int> streams_of(const Kernel& kernel, const StagePlan& plan) {
  std::vector<int> streams;
  for (int k = 0;
       plan.lanes.along == Along::Folded && plan.lanes.is_whole() && k < std::ssize(plan.stage.body); ++k) {
    const Instruction& load = plan.stage.body[k];
    if (load.kind != Instruction::Kind::Load || load.mask != kNone || !kernel.buffers[load.target].is_stable)
      continue;
    const Expr start =
        load.expr - plan.lanes.symbol() - Expr::index(kUnit, plan.folded.units) * plan.lanes.count;
    const auto is_other = [](const Atom& atom) {
      return atom.kind == AtomKind::Data || (atom.kind == AtomKind::Index && atom.id != kRow);
    };
    if (start.uses(AtomKind::Index) && !start.any_atom(is_other)) streams.push_back(k);
  }
  return streams;
}

class NestPlanner {
 public:
  NestPlanner(const Kernel& kernel, const Nest& nest) : kernel_(kernel), nest_(nest) {
    double across = 0;
    double within = 0;
    int narrowest = kVectorBytes;
    for (const Stage& stage : nest.stages) {
      const std::vector<Traffic> traffic = traffic_of(kernel, nest.rows, stage);
      const double along_loops = weight_along(traffic, stage.loops);
      const double along_folded = weight_along(traffic, stage.folded);
      along_.push_back(stage.loops.empty() && stage.folded.empty() ? Along::Nothing
                       : stage.folded.empty() || (!stage.loops.empty() && along_loops > along_folded)
                           ? Along::Loops
                           : Along::Folded);
      across += weight_along(traffic, nest.rows);
      within += std::max(along_loops, along_folded);
      for (const Traffic& each : traffic) {
        if (each.runs_along(nest.rows) || each.runs_along(stage.loops) || each.runs_along(stage.folded))
          narrowest = std::min(narrowest, each.bytes);
      }
      work_ = std::max(work_, (trip_count(stage.loops) * trip_count(stage.folded)).hint());
    }
    const Stage& first = nest.stages[0];
    is_across_ = !nest.rows.empty() && (work_ <= 1 || across > within || first.form == Form::Scatter);
    // One thread for each of a few long columns would leave the GPU idle.
    if (first.form == Form::Scan && work_ >= 2 * kWarp && trip_count(nest.rows).hint() * 16 < kEnoughThreads)
      is_across_ = false;
    is_product_ = !is_across_ && std::ranges::all_of(nest.stages, [&](const Stage& stage) {
      return (stage.loops.empty() && stage.folded.empty()) || is_matrix_vector(kernel, nest.rows, stage);
    }) && work_ > 1;
    lanes_ = std::min(kVectorBytes / narrowest, is_product_ ? kVectorBytes : kMaxLanes);
    if (first.is_atomic || (first.form == Form::Scan && !is_across_)) lanes_ = 1;
    // Little work is done soonest by many threads that each do a small part.
    constexpr int64_t kFewThreads = 4096;
    const int64_t rows = trip_count(nest.rows).hint();
    while (lanes_ > 1 &&
           (is_across_ ? rows * work_ < kFewThreads * lanes_ || rows < 8 * lanes_ : work_ < 4 * lanes_))
      lanes_ /= 2;
    if (is_across_) lanes_ = lanes_within(extent_of(nest.rows.back()), lanes_);
    group_ = choose_group(rows);
  }

  int wanted_threads() const {
    const bool is_long_map = work_ <= 1 && trip_count(nest_.rows).hint() / lanes_ >= kEnoughThreads / 2;
    return std::max(group_ * (is_across_ ? kRowsSideBySide : 1), is_long_map ? 256 : 128);
  }

  NestPlan plan(int block_threads, bool is_prelude) {
    if (is_prelude) group_ = block_threads;
    for (;; lanes_ /= 2) {
      NestPlan plan = attempt(block_threads);
      const auto fits = [&](const StagePlan& stage) {
        return exchange_bytes(stage, block_threads) <= kMaxExchangeBytes;
      };
      if (lanes_ == 1 || std::ranges::all_of(plan.stages, fits)) return plan;
    }
  }

 private:
  static constexpr int kRowsSideBySide = 8;

  static const Sizes& vector_loops(const Stage& stage, Along along) {
    return along == Along::Loops ? stage.loops : stage.folded;
  }

  int choose_group(int64_t rows) const {
    const Form form = nest_.stages[0].form;
    if (form == Form::Scatter || (form == Form::Scan && is_across_)) return 1;
    if (form == Form::Scan) return threads_for(work_, kWarp);
    int group = 1;
    if (is_across_) {
      while (group < 64 && work_ >= 8 * group && rows / lanes_ * group * 2 <= kEnoughThreads) group *= 2;
      return group;
    }
    // Threads side by side should cover what lies together in memory.
    bool rereads = false;
    int passes = 0;
    for (size_t k = 0; k < along_.size(); ++k) {
      if (along_[k] == Along::Nothing) continue;
      const Expr run = extent_of(vector_loops(nest_.stages[k], along_[k]).back());
      group = std::max(group, threads_for(run.hint() / lanes_ / 2 + 1, kWarp));
      rereads |= nest_.stages[k].form == Form::Map;
      ++passes;
    }
    const int64_t units = work_ / lanes_;
    const auto is_worth_doubling = [&] {
      // A warp needs no barrier, which is worth a few more steps for each thread.
      if (units < 2 * group || (group == kWarp && units <= 4 * kWarp)) return false;
      // Each thread of a product has all its loads in flight at once.
      if (is_product_ && units > 8 * group && group < 256) return true;
      // With few rows under way, a second pass finds each in the cache.
      if (passes > 1 && units > 8 * group && group < 512) return true;
      return rows * group * 2 <= kEnoughThreads || (rereads && units > 2 * group);
    };
    while (group < kMaxThreads && is_worth_doubling()) group *= 2;
    return group;
  }

  NestPlan attempt(int block_threads) const {
    NestPlan plan;
    plan.rows.threads = block_threads / group_;
    plan.group = {.threads = group_};
    (is_across_ ? plan.group.first_bit : plan.rows.first_bit) =
        bits_of(is_across_ ? plan.rows.threads : group_);
    const Sizes values = number_rows(plan);
    std::vector<std::pair<Expr, Expr>> starts;
    for (size_t k = 0; k < along_.size(); ++k) {
      StagePlan& stage =
          plan.stages.emplace_back(StagePlan{.stage = nest_.stages[k], .lanes = plan.row_lanes});
      substitute(stage.stage, nest_.rows, values);
      number_stage(stage, is_across_ ? Along::Nothing : along_[k], starts);
      share_group(stage, plan.group, is_across_ || along_[k] != Along::Loops);
      if (is_product_) stage.streams = streams_of(kernel_, stage);
    }
    return plan;
  }

  Sizes number_rows(NestPlan& plan) const {
    if (is_product_ && nest_.rows.size() == 2 && extent_of(nest_.rows[0]).hint() <= kFewVectors) {
      // The vectors meet each row of weights at the same time, so that it is fetched once.
      const Sizes swapped = number_steps({extent_of(nest_.rows[1]), extent_of(nest_.rows[0])}, plan.rows);
      return {swapped[1], swapped[0]};
    }
    if (!is_across_) return number_steps(extents_of(nest_.rows), plan.rows);
    std::vector<Traffic> traffic;
    for (const Stage& stage : nest_.stages)
      std::ranges::copy(traffic_of(kernel_, nest_.rows, stage), std::back_inserter(traffic));
    const std::optional<size_t> other = transposed_loop(traffic);
    const Traffic* lead = other || work_ > 1 ? nullptr : leading(traffic, nest_.rows);
    if (lanes_ > 1) plan.row_lanes = {.along = Along::Rows, .count = lanes_};
    if (other) return number_tiles(plan, *other);
    if (lanes_ == 1) return number_steps(extents_of(nest_.rows), plan.rows);
    return number_vectors(nest_.rows, plan.rows, plan.row_lanes,
                          lead ? lead->address.with(nest_.rows.back(), 0) : 0);
  }

  /// The row loop along which a large load runs, if that is not the last.
  std::optional<size_t> transposed_loop(const std::vector<Traffic>& traffic) const {
    const auto heaviest = std::ranges::max_element(traffic, {}, &Traffic::weight);
    for (const Traffic& each : traffic) {
      if (work_ > 1 || each.weight * 8 < heaviest->weight ||
          std::abs(step_of(each.address, id_of(nest_.rows.back()))) <= 4)
        continue;
      for (size_t k = 0; k + 1 < nest_.rows.size(); ++k) {
        if (each.runs_along({nest_.rows[k]})) return k;
      }
    }
    return std::nullopt;
  }

  /// A warp covers a tile whose sides are each a whole sector of memory, along the loop that the
  /// store runs along and the one that the load does. So neither wastes what it fetches.
  Sizes number_tiles(NestPlan& plan, size_t other) const {
    Sizes extents = extents_of(nest_.rows);
    const Expr length = extents.back();
    const Expr height = extents[other];
    const Expr vectors = ceildiv(length, lanes_);
    const Expr tall = height.is_constant() && height.constant() <= kWarp ? height : Expr(16);
    const int64_t wide = std::min<int64_t>(std::max(2, 8 / lanes_), vectors.hint());
    const int64_t beside = vectors.hint() >= 4 * wide ? 4 : 1;
    extents[other] = ceildiv(height, tall);
    extents.back() = ceildiv(vectors, wide * beside);
    extents.insert(extents.end(), {beside, tall, wide});
    Sizes values = number_steps(extents, plan.rows);
    const size_t last = nest_.rows.size() - 1;
    const Expr position = ((values[last] * beside + values[last + 1]) * wide + values[last + 3]) * lanes_;
    values[other] = values[other] * tall + values[last + 2];
    values[last] = position + plan.row_lanes.symbol();
    values.resize(nest_.rows.size());
    plan.conditions = {height - 1 - values[other], length - 1 - position};
    plan.row_lanes.end = divide_exactly(length, lanes_) ? lanes_ : length - position;
    return values;
  }

  /// Stages over the same extent cut their vectors alike, so that values can pass in registers.
  void number_stage(StagePlan& plan, Along along, std::vector<std::pair<Expr, Expr>>& starts) const {
    Stage& stage = plan.stage;
    if (stage.loops.empty()) std::swap(plan.loops.symbol, plan.folded.symbol);
    for (const Along each : {Along::Loops, Along::Folded}) {
      const Sizes loops = vector_loops(stage, each);
      Spread& spread = each == Along::Loops ? plan.loops : plan.folded;
      const int lanes = each == along ? lanes_within(extent_of(loops.back()), lanes_) : 1;
      if (lanes == 1) {
        substitute(stage, loops, number_steps(extents_of(loops), spread));
        continue;
      }
      const std::vector<Traffic> traffic = traffic_of(kernel_, {}, stage);
      const Traffic* lead = leading(traffic, loops);
      Expr start = lead ? lead->address.with(loops.back(), 0) : 0;
      if (stage.loops.size() + stage.folded.size() == 1) {
        const auto known = std::ranges::find(starts, extent_of(loops[0]), &std::pair<Expr, Expr>::first);
        start =
            known == starts.end() ? starts.emplace_back(extent_of(loops[0]), start).second : known->second;
      } else if (each == Along::Loops && !stage.folded.empty()) {
        start = 0;
      }
      plan.lanes = {.along = along, .count = lanes};
      substitute(stage, loops, number_vectors(loops, spread, plan.lanes, start));
    }
  }

  /// The loop that runs along memory gets the threads that are side by side.
  static void share_group(StagePlan& plan, const Spread& group, bool folds_first) {
    Spread& inner =
        plan.stage.folded.empty() || !(folds_first || plan.stage.loops.empty()) ? plan.loops : plan.folded;
    Spread& outer = &inner == &plan.loops ? plan.folded : plan.loops;
    inner.threads = group.threads;
    if (!plan.stage.loops.empty() && !plan.stage.folded.empty()) {
      const int rest = group.threads / threads_for(outer.units.hint(), group.threads);
      inner.threads = std::max(rest, threads_for(inner.units.hint() / 2, std::min(group.threads, kWarp / 2)));
      if (!folds_first) inner.threads = threads_for(inner.units.hint(), std::min(group.threads, kWarp));
    }
    outer.threads = group.threads / inner.threads;
    if (plan.is_scalar() && plan.stage.folded.empty()) inner.threads = 1;
    inner.first_bit = group.first_bit;
    outer.first_bit = group.first_bit + bits_of(inner.threads);
  }

  const Kernel& kernel_;
  const Nest& nest_;
  std::vector<Along> along_;  // for each stage
  int64_t work_ = 0;          // the most steps of a stage in one row
  bool is_across_ = false;    // adjacent threads take adjacent rows
  bool is_product_ = false;   // of a matrix and a vector
  int lanes_ = 1;
  int group_ = 1;
};

}  // namespace

Expr KernelPlan::blocks() const {
  Expr count = 0;
  for (const NestPlan& nest : main_nests()) count += nest.rows.turns();
  return count;
}

bool KernelPlan::streams() const {
  return std::ranges::any_of(main_nests(), [](const NestPlan& nest) {
    return std::ranges::any_of(nest.stages, [](const StagePlan& stage) { return !stage.streams.empty(); });
  });
}

int exchange_bytes(const StagePlan& plan, int block_threads) {
  const Spread& folded = plan.folded;
  if (plan.stage.form != Form::Reduce || folded.threads == 1 || folded.threads << folded.first_bit <= kWarp)
    return 0;
  const int shuffled = std::max(kWarp >> folded.first_bit, 1);
  const int element =
      finds_position(plan.stage.combiner) ? 16 : byte_size(plan.stage.body[plan.stage.value].dtype);
  return block_threads / shuffled * (plan.lanes.along == Along::Folded ? 1 : plan.lanes.count) * element;
}

KernelPlan plan_threads(const Kernel& kernel) {
  KernelPlan plan{.threads = kernel.prelude ? 256 : 0, .has_prelude = kernel.prelude.has_value()};
  std::vector<NestPlanner> planners;
  for (const Nest* nest : kernel.nests()) planners.emplace_back(kernel, *nest);
  for (const NestPlanner& planner : std::span(planners).subspan(plan.has_prelude ? 1 : 0))
    plan.threads = std::max(plan.threads, planner.wanted_threads());
  for (NestPlanner& planner : planners) {
    plan.nests.push_back(planner.plan(plan.threads, plan.has_prelude && plan.nests.empty()));
    for (const StagePlan& stage : plan.nests.back().stages)
      plan.exchange_bytes = std::max(plan.exchange_bytes, exchange_bytes(stage, plan.threads));
  }
  place_values(kernel, plan);
  return plan;
}

}  // namespace firesteel::cuda

// Chooses which loops of a kernel run along vector lanes, and how its rows are dealt to threads.
#pragma once

#include "library/cpu/microkernels.h"
#include "schedule/loop_ir.h"

namespace firesteel::cpu {

/// A loop whose steps are spread over lanes. A constant `loop` means scalar code.
struct Lanes {
  Expr loop;
  int count = 1;
};

struct StagePlan {
  Sizes loops;  // in the order of their nesting
  Sizes folded;
  Lanes lanes;
};

struct VectorPlan {
  Sizes rows;
  /// If set, the last row loop is the vector loop of every stage.
  Lanes row_lanes;
  /// Some loads are contiguous along the row loop before the last, and are transposed in strips of this
  /// many of its steps.
  int64_t strip = 0;
  /// A scatter walks its updates in order, and applies each to a whole unit of its rows.
  bool folds_outside = false;
  /// A unit of work is this many steps of the last row loop, and one step or strip of the others.
  int64_t chunk = 1;
  std::vector<StagePlan> stages;

  bool transposes(const Kernel& kernel, const Instruction& load) const;
  /// How many units each row loop has.
  Sizes unit_counts() const;
};

/// Float32 lanes in a register.
int native_lanes(Isa isa);

VectorPlan plan_vectors(const Kernel& kernel, Isa isa);
/// Roughly how many cycles the whole kernel takes.
Expr estimate_cycles(const Kernel& kernel, const VectorPlan& plan, Isa isa);

/// Strides up to this are read as a wider vector and shuffled.
inline constexpr int64_t kMaxShuffledStride = 4;

}  // namespace firesteel::cpu

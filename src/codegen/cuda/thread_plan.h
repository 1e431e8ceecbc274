// Deals a kernel's loops to blocks, threads and the lanes of a thread's vectors.
//
// A group of threads takes one row, or one vector of adjacent rows. It goes through the stages
// together, and its threads share out each stage's loops. Every count of threads is a power of two,
// so a set of them is a run of bits in the thread's index.
#pragma once

#include "schedule/loop_ir.h"

namespace firesteel::cuda {

/// Planning rewrites every expression in terms of these index symbols alone.
enum Symbol : uint16_t { kRow = 1000, kSlot, kUnit, kFold, kLane, kBatch, kTileRow, kTileColumn };

inline constexpr int kWarp = 32;
inline constexpr int kVectorBytes = 16;

/// `units` steps, numbered by `symbol`, that `threads` threads take in turn.
struct Spread {
  Symbol symbol = kUnit;
  Expr units = 1;
  int threads = 1;
  int first_bit = 0;  // of those threads in the thread's index

  Expr turns() const { return ceildiv(units, threads); }
  bool operator==(const Spread&) const = default;
};

/// The adjacent elements that one step covers. Only those in [first, end) exist.
struct Lanes {
  enum class Along : uint8_t { Nothing, Rows, Loops, Folded };

  Along along = Along::Nothing;
  int count = 1;
  Expr first = 0;
  Expr end = 1;

  Expr symbol() const { return Expr::index(kLane, count); }
  bool is_whole() const { return first == 0 && end == count; }
};

struct StagePlan {
  Stage stage;
  Spread loops;
  Spread folded{kFold};
  Lanes lanes;

  // Set by place_values.
  bool waits = false;  // for the rest of its group, before it starts
  bool stores = true;  // to memory
  /// It touches no memory but to store. Computing it where no row exists lets turns share their common part.
  bool is_harmless = false;
  int result = kNone;      // the registers that keep its values
  std::vector<int> reads;  // for each instruction: the registers that it reads instead of memory
  std::vector<int> fills;  // and those that it fills for later stages
  /// The loads of a matrix-vector product that each read one row of weights, which no step writes.
  std::vector<int> streams;

  /// It has one result for the row, or for each row of the vector, which all the group then holds.
  bool is_scalar() const { return loops.units == 1 && lanes.along != Lanes::Along::Loops; }
  /// What the symbol kUnit runs over.
  const Spread& unit_spread() const { return folded.symbol == kUnit ? folded : loops; }
};

/// Values that stay with the thread that made them: `turns` vectors of `lanes`.
struct Registers {
  DType dtype;
  int64_t turns;
  int lanes;
};

struct NestPlan {
  Spread rows{kRow};  // its threads are the groups of a block
  Sizes conditions;   // a row exists where all are >= 0
  Lanes row_lanes;
  Spread group;
  std::vector<StagePlan> stages;
  std::vector<Registers> registers;
};

/// Where a buffer that no caller sees lies, if it needs memory at all.
struct Storage {
  Expr elements = 0;
  bool is_shared = true;
  Expr offset = 0;  // in bytes, within the scratch memory, if it is not shared
};

struct KernelPlan {
  int threads = 0;
  std::vector<NestPlan> nests;  // in the order of Kernel::nests
  bool has_prelude = false;
  std::vector<Storage> storage;  // for each buffer
  Expr scratch_bytes = 0;
  int exchange_bytes = 0;  // of shared memory, through which warps combine their results

  std::span<const NestPlan> main_nests() const { return std::span(nests).subspan(has_prelude ? 1 : 0); }
  Expr blocks() const;
  bool streams() const;
};

KernelPlan plan_threads(const Kernel& kernel);
/// Decides which values stay in registers, where the others lie, and where threads must wait.
void place_values(const Kernel& kernel, KernelPlan& plan);

/// The bytes of shared memory that a reduction needs to combine its warps.
int exchange_bytes(const StagePlan& stage, int block_threads);

}  // namespace firesteel::cuda

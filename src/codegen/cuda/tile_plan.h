// Deals a contraction and its epilogue to the blocks of a tile kernel. tile_library.cuh has what they run.
//
// A warp finishes its 16 rows in strips of 64 columns. In each strip a thread takes four turns, each at one
// vector of one row. The strip is the symbol kSlot, the vector within it kFold, and the row kUnit.
#pragma once

#include "codegen/cuda/tensor_map.h"
#include "codegen/cuda/thread_plan.h"
#include "ir/tiling.h"

namespace firesteel::cuda {

inline constexpr int kTurnsInStrip = 4;

/// An aligned vector that is fetched one strip ahead of its use.
struct EarlyLoad {
  int buffer;
  Expr address;
  int turns;  // one, if all rows share it
  int registers;
};

struct EpiloguePlan {
  NestPlan nest;  // its first registers take the tile's values
  int64_t column_tiles = 0;
  Expr first_column;
  std::vector<EarlyLoad> early;
};

struct TilePlan {
  Tiling tiling;
  int64_t steps = 0;
  int slices = 0;  // of 16 elements of the sum, in each step
  bool has_turned_left = false;
  bool has_turned_right = false;
  /// Each tile has rows that start equally far into a vector, and moves its columns back by that much. The
  /// batch is then the row's remainder by eight.
  bool is_skewed = false;
  bool is_causal = false;
  bool keeps_keys = false;  // and goes through the queries, for their gradient
  int bias_rows = 0;
  std::vector<TensorMap> maps;          // the left operand and each nest's right one, or those of attention
  std::vector<EpiloguePlan> epilogues;  // in the order of Kernel::nests
  int64_t row_tiles = 0;
  Expr blocks;
  Sizes place;  // of block kRow: its batch, its row of tiles, and its column among those of all nests
  int threads = 0;
  int result_start = 0;  // of a finished tile in shared memory
  int shared_bytes = 0;
};

TilePlan plan_tiles(const Kernel& kernel, int processors);

}  // namespace firesteel::cuda

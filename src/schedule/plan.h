// The scheduler's working state between lowering and the final program.
#pragma once

#include "schedule/program.h"

namespace firesteel {

/// How one buffer is computed, over the dimensions of its value. `i<k>` runs over `extents[k]`.
struct Definition {
  Stage stage;  // its loops are not set yet, and its buffers are the plan's
  Sizes extents;
  Dims order;   // the dimensions that may run in parallel, outermost first
  Dims folded;  // the others
  /// For each Load of the body that reads a whole buffer as it was defined, the index there.
  std::vector<std::optional<Sizes>> load_indices;
  std::vector<Failure> failures;
  std::vector<Origin> origins;
  /// It only copies a whole buffer, so it vanishes if the two can share memory.
  bool is_plain_copy = false;
  Sizes tile_binding;  // in an epilogue: its indices, in terms of batch, row and column

  Expr parallel_count() const { return product(permuted(extents, order)); }
  std::vector<int> reads() const;
};

/// One step to be: fused definitions, a contraction with its epilogue, or a dispatcher call.
struct Task {
  std::vector<Definition> definitions;
  Expr rows = 1;  // of fused definitions; each has a multiple of this many parallel elements
  std::optional<Contraction> contraction;
  int tile = kNone;  // the buffer that stands for the contraction's result
  Sizes tile_loops;
  std::optional<DispatcherCall> call;

  Origin origin;

  std::vector<int> reads() const;
  std::vector<int> writes() const;
  size_t instruction_count() const;
};

struct Plan {
  Capabilities capabilities;
  std::vector<Buffer> buffers;
  std::vector<Task> tasks;
  std::vector<View> results;
  /// The last tasks copy new contents into inputs, one each.
  size_t write_backs = 0;
};

/// One task for each value that needs memory, with all else inlined.
Plan lower(const Graph& graph, const Capabilities& capabilities);
/// Cuts a reduction that has too few results to keep the machine busy into two, of which the first
/// writes a new buffer. `source` computes the elements, and is left as the second.
std::optional<Definition> split_reduction(Definition& source, const std::string& device, Plan& plan);
/// Joins definitions that share rows, and makes epilogues of those that follow a contraction.
void fuse(Plan& plan);
/// Drops copies whose two sides can share memory, so that updates happen in place.
void reuse_in_place(Plan& plan);

/// The tasks of one step. Only CUDA kernels have several, or a prelude.
struct Bundle {
  std::vector<Task*> tasks;
  const Task* prelude = nullptr;
};
/// Groups independent tasks, since on a GPU a launch costs as much as a small kernel.
std::vector<Bundle> bundle(Plan& plan);

/// What a step's kernel knows of the rest of the program, for each buffer.
struct BufferFacts {
  std::vector<bool> is_local;  // one fused task writes it, and nothing else touches it
  std::vector<bool> is_written;
};
Kernel build_kernel(const Bundle& bundle, const std::vector<Buffer>& buffers, const BufferFacts& facts,
                    Launch& launch);
/// Gives each buffer a home, and each step what it allocates and releases.
void plan_memory(Program& program);
void find_segments(Program& program);

/// A definition's indices in terms of a shared row `i0`, its place `i1` within the row, and its
/// folded position `i2`.
struct RowBinding {
  Expr row;
  Expr place;
  Expr fold;
  Sizes indices;

  RowBinding(const Definition& definition, const Expr& rows);
  /// The place of the element at `index` of `producer`, counted from the start of this row.
  Expr place_of(const Sizes& index, const Definition& producer) const;
};

}  // namespace firesteel

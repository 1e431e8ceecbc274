// How a half-precision product is cut into tiles for the tensor cores of compute capability 9.0, and about
// how long it then takes. Lowering compares that with a library, and code generation follows the choice.
#pragma once

#include <cstdint>
#include <vector>

namespace firesteel {

/// The rows of one tensor-core instruction, and the elements of the sum that one step takes.
inline constexpr int kTileSide = 64;
/// The copy engine wants each line of a matrix to start at a multiple of this many elements.
inline constexpr int kLineAlignment = 8;

struct ProductSizes {
  int64_t batch = 1;
  int64_t rows = 0;
  std::vector<int64_t> columns;  // of each product that shares the left factor
  int64_t steps = 0;
  bool has_right_along_sum = true;
  int64_t channels = 0;  // of a convolution, whose left operand is fetched pixel by pixel
};

struct Tiling {
  int rows = kTileSide;
  int columns = kTileSide;
  int stages = 1;    // steps whose operands are in shared memory at once
  int resident = 1;  // blocks on one multiprocessor
  /// The block takes one tile after another, and has further warps that finish each while the next is summed.
  bool is_persistent = false;
  double microseconds = 0;

  int strips() const { return (columns + kTileSide - 1) / kTileSide; }
  int stage_bytes() const { return (rows + columns) * kTileSide * 2; }
  /// Of a finished tile, in float32 and with gaps.
  int result_bytes() const { return strips() * rows * 72 * 4; }
  /// The last two fetch.
  int warps() const { return rows / (is_persistent ? 8 : 16) + 2; }
};

Tiling choose_tiling(const ProductSizes& sizes, int processors);
/// The shared memory that each of `resident` blocks has for its tiles.
int tile_bytes_for(int resident);
/// The registers that a thread has, where `warps` share a multiprocessor.
int registers_for(int warps);

}  // namespace firesteel

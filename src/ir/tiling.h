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
};

struct Tiling {
  int rows = kTileSide;
  int columns = kTileSide;
  int stages = 1;    // steps whose operands are in shared memory at once
  int resident = 1;  // blocks on one multiprocessor
  double microseconds = 0;
};

Tiling choose_tiling(const ProductSizes& sizes, int processors);
/// The shared memory that each of `resident` blocks has for its tiles.
int tile_bytes_for(int resident);
/// The registers that a thread has, where `warps` share a multiprocessor.
int registers_for(int warps);

}  // namespace firesteel

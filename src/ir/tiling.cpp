#include "ir/tiling.h"

#include <algorithm>
#include <array>
#include <limits>
#include <optional>

#include "support/numbers.h"

namespace firesteel {
namespace {

constexpr int kMostResident = 3;
constexpr int kMostStages = 8;

// The constants below are microseconds, fitted to a sweep of shapes and tilings.

/// The longest of what the tensor cores, shared memory and the copy engine take.
double step_time(const Tiling& tiling, int64_t channels) {
  const int lines_moved =
      tiling.rows / kTileSide * (kTileSide + tiling.columns) + tiling.rows + tiling.columns;
  // A pixel that starts within a line of the cache takes longer.
  const double pixel = channels == 0 ? 0 : channels % 64 == 0 ? 2.2e-3 : channels % 32 == 0 ? 3.3e-3 : 6e-3;
  return std::max({1.67e-5 * tiling.rows * tiling.columns, 5.1e-4 * lines_moved,
                   pixel * tiling.rows + 5e-4 * tiling.columns});
}

double time_of(const Tiling& tiling, const ProductSizes& sizes, int64_t turns) {
  const auto steps = static_cast<double>(sizes.steps);
  const auto tiles = static_cast<double>(turns);
  const auto rounds = static_cast<double>(ceil_div(turns, tiling.resident));
  const double wait = 0.06 + 0.65 / std::max(tiling.stages - 1, 1);
  const double products = steps * std::max(tiles * step_time(tiling, sizes.channels), rounds * wait);
  const double epilogue = 1.6e-4 * tiling.rows * tiling.columns;
  if (tiling.is_persistent) {
    // The few warps that finish tiles wait for memory once in each strip.
    const double finishing = products / tiles + (tiles - 1) * 1.3 * tiling.strips();
    return 1.5 + std::max(products + 0.35 * tiles * epilogue, finishing) + epilogue;
  }
  // Blocks on one multiprocessor mostly keep in step, so little of an epilogue is hidden.
  return 0.8 + 0.45 * rounds + products +
         epilogue * (tiling.resident == 1 ? tiles : std::max(1.0, 0.7 * tiles));
}

/// With as many stages as there is room and use for, if that is enough.
std::optional<Tiling> with_stages(Tiling tiling, int64_t steps) {
  constexpr int kOtherRegisters = 32;
  const int room = tile_bytes_for(tiling.resident) - (tiling.is_persistent ? tiling.result_bytes() : 0);
  const int useful =
      static_cast<int>(std::min<int64_t>(tiling.is_persistent ? kMostStages : steps, kMostStages));
  tiling.stages = std::min(room / tiling.stage_bytes(), useful);
  const bool fits = tiling.stages >= std::min(useful, 2) &&
                    tiling.result_bytes() <= tile_bytes_for(tiling.resident) &&
                    tiling.columns / 2 + kOtherRegisters <= registers_for(tiling.warps() * tiling.resident);
  return fits ? std::optional(tiling) : std::nullopt;
}

}  // namespace

int tile_bytes_for(int resident) { return (228 / resident - 2) << 10; }

int registers_for(int warps) { return std::min(64 / static_cast<int>(ceil_div(warps, 4)) * 8, 248); }

Tiling choose_tiling(const ProductSizes& sizes, int processors) {
  constexpr std::array<std::array<int, 2>, 9> kShapes{
      {{64, 64}, {64, 96}, {64, 128}, {64, 192}, {128, 64}, {128, 96}, {128, 128}, {128, 192}, {128, 256}}};
  Tiling best{.microseconds = std::numeric_limits<double>::infinity()};
  for (const auto [rows, columns] : kShapes) {
    if (!sizes.has_right_along_sum && columns % kTileSide != 0) continue;
    int64_t tiles = 0;
    for (const int64_t each : sizes.columns)
      tiles += sizes.batch * ceil_div(sizes.rows, rows) * ceil_div(each, columns);
    const int64_t turns = ceil_div(tiles, processors);
    // Zero stands for one persistent block.
    for (int resident = 0; resident <= std::min<int64_t>(kMostResident, turns); ++resident) {
      std::optional<Tiling> tiling = with_stages({.rows = rows,
                                                  .columns = columns,
                                                  .resident = std::max(resident, 1),
                                                  .is_persistent = resident == 0},
                                                 sizes.steps);
      if (!tiling) continue;
      tiling->microseconds = time_of(*tiling, sizes, turns);
      if (tiling->microseconds < best.microseconds) best = *tiling;
    }
  }
  return best;
}

}  // namespace firesteel

#include "ir/tiling.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <limits>

#include "support/numbers.h"

namespace firesteel {
namespace {

double knob(const char* name, double otherwise) {
  const char* text = std::getenv(name);
  return text ? std::atof(text) : otherwise;
}

constexpr int kMostResident = 3;
constexpr int kMostStages = 8;

/// The constants are microseconds, fitted to a sweep of shapes and tilings.
double time_of(const Tiling& tiling, int64_t steps, int64_t turns) {
  const double area = tiling.rows * tiling.columns / 1e4;
  const double step = std::max(0.19 * area, 0.096 * (tiling.rows + tiling.columns) / 100);
  const double wait = 0.05 + 0.34 / std::max(tiling.stages - 1, 1);
  const auto rounds = static_cast<double>(ceil_div(turns, tiling.resident));
  const auto tiles = static_cast<double>(turns);
  // One block's epilogue runs beside the products of another.
  const double epilogues = tiling.resident == 1 ? tiles : std::max(1.0, tiles / 2);
  return 0.7 + 0.3 * rounds + static_cast<double>(steps) * std::max(tiles * step, rounds * wait) +
         1.85 * area * epilogues;
}

bool fits(const Tiling& tiling, int64_t steps) {
  constexpr int kOtherRegisters = 32;
  constexpr int kResultBytes = 5;  // a float, and the padding between rows
  const int warps = tiling.rows / 16 + 2;
  return tiling.stages >= std::min<int64_t>(steps, 2) &&
         tiling.rows * tiling.columns * kResultBytes <= tile_bytes_for(tiling.resident) &&
         tiling.columns / 2 + kOtherRegisters <= registers_for(warps * tiling.resident);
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
    for (int resident = 1; resident <= kMostResident; ++resident) {
      const int room = tile_bytes_for(resident) / ((rows + columns) * kTileSide * 2);
      Tiling tiling{rows, columns, static_cast<int>(std::min<int64_t>({room, sizes.steps, kMostStages})),
                    resident};
      if (!fits(tiling, sizes.steps)) continue;
      tiling.microseconds = time_of(tiling, sizes.steps, turns);
      if (resident > turns)
        tiling.microseconds += knob("FS_ROOM", 0.01) * static_cast<double>(resident > 2 ? 100 : 1);
      if (knob("FS_TILE", 0) == rows * 10000 + columns * 10 + resident) return tiling;
      if (tiling.microseconds < best.microseconds) best = tiling;
    }
  }
  return best;
}

}  // namespace firesteel

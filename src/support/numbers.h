#pragma once

#include <cstddef>
#include <cstdint>

namespace firesteel {

/// For positive operands.
constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

constexpr size_t hash_combine(size_t seed, size_t value) {
  return (seed ^ value ^ (seed >> 29)) * 0x9E3779B97F4A7C15ULL + 1;
}

}  // namespace firesteel

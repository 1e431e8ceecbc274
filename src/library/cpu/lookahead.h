// Memory that is fetched into cache a little at a time, while a product keeps the multipliers busy.
#pragma once

#include <cstdint>

#include "ir/dtype.h"

namespace firesteel::cpu {

/// Each row is contiguous. Products take float32, bfloat16, float16 and int8 elements.
struct Rows {
  const void* data;
  DType dtype;
  int64_t stride;
  int64_t count;
  int64_t length;
};

struct Lookahead {
  /// What is left of some rows, in cache lines.
  struct Stretch {
    const char* row;
    int64_t row_stride;
    int64_t row_lines;
    int64_t rows;
    bool is_written;
  };
  static constexpr int kMostStretches = 12;

  Stretch stretches[kMostStretches];
  int count = 0;
  int current = 0;
  int64_t line = 0;  // within the current row
  int64_t lines_per_pause = 0;

  Lookahead() {}  // NOLINT(modernize-use-equals-default): leaves the stretches unset
  /// They are fetched in this order. What does not fit is dropped.
  void add(const Rows& rows, bool is_written = false);
  void spread_over(int64_t pauses);
};

}  // namespace firesteel::cpu

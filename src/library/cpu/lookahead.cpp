#include "library/cpu/lookahead.h"

#include <algorithm>

#include "support/scratch.h"

namespace firesteel::cpu {

void Lookahead::add(const Rows& rows, bool is_written) {
  if (rows.count <= 0 || rows.length <= 0 || count == kMostStretches) return;
  const int64_t bytes = byte_size(rows.dtype);
  const bool is_dense = rows.stride == rows.length;
  const auto skew = static_cast<int64_t>(reinterpret_cast<uintptr_t>(rows.data) % kCacheLine);
  stretches[count++] = {static_cast<const char*>(rows.data), rows.stride * bytes,
                        ceil_div(skew + rows.length * bytes * (is_dense ? rows.count : 1), kCacheLine),
                        is_dense ? 1 : rows.count, is_written};
}

void Lookahead::spread_over(int64_t pauses) {
  // Past this rate the prefetches would only queue up and stall the product.
  constexpr int64_t kMostLines = 24;
  int64_t lines = 0;
  for (int k = 0; k < count; ++k) lines += stretches[k].rows * stretches[k].row_lines;
  lines_per_pause = std::min(ceil_div(lines, std::max<int64_t>(pauses, 1)), kMostLines);
}

}  // namespace firesteel::cpu

// What the kernels in this folder share. microkernels.cpp compiles them for each instruction set.
#pragma once

#include "library/cpu/kernels/simd.h"
#include "library/cpu/microkernels.h"

namespace firesteel::cpu {
namespace {  // NOLINT(misc-anonymous-namespace-in-header)

constexpr int kPanelVectors = kRegisters / 8;
constexpr int kLine = 64;
constexpr int kIntoL2 = 2;

/// Calls `body` with `count`, from 1 to kMost, as a constant.
template <int kMost, class Body>
inline void with_constant(int64_t count, const Body& body) {
  unrolled<kMost>([&](auto index) {
    if (count == index + 1) body(std::integral_constant<int, index + 1>());
  });
}

template <class Body>
inline void with_elements(const Rows& rows, const Body& body) {
  if (rows.dtype == DType::F32) return body(static_cast<const float*>(rows.data));
  if (rows.dtype == DType::I8) return body(static_cast<const int8_t*>(rows.data));
  if (rows.dtype == DType::BF16) return body(static_cast<const Bfloat16*>(rows.data));
  body(static_cast<const Float16*>(rows.data));
}

inline void advance(Lookahead& ahead) {
  for (int64_t left = ahead.lines_per_pause; left > 0 && ahead.current < ahead.count;) {
    Lookahead::Stretch& stretch = ahead.stretches[ahead.current];
    const int64_t end = least(stretch.row_lines, ahead.line + left);
    const char* const last = stretch.row + end * kLine;
    if (const char* line = stretch.row + ahead.line * kLine; stretch.is_written) {
      for (; line != last; line += kLine) __builtin_prefetch(line, 1);
    } else {
      for (; line != last; line += kLine) __builtin_prefetch(line, 0, kIntoL2);
    }
    left -= end - std::exchange(ahead.line, end);
    if (end < stretch.row_lines) return;
    ahead.line = 0;
    stretch.row += stretch.row_stride;
    if (--stretch.rows == 0) ++ahead.current;
  }
}

}  // namespace
}  // namespace firesteel::cpu

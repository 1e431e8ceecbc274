// Copies that convert or transpose.
#pragma once

#include "library/cpu/kernels/operands.h"

namespace firesteel::cpu {
namespace {  // NOLINT(misc-anonymous-namespace-in-header)

inline void copy(const Rows& source, float* target, int64_t target_stride) {
  with_elements(source, [&, length = source.length](const auto* row) {
    for (int64_t left = source.count; left > 0; --left, row += source.stride, target += target_stride) {
      int64_t k = 0;
      for (; k + kLanes <= length; k += kLanes) store(target + k, load(row + k));
      if (k < length) store(target + k, load_first(row + k, length - k));
    }
  });
}

template <class Source, class Target>
[[gnu::flatten]] inline void transpose_elements(const Source* source, int64_t stride, int64_t count,
                                                int64_t length, Target* target, int64_t target_stride) {
  for (int64_t first_row = 0; first_row < count; first_row += kLanes) {
    for (int64_t first = 0; first < length; first += kLanes) {
      const Source* from = source + first_row * stride + first;
      Target* to = target + first * target_stride + first_row;
      const int64_t rows = least(count - first_row, kLanes);
      const int64_t columns = least(length - first, kLanes);
      Floats block[kLanes];
      if (rows == kLanes && columns == kLanes) {
        unrolled<kLanes>([&](auto row) { block[row] = load(from + row * stride); });
      } else {
        unrolled<kLanes>(
            [&](auto row) { block[row] = row < rows ? load_first(from + row * stride, columns) : Floats{}; });
      }
      transpose(block);
      unrolled<kLanes>([&](auto column) {
        if (column < columns) store(to + column * target_stride, block[column]);
      });
    }
  }
}

inline void transpose_rows(const Rows& source, float* target, int64_t target_stride) {
  with_elements(source, [&](const auto* data) {
    transpose_elements(data, source.stride, source.count, source.length, target, target_stride);
  });
}

inline void transpose_bits(const void* source, int64_t stride, int64_t count, int64_t length, int64_t bytes,
                           void* target, int64_t target_stride) {
  const auto as = [&]<class T>(T) {
    if (bytes == sizeof(T))
      transpose_elements(static_cast<const T*>(source), stride, count, length, static_cast<T*>(target),
                         target_stride);
  };
  as(uint8_t{});
  as(uint16_t{});
  as(float{});
}

inline void interleave(const Rows& source, float* target, int64_t target_stride) {
  const auto* even = static_cast<const Bfloat16*>(source.data);
  for (int64_t row = 0; row < source.count; row += 2, even += 2 * source.stride, target += target_stride) {
    for (int64_t k = 0; k < source.length; k += kLanes) {
      const int64_t count = least(source.length - k, kLanes);
      write(target + k, reinterpret_cast<Words>(load_first(even + k, count)) >> 16 |
                            reinterpret_cast<Words>(load_first(even + source.stride + k, count)));
    }
  }
}

}  // namespace
}  // namespace firesteel::cpu

// The transforms of Winograd's F(2x2, 3x3).
#pragma once

#include "library/cpu/kernels/operands.h"

namespace firesteel::cpu {
namespace {  // NOLINT(misc-anonymous-namespace-in-header)

/// Applies `line`, which takes kFrom vectors to kTo, down the columns of a square and then along its rows.
template <int kFrom, int kTo, class Fetch, class Line, class Take>
inline void transform_square(const Fetch& fetch, const Line& line, Take take) {
  Floats half[kFrom][kTo];
  unrolled<kFrom>([&](auto column) { line([&](int row) { return fetch(row, column); }, half[column]); });
  unrolled<kTo>([&](auto row) {
    Floats whole[kTo];
    line([&](int column) { return half[column][row]; }, whole);
    take(row, whole);
  });
}

inline auto into_planes(float* planes, int64_t stride) {
  return [=](int, const Floats(&whole)[4]) mutable {
    unrolled<4>([&](auto column) { store(std::exchange(planes, planes + stride), whole[column]); });
  };
}

/// Puts filter k into lane k of each tap.
inline void load_filters(const float* filters, int64_t count, Floats (&taps)[9]) {
  unrolled<8 / kLanes + 1>([&](auto part) {
    constexpr int kFirst = part * kLanes;
    constexpr int kCount = least(9 - kFirst, kLanes);
    Floats block[kLanes];
    unrolled<kLanes>(
        [&](auto k) { block[k] = k < count ? load_first(filters + 9 * k + kFirst, kCount) : Floats{}; });
    transpose(block);
    unrolled<kCount>([&](auto tap) { taps[kFirst + tap] = block[tap]; });
  });
}

[[gnu::flatten]] inline void transform_filters(const float* filters, int64_t count, float* planes,
                                               int64_t stride) {
  const auto line = [](const auto& g, Floats(&out)[4]) {
    out[0] = g(0);
    out[1] = (g(0) + g(2) + g(1)) * 0.5F;
    out[2] = (g(0) + g(2) - g(1)) * 0.5F;
    out[3] = g(2);
  };
  const auto some = [&](int64_t first, int64_t lanes) {
    Floats taps[9];
    load_filters(filters + 9 * first, lanes, taps);
    transform_square<3, 4>([&](int row, int column) { return taps[3 * row + column]; }, line,
                           into_planes(planes + first, stride));
  };
  int64_t first = 0;
  for (; first + kLanes <= count; first += kLanes) some(first, kLanes);
  if (first < count) some(first, count - first);
}

[[gnu::flatten]] inline void transform_windows(const Squares squares, const float* image,
                                               int64_t channel_stride, int64_t row_stride) {
  const auto line = [](const auto& d, Floats(&out)[4]) {
    out[0] = d(0) - d(2);
    out[1] = d(1) + d(2);
    out[2] = d(2) - d(1);
    out[3] = d(1) - d(3);
  };
  for (int64_t channel = 0; channel < squares.channels; ++channel, image += channel_stride) {
    const SquareRun* run = squares.runs;
    for (int64_t lane = 0; lane < squares.width; lane += kLanes) {
      Floats halves[2][4][2] = {};
      unrolled<2>([&](auto half) {
        do {
          const uint32_t columns[2] = {run->columns[0], run->columns[1]};
          unrolled<4>([&](auto row) {
            if ((run->rows >> row & 1) == 0) return;
            const float* source = image + run->source + row * row_stride;
            if constexpr (row >= 2) __builtin_prefetch(source + 2 * channel_stride);
            unrolled<2>([&](auto pair) {
              halves[half][row][pair] = load_lanes(halves[half][row][pair], source + 2 * pair, columns[pair]);
            });
          });
        } while (!run++->ends_half);
      });
      const auto element = [&](int row, int column) {
        return (column % 2 == 0 ? evens : odds)(halves[0][row][column / 2], halves[1][row][column / 2]);
      };
      transform_square<4, 4>(
          element, line, into_planes(squares.planes + channel * squares.width + lane, squares.plane_stride));
    }
  }
}

[[gnu::flatten]] inline bool transform_results(const Squares squares, float* results, int64_t channel_stride,
                                               int64_t row_stride) {
  const auto line = [](const auto& m, Floats(&out)[2]) {
    out[0] = m(0) + m(1) + m(2);
    out[1] = m(1) - m(2) - m(3);
  };
  Floats zeros{};  // until a result is not finite
  const float* sums = squares.planes;
  for (int64_t channel = 0; channel < squares.channels; ++channel, results += channel_stride) {
    const SquareRun* run = squares.runs;
    for (const float* end = sums + squares.width; sums != end; sums += kLanes) {
      Floats halves[2][2];
      transform_square<4, 2>(
          [&](int row, int column) { return load(sums + (4 * row + column) * squares.plane_stride); }, line,
          [&](int row, const Floats(&pair)[2]) {
            zeros += (pair[0] + pair[1]) * 0.0F;
            halves[0][row] = interleaved<0>(pair[0], pair[1]);
            halves[1][row] = interleaved<1>(pair[0], pair[1]);
          });
      unrolled<2>([&](auto half) {
        do {
          float* target = results + run->target;
          const uint32_t lanes = run->results;
          unrolled<2>([&](auto row) { store_lanes(target + row * row_stride, halves[half][row], lanes); });
        } while (!run++->ends_half);
      });
    }
  }
  return sum_lanes(zeros) == 0;
}

}  // namespace
}  // namespace firesteel::cpu

// Products of a panel, and of a few rows.
#pragma once

#include "library/cpu/kernels/operands.h"

namespace firesteel::cpu {
namespace {  // NOLINT(misc-anonymous-namespace-in-header)

template <int kRows, int kVectors, bool kPairs>
[[gnu::flatten, gnu::noinline]] void multiply_tile(const PanelProduct& product, int64_t first_row) {
  const float* a = product.a + first_row * product.a_row_stride;
  const float* b = product.b;
  float* c = product.c + first_row * product.c_stride;
  const int64_t row_stride = product.a_row_stride;
  const int64_t depth_stride = product.a_depth_stride;
  const int64_t c_stride = product.c_stride;
  Floats sums[kRows][kVectors];
  const auto each_sum = [&](const auto& visit) {
    unrolled<kRows>([&](auto row) {
      unrolled<kVectors>(
          [&](auto vector) { visit(sums[row][vector], c + row * c_stride + vector * kLanes); });
    });
  };
  const auto step = [&] {
    Floats columns[kVectors];
    unrolled<kVectors>([&](auto vector) { columns[vector] = load(b + vector * kLanes); });
    unrolled<kRows>([&](auto row) {
      const Floats factor = splat(a[row * row_stride]);
      unrolled<kVectors>([&](auto vector) {
        sums[row][vector] = multiply_add<kPairs>(factor, columns[vector], sums[row][vector]);
      });
    });
    a += depth_stride;
    b += kVectors * kLanes;
  };
  each_sum([](Floats& sum, const float*) { sum = Floats{}; });
  for (int64_t left = product.depth; left > 0; left -= kPauseDepth) {
    if (product.ahead != nullptr) advance(*product.ahead);
    for (int64_t steps = least(left, kPauseDepth); steps > 0; --steps) step();
  }
  if (product.accumulate) each_sum([](Floats& sum, const float* place) { sum += load(place); });
  each_sum([](Floats& sum, float* place) { store(place, sum); });
}

template <bool kPairs>
inline void multiply_panel(const PanelProduct& product) {
  with_constant<kPanelVectors>(product.vectors, [&](auto vectors) {
    int64_t row = 0;
    // A single vector needs twice the rows to hide the latency of a multiply-add.
    if constexpr (vectors == 1) {
      for (; row + 2 * kTileRows <= product.rows; row += 2 * kTileRows)
        multiply_tile<2 * kTileRows, 1, kPairs>(product, row);
    }
    for (; row + kTileRows <= product.rows; row += kTileRows)
      multiply_tile<kTileRows, vectors, kPairs>(product, row);
    with_constant<kTileRows - 1>(product.rows - row,
                                 [&](auto rows) { multiply_tile<rows, vectors, kPairs>(product, row); });
  });
}

inline void multiply(const PanelProduct& product) {
  if constexpr (kLanes == 16) {
    if (product.is_pairs) return multiply_panel<true>(product);
  }
  multiply_panel<false>(product);
}

template <int kThin, int kStreams, class T>
[[gnu::flatten]] inline void dot_tile(const Rows& x, const T* w, int64_t w_stride, float* c,
                                      int64_t c_stride) {
  const auto* left = static_cast<const float*>(x.data);
  Floats sums[kThin][kStreams] = {};
  const auto step = [&](int64_t k, const auto& fetch) {
    unrolled<kStreams>([&](auto n) {
      __builtin_prefetch(w + (n + kStreams) * w_stride + k, 0, kIntoL2);
      const Floats weights = fetch(w + n * w_stride + k);
      unrolled<kThin>([&](auto m) { sums[m][n] += weights * fetch(left + m * x.stride + k); });
    });
  };
  int64_t k = 0;
  for (; k + kLanes <= x.length; k += kLanes) step(k, [](const auto* source) { return load(source); });
  if (k < x.length) step(k, [&](const auto* source) { return load_first(source, x.length - k); });
  unrolled<kThin>(
      [&](auto m) { unrolled<kStreams>([&](auto n) { c[m * c_stride + n] = sum_lanes(sums[m][n]); }); });
}

inline void dot_rows(const Rows& x, const Rows& w, float* c, int64_t c_stride) {
  with_elements(w, [&](const auto* weights) {
    with_constant<kThinRows>(x.count, [&](auto thin) {
      constexpr int kStreams = kRegisters == 16 && thin > 2 ? 2 : 4;
      int64_t n = 0;
      for (; n + kStreams <= w.count; n += kStreams)
        dot_tile<thin, kStreams>(x, weights + n * w.stride, w.stride, c + n, c_stride);
      for (; n < w.count; ++n) dot_tile<thin, 1>(x, weights + n * w.stride, w.stride, c + n, c_stride);
    });
  });
}

template <int kThin, int kStreams, class T>
[[gnu::flatten]] inline void mix_tile(const float* x, int64_t x_stride, const T* w, const Rows& shape,
                                      float* c, int64_t c_stride) {
  const auto step = [&](int64_t n, const auto& fetch) {
    Floats sums[kThin];
    unrolled<kThin>([&](auto m) { sums[m] = load(c + m * c_stride + n); });
    unrolled<kStreams>([&](auto k) {
      __builtin_prefetch(w + (k + kStreams) * shape.stride + n, 0, kIntoL2);
      const Floats weights = fetch(w + k * shape.stride + n);
      unrolled<kThin>([&](auto m) { sums[m] += weights * x[m * x_stride + k]; });
    });
    unrolled<kThin>([&](auto m) { store(c + m * c_stride + n, sums[m]); });
  };
  int64_t n = 0;
  for (; n + kLanes <= shape.length; n += kLanes) step(n, [](const T* source) { return load(source); });
  if (n < shape.length) step(n, [&](const T* source) { return load_first(source, shape.length - n); });
}

inline void mix_rows(const Rows& x, const Rows& w, float* c, int64_t c_stride) {
  const auto* left = static_cast<const float*>(x.data);
  for (int64_t m = 0; m < x.count; ++m) {
    for (int64_t n = 0; n < w.length; n += kLanes) store(c + m * c_stride + n, Floats{});
  }
  with_elements(w, [&](const auto* weights) {
    with_constant<kThinRows>(x.count, [&](auto thin) {
      constexpr int kStreams = 8;
      int64_t k = 0;
      for (; k + kStreams <= w.count; k += kStreams)
        mix_tile<thin, kStreams>(left + k, x.stride, weights + k * w.stride, w, c, c_stride);
      for (; k < w.count; ++k) mix_tile<thin, 1>(left + k, x.stride, weights + k * w.stride, w, c, c_stride);
    });
  });
}

}  // namespace
}  // namespace firesteel::cpu

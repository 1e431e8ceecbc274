// Loads the windows of a convolution from where the image lies.
#pragma once

#include "library/cpu/kernels/operands.h"

namespace firesteel::cpu {
namespace {  // NOLINT(misc-anonymous-namespace-in-header)

/// Calls `body` with a function that loads the lanes which a mask from `lane_mask` names, and gives zeros in
/// the others.
template <class Body>
inline void with_lane_loader(int64_t lane_stride, const Body& body) {
  if (lane_stride == 1)
    return body([](const float* source, uint32_t lanes) { return load_lanes(Floats{}, source, lanes); });
  if (lane_stride == 2) {
    return body([](const float* source, uint32_t lanes) {
      return evens(load_lanes(Floats{}, source, lanes),
                   load_lanes(Floats{}, source + kLanes, lanes >> kLanes));
    });
  }
  body([lane_stride](const float* source, uint32_t lanes) {
    float gathered[kLanes];
    for (uint32_t rest = lanes; rest != 0; rest &= rest - 1)
      gathered[__builtin_ctz(rest)] = source[__builtin_ctz(rest) * lane_stride];
    return load_lanes(Floats{}, gathered, lanes);
  });
}

/// The channels share the decoding of each run.
template <int kChannels, class Load>
inline void pack_channels(const Windows& windows, int64_t first, const Load& load_run, float* panel) {
  const int64_t stride = windows.channel_stride;
  const int64_t panel_stride = windows.vectors * kLanes;
  const float* image = windows.image + first * stride;
  const WindowRun* run = windows.runs;
  for (float *target = panel + first * panel_stride, *end = target + panel_stride; target != end;
       target += kLanes) {
    Words vectors[kChannels] = {};
    do {
      unrolled<kChannels>([&](auto k) {
        vectors[k] |= reinterpret_cast<Words>(load_run(image + k * stride + run->source, run->lanes));
      });
    } while (!run++->ends_vector);
    unrolled<kChannels>([&](auto k) { write(target + k * panel_stride, vectors[k]); });
  }
}

[[gnu::flatten]] inline void pack_windows(const Windows& windows, float* panel) {
  constexpr int kTogether = 4;
  with_lane_loader(windows.lane_stride, [&](const auto& load_run) {
    int64_t first = 0;
    for (; first + kTogether <= windows.channels; first += kTogether)
      pack_channels<kTogether>(windows, first, load_run, panel);
    with_constant<kTogether - 1>(windows.channels - first,
                                 [&](auto rest) { pack_channels<rest>(windows, first, load_run, panel); });
  });
}

/// A vector from each of kRows rows. Each row of the image is loaded once for all taps that meet it.
template <int kRows, int kTaps, int kStep, class Load>
inline void weigh_rows(const WeighedWindows& windows, const float* image, const float* weights,
                       int64_t first_row, const TapColumn* columns, const Load& load_row,
                       Floats (&sums)[kRows]) {
  const int64_t step = kTaps == 1 ? windows.row_step : 1;
  const int64_t stride = windows.row_stride * step;
  for (const TapColumn* column = columns; column != columns + windows.columns_per_vector; ++column) {
    Floats factors[kTaps];
    unrolled<kTaps>(
        [&](auto tap) { factors[tap] = splat(weights[column->weight + tap * windows.tap_stride]); });
    const int64_t top = first_row * windows.row_step + column->row;
    const float* source = image + column->source + top * windows.row_stride;
    const uint32_t lanes = column->lanes;
    unrolled<(kRows - 1) * kStep + kTaps>([&](auto row) {
      const float* place = std::exchange(source, source + stride);
      if (static_cast<uint64_t>(top + row * step) >= static_cast<uint64_t>(windows.height)) return;
      const Floats loaded = load_row(place, lanes);
      unrolled<kTaps>([&](auto tap) {
        constexpr int kDown = decltype(row)::value - decltype(tap)::value;
        if constexpr (kDown >= 0 && kDown % kStep == 0 && kDown / kStep < kRows)
          sums[kDown / kStep] += factors[tap] * loaded;
      });
    });
  }
}

template <int kRows, int kTaps, int kStep, class Load>
[[gnu::flatten, gnu::noinline]] void weigh_channels(const WeighedWindows windows, const Load load_row) {
  for (int64_t channel = 0; channel < windows.channels; ++channel) {
    const float* image = windows.image + channel * windows.channel_stride;
    const float* weights = windows.weights + channel * windows.weight_stride;
    float* result = windows.result + channel * windows.result_stride;
    for (int64_t row = 0; row < windows.rows; row += kRows, result += kRows * windows.width) {
      // From the right, so that the unused lanes of a row's last vector are overwritten.
      for (int64_t vector = (windows.width - 1) / kLanes; vector >= 0; --vector) {
        advance(*windows.ahead);
        Floats sums[kRows] = {};
        weigh_rows<kRows, kTaps, kStep>(windows, image, weights, windows.first_row + row,
                                        windows.columns + vector * windows.columns_per_vector, load_row,
                                        sums);
        unrolled<kRows>([&](auto k) { store(result + k * windows.width + vector * kLanes, sums[k]); });
      }
    }
  }
}

inline void weigh_windows(const WeighedWindows& windows) {
  with_lane_loader(windows.lane_stride, [&](const auto& load_row) {
    if (windows.rows_together == 1) return weigh_channels<1, 1, 1>(windows, load_row);
    with_constant<kMostColumnTaps / 2 + 1>(windows.column_taps / 2 + 1, [&](auto half) {
      constexpr int kTaps = 2 * half - 1;
      if constexpr (kTaps > 1) {
        if (windows.row_step == 2) return weigh_channels<kDepthwiseRows, kTaps, 2>(windows, load_row);
      }
      weigh_channels<kDepthwiseRows, kTaps, 1>(windows, load_row);
    });
  });
}

}  // namespace
}  // namespace firesteel::cpu

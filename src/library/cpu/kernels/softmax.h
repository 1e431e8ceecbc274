// The streaming softmax of attention.
#pragma once

#include "library/cpu/kernels/operands.h"

namespace firesteel::cpu {
namespace {  // NOLINT(misc-anonymous-namespace-in-header)

template <int kVectors>
[[gnu::flatten]] inline void softmax_panel(const SoftmaxStep step) {
  constexpr int64_t kWidth = int64_t{kVectors} * kLanes;
  const Floats minus_infinity = splat(-__builtin_inff());
  Floats highest[kVectors];
  unrolled<kVectors>([&](auto v) { highest[v] = load(step.highest + v * kLanes); });
  for (int64_t key = 0; key < step.keys; ++key) {
    unrolled<kVectors>([&](auto v) {
      const int64_t at = key * kWidth + v * kLanes;
      Floats score = load(step.scores + at) * step.scale;
      if (step.bias != nullptr) score += load(step.bias + at);
      const int64_t hidden = step.first_visible + key - v * kLanes;
      if (hidden > 0)
        score = lane_numbers() < static_cast<int32_t>(least(hidden, kLanes)) ? minus_infinity : score;
      store(step.scores + at, score);
      highest[v] = score > highest[v] ? score : highest[v];
    });
  }
  Floats shift[kVectors];
  Floats decay[kVectors];
  Floats total[kVectors];
  unrolled<kVectors>([&](auto v) {
    shift[v] = highest[v] == minus_infinity ? Floats{} : highest[v];
    decay[v] = exp_of_non_positive(load(step.highest + v * kLanes) - shift[v]);
    total[v] = load(step.total + v * kLanes) * decay[v];
    store(step.highest + v * kLanes, highest[v]);
  });
  for (float* scores = step.scores; scores != step.scores + step.keys * kWidth; scores += kWidth) {
    unrolled<kVectors>([&](auto v) {
      const Floats weight = exp_of_non_positive(load(scores + v * kLanes) - shift[v]);
      store(scores + v * kLanes, weight);
      total[v] += weight;
    });
  }
  unrolled<kVectors>([&](auto v) { store(step.total + v * kLanes, total[v]); });
  for (float* result = step.result; result != step.result + step.features * kWidth; result += kWidth) {
    unrolled<kVectors>([&](auto v) { store(result + v * kLanes, load(result + v * kLanes) * decay[v]); });
  }
}

inline void softmax_step(const SoftmaxStep& step) {
  with_constant<kPanelVectors>(step.vectors, [&](auto vectors) { softmax_panel<vectors>(step); });
}

inline void normalize(float* result, int64_t features, int64_t vectors, const float* total) {
  for (int64_t first = 0; first < vectors * kLanes; first += kLanes) {
    const Floats sum = load(total + first);
    const Floats factor = sum == 0 ? Floats{} : 1 / sum;
    for (int64_t feature = 0; feature < features; ++feature) {
      float* place = result + feature * vectors * kLanes + first;
      store(place, load(place) * factor);
    }
  }
}

}  // namespace
}  // namespace firesteel::cpu

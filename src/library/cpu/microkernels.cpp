#include "library/cpu/microkernels.h"

#include "library/cpu/simd.h"

#ifndef FIRESTEEL_MICROKERNELS
#define FIRESTEEL_MICROKERNELS kBaselineMicrokernels
#endif

namespace firesteel::cpu {
namespace {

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

inline void advance(Prefetch& ahead) {
  for (int64_t line = 0; line < ahead.lines_per_pause && ahead.rows_left > 0; ++line) {
    __builtin_prefetch(ahead.row + ahead.position, 0, kIntoL2);
    ahead.position += kLine;
    if (ahead.position >= ahead.row_bytes) {
      ahead.position = 0;
      ahead.row += ahead.row_stride;
      --ahead.rows_left;
    }
  }
}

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
    if (product.prefetch != nullptr) advance(*product.prefetch);
    for (int64_t steps = least(left, kPauseDepth); steps > 0; --steps) step();
  }
  if (product.accumulate) each_sum([](Floats& sum, const float* place) { sum += load(place); });
  each_sum([](Floats& sum, float* place) { store(place, sum); });
}

template <bool kPairs>
void multiply_panel(const PanelProduct& product) {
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

void multiply(const PanelProduct& product) {
  if constexpr (kLanes == 16) {
    if (product.is_pairs) return multiply_panel<true>(product);
  }
  multiply_panel<false>(product);
}

template <int kThin, int kStreams, class T>
[[gnu::flatten]] void dot_tile(const Rows& x, const T* w, int64_t w_stride, float* c, int64_t c_stride) {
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

void dot_rows(const Rows& x, const Rows& w, float* c, int64_t c_stride) {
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
[[gnu::flatten]] void mix_tile(const float* x, int64_t x_stride, const T* w, const Rows& shape, float* c,
                               int64_t c_stride) {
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

void mix_rows(const Rows& x, const Rows& w, float* c, int64_t c_stride) {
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

void copy(const Rows& source, float* target, int64_t target_stride) {
  with_elements(source, [&, length = source.length](const auto* row) {
    for (int64_t left = source.count; left > 0; --left, row += source.stride, target += target_stride) {
      int64_t k = 0;
      for (; k + kLanes <= length; k += kLanes) store(target + k, load(row + k));
      if (k < length) store(target + k, load_first(row + k, length - k));
    }
  });
}

template <class Source, class Target>
[[gnu::flatten]] void transpose_elements(const Source* source, int64_t stride, int64_t count, int64_t length,
                                         Target* target, int64_t target_stride) {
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

void transpose_rows(const Rows& source, float* target, int64_t target_stride) {
  with_elements(source, [&](const auto* data) {
    transpose_elements(data, source.stride, source.count, source.length, target, target_stride);
  });
}

void transpose_bits(const void* source, int64_t stride, int64_t count, int64_t length, int64_t bytes,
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

/// Each bit of the low half of `bits`, moved to twice its position.
inline uint32_t spread_bits(uint32_t bits) {
  bits = (bits | bits << 8) & 0x00FF00FF;
  bits = (bits | bits << 4) & 0x0F0F0F0F;
  bits = (bits | bits << 2) & 0x33333333;
  return (bits | bits << 1) & 0x55555555;
}

/// Calls `body(first_channel, channels, fill)` for groups of channels, which share the decoding of
/// each run. `fill(into, source, lanes)` loads one run.
template <int kTogether, class Body>
inline void for_channel_groups(const Windows& windows, const Body& body) {
  const auto with_fill = [&](const auto& fill) {
    int64_t channel = 0;
    for (; channel + kTogether <= windows.channels; channel += kTogether)
      body(channel, std::integral_constant<int, kTogether>(), fill);
    with_constant<kTogether - 1>(windows.channels - channel, [&](auto rest) { body(channel, rest, fill); });
  };
  if (windows.lane_stride == 1)
    return with_fill(
        [](Floats into, const float* source, uint32_t lanes) { return load_lanes(into, source, lanes); });
  if (windows.lane_stride == 2) {
    return with_fill([](Floats into, const float* source, uint32_t lanes) {
      const uint32_t wide = spread_bits(lanes);
      const Floats even = shuffle<[](int lane) { return 2 * lane; }>(
          load_lanes(Floats{}, source, wide), load_lanes(Floats{}, source + kLanes, wide >> kLanes));
      return reinterpret_cast<Floats>(reinterpret_cast<Words>(into) | reinterpret_cast<Words>(even));
    });
  }
  with_fill([stride = windows.lane_stride](Floats into, const float* source, uint32_t lanes) {
    float gathered[kLanes];
    for (uint32_t rest = lanes; rest != 0; rest &= rest - 1)
      gathered[__builtin_ctz(rest)] = source[__builtin_ctz(rest) * stride];
    return load_lanes(into, gathered, lanes);
  });
}

/// Loads the next vector of each channel, and gives the run after it.
template <int kChannels, class Fill>
inline const WindowRun* load_window(const WindowRun* run, const float* image, int64_t channel_stride,
                                    const Fill& fill, Floats (&vectors)[kChannels]) {
  unrolled<kChannels>(
      [&](auto k) { vectors[k] = fill(Floats{}, image + k * channel_stride + run->source, run->lanes); });
  while (!run++->ends_vector) {
    unrolled<kChannels>(
        [&](auto k) { vectors[k] = fill(vectors[k], image + k * channel_stride + run->source, run->lanes); });
  }
  return run;
}

[[gnu::flatten]] void pack_windows(const Windows& windows, float* panel) {
  const WindowRun* const end = windows.runs + windows.run_count;
  int64_t panel_stride = 0;
  for (const WindowRun* run = windows.runs; run != end; ++run) panel_stride += run->ends_vector ? kLanes : 0;
  for_channel_groups<4>(windows,
                        [&, stride = windows.channel_stride](int64_t first, auto channels, const auto& fill) {
                          const float* image = windows.image + first * stride;
                          float* target = panel + first * panel_stride;
                          for (const WindowRun* run = windows.runs; run != end; target += kLanes) {
                            Floats vectors[channels];
                            run = load_window(run, image, stride, fill, vectors);
                            unrolled<channels>([&](auto k) { store(target + k * panel_stride, vectors[k]); });
                          }
                        });
}

template <int kVectors, class Fetch>
inline void weigh_some(const WeighedWindows& windows, int64_t first, const Fetch& fetch) {
  const float* sources[kVectors];
  Floats sums[kVectors] = {};
  unrolled<kVectors>([&](auto k) { sources[k] = windows.image + windows.sources[first + k]; });
  for (int64_t tap = 0; tap < windows.taps; ++tap) {
    const Floats weight = splat(windows.weights[tap]);
    const int64_t offset = windows.offsets[tap];
    unrolled<kVectors>([&](auto k) { sums[k] += weight * fetch(sources[k] + offset); });
  }
  unrolled<kVectors>([&](auto k) { store(windows.result + windows.targets[first + k], sums[k]); });
}

[[gnu::flatten]] void weigh_windows(const WeighedWindows& windows) {
  const auto with_fetch = [&](const auto& fetch) {
    constexpr int kTogether = 7;
    int64_t first = 0;
    for (; first + kTogether <= windows.vectors; first += kTogether)
      weigh_some<kTogether>(windows, first, fetch);
    with_constant<kTogether - 1>(windows.vectors - first,
                                 [&](auto rest) { weigh_some<rest>(windows, first, fetch); });
  };
  if (windows.lane_stride == 1) return with_fetch([](const float* source) { return load(source); });
  if (windows.lane_stride == 2) {
    return with_fetch([](const float* source) {
      return shuffle<[](int lane) { return 2 * lane; }>(load(source), load(source + kLanes));
    });
  }
  with_fetch([stride = windows.lane_stride](const float* source) {
    Floats gathered{};
    for (int lane = 0; lane < kLanes; ++lane) gathered[lane] = source[lane * stride];
    return gathered;
  });
}

/// Applies `line`, which takes kFrom vectors to kTo, down the columns of a square and then along its rows.
template <int kFrom, int kTo, class Line, class Take>
inline void transform_squares(const float* from, int64_t stride, int64_t length, const Line& line,
                              const Take& take) {
  for (int64_t at = 0; at < length; at += kLanes) {
    Floats half[kFrom][kTo];
    unrolled<kFrom>([&](auto column) {
      line([&](int row) { return load(from + (row * kFrom + column) * stride + at); }, half[column]);
    });
    unrolled<kTo>([&](auto row) {
      Floats whole[kTo];
      line([&](int column) { return half[column][row]; }, whole);
      take(at, row, whole);
    });
  }
}

inline auto into_planes(float* to, int64_t stride) {
  return [=](int64_t at, int row, const Floats(&whole)[4]) {
    unrolled<4>([&](auto column) { store(to + (row * 4 + column) * stride + at, whole[column]); });
  };
}

[[gnu::flatten]] void transform_filters(const float* from, int64_t from_stride, int64_t length, float* to,
                                        int64_t to_stride) {
  const auto line = [](const auto& g, Floats(&out)[4]) {
    out[0] = g(0);
    out[1] = (g(0) + g(2) + g(1)) * 0.5F;
    out[2] = (g(0) + g(2) - g(1)) * 0.5F;
    out[3] = g(2);
  };
  transform_squares<3, 4>(from, from_stride, length, line, into_planes(to, to_stride));
}

[[gnu::flatten]] void transform_windows(const float* from, int64_t from_stride, int64_t length, float* to,
                                        int64_t to_stride) {
  const auto line = [](const auto& d, Floats(&out)[4]) {
    out[0] = d(0) - d(2);
    out[1] = d(1) + d(2);
    out[2] = d(2) - d(1);
    out[3] = d(1) - d(3);
  };
  transform_squares<4, 4>(from, from_stride, length, line, into_planes(to, to_stride));
}

[[gnu::flatten]] void transform_results(const float* from, int64_t from_stride, int64_t length, float* to,
                                        int64_t to_stride) {
  const auto line = [](const auto& m, Floats(&out)[2]) {
    out[0] = m(0) + m(1) + m(2);
    out[1] = m(1) - m(2) - m(3);
  };
  transform_squares<4, 2>(from, from_stride, length, line, [&](int64_t at, int row, const Floats(&pair)[2]) {
    float* place = to + row * to_stride + 2 * at;
    store(place, interleaved<0>(pair[0], pair[1]));
    store(place + kLanes, interleaved<1>(pair[0], pair[1]));
  });
}

float largest_magnitude(const Rows& rows) {
  Ints most{};
  const auto add = [&](Floats vector) {
    const Ints bits = reinterpret_cast<Ints>(vector) & INT32_MAX;
    most = bits > most ? bits : most;
  };
  for (int64_t row = 0; row < rows.count; ++row) {
    const float* data = static_cast<const float*>(rows.data) + row * rows.stride;
    int64_t k = 0;
    for (; k + kLanes <= rows.length; k += kLanes) add(load(data + k));
    if (k < rows.length) add(load_first(data + k, rows.length - k));
  }
  int32_t largest = 0;
  for (int lane = 0; lane < kLanes; ++lane) largest = most[lane] > largest ? most[lane] : largest;
  return __builtin_bit_cast(float, largest);
}

void interleave(const Rows& source, float* target, int64_t target_stride) {
  const auto* even = static_cast<const Bfloat16*>(source.data);
  for (int64_t row = 0; row < source.count; row += 2, even += 2 * source.stride, target += target_stride) {
    for (int64_t k = 0; k < source.length; k += kLanes) {
      const int64_t count = least(source.length - k, kLanes);
      write(target + k, reinterpret_cast<Words>(load_first(even + k, count)) >> 16 |
                            reinterpret_cast<Words>(load_first(even + source.stride + k, count)));
    }
  }
}

template <int kVectors>
[[gnu::flatten]] void softmax_panel(const SoftmaxStep step) {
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

void softmax_step(const SoftmaxStep& step) {
  with_constant<kPanelVectors>(step.vectors, [&](auto vectors) { softmax_panel<vectors>(step); });
}

void normalize(float* result, int64_t features, int64_t vectors, const float* total) {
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

const Microkernels FIRESTEEL_MICROKERNELS{kLanes,
                                          kPanelVectors,
                                          multiply,
                                          dot_rows,
                                          mix_rows,
                                          copy,
                                          transpose_rows,
                                          transpose_bits,
                                          interleave,
                                          pack_windows,
                                          weigh_windows,
                                          {transform_filters, transform_windows, transform_results},
                                          largest_magnitude,
                                          softmax_step,
                                          normalize};

}  // namespace firesteel::cpu

// Vectors for the instruction set that the including file is compiled for. Everything has internal
// linkage: the linker must never pick an AVX-512 copy of a function for code that runs without it.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "library/cpu/approximations.h"

namespace firesteel::cpu {
namespace {  // NOLINT(misc-anonymous-namespace-in-header)

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

template <class T>
struct VectorOf {
  using Type [[gnu::vector_size(kLanes * sizeof(T))]] = T;
};
using Floats = VectorOf<float>::Type;
using Ints = VectorOf<int32_t>::Type;
using Words = VectorOf<uint32_t>::Type;
using Shorts = VectorOf<uint16_t>::Type;

enum class Bfloat16 : uint16_t {};
enum class Float16 : uint16_t {};

constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

/// Calls `body` with each of 0 to kCount - 1 as a constant, so that arrays stay in registers.
template <int kCount, class Body>
[[gnu::always_inline]] inline void unrolled(const Body& body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) __attribute__((always_inline)) {
    (body(std::integral_constant<int, kIndex>()), ...);
  }(std::make_integer_sequence<int, kCount>());
}

template <class Vector>
inline Vector read(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof(vector));
  return vector;
}

template <class Vector>
inline void write(void* target, Vector vector) {
  std::memcpy(target, &vector, sizeof(vector));
}

/// Keeps the bits, which need not be those of a number.
inline Floats splat(float value) {
  return reinterpret_cast<Floats>(Words{} + __builtin_bit_cast(uint32_t, value));
}

inline Ints lane_numbers() {
  return []<int... kLane>(std::integer_sequence<int, kLane...>) {
    return Ints{kLane...};
  }(std::make_integer_sequence<int, kLanes>());
}

/// Lane k is `kPick(k)` of the lanes of `a` followed by those of `b`.
template <auto kPick>
inline Floats shuffle(Floats a, Floats b) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return __builtin_shufflevector(a, b, kPick(kLane)...);
  }(std::make_integer_sequence<int, kLanes>());
}

/// The first or the second half of a[0], b[0], a[1], b[1] and so on.
template <int kHalf>
inline Floats interleaved(Floats a, Floats b) {
  return shuffle<[](int lane) { return (lane + kHalf * kLanes) / 2 + lane % 2 * kLanes; }>(a, b);
}

inline Floats evens(Floats a, Floats b) {
  return shuffle<[](int lane) { return 2 * lane; }>(a, b);
}
inline Floats odds(Floats a, Floats b) {
  return shuffle<[](int lane) { return 2 * lane + 1; }>(a, b);
}

/// Replaces the lanes of `into` whose bits are set. Memory under the others is not touched.
inline Floats load_lanes(Floats into, const float* source, uint32_t lanes) {
#if defined(__AVX512F__)
  return _mm512_mask_loadu_ps(into, static_cast<__mmask16>(lanes), source);
#elif defined(__AVX2__)
  const Ints mask = (Ints{} + static_cast<int32_t>(lanes)) << (31 - lane_numbers());
  return mask < 0 ? _mm256_maskload_ps(source, reinterpret_cast<__m256i>(mask)) : into;
#else
  for (int lane = 0; lane < kLanes; ++lane) {
    if ((lanes >> lane & 1) != 0) into[lane] = source[lane];
  }
  return into;
#endif
}

inline void store_lanes(float* target, Floats vector, uint32_t lanes) {
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(target, static_cast<__mmask16>(lanes), vector);
#elif defined(__AVX2__)
  const Ints mask = (Ints{} + static_cast<int32_t>(lanes)) << (31 - lane_numbers());
  _mm256_maskstore_ps(target, reinterpret_cast<__m256i>(mask), vector);
#else
  for (int lane = 0; lane < kLanes; ++lane) {
    if ((lanes >> lane & 1) != 0) target[lane] = vector[lane];
  }
#endif
}

inline Floats load(const float* source) { return read<Floats>(source); }
inline Floats load(const Bfloat16* source) {
  return reinterpret_cast<Floats>(__builtin_convertvector(read<Shorts>(source), Words) << 16);
}
inline Floats load(const Float16* source) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xFFFF, read<__m256i>(source));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read<__m128i>(source));
#else
  return __builtin_convertvector(read<VectorOf<_Float16>::Type>(source), Floats);
#endif
}
inline Floats load(const int8_t* source) {
#if defined(__AVX512F__)
  const auto widened = reinterpret_cast<Ints>(_mm512_maskz_cvtepi8_epi32(0xFFFF, read<__m128i>(source)));
#elif defined(__AVX2__)
  const auto widened = reinterpret_cast<Ints>(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(source))));
#else
  const auto widened = __builtin_convertvector(read<VectorOf<int8_t>::Type>(source), Ints);
#endif
  return __builtin_convertvector(widened, Floats);
}
/// Plain integers ride in the lanes unconverted.
template <class Bits>
  requires std::is_unsigned_v<Bits>
inline Floats load(const Bits* source) {
  return reinterpret_cast<Floats>(
      __builtin_convertvector(read<typename VectorOf<Bits>::Type>(source), Words));
}

inline void store(float* target, Floats vector) { write(target, vector); }
template <class Bits>
  requires std::is_unsigned_v<Bits>
inline void store(Bits* target, Floats vector) {
  write(target, __builtin_convertvector(reinterpret_cast<Words>(vector), typename VectorOf<Bits>::Type));
}

/// The first `count` elements, then zeros. `count` is at most a vector.
template <class T>
inline Floats load_first(const T* source, int64_t count) {
  if constexpr (std::is_same_v<T, float>) {
    return load_lanes(Floats{}, source, (1U << count) - 1);
  } else {
    if (count == kLanes) return load(source);
    T padded[kLanes] = {};
    std::memcpy(padded, source, count * sizeof(T));
    return load(padded);
  }
}

/// sum + a * b, where with kPairs each lane is two bfloat16 values whose products are both added.
template <bool kPairs>
inline Floats multiply_add(Floats a, Floats b, Floats sum) {
  if constexpr (kPairs) {
#if defined(__AVX512F__)
    // As assembly, so that the compiler needs no leave to use this extension elsewhere.
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#endif
    return sum;
  }
  return sum + a * b;
}

template <int kWidth = kLanes / 2>
inline float sum_lanes(Floats vector) {
  vector += shuffle<[](int lane) { return lane ^ kWidth; }>(vector, vector);
  if constexpr (kWidth > 1) return sum_lanes<kWidth / 2>(vector);
  return vector[0];
}

/// Each round interleaves the two halves of the rows, which moves one bit from row to lane number.
[[gnu::always_inline]] inline void transpose(Floats (&rows)[kLanes]) {
  unrolled<__builtin_ctz(kLanes)>([&](auto) __attribute__((always_inline)) {
    Floats next[kLanes];
    unrolled<kLanes / 2>([&](auto row) {
      next[2 * row] = interleaved<0>(rows[row], rows[row + kLanes / 2]);
      next[2 * row + 1] = interleaved<1>(rows[row], rows[row + kLanes / 2]);
    });
    unrolled<kLanes>([&](auto row) { rows[row] = next[row]; });
  });
}

/// For x <= 0. Results too small to be normal numbers become zero.
inline Floats exp_of_non_positive(Floats x) {
  constexpr float kLeast = -87.3F;
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
  const Floats shifted = x * kLog2E + kRounder;
  const Floats n = shifted - kRounder;
  const Floats r = x - n * kLn2High - n * kLn2Low;
  Floats sum{};
  unrolled<kExpPolynomial.size()>([&](auto term) {
    constexpr float kCoefficient = kExpPolynomial[kExpPolynomial.size() - 1 - term];
    sum = term == 0 ? splat(kCoefficient) : sum * r + kCoefficient;
  });
  const auto power = reinterpret_cast<Floats>((reinterpret_cast<Words>(shifted) + 127) << 23);
  return x < kLeast ? Floats{} : sum * power;
}

}  // namespace
}  // namespace firesteel::cpu

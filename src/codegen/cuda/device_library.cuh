// What generated kernels call. It is compiled with each batch of them, and includes no header, since
// a header would take longer to compile than they do.

typedef unsigned char u8;
typedef signed char i8;
typedef unsigned short u16;
typedef short i16;
typedef unsigned u32;
typedef int i32;
typedef unsigned long long u64;
typedef long long i64;

#define INLINE __device__ __forceinline__

template <class To, class From>
INLINE To bits_as(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

INLINE float from_bf16(u16 x) { return bits_as<float>(u32(x) << 16); }

/// The GPU's own conversion is too slow to keep up with memory.
INLINE float from_i8(int x) { return bits_as<float>(0x4B400000 + x) - 12582912.0F; }

#ifdef __CUDA_ARCH__
INLINE float from_f16(u16 x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x));
  return y;
}

// The conversion of a pair is several times as fast as that of one number.
INLINE u16 to_f16(float x) {
#if __CUDA_ARCH__ >= 800
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, 0f00000000, %1;" : "=r"(pair) : "f"(x));
  return pair;
#else
  u16 y;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x));
  return y;
#endif
}
#endif

INLINE u16 to_bf16(float x) {
#if __CUDA_ARCH__ >= 800
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, 0f00000000;" : "=r"(pair) : "f"(x));
  __builtin_assume((pair & 0xFFFF) == 0);
  return pair >> 16;
#else
  const u32 bits = bits_as<u32>(x);
  return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
#endif
}

template <class T>
INLINE T larger(T a, T b) {
  return b > a || b != b ? b : a;
}

template <class T>
INLINE T smaller(T a, T b) {
  return b < a || b != b ? b : a;
}

#if __CUDA_ARCH__ >= 800
INLINE float larger(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

INLINE float smaller(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

INLINE double logistic(double x) { return 1 / (1 + exp(-x)); }

INLINE float logisticf(float x) {
#ifdef __CUDA_ARCH__
  asm("{mul.f32 %0, %0, 0fBFB8AA3B; ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, "
      "%0;}"
      : "+f"(x));
  return x;
#else
  return logistic(x);
#endif
}

// A kernel may start while the one before it still runs. Until it has waited, it may read only
// buffers that no step of its program writes.
INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

INLINE void prefetch(const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

INLINE bool check(bool holds, bool applies) {
  if (applies && !holds)
    __assertfail("an index is out of range, or another check failed", "firesteel", 0, "", 1);
  return holds;
}

template <class T>
INLINE T floor_divide(T a, T b) {
  return b == 0 ? a : a / b - (a % b != 0 && (a < 0) != (b < 0));
}

// Lanes that are masked off may hold any divisor.
template <class T>
INLINE T quotient(T a, T b) {
  return b == 0 ? a : T(-1) < 0 && b == T(-1) ? T(0 - u64(a)) : T(a / b);
}

template <class T>
INLINE T rest(T a, T b) {
  return b == 0 || (T(-1) < 0 && b == T(-1)) ? T(0) : T(a % b);
}

template <class T>
INLINE T shift_left(T a, T count) {
  return u64(count) < 8 * sizeof(T) ? T(u64(a) << count) : T(0);
}

template <class T>
INLINE T shift_right(T a, T count) {
  return u64(count) < 8 * sizeof(T) ? T(a >> count) : T(a < 0 ? -1 : 0);
}

template <int kBytes>
struct alignas(kBytes) Words {
  u32 words[kBytes / 4];
};
template <>
struct Words<2> {
  u16 word;
};
template <>
struct Words<1> {
  u8 word;
};

template <class T, int kLanes>
using Chunk = Words<(sizeof(T) * kLanes < 16 ? sizeof(T) * kLanes : 16)>;

/// Reads the lanes in [first, end), at once if that is all of them and the address allows it.
template <bool kIsAligned, class T, int kLanes, class Index>
INLINE void load(T (&lanes)[kLanes], const T* from, Index first, Index end) {
  typedef Chunk<T, kLanes> Whole;
  if (first <= 0 && end >= kLanes && (kIsAligned || u64(from) % sizeof(Whole) == 0)) {
    Whole chunks[sizeof(lanes) / sizeof(Whole)];
#pragma unroll
    for (int k = 0; k < sizeof(lanes) / sizeof(Whole); ++k)
      chunks[k] = reinterpret_cast<const Whole*>(from)[k];
    memcpy(lanes, chunks, sizeof(lanes));
  } else {
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane >= first && lane < end ? from[lane] : T();
  }
}

/// Reads 16 aligned bytes that nothing writes, and that are not wanted again.
template <class T, int kLanes>
INLINE void stream(T (&lanes)[kLanes], const T* from) {
  Words<16> whole;
#if __CUDA_ARCH__ >= 700
  asm("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
      : "=r"(whole.words[0]), "=r"(whole.words[1]), "=r"(whole.words[2]), "=r"(whole.words[3])
      : "l"(from));
#else
  whole = *reinterpret_cast<const Words<16>*>(from);
#endif
  memcpy(lanes, &whole, sizeof(whole));
}

template <bool kIsAligned, class T, int kLanes, class Index>
INLINE void store(T* to, const T (&lanes)[kLanes], Index first, Index end) {
  typedef Chunk<T, kLanes> Whole;
  if (first <= 0 && end >= kLanes && (kIsAligned || u64(to) % sizeof(Whole) == 0)) {
    Whole chunks[sizeof(lanes) / sizeof(Whole)];
    memcpy(chunks, lanes, sizeof(lanes));
#pragma unroll
    for (int k = 0; k < sizeof(lanes) / sizeof(Whole); ++k) reinterpret_cast<Whole*>(to)[k] = chunks[k];
  } else {
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      if (lane >= first && lane < end) to[lane] = lanes[lane];
    }
  }
}

/// A value and its position, for reductions that report the first extreme.
template <class T>
struct Found {
  T value;
  i64 position;
};

template <bool kLargest, class T>
INLINE Found<T> more_extreme(Found<T> a, Found<T> b) {
  const bool a_is_nan = a.value != a.value;
  const bool b_is_nan = b.value != b.value;
  if (a.value == b.value || (a_is_nan && b_is_nan)) return b.position < a.position ? b : a;
  return b_is_nan || (kLargest ? b.value > a.value : b.value < a.value) ? b : a;
}

/// The `value` of another thread of the warp.
template <class T>
INLINE T from_thread(T value, int thread) {
  u32 words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (u32& word : words) word = __shfl_sync(0xFFFFFFFF, word, thread);
  memcpy(&value, words, sizeof(T));
  return value;
}

template <int kLow, int kHigh, class T, int kLanes, class Combine>
INLINE void combine_in_warp(T (&values)[kLanes], Combine combine) {
#pragma unroll
  for (int bit = kLow; bit < kHigh && bit < 32; bit *= 2) {
#pragma unroll
    for (T& value : values) value = combine(value, from_thread(value, threadIdx.x ^ bit));
  }
}

/// Combines the values of the threads whose indices differ only in the bits of `kThreads << kFirstBit`.
/// Every thread of the block calls it. Those that set `wanted` get the result.
template <int kFirstBit, int kThreads, class T, int kLanes, class Combine>
INLINE void combine_threads(T (&values)[kLanes], void* exchange, bool wanted, Combine combine) {
  constexpr int kLow = 1 << kFirstBit;
  constexpr int kHigh = kThreads << kFirstBit;
  const int thread = threadIdx.x;
  combine_in_warp<kLow, kHigh>(values, combine);
  if constexpr (kThreads > 1 && kHigh > 32) {
    constexpr int kStep = kLow > 32 ? kLow : 32;
    T* parts = static_cast<T*>(exchange);
    const int own = (thread / kStep * kLow + thread % kLow) * kLanes;
    const int first = (thread / kHigh * (kHigh / kStep) * kLow + thread % kLow) * kLanes;
    __syncthreads();
    if (thread % kStep < kLow) {
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) parts[own + lane] = values[lane];
    }
    __syncthreads();
    // The threads of a warp share out many parts. If any of them wants the result, its first does.
    constexpr int kParts = kHigh / kStep;
    constexpr int kShare = kParts <= 4 || kLow >= 32 ? 1 : 32 / kLow < kParts ? 32 / kLow : kParts;
    if (kShare == 1 ? wanted : from_thread(wanted, 0)) {
#pragma unroll
      for (int part = 0; part < kParts; part += kShare) {
#pragma unroll
        for (int lane = 0; lane < kLanes; ++lane) {
          const T other = parts[first + (part + thread / kLow % kShare) * kLow * kLanes + lane];
          values[lane] = part == 0 ? other : combine(values[lane], other);
        }
      }
      combine_in_warp<kLow, kLow * kShare>(values, combine);
    }
  }
}

/// Turns the values of `kThreads` adjacent threads into running totals that start from `carry`.
template <int kThreads, class T, int kLanes, class Combine>
INLINE void scan_threads(T (&values)[kLanes], T (&carry)[kLanes], Combine combine) {
  const int thread = threadIdx.x;
#pragma unroll
  for (int lane = 0; lane < kLanes; ++lane) {
#pragma unroll
    for (int back = 1; back < kThreads; back *= 2) {
      const T earlier = from_thread(values[lane], thread - back);
      if (thread % kThreads >= back) values[lane] = combine(earlier, values[lane]);
    }
    values[lane] = combine(carry[lane], values[lane]);
    carry[lane] = kThreads == 1 ? values[lane] : from_thread(values[lane], thread | (kThreads - 1));
  }
}

/// The narrowest word that holds an element of this size, and that the GPU can swap.
template <int kBytes>
struct Swapped {
  typedef u32 Word;
};
template <>
struct Swapped<8> {
  typedef u64 Word;
};
#if __CUDA_ARCH__ >= 700
template <>
struct Swapped<2> {
  typedef u16 Word;
};
#endif

/// For any type and any update, by swapping the word that holds the element.
template <class T, class Update>
INLINE void update_atomically(T* element, Update update) {
  typedef typename Swapped<sizeof(T)>::Word Word;
  const int shift = u64(element) % sizeof(Word) * 8;
  const u64 mask = ~u64(0) >> (64 - 8 * sizeof(T)) << shift;
  Word* word = reinterpret_cast<Word*>(reinterpret_cast<char*>(element) - shift / 8);
  for (u64 seen = 0;;) {
    const T updated = update(bits_as<T>(seen >> shift));
    u64 bits = 0;
    memcpy(&bits, &updated, sizeof(T));
    const u64 found = atomicCAS(word, Word(seen), Word((seen & ~mask) | bits << shift));
    if (found == seen) return;
    seen = found;
  }
}

/// Adds a pair, of which the other half is minus zero, where the GPU has an instruction for that.
template <bool kIsBfloat>
INLINE void add_atomically(u16* element, u16 value) {
#if __CUDA_ARCH__ >= 900
  const bool is_high = u64(element) % 4 != 0;
  const u32 pair = is_high ? u32(value) << 16 | 0x8000 : 0x80000000 | value;
  if constexpr (kIsBfloat) {
    asm volatile("red.add.noftz.bf16x2 [%0], %1;" ::"l"(element - is_high), "r"(pair) : "memory");
  } else {
    asm volatile("red.add.noftz.f16x2 [%0], %1;" ::"l"(element - is_high), "r"(pair) : "memory");
  }
#else
  update_atomically(element, [&](u16 old) {
    return kIsBfloat ? to_bf16(from_bf16(old) + from_bf16(value)) : to_f16(from_f16(old) + from_f16(value));
  });
#endif
}

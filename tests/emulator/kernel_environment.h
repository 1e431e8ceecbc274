// What CUDA C++ has built in, for a host compiler. The threads of a block are coroutines.
#pragma once

#include <cmath>
#include <cstring>
#include <utility>

#include "hopper.h"

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming, misc-definitions-in-headers)
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

/// The emulator's state, which it shares with each module.
struct Machine {
  struct Index {
    unsigned x;
  };
  Index thread;
  Index block;
  Index grid;
  static constexpr int kWholeBlock = 1024;
  static constexpr int kAnyPhase = -1;

  void (*wait_for)(int threads);  // the warp's, that many of the block's first, or one of the two above
  Hopper* hopper;
  unsigned held[1024][4];
  bool has_new_phase;
  unsigned exchanged[1024];
  bool has_failed;
};

#ifndef FIRESTEEL_EMULATOR
extern "C" {
Machine* machine;
}
#define threadIdx machine->thread
#define blockIdx machine->block
#define gridDim machine->grid

inline void __syncthreads() { machine->wait_for(Machine::kWholeBlock); }
inline void __syncwarp() { machine->wait_for(32); }
inline void __assertfail(const char*, const char*, unsigned, const char*, int) { machine->has_failed = true; }

inline unsigned __shfl_sync(unsigned /*mask*/, unsigned value, int thread) {
  machine->exchanged[threadIdx.x] = value;
  __syncwarp();
  value = machine->exchanged[threadIdx.x / 32 * 32 + (thread & 31)];
  __syncwarp();
  return value;
}

template <class T>
T atomicAdd(T* element, T value) {
  return std::exchange(*element, *element + value);
}

template <class T>
T atomicCAS(T* element, T expected, T value) {
  return std::exchange(*element, *element == expected ? value : *element);
}

inline float from_f16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short to_f16(float x) { return __builtin_bit_cast(unsigned short, static_cast<_Float16>(x)); }

// What hopper_instructions.cuh has.
inline char* shared_memory() { return machine->hopper->shared_memory(); }
inline unsigned shared_start() { return 0; }
inline bool is_elected() { return threadIdx.x % 32 == 0; }
template <int kThreads>
void meet() {
  machine->wait_for(kThreads);
}
inline void start_barrier(unsigned barrier, int arrivals) {
  machine->hopper->start_barrier(barrier, arrivals);
}
inline void publish_barriers() {}
inline void arrive(unsigned barrier) { machine->hopper->arrive(barrier, 0); }
inline void arrive_expecting(unsigned barrier, int bytes) { machine->hopper->arrive(barrier, bytes); }
inline void wait_for_phase(unsigned barrier, unsigned parity) {
  machine->hopper->wait_for_phase(barrier, parity);
}
inline void prefetch_map(const TensorMap*) {}
inline void fetch_box(unsigned to, unsigned barrier, const TensorMap* map, int a, int b, int c, int d) {
  machine->hopper->fetch_box(to, barrier, *map, {a, b, c, d});
}
inline void fetch_pixels(unsigned to, unsigned barrier, const TensorMap* map, int channel, int x, int y,
                         int image, int tap_x, int tap_y) {
  machine->hopper->fetch_pixels(to, barrier, *map, {channel, x, y, image}, {tap_x, tap_y});
}
inline void begin_products() {}
inline void end_products() {}
template <int kPending>
void wait_for_products() {
  __syncwarp();
}
inline void pin(float*) {}

template <bool kIsBfloat, bool kLeftIsTurned, bool kRightIsTurned, int kCount>
void multiply(float (&sums)[kCount], uint64_t left, uint64_t right, bool adds) {
  machine->hopper->multiply({kIsBfloat, kLeftIsTurned, kRightIsTurned, left, nullptr, right, adds},
                            threadIdx.x, sums, kCount);
}

template <bool kIsBfloat, int kCount>
void multiply_held(float (&sums)[kCount], const unsigned* left, uint64_t right) {
  memcpy(machine->held[threadIdx.x], left, sizeof(machine->held[0]));
  __syncwarp();
  machine->hopper->multiply({kIsBfloat, false, true, 0, machine->held, right, true}, threadIdx.x, sums,
                            kCount);
  __syncwarp();
}

inline unsigned short to_bf16(float x);
template <bool kIsBfloat>
unsigned to_pair(float low, float high) {
  return kIsBfloat ? to_bf16(low) | unsigned{to_bf16(high)} << 16
                   : to_f16(low) | unsigned{to_f16(high)} << 16;
}
inline float power_of_two(float x) { return exp2f(x); }

template <class... Parameters>
void call_with(void (*kernel)(Parameters...), void** arguments) {
  [&]<size_t... kPosition>(std::index_sequence<kPosition...>) {
    kernel(*static_cast<Parameters*>(arguments[kPosition])...);
  }(std::index_sequence_for<Parameters...>());
}
#endif
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming, misc-definitions-in-headers)

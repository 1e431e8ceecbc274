// What CUDA C++ has built in, for a host compiler. The threads of a block are coroutines.
#pragma once

#include <cmath>
#include <cstring>
#include <utility>

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming, misc-definitions-in-headers)
#define __device__
#define __global__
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
  void (*wait_for)(int threads);  // the block's, or with 32 the warp's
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

inline void __syncthreads() { machine->wait_for(1024); }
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

template <class... Parameters>
void call_with(void (*kernel)(Parameters...), void** arguments) {
  [&]<size_t... kPosition>(std::index_sequence<kPosition...>) {
    kernel(*static_cast<Parameters*>(arguments[kPosition])...);
  }(std::index_sequence_for<Parameters...>());
}
#endif
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming, misc-definitions-in-headers)

// The copy engine, its barriers and the tensor cores, as NVIDIA's PTX manual describes them. Each instruction
// has ended when it returns.
#pragma once

#include <array>
#include <cstdint>

/// What the emulated driver makes of a tensor map.
struct alignas(64) TensorMap {
  const uint16_t* start;
  std::array<int64_t, 4> sizes;
  std::array<int64_t, 3> strides;
  int lines;
  std::array<int, 2> first;
  std::array<int, 2> last;
  std::array<int, 2> steps;
};

/// A warp group's product. `held` has the four registers of each of its threads, if the left operand is
/// there.
struct Multiplication {
  bool is_bfloat;
  bool is_left_turned;
  bool is_right_turned;
  uint64_t left;
  const unsigned (*held)[4];
  uint64_t right;
  bool adds;
};

class Hopper {
 public:
  virtual char* shared_memory() = 0;
  virtual void start_barrier(unsigned barrier, int arrivals) = 0;
  virtual void arrive(unsigned barrier, int bytes) = 0;
  virtual void wait_for_phase(unsigned barrier, unsigned parity) = 0;
  virtual void fetch_box(unsigned to, unsigned barrier, const TensorMap& map, std::array<int, 4> at) = 0;
  virtual void fetch_pixels(unsigned to, unsigned barrier, const TensorMap& map, std::array<int, 4> at,
                            std::array<int, 2> tap) = 0;
  virtual void multiply(const Multiplication& product, unsigned thread, float* sums, int count) = 0;

 protected:
  ~Hopper() = default;
};

struct Machine;
/// For a new block, whose shared memory is full of NaNs. Reaching past its end fails the launch.
Hopper& fresh_hopper(Machine& machine, unsigned shared_bytes);

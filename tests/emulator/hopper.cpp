#define FIRESTEEL_EMULATOR
#include <algorithm>
#include <bit>
#include <span>
#include <vector>

#include "kernel_environment.h"

namespace {

constexpr int kLine = 64;
constexpr int kLineBytes = 128;
constexpr int kInvalid = 1;

float from_half(uint16_t bits, bool is_bfloat) {
  return is_bfloat ? std::bit_cast<float>(uint32_t{bits} << 16)
                   : static_cast<float>(std::bit_cast<_Float16>(bits));
}

class EmulatedHopper final : public Hopper {
 public:
  void reset(Machine& machine, unsigned shared_bytes) {
    machine_ = &machine;
    size_ = shared_bytes;
    std::fill_n(memory_.begin(), shared_bytes, -1);
  }

  char* shared_memory() override { return memory_.data(); }
  void start_barrier(unsigned barrier, int arrivals) override {
    barriers_.at(barrier / 8) = {arrivals, arrivals};
  }

  void arrive(unsigned barrier, int bytes) override {
    --barriers_.at(barrier / 8).missing;
    deliver(barrier, -bytes);
  }

  void wait_for_phase(unsigned barrier, unsigned parity) override {
    while (barriers_.at(barrier / 8).phase % 2 == parity) machine_->wait_for(Machine::kAnyPhase);
  }

  void fetch_box(unsigned to, unsigned barrier, const TensorMap& map, std::array<int, 4> at) override {
    for (int line = 0; line < map.lines; ++line, ++at[1]) fetch_line(to + line * kLineBytes, map, at);
    deliver(barrier, map.lines * kLineBytes);
  }

  void fetch_pixels(unsigned to, unsigned barrier, const TensorMap& map, std::array<int, 4> at,
                    std::array<int, 2> tap) override {
    for (int line = 0; line < map.lines; ++line) {
      fetch_line(to + line * kLineBytes, map, {at[0], at[1] + tap[0], at[2] + tap[1], at[3]});
      int axis = 0;
      for (; axis < 2; ++axis) {
        at[axis + 1] += map.steps[axis];
        if (at[axis + 1] < map.sizes[axis + 1] + map.last[axis]) break;
        at[axis + 1] = map.first[axis];
      }
      if (axis == 2) ++at[3];
    }
    deliver(barrier, map.lines * kLineBytes);
  }

  void multiply(const Multiplication& product, unsigned thread, float* sums, int count) override {
    for (int half = 0; half < 2; ++half) {
      std::array<float, 16> left{};
      for (int k = 0; k < 16; ++k) {
        const unsigned row = thread % 128 / 32 * 16 + thread % 32 / 4 + 8 * half;
        left[k] = from_half(product.held != nullptr
                                ? product.held[thread / 4 * 4 + k % 8 / 2][k / 8 * 2 + half] >> (k % 2 * 16)
                                : element_of(product.left, product.is_left_turned, row, k),
                            product.is_bfloat);
      }
      for (int own = 0; own < count / 2; ++own) {
        float& sum = sums[own / 2 * 4 + 2 * half + own % 2];
        if (!product.adds) sum = 0;
        const unsigned column = own / 2 * 8 + thread % 4 * 2 + own % 2;
        for (int k = 0; k < 16; ++k)
          sum += left[k] *
                 from_half(element_of(product.right, product.is_right_turned, column, k), product.is_bfloat);
      }
    }
  }

 private:
  struct Barrier {
    int arrivals = 0;
    int missing = 0;
    int bytes = 0;
    unsigned phase = 0;
  };

  void deliver(unsigned address, int bytes) {
    Barrier& barrier = barriers_.at(address / 8);
    barrier.bytes -= bytes;
    if (barrier.missing != 0 || barrier.bytes != 0) return;
    barrier = {barrier.arrivals, barrier.arrivals, 0, barrier.phase + 1};
    machine_->has_new_phase = true;
  }

  /// The vectors of a line change places by the line's number among eight.
  uint16_t& swizzled(uint64_t address) {
    machine_->has_failed |= address >= size_;
    return reinterpret_cast<uint16_t&>(memory_.at(address ^ (address >> 7 & 7) << 4));
  }

  void fetch_line(unsigned to, const TensorMap& map, std::array<int, 4> at) {
    machine_->has_failed |= at[0] % 8 != 0;
    bool is_inside = true;
    int64_t offset = 0;
    for (int dim = 1; dim < 4; ++dim) {
      is_inside &= at[dim] >= 0 && at[dim] < map.sizes[dim];
      offset += at[dim] * map.strides[dim - 1] / 2;
    }
    for (int k = 0; k < kLine; ++k, ++at[0])
      swizzled(to + 2 * k) = is_inside && at[0] >= 0 && at[0] < map.sizes[0] ? map.start[offset + at[0]] : 0;
  }

  uint16_t element_of(uint64_t descriptor, bool is_turned, uint64_t outer, uint64_t k) {
    const auto field = [&](int first_bit) { return (descriptor >> first_bit & 0x3FFF) * 16; };
    return swizzled(field(0) + (is_turned ? outer / kLine * field(16) + outer % kLine * 2 +
                                                k / 8 * field(32) + k % 8 * kLineBytes
                                          : outer / 8 * field(32) + outer % 8 * kLineBytes + k * 2));
  }

  alignas(1024) std::array<char, size_t{228} << 10> memory_{};
  std::array<Barrier, 128> barriers_;
  Machine* machine_ = nullptr;
  unsigned size_ = 0;
};

int encode(TensorMap* map, const uint16_t* start, const int64_t* sizes, const int64_t* strides, int lines) {
  *map = {start, {sizes[0], sizes[1], sizes[2], sizes[3]}, {strides[0], strides[1], strides[2]}, lines};
  const bool is_valid =
      reinterpret_cast<uintptr_t>(start) % 16 == 0 && lines <= 256 &&
      std::ranges::all_of(map->strides, [](int64_t bytes) { return bytes > 0 && bytes % 16 == 0; });
  return is_valid ? 0 : kInvalid;
}

}  // namespace

Hopper& fresh_hopper(Machine& machine, unsigned shared_bytes) {
  static EmulatedHopper hopper;
  hopper.reset(machine, shared_bytes);
  return hopper;
}

// NOLINTBEGIN(readability-identifier-naming)
#pragma GCC visibility push(default)
extern "C" {

int cuTensorMapEncodeTiled(TensorMap* map, int /*type*/, int /*rank*/, const uint16_t* start,
                           const int64_t* sizes, const int64_t* strides, const int* box) {
  return encode(map, start, sizes, strides, box[1]);
}

int cuTensorMapEncodeIm2col(TensorMap* map, int /*type*/, int /*rank*/, const uint16_t* start,
                            const int64_t* sizes, const int64_t* strides, const int* first, const int* last,
                            int /*channels*/, int pixels, const int* steps) {
  const int status = encode(map, start, sizes, strides, pixels);
  map->first = {first[0], first[1]};
  map->last = {last[0], last[1]};
  map->steps = {steps[1], steps[2]};
  return status;
}
}
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming)

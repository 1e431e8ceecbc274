// What tile kernels call. The last warps of a block have the copy engine fill a ring of stages in shared
// memory. The others multiply, 16 rows to a warp, and then run the epilogue on those rows or hand them over.
//
// An operand arrives in boxes of 64 elements by some lines, with the vectors of each line shuffled so that
// the tensor cores meet no bank conflict. tile_plan.cpp reckons with the same sizes.

constexpr int kLineBytes = 128;
constexpr int kBoxBytes = 64 * kLineBytes;
constexpr int kBarrierBytes = 1024;

/// How the tensor cores find the 16 elements of the sum that are `slice` of the boxes at `address`.
template <bool kIsTurned>
INLINE u64 slice_of(u32 address, int slice) {
  constexpr u64 kLayout =
      u64(1) << 62 | u64(8 * kLineBytes / 16) << 32 | (kIsTurned ? kBoxBytes / 16 : 1) << 16;
  const int offset = kIsTurned ? slice * 16 * kLineBytes : slice / 4 * kBoxBytes + slice % 4 * 32;
  return kLayout | ((address & 0x3FFFF) / 16 + offset / 16);
}

/// A thread's place in the ring. Each stage has a barrier for being full, and one for being free again.
template <int kStages, int kStageBytes, int kFirstByte = kBarrierBytes>
struct Ring {
  int stage = 0;
  u32 parity = 0;

  static INLINE void start(int feeders, int warps) {
    if (threadIdx.x < kStages) {
      start_barrier(shared_start() + 16 * threadIdx.x, feeders);
      start_barrier(shared_start() + 16 * threadIdx.x + 8, warps);
      publish_barriers();
    }
    __syncthreads();
  }

  INLINE int offset() const { return kFirstByte + stage * kStageBytes; }
  INLINE u32 address() const { return shared_start() + offset(); }
  INLINE u32 full() const { return shared_start() + 16 * stage; }
  INLINE void wait_until_full() const { wait_for_phase(full(), parity); }
  /// A new barrier counts as having ended the phase before its first.
  INLINE void wait_until_free() const { wait_for_phase(full() + 8, parity ^ 1); }
  INLINE void release() const {
    if (threadIdx.x % 32 == 0) arrive(full() + 8);
  }
  INLINE void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

/// In a persistent block, each warp that multiplies passes its rows of each tile to one that finishes them.
struct Handover {
  int warp;
  u32 parity = 0;

  static INLINE void start(int warps) {
    if (threadIdx.x < 2 * warps) start_barrier(shared_start() + kBarrierBytes / 2 + 8 * threadIdx.x, 1);
    publish_barriers();
  }

  INLINE u32 full() const { return shared_start() + kBarrierBytes / 2 + 16 * warp; }
  INLINE void wait_until_full() const { wait_for_phase(full(), parity); }
  INLINE void wait_until_free() const { wait_for_phase(full() + 8, parity ^ 1); }
  INLINE void pass_on(bool is_full) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive(full() + (is_full ? 0 : 8));
    parity ^= 1;
  }
};

/// A product's tile. Each operand has a warp of its own to fetch it, so that weights need not wait.
template <bool kIsBfloat, int kRows, int kColumns, int kStages, int kSteps, int kSlices, bool kLeftIsTurned,
          bool kRightIsTurned, bool kIsPersistent>
struct Product {
  typedef Ring<kStages, (kRows + kColumns) * kLineBytes> Stages;
  static constexpr bool kComesRound = kIsPersistent || kSteps > kStages;

  static INLINE void start() {
    if (kIsPersistent) Handover::start(kRows / 16);
    Stages::start(2, kRows / 16);
  }

  /// Calls `fetch(step, address, barrier)` for each step.
  template <bool kIsLeft, class Fetch>
  static INLINE void feed(Stages& ring, Fetch fetch) {
#pragma unroll 1
    for (u32 step = 0; step < kSteps; ++step, ring.advance()) {
      if (kComesRound) ring.wait_until_free();
      arrive_expecting(ring.full(), (kIsLeft ? kRows : kColumns) * kLineBytes);
      fetch(step, ring.address() + (kIsLeft ? 0 : kRows * kLineBytes), ring.full());
    }
  }

  template <bool kIsLeft>
  static INLINE void feed_matrix(Stages& ring, const TensorMap* map, int first, int batch) {
    feed<kIsLeft>(ring, [&](u32 step, u32 to, u32 barrier) {
      if constexpr (kIsLeft ? kLeftIsTurned : kRightIsTurned) {
#pragma unroll
        for (int box = 0; box < (kIsLeft ? kRows : kColumns) / 64; ++box)
          fetch_box(to + box * kBoxBytes, barrier, map, first + 64 * box, 64 * step, batch, 0);
      } else {
        fetch_box(to, barrier, map, 64 * step, first, batch, 0);
      }
    });
  }

  static INLINE void compute(Stages& ring, float (&sums)[kColumns / 2], int warp) {
    Stages previous;
    pin(sums);
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step, previous = ring, ring.advance()) {
      ring.wait_until_full();
      begin_products();
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice)
        multiply<kIsBfloat, kLeftIsTurned, kRightIsTurned>(
            sums, slice_of<kLeftIsTurned>(ring.address() + warp / 4 * kBoxBytes, slice),
            slice_of<kRightIsTurned>(ring.address() + kRows * kLineBytes, slice), slice > 0 || step > 0);
      end_products();
      wait_for_products<1>();
      if (kComesRound && step > 0) previous.release();
    }
    wait_for_products<0>();
    pin(sums);
    if (kIsPersistent) previous.release();
  }
};

/// A finished tile lies in strips of 64 columns. The gaps avoid bank conflicts.
template <int kRows>
INLINE int place_in_tile(int strip, int row, int column) {
  return (strip * kRows + row) * 72 + column + column / 32 * 4;
}

template <int kRows, int kCount>
INLINE void spread_tile(float* tile, const float (&sums)[kCount], int warp) {
  float* first = tile + place_in_tile<kRows>(0, warp * 16 + threadIdx.x % 32 / 4, threadIdx.x % 4 * 2);
#pragma unroll
  for (int k = 0; k < kCount; k += 2) {
    const Words<8> pair = {{bits_as<u32>(sums[k]), bits_as<u32>(sums[k + 1])}};
    *reinterpret_cast<Words<8>*>(first + place_in_tile<kRows>(k / 32, k % 4 * 4, k % 32 / 4 * 8)) = pair;
  }
}

/// Eight elements as they lie in memory, which takes fewer registers than their lanes do.
template <class T>
struct Packed {
  Chunk<T, 8> chunks[sizeof(T) > 2 ? sizeof(T) / 2 : 1];
};

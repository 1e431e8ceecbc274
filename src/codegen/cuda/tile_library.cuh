// What tile kernels call. The last warps of a block have the copy engine fill a ring of stages in shared
// memory. The others multiply, 16 rows to a warp, and then run the epilogue on their own rows.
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

/// A product's tile. Each operand has a warp of its own to fetch it, so that weights need not wait.
template <bool kIsBfloat, int kRows, int kColumns, int kStages, int kSteps, int kSlices, bool kLeftIsTurned,
          bool kRightIsTurned>
struct Product {
  typedef Ring<kStages, (kRows + kColumns) * kLineBytes> Stages;

  static INLINE void start() { Stages::start(2, kRows / 16); }

  /// Calls `fetch(step, address, barrier)` for each step.
  template <bool kIsLeft, class Fetch>
  static INLINE void feed(Fetch fetch) {
    Stages ring;
#pragma unroll 1
    for (u32 step = 0; step < kSteps; ++step, ring.advance()) {
      if (kSteps > kStages) ring.wait_until_free();
      arrive_expecting(ring.full(), (kIsLeft ? kRows : kColumns) * kLineBytes);
      fetch(step, ring.address() + (kIsLeft ? 0 : kRows * kLineBytes), ring.full());
    }
  }

  template <bool kIsLeft>
  static INLINE void feed_matrix(const TensorMap* map, int first, int batch) {
    feed<kIsLeft>([&](u32 step, u32 to, u32 barrier) {
      if constexpr (kIsLeft ? kLeftIsTurned : kRightIsTurned) {
#pragma unroll
        for (int box = 0; box < (kIsLeft ? kRows : kColumns) / 64; ++box)
          fetch_box(to + box * kBoxBytes, barrier, map, first + 64 * box, 64 * step, batch, 0);
      } else {
        fetch_box(to, barrier, map, 64 * step, first, batch, 0);
      }
    });
  }

  static INLINE void compute(float (&sums)[kColumns / 2], int warp) {
    Stages ring;
    Stages previous;
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step, previous = ring, ring.advance()) {
      ring.wait_until_full();
      begin_products();
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice)
        multiply<kIsBfloat, kLeftIsTurned, kRightIsTurned>(
            sums, slice_of<kLeftIsTurned>(ring.address() + warp / 4 * kBoxBytes, slice),
            slice_of<kRightIsTurned>(ring.address() + kRows * kLineBytes, slice), slice > 0 || step > 0);
      end_products<1>();
      if (kSteps > kStages && step > 0) previous.release();
    }
    end_products<0>();
    pin(sums);
  }
};

/// Attention of 64 queries, by blocks of 64 keys. A thread has parts of two rows, which lie eight apart.
/// `kBiasRows` is zero without a bias, and one where all queries share it.
template <bool kIsBfloat, int kWidth, int kStages, int kSlices, int kKeys, int kBiasRows, bool kIsCausal>
struct Attention {
  static constexpr int kHeadBytes = kWidth * kLineBytes;
  typedef Ring<kStages, 2 * kHeadBytes + (kBiasRows > 0 ? kBoxBytes : 0), kBarrierBytes + kHeadBytes> Stages;

  /// An operand, and where this block's part of it lies.
  struct Head {
    const TensorMap* map;
    int head;
    int batch;

    INLINE void fetch(u32 to, u32 barrier, int first) const {
#pragma unroll
      for (int box = 0; box < kWidth / 64; ++box)
        fetch_box(to + box * kBoxBytes, barrier, map, 64 * box, first, head, batch);
    }
  };

  static INLINE void start() { Stages::start(1, 4); }
  static INLINE int steps_for(int first_query) {
    return kIsCausal ? first_query / 64 + 1 : (kKeys + 63) / 64;
  }

  static INLINE void feed(int first_query, Head query, Head key, Head value, Head bias = {}) {
    Stages ring;
#pragma unroll 1
    for (int step = 0; step < steps_for(first_query); ++step, ring.advance()) {
      ring.wait_until_free();
      arrive_expecting(ring.full(), (step == 0 ? 3 : 2) * kHeadBytes + kBiasRows * kLineBytes);
      if (step == 0) query.fetch(shared_start() + kBarrierBytes, ring.full(), first_query);
      key.fetch(ring.address(), ring.full(), 64 * step);
      value.fetch(ring.address() + kHeadBytes, ring.full(), 64 * step);
      if (kBiasRows > 0)
        fetch_box(ring.address() + 2 * kHeadBytes, ring.full(), bias.map, 64 * step,
                  kBiasRows > 1 ? first_query : 0, bias.head, bias.batch);
    }
  }

  // Scores are powers of two. With a bias they are powers of e, since scaling the lowest float would
  // overflow.
  static constexpr float kLog2E = 1.4426950408889634F;
  static constexpr float kToPower = kBiasRows > 0 ? kLog2E : 1;

  static INLINE void scale_and_bias(float (&scores)[32], float scale, const char* bias, int row) {
#pragma unroll
    for (int k = 0; k < 32; k += 2) {
      if constexpr (kBiasRows > 0) {
        const int line = kBiasRows > 1 ? row + k % 4 * 4 : 0;
        const u32 pair = *reinterpret_cast<const u32*>(bias + line * kLineBytes + (k / 4 ^ line % 8) * 16 +
                                                       threadIdx.x % 4 * 4);
        scores[k] = fmaf(scores[k], scale, kIsBfloat ? bits_as<float>(pair << 16) : from_f16(pair));
        scores[k + 1] =
            fmaf(scores[k + 1], scale, kIsBfloat ? bits_as<float>(pair & 0xFFFF0000) : from_f16(pair >> 16));
      } else {
        scores[k] *= scale * kLog2E;
        scores[k + 1] *= scale * kLog2E;
      }
    }
  }

  /// A row whose scores are all minus infinity gives zeros, and a log total of zero.
  static INLINE void compute(float (&sums)[kWidth / 2], float (&log_totals)[2], int first_query,
                             float scale) {
    const float never = bits_as<float>(0xFF800000);
    const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
    const int steps = steps_for(first_query);
    float highest[2] = {never, never};
    float totals[2] = {};
    Stages ring;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      float scores[32];
      ring.wait_until_full();
      begin_products();
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice)
        multiply<kIsBfloat, false, false>(scores, slice_of<false>(shared_start() + kBarrierBytes, slice),
                                          slice_of<false>(ring.address(), slice), slice > 0);
      end_products<0>();
      pin(scores);
      scale_and_bias(scores, scale, shared_memory() + ring.offset() + 2 * kHeadBytes, row);
      if ((kIsCausal || kKeys % 64 != 0) && step == steps - 1) {
#pragma unroll
        for (int k = 0; k < 32; ++k) {
          const int key = k / 4 * 8 + threadIdx.x % 4 * 2 + k % 2;
          if (kIsCausal ? key > row + (k & 2) * 4 : key >= kKeys % 64) scores[k] = never;
        }
      }
      u32 weights[16];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float top[1] = {highest[half]};
#pragma unroll
        for (int k = 2 * half; k < 32; k += 4) top[0] = fmaxf(top[0], fmaxf(scores[k], scores[k + 1]));
        combine_in_warp<1, 4>(top, [](float a, float b) { return fmaxf(a, b); });
        const float shift = top[0] == never ? 0 : top[0];
        const float decay = power_of_two((highest[half] - shift) * kToPower);
        highest[half] = top[0];
        totals[half] *= decay;
#pragma unroll
        for (int k = 2 * half; k < 32; k += 4) {
          const float low = power_of_two((scores[k] - shift) * kToPower);
          const float high = power_of_two((scores[k + 1] - shift) * kToPower);
          totals[half] += low + high;
          weights[k / 2] = to_pair<kIsBfloat>(low, high);
        }
#pragma unroll
        for (int k = 2 * half; k < kWidth / 2; k += 4) sums[k] *= decay, sums[k + 1] *= decay;
      }
      pin(sums);
      begin_products();
#pragma unroll
      for (int slice = 0; slice < 4; ++slice)
        multiply_held<kIsBfloat>(sums, weights + 4 * slice,
                                 slice_of<true>(ring.address() + kHeadBytes, slice));
      end_products<0>();
      pin(sums);
      ring.release();
    }
    combine_in_warp<1, 4>(totals, [](float a, float b) { return a + b; });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float share = totals[half] == 0 ? 0 : 1 / totals[half];
      log_totals[half] = totals[half] == 0 ? 0 : highest[half] * (kToPower / kLog2E) + logf(totals[half]);
#pragma unroll
      for (int k = 2 * half; k < kWidth / 2; k += 4) sums[k] *= share, sums[k + 1] *= share;
    }
  }

  static INLINE void store_log_totals(float* to, const float (&log_totals)[2], int rows) {
    const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + threadIdx.x % 4 * 8;
    if (threadIdx.x % 4 < 2 && row < rows) to[row] = threadIdx.x % 4 == 0 ? log_totals[0] : log_totals[1];
  }
};

/// A finished tile takes the place of the stages, in strips of 64 columns. The gaps avoid bank conflicts.
template <int kRows>
INLINE float* place_in_tile(int strip, int row, int column) {
  return reinterpret_cast<float*>(shared_memory() + kBarrierBytes) + (strip * kRows + row) * 72 + column +
         column / 32 * 4;
}

template <int kRows, int kCount>
INLINE void spread_tile(const float (&sums)[kCount]) {
  meet<2 * kRows>();
  float* first = place_in_tile<kRows>(0, threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, threadIdx.x % 4 * 2);
#pragma unroll
  for (int k = 0; k < kCount; k += 2) {
    const Words<8> pair = {{bits_as<u32>(sums[k]), bits_as<u32>(sums[k + 1])}};
    *reinterpret_cast<Words<8>*>(first + (place_in_tile<kRows>(k / 32, k % 4 * 4, k % 32 / 4 * 8) -
                                          place_in_tile<kRows>(0, 0, 0))) = pair;
  }
  __syncwarp();
}

/// Eight elements as they lie in memory, which takes fewer registers than their lanes do.
template <class T>
struct Packed {
  Chunk<T, 8> chunks[sizeof(T) > 2 ? sizeof(T) / 2 : 1];
};

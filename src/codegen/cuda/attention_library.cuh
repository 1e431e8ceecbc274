// Attention and its gradient as tile kernels. A block keeps 64 positions of one head, and goes through those
// of the other side by 64. Of their 64 x 64 scores a thread has 32, in two rows that lie eight apart.
//
// `kBiasRows` is zero without a bias, and one where all queries share it.

constexpr float kLog2E = 1.4426950408889634F;

INLINE float minus_infinity() { return bits_as<float>(0xFF800000); }
INLINE int row_of_score(int k) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + (k & 2) * 4; }
INLINE int column_of_score(int k) { return k / 4 * 8 + threadIdx.x % 4 * 2 + k % 2; }

/// An operand, and where this block's part of it lies.
struct Head {
  const TensorMap* map;
  int head;
  int batch;

  template <int kWidth = 64>
  INLINE void fetch(u32 to, u32 barrier, int first) const {
#pragma unroll
    for (int box = 0; box < kWidth / 64; ++box)
      fetch_box(to + box * kBoxBytes, barrier, map, 64 * box, first, head, batch);
  }

  template <int kBiasRows>
  INLINE void fetch_bias(u32 to, u32 barrier, int first_query, int first_key) const {
    if (kBiasRows > 0) fetch_box(to, barrier, map, first_key, kBiasRows > 1 ? first_query : 0, head, batch);
  }
};

/// Starts the products of each line at `left` with each at `right`.
template <bool kIsBfloat, int kSlices>
INLINE void multiply_lines(float (&scores)[32], u32 left, u32 right) {
  begin_products();
#pragma unroll
  for (int slice = 0; slice < kSlices; ++slice)
    multiply<kIsBfloat, false, false>(scores, slice_of<false>(left, slice), slice_of<false>(right, slice),
                                      slice > 0);
  end_products();
}

template <bool kIsBfloat>
INLINE float from_half(u16 bits) {
  return kIsBfloat ? from_bf16(bits) : from_f16(bits);
}

/// A thread's weights, as the tensor cores take them.
template <bool kIsBfloat>
struct Rounded {
  u32 pairs[16];

  INLINE Rounded(const float (&weights)[32]) {
#pragma unroll
    for (int k = 0; k < 16; ++k) pairs[k] = to_pair<kIsBfloat>(weights[2 * k], weights[2 * k + 1]);
  }
  INLINE float operator[](int k) const { return from_half<kIsBfloat>(pairs[k / 2] >> k % 2 * 16); }
};

/// Starts to add the lines at `lines`, each times its weight.
template <bool kIsBfloat, int kCount>
INLINE void mix_lines(float (&sums)[kCount], const Rounded<kIsBfloat>& weights, u32 lines) {
  pin(sums);
  begin_products();
#pragma unroll
  for (int slice = 0; slice < 4; ++slice)
    multiply_held<kIsBfloat>(sums, weights.pairs + 4 * slice, slice_of<true>(lines, slice));
  end_products();
}

/// Without a bias, this makes the scores powers of two. With one they stay powers of e, so that a gradient
/// rounds them alike however large they are.
template <bool kIsBfloat, int kBiasRows, bool kRowsAreKeys>
INLINE void scale_and_bias(float (&scores)[32], float scale, const char* bias) {
#pragma unroll
  for (int k = 0; k < 32; ++k) {
    if constexpr (kBiasRows == 0) {
      scores[k] *= scale * kLog2E;
    } else {
      const int line = kBiasRows == 1 ? 0 : kRowsAreKeys ? column_of_score(k) : row_of_score(k);
      const int place = kRowsAreKeys ? row_of_score(k) : column_of_score(k & ~1);
      const int vector = kRowsAreKeys ? threadIdx.x / 32 * 2 + k % 4 / 2 : k / 4;
      const char* at = bias + line * kLineBytes + (vector ^ line % 8) * 16 + place % 8 * 2;
      const u16 bits =
          kRowsAreKeys ? *reinterpret_cast<const u16*>(at) : *reinterpret_cast<const u32*>(at) >> k % 2 * 16;
      scores[k] = fmaf(scores[k], scale, from_half<kIsBfloat>(bits));
    }
  }
}

/// For the last keys, or for those on the diagonal.
template <int kKeys, bool kIsCausal, bool kRowsAreKeys>
INLINE void hide_keys(float (&scores)[32]) {
#pragma unroll
  for (int k = 0; k < 32; ++k) {
    const int key = kRowsAreKeys ? row_of_score(k) : column_of_score(k);
    const int query = kRowsAreKeys ? column_of_score(k) : row_of_score(k);
    if (kIsCausal ? key > query : key > (kKeys - 1) % 64) scores[k] = minus_infinity();
  }
}

template <bool kIsBfloat, int kWidth, int kStages, int kSlices, int kKeys, int kBiasRows, bool kIsCausal>
struct Attention {
  static constexpr int kHeadBytes = kWidth * kLineBytes;
  static constexpr float kToPower = kBiasRows > 0 ? kLog2E : 1;
  typedef Ring<kStages, 2 * kHeadBytes + (kBiasRows > 0 ? kBoxBytes : 0), kBarrierBytes + kHeadBytes> Stages;

  static INLINE void start() { Stages::start(1, 4); }
  static INLINE int steps_for(int first_query) {
    return kIsCausal ? first_query / 64 + 1 : (kKeys + 63) / 64;
  }

  static INLINE void feed(int first_query, Head query, Head key, Head value, Head bias = {}) {
    if (!is_elected()) return;
    Stages ring;
#pragma unroll 1
    for (int step = 0; step < steps_for(first_query); ++step, ring.advance()) {
      ring.wait_until_free();
      arrive_expecting(ring.full(), (step == 0 ? 3 : 2) * kHeadBytes + kBiasRows * kLineBytes);
      if (step == 0) query.fetch<kWidth>(shared_start() + kBarrierBytes, ring.full(), first_query);
      key.fetch<kWidth>(ring.address(), ring.full(), 64 * step);
      value.fetch<kWidth>(ring.address() + kHeadBytes, ring.full(), 64 * step);
      bias.fetch_bias<kBiasRows>(ring.address() + 2 * kHeadBytes, ring.full(), first_query, 64 * step);
    }
  }

  /// A row whose scores are all minus infinity gives zeros, and a log total of zero. As in PyTorch's CUDA
  /// kernels, so does one whose scores overflow as powers of two.
  static INLINE void compute(float (&sums)[kWidth / 2], float (&log_totals)[2], int first_query,
                             float scale) {
    const int steps = steps_for(first_query);
    float highest[2] = {minus_infinity(), minus_infinity()};
    float totals[2] = {};
    Stages ring;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      float scores[32];
      ring.wait_until_full();
      multiply_lines<kIsBfloat, kSlices>(scores, shared_start() + kBarrierBytes, ring.address());
      wait_for_products<0>();
      pin(scores);
      scale_and_bias<kIsBfloat, kBiasRows, false>(scores, scale,
                                                  shared_memory() + ring.offset() + 2 * kHeadBytes);
      if ((kIsCausal || kKeys % 64 != 0) && step == steps - 1) hide_keys<kKeys, kIsCausal, false>(scores);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float top[1] = {highest[half]};
#pragma unroll
        for (int k = 2 * half; k < 32; k += 4) top[0] = fmaxf(top[0], fmaxf(scores[k], scores[k + 1]));
        combine_in_warp<1, 4>(top, [](float a, float b) { return fmaxf(a, b); });
        const float shift = top[0] * kToPower == minus_infinity() ? 0 : top[0];
        const float decay = power_of_two((highest[half] - shift) * kToPower);
        highest[half] = top[0];
        totals[half] *= decay;
#pragma unroll
        for (int k = 2 * half; k < 32; k += 4) {
          scores[k] = power_of_two((scores[k] - shift) * kToPower);
          scores[k + 1] = power_of_two((scores[k + 1] - shift) * kToPower);
          totals[half] += scores[k] + scores[k + 1];
        }
#pragma unroll
        for (int k = 2 * half; k < kWidth / 2; k += 4) sums[k] *= decay, sums[k + 1] *= decay;
      }
      mix_lines<kIsBfloat>(sums, scores, ring.address() + kHeadBytes);
      wait_for_products<0>();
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
    const int row = row_of_score(threadIdx.x % 2 * 2);
    if (threadIdx.x % 4 < 2 && row < rows) to[row] = threadIdx.x % 2 == 0 ? log_totals[0] : log_totals[1];
  }
};

/// The gradient of the queries, or those of the keys and the values side by side, for heads of up to 64
/// features. Each of the two computes the weights again, and so neither needs atomics.
template <bool kIsBfloat, int kStages, int kSlices, int kQueries, int kKeys, int kBiasRows, bool kIsCausal,
          bool kOfKeys>
struct AttentionGradient {
  static constexpr float kToPower = kBiasRows > 0 ? kLog2E : 1;
  static constexpr int kNumbersAt = (kBiasRows > 0 ? 3 : 2) * kBoxBytes;
  typedef Ring<kStages, kNumbersAt + 1024, kBarrierBytes + 2 * kBoxBytes> Stages;

  /// The two numbers of each query: the log of its total, and its result times that result's gradient.
  struct Numbers {
    const float* log_totals;
    const float* offsets;

    /// A query past the end gets no weight.
    INLINE void read(int query, float& log_total, float& offset) const {
      log_total = query < kQueries ? log_totals[query] * (kLog2E / kToPower) : -minus_infinity();
      offset = query < kQueries ? offsets[query] : 0;
      if (log_total == minus_infinity()) log_total = 0;
    }
  };

  static INLINE void start() { Stages::start(1, 4); }
  static INLINE int first_step(int first) { return kIsCausal && kOfKeys ? first / 64 : 0; }
  static INLINE int last_step(int first) {
    return kIsCausal && !kOfKeys ? first / 64 : ((kOfKeys ? kQueries : kKeys) - 1) / 64;
  }

  static INLINE void feed(int first, Numbers numbers, Head query, Head key, Head value, Head gradient,
                          Head bias = {}) {
    Stages ring;
#pragma unroll 1
    for (int step = first_step(first); step <= last_step(first); ++step, ring.advance()) {
      float passed[4];
#pragma unroll
      for (int k = 0; kOfKeys && k < 2; ++k)
        numbers.read(64 * step + 32 * k + threadIdx.x % 32, passed[k], passed[k + 2]);
      ring.wait_until_free();
#pragma unroll
      for (int k = 0; kOfKeys && k < 4; ++k) numbers_in(ring)[32 * k + threadIdx.x % 32] = passed[k];
      __syncwarp();
      if (!is_elected()) continue;
      const bool is_first = step == first_step(first);
      arrive_expecting(ring.full(), (is_first ? 4 : 2) * kBoxBytes + kBiasRows * kLineBytes);
      const auto fetch = [&](bool keys, u32 to, int position) {
        (keys ? key : query).fetch(to, ring.full(), position);
        (keys ? value : gradient).fetch(to + kBoxBytes, ring.full(), position);
      };
      if (is_first) fetch(kOfKeys, shared_start() + kBarrierBytes, first);
      fetch(!kOfKeys, ring.address(), 64 * step);
      bias.fetch_bias<kBiasRows>(ring.address() + 2 * kBoxBytes, ring.full(), kOfKeys ? 64 * step : first,
                                 kOfKeys ? first : 64 * step);
    }
  }

  static INLINE float* numbers_in(const Stages& ring) {
    return reinterpret_cast<float*>(shared_memory() + ring.offset() + kNumbersAt);
  }

  static INLINE void compute(float (&sums)[kOfKeys ? 64 : 32], Numbers numbers, int first, float scale) {
    float (*parts)[32] = reinterpret_cast<float (*)[32]>(sums);
    const u32 kept = shared_start() + kBarrierBytes;
    float own[2][2];
#pragma unroll
    for (int half = 0; !kOfKeys && half < 2; ++half)
      numbers.read(first + row_of_score(2 * half), own[0][half], own[1][half]);
    Stages ring;
    const auto number = [&](int which, int k) {
      if constexpr (!kOfKeys) return own[which][k % 4 / 2];
      const Words<8> pair =
          *reinterpret_cast<const Words<8>*>(numbers_in(ring) + 64 * which + column_of_score(k & ~1));
      return bits_as<float>(pair.words[k % 2]);
    };
#pragma unroll 1
    for (int step = first_step(first); step <= last_step(first); ++step, ring.advance()) {
      float weights[32];
      float slopes[32];
      const auto start_slopes = [&] {
        multiply_lines<kIsBfloat, kSlices>(slopes, kept + kBoxBytes, ring.address() + kBoxBytes);
      };
      ring.wait_until_full();
      multiply_lines<kIsBfloat, kSlices>(weights, kept, ring.address());
      // The keys' side has no registers for both at once.
      if (!kOfKeys) start_slopes();
      wait_for_products<kOfKeys ? 0 : 1>();
      pin(weights);
      scale_and_bias<kIsBfloat, kBiasRows, kOfKeys>(weights, scale,
                                                    shared_memory() + ring.offset() + 2 * kBoxBytes);
      if (kIsCausal ? step == first / 64 : !kOfKeys && kKeys % 64 != 0 && step == last_step(first))
        hide_keys<kKeys, kIsCausal, kOfKeys>(weights);
#pragma unroll
      for (int k = 0; k < 32; ++k) weights[k] = power_of_two((weights[k] - number(0, k)) * kToPower);
      const Rounded<kIsBfloat> rounded(weights);
      if constexpr (kOfKeys) {
        start_slopes();
        mix_lines(parts[1], rounded, ring.address() + kBoxBytes);
      }
      wait_for_products<kOfKeys ? 1 : 0>();
      pin(slopes);
#pragma unroll
      for (int k = 0; k < 32; ++k)
        slopes[k] = (kOfKeys ? rounded[k] : weights[k]) * (slopes[k] - number(1, k));
      mix_lines<kIsBfloat>(parts[0], slopes, ring.address());
      wait_for_products<0>();
      pin(sums);
      ring.release();
    }
#pragma unroll
    for (int k = 0; k < 32; ++k) sums[k] *= scale;
  }
};

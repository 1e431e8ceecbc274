// Matrix products, convolution and attention in float32. Weights are read where they lie, on every
// call, and results go block by block to an epilogue while they are still in cache.
#pragma once

#include <array>

#include "library/cpu/microkernels.h"
#include "support/thread_pool.h"

namespace firesteel::cpu {

/// A block of a result. Generated code reads its first seven 64-bit words.
struct Tile {
  const float* data;
  int64_t stride;
  int64_t batch;
  int64_t row_begin;
  int64_t row_end;
  int64_t column_begin;
  int64_t column_end;
  /// If set, the block is still to come and has no data. The epilogue only adds the memory that it will
  /// touch.
  Lookahead* ahead = nullptr;

  Tile announced_to(Lookahead& lookahead) const {
    return {nullptr, 0, batch, row_begin, row_end, column_begin, column_end, &lookahead};
  }
};

using Epilogue = FunctionRef<void(const Tile&)>;

struct Machine {
  const Microkernels& kernels;
  const ThreadPool& threads;
};

struct Strided {
  static constexpr int kMaxRank = 5;
  const void* data = nullptr;
  DType dtype = DType::F32;
  std::array<int64_t, kMaxRank> sizes{};
  std::array<int64_t, kMaxRank> strides{};

  const void* at(int64_t offset) const { return static_cast<const char*>(data) + offset * byte_size(dtype); }
};

/// a[B, M, K] * b[B, K, N]. Each matrix has a unit stride in one of its dimensions.
void matmul(const Machine& machine, const Strided& a, const Strided& b, Epilogue epilogue);

struct ConvolutionGeometry {
  std::array<int64_t, 3> stride;
  std::array<int64_t, 3> padding;
  std::array<int64_t, 3> dilation;
  std::array<int64_t, 3> result;
  int64_t groups;
};

/// Over [N, C, D, H, W], with a unit stride along W and contiguous weights. A tile's rows are
/// channels, and its columns are flat positions.
void convolution(const Machine& machine, const Strided& input, const Strided& weight,
                 const ConvolutionGeometry& geometry, Epilogue epilogue);

/// Over [B, H, L, D], with unit strides last. A tile's batch is `b * H + h`.
struct AttentionOperands {
  Strided query;
  Strided key;
  Strided value;
  Strided bias;  // without data if there is none
  float scale;
  bool causal;
};

void attention(const Machine& machine, const AttentionOperands& operands, Epilogue epilogue);

}  // namespace firesteel::cpu

// The cache blocking and threading that matrix products and convolutions share.
#pragma once

#include <algorithm>

#include "library/cpu/contractions.h"

namespace firesteel::cpu {

struct Span {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool contains(int64_t index) const { return index >= begin && index < end; }
  /// Part `index` of `count` nearly equal parts, which start at multiples of `unit`.
  Span part(int64_t index, int64_t count, int64_t unit = 1) const {
    const int64_t units = (size() + unit - 1) / unit;
    return {std::min(end, begin + units * index / count * unit),
            std::min(end, begin + units * (index + 1) / count * unit)};
  }
};

struct Matrix {
  const void* data;
  DType dtype;
  int64_t row_stride;
  int64_t column_stride;

  Matrix transposed() const { return {data, dtype, column_stride, row_stride}; }
  /// The block as it lies in memory: by rows if those are contiguous, else by columns.
  Rows block(Span rows, Span columns) const;
  /// Copies the block to float32 rows.
  void pack(const Microkernels& kernels, Span rows, Span columns, float* target, int64_t target_stride) const;
};

/// C[rows, columns] = A[rows, depth] * B[depth, columns], for each batch.
struct BlockedProduct {
  int64_t batches;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  int64_t depth_unit;  // B is packed in multiples of this
  bool is_pairs;       // each step of depth is two bfloat16 values, which pass for one float32
  FunctionRef<Matrix(int64_t batch)> a;
  FunctionRef<void(int64_t batch, Span depth, Span columns, float* panel, int64_t panel_stride)> pack_b;
  /// The memory that `pack_b` will read, if it is worth fetching ahead.
  FunctionRef<Rows(int64_t batch, Span depth, Span columns)> source_of_b;
  Epilogue finish;
};

void multiply_blocked(const Machine& machine, const BlockedProduct& product);

/// How many threads pay for themselves on this many cycles of work.
inline int64_t threads_for(const ThreadPool& threads, int64_t cycles) {
  constexpr int64_t kCyclesPerThread = 12000;
  return cycles < 2 * kCyclesPerThread ? 1 : std::min(cycles / kCyclesPerThread, threads.size());
}

}  // namespace firesteel::cpu

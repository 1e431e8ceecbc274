#include "library/cpu/blocked_product.h"
#include "support/scratch.h"

namespace firesteel::cpu {
namespace {

struct Factors {
  const Strided& a;
  const Strided& b;
  bool transposed = false;  // compute B^T A^T instead

  int64_t batches() const { return a.sizes[0]; }
  int64_t rows() const { return transposed ? b.sizes[2] : a.sizes[1]; }
  int64_t columns() const { return transposed ? a.sizes[1] : b.sizes[2]; }
  int64_t depth() const { return a.sizes[2]; }
  Matrix left(int64_t batch) const { return transposed ? matrix(b, batch).transposed() : matrix(a, batch); }
  Matrix right(int64_t batch) const { return transposed ? matrix(a, batch).transposed() : matrix(b, batch); }

  /// Any stride is right for a size of one, so take the one that leaves a unit stride.
  static Matrix matrix(const Strided& x, int64_t batch) {
    Matrix result{x.at(batch * x.strides[0]), x.dtype, x.strides[1], x.strides[2]};
    if (result.row_stride != 1 && result.column_stride != 1)
      (x.sizes[2] == 1 ? result.column_stride : result.row_stride) = 1;
    return result;
  }
};

void finish_transposed(const Microkernels& kernels, const Tile& tile, Epilogue epilogue) {
  if (tile.ahead != nullptr)
    return epilogue({nullptr, 0, tile.batch, tile.column_begin, tile.column_end, tile.row_begin, tile.row_end,
                     tile.ahead});
  thread_local Scratch memory;
  const int64_t rows = tile.row_end - tile.row_begin;
  const int64_t stride = round_up(rows, kernels.lanes);
  constexpr int64_t kStrip = 64;  // stays in the L1 cache
  float* turned = memory.reserve<float>(kStrip * stride);
  for (int64_t first = tile.column_begin; first < tile.column_end; first += kStrip) {
    const int64_t count = std::min(kStrip, tile.column_end - first);
    kernels.transpose({tile.data + (first - tile.column_begin), DType::F32, tile.stride, rows, count}, turned,
                      stride);
    epilogue({turned, stride, tile.batch, first, first + count, tile.row_begin, tile.row_end});
  }
}

/// With few rows, the time goes into reading the right factor once, so nothing is packed.
void multiply_thin(const Machine& machine, const Factors& factors, Epilogue finish) {
  const Microkernels& kernels = machine.kernels;
  const int64_t rows = factors.rows();
  const Span depth{0, factors.depth()};
  const int64_t per_batch = ceil_div(factors.columns(), kernels.lanes);
  const Span all{0, factors.batches() * per_batch};
  const int64_t threads = std::min(
      threads_for(machine.threads, all.size() * depth.size() * std::max<int64_t>(rows, 4)), all.size());
  machine.threads.run(threads, [&](int64_t task) {
    thread_local Scratch memory;
    constexpr int64_t kMaxColumns = 2048;
    const int64_t x_stride = round_up(depth.size(), kernels.lanes);
    float* sums = memory.reserve<float>(rows * (kMaxColumns + x_stride));
    float* x = sums + rows * kMaxColumns;
    const Span own = all.part(task, threads);
    int64_t packed_batch = -1;
    for (int64_t vector = own.begin; vector < own.end;) {
      const int64_t batch = vector / per_batch;
      const int64_t count =
          std::min({own.end - vector, (batch + 1) * per_batch - vector, kMaxColumns / kernels.lanes});
      const int64_t first = vector % per_batch * kernels.lanes;
      const Span columns{first, std::min(first + count * kernels.lanes, factors.columns())};
      if (std::exchange(packed_batch, batch) != batch)
        factors.left(batch).pack(kernels, {0, rows}, depth, x, x_stride);
      Matrix w = factors.right(batch);
      const bool by_dots = w.row_stride == 1;
      const Rows weights = by_dots ? w.transposed().block(columns, depth) : w.block(depth, columns);
      const int64_t c_stride = count * kernels.lanes;
      (by_dots ? kernels.dot_rows : kernels.mix_rows)({x, DType::F32, x_stride, rows, depth.size()}, weights,
                                                      sums, c_stride);
      finish({sums, c_stride, batch, 0, rows, columns.begin, columns.end});
      vector += count;
    }
  });
}

/// Whether each two neighbours along a row can be read as one word.
bool has_paired_rows(const Matrix& x) {
  return x.dtype == DType::BF16 && x.column_stride == 1 && x.row_stride % 2 == 0;
}

Matrix as_pairs(const Matrix& x) { return {x.data, DType::F32, x.row_stride / 2, 1}; }

bool multiplies_pairs(const Factors& factors, const Microkernels& kernels) {
  const Matrix right = factors.right(0);
  return can_multiply_pairs(kernels) && factors.depth() % 2 == 0 && has_paired_rows(factors.left(0)) &&
         (has_paired_rows(right.transposed()) || (right.dtype == DType::BF16 && right.column_stride == 1));
}

/// Cycles for one batch, apart from a common factor.
double cost_of(const Factors& factors, const Microkernels& kernels) {
  constexpr double kCopy = 2;
  constexpr double kTranspose = 4;
  const bool is_pairs = multiplies_pairs(factors, kernels);
  const auto vectors = static_cast<double>(ceil_div(factors.columns(), kernels.lanes));
  const auto rows = static_cast<double>(factors.rows());
  const double depth = static_cast<double>(factors.depth()) / (is_pairs ? 2 : 1);
  const Matrix left = factors.left(0);
  double cost = vectors * depth * (rows / 2 + (factors.right(0).column_stride == 1 ? kCopy : kTranspose));
  // A left factor that cannot be read in place is converted again for each block of columns.
  constexpr double kVectorsPerBlock = 8;
  const double conversions =
      std::max(1.0, vectors / kVectorsPerBlock) * rows * depth / static_cast<double>(kernels.lanes);
  if (!is_pairs && (left.column_stride != 1 || left.dtype != DType::F32))
    cost += conversions * (left.column_stride == 1 ? kCopy : kTranspose);
  return factors.transposed ? cost + vectors * rows * kTranspose : cost;
}

void multiply_packed(const Machine& machine, const Factors& factors, Epilogue finish) {
  const Microkernels& kernels = machine.kernels;
  const bool is_pairs = multiplies_pairs(factors, kernels);
  const int64_t step = is_pairs ? 2 : 1;
  const auto source = [&](int64_t batch, Span depth, Span columns) {
    return factors.right(batch).block({depth.begin * step, depth.end * step}, columns);
  };
  const auto pack = [&](int64_t batch, Span depth, Span columns, float* panel, int64_t stride) {
    const Matrix right = factors.right(batch);
    if (is_pairs && right.column_stride == 1)
      return kernels.interleave(source(batch, depth, columns), panel, stride);
    (is_pairs ? as_pairs(right.transposed()).transposed() : right)
        .pack(kernels, depth, columns, panel, stride);
  };
  // The larger factor is the one that comes from main memory.
  const bool fetch_right = factors.columns() > factors.rows();
  multiply_blocked(
      machine,
      {.batches = factors.batches(),
       .rows = factors.rows(),
       .columns = factors.columns(),
       .depth = factors.depth() / step,
       .depth_unit = kPauseDepth,
       .is_pairs = is_pairs,
       .a = [&](int64_t batch) { return is_pairs ? as_pairs(factors.left(batch)) : factors.left(batch); },
       .pack_b = pack,
       .source_of_b = [&](int64_t batch, Span depth,
                          Span columns) { return fetch_right ? source(batch, depth, columns) : Rows{}; },
       .finish = finish});
}

}  // namespace

void matmul(const Machine& machine, const Strided& a, const Strided& b, Epilogue epilogue) {
  const Factors direct{a, b};
  const Factors turned{a, b, true};
  const bool is_thin = std::min(direct.rows(), turned.rows()) <= kThinRows;
  const bool turn = is_thin ? turned.rows() < direct.rows()
                            : cost_of(turned, machine.kernels) < cost_of(direct, machine.kernels);
  const Factors& factors = turn ? turned : direct;
  const auto finish = [&](const Tile& tile) {
    turn ? finish_transposed(machine.kernels, tile, epilogue) : epilogue(tile);
  };
  (is_thin ? multiply_thin : multiply_packed)(machine, factors, finish);
}

}  // namespace firesteel::cpu

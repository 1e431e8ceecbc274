// A block of B is packed to stay in the L2 cache. The rows of A then stream past it a chunk at a
// time, and while one chunk is multiplied the next thing needed from memory is prefetched.
#include "library/cpu/blocked_product.h"

#include <vector>

#include "support/scratch.h"

namespace firesteel::cpu {
namespace {

constexpr int64_t kBlockFloats = int64_t{96} << 10;  // of packed B
constexpr int64_t kMaxDepth = 1536;
constexpr int64_t kMaxBlockColumns = 512;
constexpr int64_t kChunkRows = 48;         // whole tiles, and whole vectors once transposed
constexpr int64_t kMaxPartialRows = 1536;  // whose sums are kept between blocks of depth

struct Block {
  int64_t batch;
  Span rows;
  Span vectors;
  Span depth;
};

/// A last vector with so few columns is done by dot products, which leave no lane idle. Gives their number.
int64_t thin_columns(const Microkernels& kernels, const BlockedProduct& product) {
  const int64_t rest = product.columns % kernels.lanes;
  const bool pays =
      rest <= kernels.lanes / 4 && product.columns > kernels.lanes && product.depth >= 8 * kernels.lanes;
  return pays && !product.is_pairs ? rest : 0;
}

class Worker {
 public:
  Worker(const Microkernels& kernels, const BlockedProduct& product) : kernels_(kernels), product_(product) {}

  /// `vectors` counts through the columns of all batches.
  void run(Span rows, Span vectors) {
    thread_local std::vector<Block> blocks;
    blocks.clear();
    const int64_t per_batch = ceil_div(product_.columns, kernels_.lanes);
    for (int64_t batch = vectors.begin / per_batch; batch * per_batch < vectors.end; ++batch) {
      const int64_t first = batch * per_batch;
      list_blocks(blocks, batch, rows,
                  {std::max<int64_t>(vectors.begin - first, 0), std::min(vectors.end - first, per_batch)});
    }
    for (size_t k = 0; k < blocks.size(); ++k)
      multiply(blocks[k], k + 1 < blocks.size() ? &blocks[k + 1] : nullptr);
  }

 private:
  void list_blocks(std::vector<Block>& blocks, int64_t batch, Span rows, Span vectors) const {
    const Span depth{0, product_.depth};
    const int64_t depth_parts =
        std::clamp<int64_t>(ceil_div(depth.size(), kMaxDepth), 1,
                            std::max<int64_t>(ceil_div(depth.size(), product_.depth_unit), 1));
    const int64_t row_parts = depth_parts > 1 ? ceil_div(rows.size(), kMaxPartialRows) : 1;
    const int64_t columns =
        std::min(kBlockFloats / std::max<int64_t>(ceil_div(depth.size(), depth_parts), 1), kMaxBlockColumns);
    const int64_t panels = std::max<int64_t>(columns / kernels_.lanes / kernels_.panel_vectors, 1);
    const int64_t column_parts = ceil_div(without_thin(vectors).size(), panels * kernels_.panel_vectors);
    for (int64_t j = 0; j < column_parts; ++j) {
      for (int64_t i = 0; i < row_parts; ++i) {
        for (int64_t k = 0; k < depth_parts; ++k) {
          blocks.push_back({batch, rows.part(i, row_parts, kChunkRows), vectors.part(j, column_parts),
                            depth.part(k, depth_parts, product_.depth_unit)});
        }
      }
    }
  }

  Span columns_of(Span vectors) const {
    return {vectors.begin * kernels_.lanes, std::min(vectors.end * kernels_.lanes, product_.columns)};
  }

  Span without_thin(Span vectors) const {
    const bool has_thin = vectors.size() > 1 && vectors.end * kernels_.lanes > product_.columns &&
                          thin_columns(kernels_, product_) > 0;
    return {vectors.begin, vectors.end - (has_thin ? 1 : 0)};
  }

  /// The columns after `wide`, each as a row. `spare` has room for a vector of them.
  Rows pack_thin(const Block& block, Span wide, float* spare) const {
    const Span columns = columns_of({wide.end, block.vectors.end});
    if (columns.size() <= 0) return {};
    thread_local Scratch memory;
    const int64_t stride = round_up(block.depth.size(), kernels_.lanes);
    float* rows = memory.reserve<float>(columns.size() * stride);
    product_.pack_b(block.batch, block.depth, columns, spare, kernels_.lanes);
    kernels_.transpose({spare, DType::F32, kernels_.lanes, block.depth.size(), columns.size()}, rows, stride);
    return {rows, DType::F32, stride, columns.size(), block.depth.size()};
  }

  void multiply_thin(const Rows& thin, const Rows& chunk, float* c, int64_t c_stride, bool accumulate) const {
    std::array<float, kThinRows * kChunkRows> sums;  // NOLINT(cppcoreguidelines-pro-type-member-init)
    kernels_.dot_rows(thin, chunk, sums.data(), kChunkRows);
    for (int64_t row = 0; row < chunk.count; ++row, c += c_stride) {
      for (int64_t k = 0; k < thin.count; ++k) c[k] = sums[k * kChunkRows + row] + (accumulate ? c[k] : 0);
    }
  }

  Rows first_chunk(const Block& block) const {
    return product_.a(block.batch)
        .block({block.rows.begin, std::min(block.rows.begin + kChunkRows, block.rows.end)}, block.depth);
  }

  void multiply(const Block& block, const Block* next) {
    thread_local Scratch b_memory;
    thread_local Scratch c_memory;
    const int64_t lanes = kernels_.lanes;
    const int64_t depth = block.depth.size();
    const Span wide = without_thin(block.vectors);
    const int64_t panels = ceil_div(wide.size(), kernels_.panel_vectors);
    float* packed = b_memory.reserve<float>(block.vectors.size() * lanes * depth);
    const auto panel_at = [&](Span vectors) {
      return packed + (vectors.begin - block.vectors.begin) * lanes * depth;
    };
    for (int64_t panel = 0; panel < panels; ++panel) {
      const Span vectors = wide.part(panel, panels);
      product_.pack_b(block.batch, block.depth, columns_of(vectors), panel_at(vectors),
                      vectors.size() * lanes);
    }

    const Rows thin = pack_thin(block, wide, panel_at({wide.end, block.vectors.end}));

    const bool is_whole = depth == product_.depth;
    // An odd number of vectors keeps the rows of C out of each other's cache sets.
    const int64_t c_stride = (block.vectors.size() | 1) * lanes;
    float* sums = c_memory.reserve<float>((is_whole ? kChunkRows : block.rows.size()) * c_stride);
    const Matrix a = product_.a(block.batch);
    const Rows next_b =
        next ? product_.source_of_b(next->batch, next->depth, columns_of(next->vectors)) : Rows{};
    const Span columns = columns_of(block.vectors);
    const bool finishes = block.depth.end == product_.depth;
    const int64_t chunks = ceil_div(block.rows.size(), kChunkRows);

    for (int64_t first = block.rows.begin; first < block.rows.end; first += kChunkRows) {
      const Span rows{first, std::min(first + kChunkRows, block.rows.end)};
      float* c = sums + (is_whole ? 0 : (first - block.rows.begin) * c_stride);
      const Tile tile{c, c_stride, block.batch, rows.begin, rows.end, columns.begin, columns.end};
      Lookahead ahead;
      if (finishes) product_.finish(tile.announced_to(ahead));
      if (next_b.count > 0) {
        const Span part = Span{0, next_b.count}.part((first - block.rows.begin) / kChunkRows, chunks);
        ahead.add(
            {static_cast<const char*>(next_b.data) + part.begin * next_b.stride * byte_size(next_b.dtype),
             next_b.dtype, next_b.stride, part.size(), next_b.length});
      } else if (rows.end < block.rows.end) {
        ahead.add(a.block({rows.end, std::min(rows.end + kChunkRows, block.rows.end)}, block.depth));
      } else if (next != nullptr) {
        ahead.add(first_chunk(*next));
      }
      ahead.spread_over(panels * ceil_div(rows.size(), kTileRows) * ceil_div(depth, kPauseDepth));
      const Rows chunk = as_float_rows(a, rows, block.depth);
      for (int64_t panel = 0; panel < panels; ++panel) {
        const Span vectors = wide.part(panel, panels);
        kernels_.multiply({.a = static_cast<const float*>(chunk.data),
                           .a_row_stride = chunk.stride,
                           .a_depth_stride = 1,
                           .b = panel_at(vectors),
                           .c = c + (vectors.begin - block.vectors.begin) * lanes,
                           .c_stride = c_stride,
                           .rows = rows.size(),
                           .vectors = vectors.size(),
                           .depth = depth,
                           .accumulate = block.depth.begin > 0,
                           .is_pairs = product_.is_pairs,
                           .ahead = &ahead});
      }
      if (thin.count > 0)
        multiply_thin(thin, chunk, c + wide.size() * lanes, c_stride, block.depth.begin > 0);
      if (finishes) product_.finish(tile);
    }
  }

  Rows as_float_rows(const Matrix& a, Span rows, Span depth) const {
    if (a.dtype == DType::F32 && a.column_stride == 1) return a.block(rows, depth);
    thread_local Scratch memory;
    const int64_t stride = round_up(depth.size(), kernels_.lanes);
    float* converted = memory.reserve<float>(rows.size() * stride);
    a.pack(kernels_, rows, depth, converted, stride);
    return {converted, DType::F32, stride, rows.size(), depth.size()};
  }

  const Microkernels& kernels_;
  const BlockedProduct& product_;
};

}  // namespace

Rows Matrix::block(Span rows, Span columns) const {
  const void* first = static_cast<const char*>(data) +
                      (rows.begin * row_stride + columns.begin * column_stride) * byte_size(dtype);
  if (column_stride == 1) return {first, dtype, row_stride, rows.size(), columns.size()};
  return {first, dtype, column_stride, columns.size(), rows.size()};
}

void Matrix::pack(const Microkernels& kernels, Span rows, Span columns, float* target,
                  int64_t target_stride) const {
  (column_stride == 1 ? kernels.copy : kernels.transpose)(block(rows, columns), target, target_stride);
}

void multiply_blocked(const Machine& machine, const BlockedProduct& product) {
  const int64_t vectors = product.batches * ceil_div(product.columns, machine.kernels.lanes);
  const int64_t threads = threads_for(machine.threads, vectors * product.rows * (product.depth / 2 + 4));
  // Threads that share columns each pack them, and threads that share rows each read them.
  const auto cycles_per_depth = [&](int64_t row_parts) {
    const int64_t rows = round_up(ceil_div(product.rows, row_parts), kTileRows);
    const int64_t own_vectors = ceil_div(
        vectors - (thin_columns(machine.kernels, product) > 0 ? product.batches : 0), threads / row_parts);
    constexpr int64_t kPackCycles = 4;
    constexpr int64_t kRowsPerCycle = 12;
    return own_vectors * (rows / 2 + kPackCycles) + rows / kRowsPerCycle;
  };
  int64_t row_parts = 1;
  for (int64_t parts = 2; parts <= threads; ++parts) {
    if (cycles_per_depth(parts) < cycles_per_depth(row_parts)) row_parts = parts;
  }
  const int64_t column_parts = threads / row_parts;
  machine.threads.run(row_parts * column_parts, [&](int64_t task) {
    const Span rows = Span{0, product.rows}.part(
        task % row_parts, row_parts, product.rows > kChunkRows * row_parts * 4 ? kChunkRows / 4 : 2);
    const Span own_vectors = Span{0, vectors}.part(task / row_parts, column_parts);
    if (rows.size() > 0 && own_vectors.size() > 0) Worker(machine.kernels, product).run(rows, own_vectors);
  });
}

bool can_multiply_pairs([[maybe_unused]] const Microkernels& kernels) {
#if defined(__x86_64__)
  return &kernels == &kAvx512Microkernels && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

const Microkernels& microkernels_for([[maybe_unused]] Isa isa) {
#if defined(__x86_64__)
  if (isa != Isa::Baseline) return isa == Isa::Avx512 ? kAvx512Microkernels : kAvx2Microkernels;
#endif
  return kBaselineMicrokernels;
}

}  // namespace firesteel::cpu

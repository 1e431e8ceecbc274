// Winograd's F(2x2, 3x3): each square of four results takes 16 multiplications for a channel, not 36.
// Filters and 4x4 windows are transformed, multiplied as 16 matrix products, and transformed back.
// Each thread transforms what it needs itself, which costs less than fetching it from another's cache.
#include <numeric>
#include <ranges>

#include "library/cpu/convolutions.h"
#include "library/cpu/window_packer.h"
#include "support/scratch.h"

namespace firesteel::cpu {
namespace {

constexpr int64_t kPlanes = 16;
constexpr int64_t kChunkRows = 36;
constexpr int64_t kChunkFilters = 6144;  // of a stream, which then stay in the L2 cache

Point squares_of(const ConvolutionGeometry& geometry) {
  return {1, ceil_div(geometry.result[1], 2), ceil_div(geometry.result[2], 2)};
}

/// 16 matrices of one shape.
struct Planes {
  float* data;
  int64_t stride;

  /// The stride keeps the planes out of each other's cache sets.
  static int64_t stride_for(int64_t floats) { return (ceil_div(floats, 16) | 1) * 16; }
  static Planes in(Scratch& memory, int64_t floats) {
    return {memory.reserve<float>(kPlanes * stride_for(floats)), stride_for(floats)};
  }
  Planes from(int64_t offset) const { return {data + offset, stride}; }
};

/// Squares that are multiplied together.
struct Panel {
  Span squares;  // counted through all images
  int64_t width;
  const SquareRun* runs;
};

thread_local Scratch filter_memory;
thread_local Scratch window_memory;

class Winograd {
 public:
  Winograd(const Machine& machine, const Convolution& convolution)
      : machine_(machine),
        kernels_(machine.kernels),
        convolution_(convolution),
        input_(convolution.input),
        geometry_(convolution.geometry),
        channels_(convolution.weight.sizes[1]),
        filter_stride_(round_up(channels_, kernels_.lanes)),
        rows_(convolution.weight.sizes[0] / geometry_.groups),
        squares_(squares_of(geometry_)),
        square_count_(input_.sizes[0] * squares_[1] * squares_[2]),
        vectors_{0, ceil_div(square_count_, kernels_.lanes)} {}

  /// For one group, on one thread.
  int64_t cycles(int64_t rows, int64_t vectors) const {
    constexpr int64_t kFilterCycles = 100;  // with the wait for them from memory
    // Short rows of squares fill a vector in more steps.
    const int64_t runs = ceil_div(kernels_.lanes, squares_[2]) + 1;
    const int64_t window_cycles = 40 + 10 * runs;
    const int64_t result_cycles = 20 + 4 * runs;
    return vectors * (rows * (channels_ * kPlanes / 2 + result_cycles) + channels_ * window_cycles) +
           rows * filter_stride_ / kernels_.lanes * kFilterCycles;
  }
  int64_t cycles() const { return cycles(rows_, vectors_.size()); }

  void run() const {
    const int64_t groups = geometry_.groups;
    const int64_t threads = threads_for(machine_.threads, groups * cycles());
    const int64_t parts = groups >= 4 * threads ? 1 : threads / std::gcd(groups, threads);
    const auto cost = [&](int64_t row_parts) {
      return cycles(round_up(ceil_div(rows_, row_parts), 2), ceil_div(vectors_.size(), parts / row_parts));
    };
    const int64_t row_parts = std::ranges::min(std::views::iota(int64_t{1}, parts + 1), {}, cost);
    const int64_t column_parts = parts / row_parts;
    share_tasks(machine_.threads, threads, groups * row_parts * column_parts, [&](int64_t task) {
      const int64_t group = task / row_parts / column_parts;
      const Span rows = rows_of(group).part(task % row_parts, row_parts, 2);
      const Span vectors = vectors_.part(task / row_parts % column_parts, column_parts);
      // The smaller factor is kept while the other streams past, in blocks that bound its memory.
      constexpr int64_t kMostKept = 1 << 17;  // filters or windows, of 64 bytes each
      const bool keeps_windows = vectors.size() * kernels_.lanes < 2 * rows.size();
      const int64_t blocks =
          ceil_div(channels_ * (keeps_windows ? vectors.size() * kernels_.lanes : rows.size()), kMostKept);
      for (int64_t block = 0; block < blocks; ++block) {
        const Span some_rows = keeps_windows ? rows : rows.part(block, blocks, kTileRows);
        const Span some_vectors = keeps_windows ? vectors.part(block, blocks) : vectors;
        if (some_rows.size() == 0 || some_vectors.size() == 0) continue;
        keeps_windows ? stream_filters(some_rows, some_vectors) : stream_windows(some_rows, some_vectors);
      }
    });
  }

 private:
  void stream_windows(Span all_rows, Span vectors) const {
    const Planes filters = Planes::in(filter_memory, all_rows.size() * filter_stride_);
    transform_filters(all_rows, filters);
    const int64_t panels = ceil_div(vectors.size(), kernels_.panel_vectors);
    const int64_t chunks = ceil_div(all_rows.size(), kChunkRows);
    for (int64_t number = 0; number < panels; ++number) {
      const Panel panel = panel_of(vectors.part(number, panels));
      const Planes windows = Planes::in(window_memory, channels_ * panel.width);
      transform_windows(panel, all_rows, windows);
      for (int64_t chunk = 0; chunk < chunks; ++chunk) {
        const Span rows = all_rows.part(chunk, chunks, kTileRows);
        const Planes own = filters.from((rows.begin - all_rows.begin) * filter_stride_);
        multiply(own, rows, windows, panel, {});
      }
    }
  }

  void stream_filters(Span all_rows, Span vectors) const {
    const int64_t panels = ceil_div(vectors.size(), kernels_.panel_vectors);
    const int64_t stride = Planes::stride_for(channels_ * ceil_div(vectors.size(), panels) * kernels_.lanes);
    auto* const kept = window_memory.reserve<float>(panels * kPlanes * stride);
    const int64_t chunk_rows = std::clamp<int64_t>(kChunkFilters / channels_, 2 * kTileRows, kChunkRows);
    const int64_t chunks = ceil_div(all_rows.size(), chunk_rows);
    const Strided& weight = convolution_.weight;
    const int64_t length = 9 * channels_;
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      const Span rows = all_rows.part(chunk, chunks, kTileRows);
      const Planes filters = Planes::in(filter_memory, rows.size() * filter_stride_);
      transform_filters(rows, filters);
      for (int64_t number = 0; number < panels; ++number) {
        const Panel panel = panel_of(vectors.part(number, panels));
        const Planes windows{kept + number * kPlanes * stride, stride};
        if (chunk == 0) transform_windows(panel, rows, windows);
        const Span next = all_rows.part(chunk + 1, chunks, kTileRows).part(number, panels);
        multiply(filters, rows, windows, panel,
                 {weight.at(next.begin * length), weight.dtype, length, next.size(), length});
      }
    }
  }

  Span rows_of(int64_t group) const { return {group * rows_, (group + 1) * rows_}; }

  /// Of the square's first result, if every image had an even number of rows.
  int64_t place_of(int64_t square) const {
    return 2 * (square / squares_[2] * geometry_.result[2] + square % squares_[2]);
  }

  /// The result is valid until the next call on this thread.
  Panel panel_of(Span vectors) const {
    thread_local std::vector<SquareRun> runs;
    runs.clear();
    const Span squares{vectors.begin * kernels_.lanes, std::min(vectors.end * kernels_.lanes, square_count_)};
    const int64_t width = geometry_.result[2];
    const int64_t half = kernels_.lanes / 2;
    for (int64_t square = squares.begin; square < squares.end;) {
      const auto [image, y, x] = point_at(square, squares_);
      const int64_t lane = square % half;
      const int64_t count = std::min({squares_[2] - x, squares.end - square, half - lane});
      const int64_t top = 2 * y - geometry_.padding[1];
      const int64_t left = 2 * x - geometry_.padding[2];
      const auto columns = [&](int64_t first, int64_t size) {
        const Span inside = steps_inside(first, 1, 2 * count, size);
        return lane_mask(2 * lane + inside.begin, 2 * lane + inside.end);
      };
      const Span rows = steps_inside(top, 1, 4, input_.sizes[3]);
      runs.push_back({.source = image * input_.strides[0] + top * input_.strides[3] + left - 2 * lane,
                      .target = place_of(square) - place_of(squares.begin) - 2 * lane,
                      .rows = lane_mask(rows.begin, rows.end),
                      .columns = {columns(left, input_.sizes[4]), columns(left + 2, input_.sizes[4])},
                      .results = columns(2 * x, width),
                      .ends_half = lane + count == half || square + count == squares.end});
      square += count;
    }
    runs.push_back({.ends_half = true});  // for a last half that is empty
    return {squares, vectors.size() * kernels_.lanes, runs.data()};
  }

  void transform_filters(Span rows, Planes filters) const {
    thread_local Scratch memory;
    const Strided& weight = convolution_.weight;
    const int64_t length = 9 * channels_;
    for (int64_t row = rows.begin; row < rows.end; ++row, filters.data += filter_stride_) {
      const void* taps = weight.at(row * length);
      if (weight.dtype != DType::F32) {
        auto* converted = memory.reserve<float>(9 * filter_stride_);
        kernels_.copy({std::exchange(taps, converted), weight.dtype, 0, 1, length}, converted, 0);
      }
      kernels_.winograd.filters(static_cast<const float*>(taps), channels_, filters.data, filters.stride);
    }
  }

  static Squares squares_in(const Panel& panel, int64_t channels, Planes planes) {
    return {panel.runs, channels, panel.width, planes.data, planes.stride};
  }

  /// In the channels that these rows read.
  void transform_windows(const Panel& panel, Span rows, Planes windows) const {
    kernels_.winograd.windows(
        squares_in(panel, channels_, windows),
        static_cast<const float*>(input_.at(rows.begin / rows_ * channels_ * input_.strides[1])),
        input_.strides[1], input_.strides[3]);
  }

  void multiply(Planes filters, Span rows, Planes windows, const Panel& panel,
                const Rows& wanted_next) const {
    thread_local Scratch memory;
    const Planes sums = Planes::in(memory, rows.size() * panel.width);
    Lookahead ahead;
    ahead.add(wanted_next);
    for_each_tile(panel, rows,
                  [&](const Tile& tile, int64_t) { convolution_.epilogue(tile.announced_to(ahead)); });
    ahead.spread_over(kPlanes * ceil_div(rows.size(), kTileRows) * ceil_div(channels_, kPauseDepth));
    for (int64_t plane = 0; plane < kPlanes; ++plane) {
      kernels_.multiply({.a = filters.data + plane * filters.stride,
                         .a_row_stride = filter_stride_,
                         .a_depth_stride = 1,
                         .b = windows.data + plane * windows.stride,
                         .c = sums.data + plane * sums.stride,
                         .c_stride = panel.width,
                         .rows = rows.size(),
                         .vectors = panel.width / kernels_.lanes,
                         .depth = channels_,
                         .ahead = &ahead});
    }
    finish(panel, rows, sums);
  }

  /// The results are laid out as in their images, so that whole rows go to the epilogue together.
  void finish(const Panel& panel, Span rows, Planes sums) const {
    thread_local Scratch memory;
    const int64_t width = geometry_.result[2];
    const int64_t origin = place_of(panel.squares.begin);
    const int64_t stride = Planes::stride_for(place_of(panel.squares.end) - origin + width + 2);
    float* results = memory.reserve<float>(rows.size() * stride);
    const bool are_finite =
        kernels_.winograd.results(squares_in(panel, rows.size(), sums), results, stride, width);

    for_each_tile(panel, rows, [&](Tile tile, int64_t place) {
      tile.data = results + place - origin;
      tile.stride = stride;
      are_finite ? convolution_.epilogue(tile) : compute_directly(tile);
    });
  }

  /// Each tile is some whole rows of an image, or a part of one.
  template <class Visit>
  void for_each_tile(const Panel& panel, Span rows, const Visit& visit) const {
    const int64_t width = geometry_.result[2];
    for (int64_t square = panel.squares.begin; square < panel.squares.end;) {
      const auto [image, y, x] = point_at(square, squares_);
      const int64_t left = panel.squares.end - square;
      const int64_t lines = x == 0 ? std::min(left / squares_[2], squares_[1] - y) : 0;
      const int64_t count = lines > 0 ? lines * squares_[2] : std::min(squares_[2] - x, left);
      const int64_t height = std::min(2 * std::max<int64_t>(lines, 1), geometry_.result[1] - 2 * y);
      const int64_t together = lines > 0 ? height : 1;
      for (int64_t row = 0; row < height; row += together) {
        const int64_t start = (2 * y + row) * width + 2 * x;
        visit(Tile{nullptr, 0, image, rows.begin, rows.end, start,
                   start + together * std::min(2 * count, width - 2 * x)},
              place_of(square) + row * width);
      }
      square += count;
    }
  }

  /// The transforms turn an infinity into NaNs, and spread both to results that should not have them.
  void compute_directly(const Tile& tile) const {
    const auto deliver = [&](const Tile& part) {
      convolution_.epilogue({part.data, part.stride, tile.batch, tile.row_begin + part.row_begin,
                             tile.row_begin + part.row_end, tile.column_begin + part.column_begin,
                             tile.column_begin + part.column_end, part.ahead});
    };
    Convolution part{input_, convolution_.weight, geometry_, deliver};
    part.input.data =
        input_.at(tile.batch * input_.strides[0] + tile.row_begin / rows_ * channels_ * input_.strides[1]);
    part.input.sizes[0] = 1;
    part.weight.data = part.weight.at(tile.row_begin * channels_ * 9);
    part.weight.sizes[0] = tile.row_end - tile.row_begin;
    part.geometry.groups = 1;
    part.geometry.padding[1] -= tile.column_begin / geometry_.result[2];
    part.geometry.padding[2] -= tile.column_begin % geometry_.result[2];
    const int64_t positions = tile.column_end - tile.column_begin;
    part.geometry.result = {1, ceil_div(positions, geometry_.result[2]),
                            std::min(positions, geometry_.result[2])};
    by_windows({kernels_, CallingThread()}, part);
  }

  const Machine& machine_;
  const Microkernels& kernels_;
  const Convolution& convolution_;
  const Strided& input_;
  const ConvolutionGeometry& geometry_;
  int64_t channels_;  // that a group reads
  int64_t filter_stride_;
  int64_t rows_;   // the channels that a group writes
  Point squares_;  // in one image
  int64_t square_count_;
  Span vectors_;  // of squares
};

}  // namespace

bool suits_winograd(const Machine& machine, const Convolution& convolution) {
  const auto& [input, weight, geometry, epilogue] = convolution;
  constexpr Point kOnes{1, 1, 1};
  if (window_of(weight) != Point{1, 3, 3} || geometry.stride != kOnes || geometry.dilation != kOnes ||
      geometry.result[0] != 1 || geometry.padding[0] != 0)
    return false;
  constexpr int64_t kPackCycles = 40;
  const int64_t positions =
      std::max(input.sizes[0] * geometry.result[1] * geometry.result[2], machine.kernels.lanes);
  const int64_t directly = weight.sizes[1] * positions *
                           (weight.sizes[0] / geometry.groups * 9 / 2 + kPackCycles) / machine.kernels.lanes;
  return Winograd(machine, convolution).cycles() * 9 < directly * 8;
}

void by_winograd(const Machine& machine, const Convolution& convolution) {
  Winograd(machine, convolution).run();
}

}  // namespace firesteel::cpu

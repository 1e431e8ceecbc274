#include "codegen/cuda/tile_plan.h"

#include <algorithm>

#include "support/errors.h"
#include "support/numbers.h"

namespace firesteel::cuda {
namespace {

using Kind = Instruction::Kind;
using Role = KernelBuffer::Role;

constexpr int kLanes = kLineAlignment;
constexpr int kLineBytes = 2 * kTileSide;
constexpr int kBarrierBytes = 1024;

/// `dims` go from the innermost outward.
TensorMap map_of(const View& view, const Dims& dims, int lines) {
  TensorMap map{.buffer = view.buffer, .offset = view.offset.constant(), .lines = lines};
  for (size_t k = 0; k < dims.size(); ++k) {
    map.sizes[k] = view.sizes[dims[k]].constant();
    map.strides[k] = view.strides[dims[k]].constant();
  }
  return map;
}

/// Whether the lines of a matrix that meets AlignedInMatrix can run along `dim`.
bool has_lines_along(const View& matrix, int dim) {
  const int other = 3 - dim;
  return (matrix.strides[dim] == 1 || matrix.sizes[dim] == 1) &&
         (matrix.sizes[other] == 1 || divide_exactly(matrix.strides[other], kLineAlignment));
}

/// Takes each load from registers where it can: the tile, what an earlier stage made, and early loads.
void place_loads(const Kernel& kernel, EpiloguePlan& epilogue) {
  constexpr int kMostEarlyBytes = 176;
  std::vector<Registers>& registers = epilogue.nest.registers;
  const auto new_registers = [&](DType dtype) {
    registers.push_back({dtype, 1, kLanes});
    return static_cast<int>(registers.size()) - 1;
  };
  new_registers(DType::F32);
  int early_bytes = 0;
  const auto load_early = [&](const Instruction& load, const Lanes& lanes) {
    const Expr start = load.expr - lanes.symbol();
    const int turns = start.uses(Expr::index(kUnit, 2)) ? kTurnsInStrip : 1;
    const int bytes = turns * kLanes * byte_size(load.dtype);
    for (const EarlyLoad& known : epilogue.early) {
      if (known.buffer == load.target && known.address == start) return known.registers;
    }
    if (load.mask != kNone || !lanes.is_whole() || start.uses(lanes.symbol()) || start.uses(AtomKind::Data) ||
        !kernel.buffers[load.target].is_aligned || !divide_exactly(start, kLanes) ||
        early_bytes + bytes > kMostEarlyBytes)
      return kNone;
    early_bytes += bytes;
    return epilogue.early.emplace_back(EarlyLoad{load.target, start, turns, new_registers(load.dtype)})
        .registers;
  };
  std::vector<StagePlan>& stages = epilogue.nest.stages;
  for (auto plan = stages.begin(); plan != stages.end(); ++plan) {
    plan->stores = kernel.buffers[plan->stage.buffer].role != Role::Local;
    plan->is_harmless = true;
    plan->fills.assign(plan->stage.body.size(), kNone);
    for (const Instruction& load : plan->stage.body) {
      int& place = plan->reads.emplace_back(kNone);
      plan->is_harmless &= load.kind != Kind::Check;
      if (load.kind != Kind::Load) continue;
      const auto maker = std::find_if(
          stages.begin(), plan, [&](const StagePlan& each) { return each.stage.buffer == load.target; });
      if (maker != plan && maker->result == kNone) maker->result = new_registers(load.dtype);
      place = kernel.buffers[load.target].role == Role::Tile ? 0
              : maker != plan                                ? maker->result
                                                             : load_early(load, plan->lanes);
      plan->is_harmless &= place != kNone;
    }
  }
}

class TilePlanner {
 public:
  TilePlanner(const Kernel& kernel, int processors)
      : kernel_(kernel),
        source_(*kernel.source),
        processors_(processors),
        batch_(extent_of(kernel.rows[0]).constant()),
        rows_(extent_of(kernel.rows[1]).constant()) {
    for (const View& operand : source_.operands) {
      ensure(is_half(kernel.buffers[operand.buffer].dtype) != holds_numbers(operand) &&
                 operand.numel().is_constant(),
             info(source_.kind).name, " on CUDA takes half-precision operands of fixed sizes");
    }
  }

  TilePlan plan() && {
    switch (source_.kind) {
      case Primitive::Matmul: plan_product(); break;
      case Primitive::PixelConvolution: plan_convolution(); break;
      case Primitive::Attention:
      case Primitive::AttentionGradient: plan_attention(); break;
      default: fail(info(source_.kind).name, " runs only on the CPU");
    }
    plan_.row_tiles = ceil_div(rows_, plan_.tiling.rows);
    for (const Nest* nest : kernel_.nests()) plan_epilogue(*nest);
    place_blocks();
    plan_.result_start = kBarrierBytes + (plan_.tiling.is_persistent ? operand_bytes_ : 0);
    plan_.shared_bytes =
        std::max(kBarrierBytes + operand_bytes_, plan_.result_start + plan_.tiling.result_bytes());
    return std::move(plan_);
  }

 private:
  /// `depth` is the length of the sum, or of each of its `runs`.
  void choose(int64_t depth, int64_t runs) {
    plan_.steps = runs * ceil_div(depth, kTileSide);
    plan_.slices = static_cast<int>(ceil_div(std::min<int64_t>(depth, kTileSide), 16));
    ProductSizes sizes{batch_,
                       rows_,
                       {},
                       plan_.steps,
                       !plan_.has_turned_right,
                       source_.kind == Primitive::Matmul ? 0 : depth};
    for (const Nest* nest : kernel_.nests()) sizes.columns.push_back(extent_of(nest->rows[2]).constant());
    const Tiling& tiling = plan_.tiling = choose_tiling(sizes, processors_);
    plan_.threads = tiling.warps() * kWarp;
    operand_bytes_ = tiling.stages * tiling.stage_bytes();
  }

  void plan_product() {
    View left = source_.operands[0];
    plan_.has_turned_left = !has_lines_along(left, 2);
    plan_.has_turned_right = !has_lines_along(source_.operands[1], 1);
    const Expr pitch = kernel_.stages.back().offset.slope(kernel_.rows[1]).value_or(0);
    plan_.is_skewed = batch_ == 1 && rows_ % kLanes == 0 && !plan_.has_turned_left &&
                      !plan_.has_turned_right && kernel_.siblings.empty() && !divide_exactly(pitch, kLanes);
    if (plan_.is_skewed) {
      pitch_ = pitch;
      std::tie(batch_, rows_) = std::pair(kLanes, rows_ / kLanes);
      left.sizes = {batch_, rows_, left.sizes[2]};
      left.strides = {left.strides[1], left.strides[1] * kLanes, 1};
    }
    choose(left.sizes[2].constant(), 1);
    plan_.maps = {plan_.has_turned_left ? map_of(left, {1, 2, 0}, kTileSide)
                                        : map_of(left, {2, 1, 0}, plan_.tiling.rows)};
    for (const Nest* nest : kernel_.nests()) {
      const View& right = nest->source->operands[1];
      plan_.maps.push_back(plan_.has_turned_right ? map_of(right, {2, 1, 0}, kTileSide)
                                                  : map_of(right, {1, 2, 0}, plan_.tiling.columns));
    }
  }

  void plan_convolution() {
    const View& weight = source_.operands[1];
    choose(weight.sizes[3].constant(), (weight.sizes[1] * weight.sizes[2]).constant());
    plan_.maps = {map_of(source_.operands[0], {3, 2, 1, 0}, plan_.tiling.rows),
                  map_of(weight, {3, 0, 2, 1}, plan_.tiling.columns)};
    TensorMap::Windows& windows = plan_.maps[0].windows.emplace(TensorMap::Windows{});
    for (int axis = 0; axis < 2; ++axis) {
      const auto setting = [&](int position) {
        return static_cast<int>(source_.parameters[position].sizes()[1 - axis].constant());
      };
      windows.stride[axis] = setting(0);
      windows.first[axis] = -setting(1);
      windows.last[axis] = setting(1) - static_cast<int>(weight.sizes[2 - axis].constant() - 1) * setting(2);
    }
  }

  /// The log totals and the offsets are float32, and the copy engine does not read them.
  bool holds_numbers(const View& operand) const {
    const auto position = &operand - source_.operands.data();
    return source_.kind == Primitive::AttentionGradient && (position == 4 || position == 5);
  }

  void plan_attention() {
    constexpr int kMostStages = 4;
    constexpr int kNumberBytes = 1024;
    const bool is_gradient = source_.kind == Primitive::AttentionGradient;
    const int64_t width = source_.operands[0].sizes[3].constant();
    Tiling& tiling = plan_.tiling;
    tiling.columns = static_cast<int>(round_up(source_.result_sizes[3].constant(), kTileSide));
    tiling.resident = tiling.columns == kTileSide ? 3 : 2;
    plan_.is_causal = source_.parameters[1].as<bool>();
    plan_.keeps_keys = is_gradient && source_.parameters[2].as<bool>();
    plan_.steps = ceil_div(source_.operands[plan_.keeps_keys ? 0 : 1].sizes[2].constant(), kTileSide);
    plan_.slices = static_cast<int>(ceil_div(width, 16));
    plan_.threads = 2 * tiling.rows + kWarp;
    for (const View& operand : source_.operands) {
      const bool is_bias = plan_.maps.size() == (is_gradient ? 4 : 3);
      if (holds_numbers(operand)) continue;
      plan_.maps.push_back(map_of(operand, {3, 2, 1, 0}, is_bias && operand.sizes[2] == 1 ? 1 : kTileSide));
      if (is_bias) plan_.bias_rows = plan_.maps.back().lines;
    }
    const int head_bytes = static_cast<int>(round_up(width, kTileSide)) * kLineBytes;
    const int kept_bytes = (is_gradient ? 2 : 1) * head_bytes;
    const int stage_bytes = 2 * head_bytes + (plan_.bias_rows > 0 ? kTileSide * kLineBytes : 0) +
                            (is_gradient ? kNumberBytes : 0);
    tiling.stages = static_cast<int>(std::min<int64_t>(
        {(tile_bytes_for(tiling.resident) - kept_bytes) / stage_bytes, plan_.steps, kMostStages}));
    operand_bytes_ = kept_bytes + tiling.stages * stage_bytes;
  }

  void plan_epilogue(const Nest& nest) {
    const Tiling& tiling = plan_.tiling;
    const int64_t columns = extent_of(nest.rows[2]).constant();
    const Expr batch = Expr::index(kBatch, batch_);
    EpiloguePlan& epilogue = plan_.epilogues.emplace_back();
    epilogue.column_tiles = ceil_div(columns + (plan_.is_skewed ? kLanes - 1 : 0), tiling.columns);
    epilogue.first_column =
        Expr::index(kTileColumn, epilogue.column_tiles) * tiling.columns - mod(batch * pitch_, kLanes);
    const Expr row = Expr::index(kTileRow, plan_.row_tiles) * tiling.rows + Expr::index(kUnit, tiling.rows);
    const Expr in_tile =
        Expr::index(kSlot, tiling.strips()) * kTileSide + Expr::index(kFold, kTileSide / kLanes) * kLanes;
    const Expr column = epilogue.first_column + in_tile;
    const Lanes lanes{.along = Lanes::Along::Rows,
                      .count = kLanes,
                      .first = plan_.is_skewed ? -column : 0,
                      .end = plan_.is_skewed || columns % kLanes != 0 ? columns - column : kLanes};
    epilogue.nest.conditions = {rows_ - 1 - row, columns - 1 - column, tiling.columns - 1 - in_tile};
    const Sizes place{plan_.is_skewed ? 0 : batch, plan_.is_skewed ? row * kLanes + batch : row,
                      column + lanes.symbol()};
    for (const Stage& stage : nest.stages) {
      epilogue.nest.stages.emplace_back(StagePlan{.stage = stage, .lanes = lanes})
          .stage.for_each_expr([&](Expr& expr) { expr = expr.with_indices(place); });
    }
    place_loads(kernel_, epilogue);
  }

  /// Blocks that run at the same time cover a band of rows, so that they share operands in the L2 cache.
  void place_blocks() {
    constexpr int64_t kMostInBand = 32;
    int64_t column_tiles = 0;
    for (const EpiloguePlan& epilogue : plan_.epilogues) column_tiles += epilogue.column_tiles;
    const int64_t inner_batch = plan_.is_skewed || plan_.is_causal ? batch_ : 1;
    const int64_t bands = column_tiles == 1 ? 1 : ceil_div(plan_.row_tiles * inner_batch, kMostInBand);
    const int64_t in_band = ceil_div(plan_.row_tiles, bands);
    const Sizes extents{batch_ / inner_batch, ceil_div(plan_.row_tiles, in_band), column_tiles, in_band,
                        inner_batch};
    plan_.blocks = product(extents);
    const Sizes at = unflatten(Expr::index(kRow, plan_.blocks), extents);
    const Expr tile_row = at[1] * in_band + at[3];
    // The last queries have the most keys to go through, and so start first.
    const bool is_reversed = plan_.is_causal && !plan_.keeps_keys;
    plan_.place = {at[0] + at[4], is_reversed ? plan_.row_tiles - 1 - tile_row : tile_row, at[2]};
  }

  const Kernel& kernel_;
  const TileSource& source_;
  int processors_;
  int64_t batch_;
  int64_t rows_;
  Expr pitch_ = 0;  // of the result, if it is skewed
  int operand_bytes_ = 0;
  TilePlan plan_;
};

}  // namespace

TilePlan plan_tiles(const Kernel& kernel, int processors) { return TilePlanner(kernel, processors).plan(); }

}  // namespace firesteel::cuda

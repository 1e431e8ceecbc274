#include "schedule/epilogue.h"

#include <algorithm>

#include "ir/tiling.h"

namespace firesteel {
namespace {

/// The sizes of the result's dimensions that make up a tile's batch, row and column.
std::array<Sizes, 3> tile_axes(const Contraction& contraction) {
  const Sizes& sizes = contraction.result_sizes;
  if (contraction.kind == Primitive::PixelConvolution)
    return {Sizes(), Sizes(sizes.begin(), sizes.end() - 1), {sizes.back()}};
  const auto row = sizes.begin() + (is_attention(contraction.kind) ? 2 : 1);
  return {Sizes(sizes.begin(), row), Sizes{*row}, Sizes(row + 1, sizes.end())};
}

/// How the consumer walks the result, if it reaches each element exactly once.
std::optional<Layout> as_bijection(const Definition& consumer, int result, const Layout& whole) {
  std::optional<Expr> address;
  for (const Instruction& load : consumer.stage.body) {
    if (load.kind != Instruction::Kind::Load || load.target != result) continue;
    if (load.mask != kNone || address.value_or(load.expr) != load.expr) return std::nullopt;
    address = load.expr;
  }
  if (!address || product(consumer.extents) != whole.numel()) return std::nullopt;
  Layout walk{consumer.extents, {}, 0};
  const Sizes index = indices_over(consumer.extents);
  for (const Expr& each : index) walk.strides.push_back(address->slope(each).value_or(0));
  if (walk.address(index) != *address) return std::nullopt;
  return same_strides(walk.sizes, walk.strides, dense_strides(walk.sizes, memory_order(walk)))
             ? std::optional(walk)
             : std::nullopt;
}

bool runs_along(const Stage& stage, const Sizes& binding, const Expr& column) {
  const auto step = [&](const Expr& expr) { return expr.with_indices(binding).slope(column); };
  const auto is_fast = [&](const Instruction& instruction) {
    const std::optional<Expr> slope = step(instruction.expr);
    return slope && (instruction.kind != Instruction::Kind::Load || *slope == 0 || *slope == 1);
  };
  return column.is_constant() || (step(stage.offset) == 1 && std::ranges::all_of(stage.body, is_fast));
}

/// (A B)^T is B^T A^T.
void transpose_product(Contraction& matmul) {
  std::swap(matmul.operands[0], matmul.operands[1]);
  for (View& operand : matmul.operands) {
    std::swap(operand.sizes[1], operand.sizes[2]);
    std::swap(operand.strides[1], operand.strides[2]);
  }
  std::swap(matmul.result_sizes[1], matmul.result_sizes[2]);
}

}  // namespace

bool attach_epilogue(Task& task, Definition consumer, int result, const std::vector<Buffer>& buffers) {
  const Layout& whole = buffers[result].type;
  const std::optional<Layout> walk = as_bijection(consumer, result, whole);
  if (!walk) return false;
  const std::array<Sizes, 3> axes = tile_axes(*task.contraction);
  for (const bool transposed : {false, true}) {
    if (transposed && (task.contraction->kind != Primitive::Matmul || buffers[result].target == Target::Cuda))
      break;
    Sizes loops(3);
    Sizes index;
    for (int axis = 0; axis < 3; ++axis) {
      const int loop = transposed && axis > 0 ? 3 - axis : axis;
      loops[loop] = Expr::index(loop, product(axes[axis]));
      std::ranges::copy(unflatten(loops[loop], axes[axis]), std::back_inserter(index));
    }
    Sizes binding = index_at(*walk, whole.address(index));
    if (!runs_along(consumer.stage, binding, loops[2])) continue;
    if (transposed) transpose_product(*task.contraction);
    for (Instruction& load : consumer.stage.body) {
      if (load.kind == Instruction::Kind::Load && load.target == result) load.target = task.tile;
    }
    consumer.is_plain_copy = false;
    consumer.tile_binding = std::move(binding);
    task.definitions = {std::move(consumer)};
    task.tile_loops = std::move(loops);
    return true;
  }
  return false;
}

bool extend_epilogue(Task& task, Definition consumer, const std::vector<Buffer>& buffers) {
  constexpr size_t kMostStages = 4;
  constexpr size_t kMostInstructions = 160;
  const std::vector<int> reads = consumer.reads();
  if (task.definitions.size() >= kMostStages ||
      task.instruction_count() + consumer.stage.body.size() > kMostInstructions ||
      std::ranges::count(reads, task.contraction->log_totals) != 0)
    return false;
  for (const Definition& earlier : task.definitions) {
    const int result = earlier.stage.buffer;
    if (std::ranges::count(reads, result) == 0) continue;
    const std::optional<Layout> walk = as_bijection(consumer, result, buffers[result].type);
    if (!walk) return false;
    Sizes binding = index_at(*walk, earlier.stage.offset.with_indices(earlier.tile_binding));
    if (!consumer.tile_binding.empty() && consumer.tile_binding != binding) return false;
    // The value passes in registers, from the stage that has the same address.
    if (walk->address(binding) != earlier.stage.offset.with_indices(earlier.tile_binding)) return false;
    consumer.tile_binding = std::move(binding);
  }
  // It is enough that each vector of columns lies together.
  const Expr& column = task.tile_loops[2];
  const Expr lane = Expr::index(4, kLineAlignment);
  Sizes by_vectors = consumer.tile_binding;
  const std::optional<Expr> vectors = divide_exactly(extent_of(column), kLineAlignment);
  for (Expr& index : by_vectors)
    index = vectors ? index.with(column, Expr::index(3, *vectors) * kLineAlignment + lane) : index;
  if (!runs_along(consumer.stage, by_vectors, vectors ? lane : column)) return false;
  task.definitions.push_back(std::move(consumer));
  return true;
}

}  // namespace firesteel

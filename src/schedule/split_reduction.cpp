#include <algorithm>

#include <utility>
#include "schedule/plan.h"
#include "support/numbers.h"

namespace firesteel {
namespace {

/// Whether the largest load runs along a dimension that is kept, as in a sum over rows.
bool is_columnwise(const Definition& definition, const std::vector<Buffer>& buffers) {
  const Instruction* largest = nullptr;
  const auto size = [&](const Instruction* load) { return buffers[load->target].type.numel().hint(); };
  for (const Instruction& load : definition.stage.body) {
    if (load.kind == Instruction::Kind::Load && (largest == nullptr || size(&load) > size(largest)))
      largest = &load;
  }
  const int kept = static_cast<int>(definition.extents.size() - definition.folded.size());
  return largest != nullptr &&
         std::ranges::any_of(all_dims(kept), [&](int dim) { return step_of(largest->expr, dim) == 1; });
}

/// How many elements each part should fold, or all of them.
int64_t preferred_chunk(int64_t results, int64_t length, Target target, bool columnwise) {
  if (target == Target::Cpu) return results < 64 && length >= int64_t{1} << 17 ? 4096 : length;
  // A block takes one row, or 64 columns. It needs work enough, and the GPU blocks enough.
  constexpr int64_t kEnoughBlocks = 512;
  const int64_t blocks = columnwise ? ceil_div(results, 64) : results;
  const int64_t least = columnwise ? 128 : 4096;
  if (blocks >= kEnoughBlocks / 4 || length <= least * 8) return length;
  return std::max(least, length * blocks / kEnoughBlocks);
}

/// A chunk size near the preferred one that divides `length`, so that nothing is padded.
int64_t chunk_for(const Expr& length, int64_t preferred) {
  for (int64_t chunk = preferred / 8 * 8; chunk > preferred / 4; chunk -= 8) {
    if (divide_exactly(length, chunk)) return chunk;
  }
  return round_up(preferred, 8);
}

int append(Definition& definition, Instruction instruction) {
  definition.stage.body.push_back(std::move(instruction));
  definition.load_indices.emplace_back();
  return static_cast<int>(definition.stage.body.size()) - 1;
}

/// Makes the elements for which `inside` is negative touch no memory, and count for nothing.
void skip_outside(Definition& definition, const Expr& inside) {
  using enum Instruction::Kind;
  Stage& stage = definition.stage;
  std::vector<Instruction> body = std::exchange(stage.body, {});
  std::vector<std::optional<Sizes>> load_indices = std::exchange(definition.load_indices, {});
  const int applies = append(definition, {.kind = Index, .dtype = DType::Bool, .expr = inside});
  std::vector<int> moved;
  const auto renumber = [&](Expr& expr) {
    expr = expr.substitute([&](const Atom& symbol) {
      return symbol.kind == AtomKind::Data ? std::optional(Expr::data(moved[symbol.id], symbol.left))
                                           : std::nullopt;
    });
  };
  for (Instruction& instruction : body) {
    for (int& operand : instruction.operands) operand = moved[operand];
    renumber(instruction.expr);
    if (instruction.mask != kNone) {
      instruction.mask = append(definition, {.kind = Map,
                                             .dtype = DType::Bool,
                                             .op = ScalarOp::And,
                                             .operands = {applies, moved[instruction.mask]}});
    } else if (instruction.kind == Load || instruction.kind == Check) {
      instruction.mask = applies;
    }
    std::optional<Sizes>& loaded = load_indices[moved.size()];
    if (loaded) std::ranges::for_each(*loaded, renumber);
    moved.push_back(append(definition, std::move(instruction)));
    definition.load_indices.back() = std::move(loaded);
  }
  const int value = moved[stage.value];
  const DType dtype = stage.body[value].dtype;
  const int identity =
      append(definition, {.kind = Constant, .dtype = dtype, .number = identity_of(stage.combiner, dtype)});
  stage.value =
      append(definition,
             {.kind = Map, .dtype = dtype, .op = ScalarOp::Where, .operands = {applies, value, identity}});
}

/// `source` over its kept dimensions, then the parts, then a part's elements.
Definition in_parts(const Definition& source, int kept, int64_t chunk) {
  const Sizes folded = permuted(source.extents, source.folded);
  const Expr length = product(folded);
  Definition parts = source;
  parts.extents.resize(kept);
  parts.extents.insert(parts.extents.end(), {ceildiv(length, chunk), chunk});
  parts.folded = {kept + 1};
  Sizes index = indices_over(parts.extents);
  const Expr position = index[kept] * chunk + index[kept + 1];
  const Sizes inner = unflatten(position, folded);
  index.resize(source.extents.size());
  for (size_t k = 0; k < inner.size(); ++k) index[source.folded[k]] = inner[k];
  parts.stage.for_each_expr([&](Expr& expr) { expr = expr.with_indices(index); });
  for (std::optional<Sizes>& loaded : parts.load_indices) {
    if (loaded) loaded = with_indices(*loaded, index);
  }
  if (!divide_exactly(length, chunk)) skip_outside(parts, length - 1 - position);
  return parts;
}

}  // namespace

std::optional<Definition> split_reduction(Definition& source, const std::string& device, Plan& plan) {
  const Stage& stage = source.stage;
  if (stage.form != Stage::Form::Reduce || finds_position(stage.combiner)) return std::nullopt;
  const int kept = static_cast<int>(source.extents.size() - source.folded.size());
  const Expr length = product(permuted(source.extents, source.folded));
  const int64_t results = product(std::span(source.extents).first(kept)).hint();
  const Target target = plan.capabilities.target_for(device);
  const bool columnwise = is_columnwise(source, plan.buffers);
  const int64_t preferred = preferred_chunk(results, length.hint(), target, columnwise);
  if (results == 0 || preferred >= length.hint()) return std::nullopt;

  Definition parts = in_parts(source, kept, chunk_for(length, preferred));
  parts.order = all_dims(kept + 1);
  if (columnwise) std::ranges::rotate(parts.order, parts.order.end() - 1);
  const Sizes sizes(parts.extents.begin(), parts.extents.end() - 1);
  const TensorType type{{sizes, dense_strides(sizes, parts.order), 0}, stage.body[stage.value].dtype, device};
  parts.stage.buffer = static_cast<int>(plan.buffers.size());
  parts.stage.offset = type.address(indices_over(sizes));
  plan.buffers.push_back({.type = type, .target = target});

  source = {.stage = {.form = Stage::Form::Reduce, .combiner = stage.combiner},
            .extents = sizes,
            .folded = {kept},
            .origins = {source.origins.back()}};
  source.stage.value = append(source, {.kind = Instruction::Kind::Load,
                                       .dtype = type.dtype,
                                       .target = parts.stage.buffer,
                                       .expr = parts.stage.offset});
  source.load_indices[0] = indices_over(sizes);
  return parts;
}

}  // namespace firesteel

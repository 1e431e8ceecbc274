#include "schedule/plan.h"

#include <algorithm>

namespace firesteel {

std::vector<int> Definition::reads() const {
  std::vector<int> buffers;
  for (const Instruction& instruction : stage.body) {
    if (instruction.kind == Instruction::Kind::Load) buffers.push_back(instruction.target);
  }
  if (stage.form == Stage::Form::Scatter) buffers.push_back(stage.buffer);
  return buffers;
}

std::vector<int> Task::reads() const {
  std::vector<int> buffers;
  for (const Definition& definition : definitions)
    std::ranges::copy(definition.reads(), std::back_inserter(buffers));
  std::erase(buffers, tile);
  if (contraction || call) {
    for (const View& operand : contraction ? contraction->operands : call->operands)
      buffers.push_back(operand.buffer);
  }
  return buffers;
}

std::vector<int> Task::writes() const {
  std::vector<int> buffers = call ? call->mutated : std::vector<int>();
  for (const Definition& definition : definitions) buffers.push_back(definition.stage.buffer);
  if (call) std::ranges::copy(call->results, std::back_inserter(buffers));
  if (contraction && contraction->log_totals != kNone) buffers.push_back(contraction->log_totals);
  return buffers;
}

size_t Task::instruction_count() const {
  size_t count = 0;
  for (const Definition& definition : definitions) count += definition.stage.body.size();
  return count;
}

RowBinding::RowBinding(const Definition& definition, const Expr& rows)
    : row(Expr::index(0, rows)),
      place(Expr::index(1, floordiv(definition.parallel_count(), rows))),
      fold(Expr::index(2, product(permuted(definition.extents, definition.folded)))),
      indices(definition.extents.size()) {
  const auto bind = [&](const Dims& dims, const Expr& position) {
    const Sizes values = unflatten(position, permuted(definition.extents, dims));
    for (size_t k = 0; k < dims.size(); ++k) indices[dims[k]] = values[k];
  };
  bind(definition.order, row * extent_of(place) + place);
  bind(definition.folded, fold);
}

Expr RowBinding::place_of(const Sizes& index, const Definition& producer) const {
  const Expr position = flatten(permuted(index, producer.order), permuted(producer.extents, producer.order));
  return position.with_indices(indices) - row * floordiv(producer.parallel_count(), extent_of(row));
}

}  // namespace firesteel

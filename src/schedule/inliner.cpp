#include "schedule/inliner.h"

#include <algorithm>

namespace firesteel {

using Kind = Instruction::Kind;

int Inliner::add(Instruction instruction) {
  definition_.stage.body.push_back(std::move(instruction));
  definition_.load_indices.emplace_back();
  return static_cast<int>(definition_.stage.body.size()) - 1;
}

int Inliner::logic(ScalarOp op, std::vector<int> operands) {
  return add({.kind = Kind::Map, .dtype = DType::Bool, .op = op, .operands = std::move(operands)});
}

int Inliner::both(int a, int b) {
  return a == kNone || b == kNone ? std::max(a, b) : logic(ScalarOp::And, {a, b});
}

void Inliner::credit(const Origin& origin) {
  const auto same = [&](const Origin& other) {
    return other.source == origin.source && other.op == origin.op;
  };
  if (std::ranges::none_of(definition_.origins, same)) definition_.origins.push_back(origin);
}

int Inliner::load(const View& view, const Sizes& index, int mask) {
  const TensorType& type = buffers_[view.buffer].type;
  const int loaded = add({.kind = Kind::Load,
                          .dtype = type.dtype,
                          .mask = mask,
                          .target = view.buffer,
                          .expr = view.address(index)});
  if (static_cast<const Layout&>(view) == type) definition_.load_indices[loaded] = index;
  return loaded;
}

int Inliner::element(const Value* value, const Sizes& index, int mask) {
  for (auto [entry, end] = known_.equal_range(value); entry != end; ++entry) {
    const Known& known = entry->second;
    if ((known.mask == mask || known.mask == kNone) && known.index == index) return known.instruction;
  }
  const std::optional<View>& placement = placements_[value->id];
  const int instruction = placement ? load(*placement, index, mask) : compute(*value->producer, index, mask);
  known_.emplace(value, Known{index, mask, instruction});
  return instruction;
}

Sizes Inliner::source_index(const Access& access, const Sizes& index, int mask) {
  std::vector<int> data;
  for (const Value* tensor : access.index_tensors) data.push_back(element(tensor, index, mask));
  Sizes result;
  for (const Expr& expr : access.index) {
    result.push_back(expr.substitute([&](const Atom& symbol) -> std::optional<Expr> {
      if (symbol.kind == AtomKind::Index) return index[symbol.id];
      if (symbol.kind == AtomKind::Data) return Expr::data(data[symbol.id], symbol.left);
      return std::nullopt;
    }));
  }
  return result;
}

int Inliner::compute(const Node& node, const Sizes& index, int mask) {
  const DType dtype = node.result()->type.dtype;
  if (node.primitive != Primitive::Constant && !as_view(node.result())) credit(node.origin);
  switch (node.primitive) {
    case Primitive::Empty:
    case Primitive::Constant:
      return add({.kind = Kind::Constant,
                  .dtype = dtype,
                  .number = constant_of(node.result()).value_or(convert(0.0, dtype))});
    case Primitive::Iota:
      return add({.kind = Kind::Index, .dtype = dtype, .expr = node.args[0].as<Expr>().with_indices(index)});
    case Primitive::Map: {
      std::vector<int> operands;
      for (const Value* operand : node.operands()) operands.push_back(element(operand, index, mask));
      return add(
          {.kind = Kind::Map, .dtype = dtype, .op = scalar_op_of(node), .operands = std::move(operands)});
    }
    case Primitive::Check: {
      const int condition = element(node.operand(0), index, mask);
      definition_.failures.push_back(
          {node.args[1].as<std::string>(), concat(node.args[2].as<std::string>(), ", in ", describe(node))});
      const int failure = static_cast<int>(definition_.failures.size()) - 1;
      return add(
          {.kind = Kind::Check, .dtype = dtype, .operands = {condition}, .mask = mask, .target = failure});
    }
    case Primitive::Reindex: {
      const Access access = access_of(node);
      return element(access.source, source_index(access, index, mask), mask);
    }
    case Primitive::Piecewise: return choose(node, index, mask);
    default: fail(describe(node), ": its result is used before it is stored");
  }
}

int Inliner::choose(const Node& piecewise, const Sizes& index, int mask) {
  std::vector<std::pair<int, int>> cases;  // condition, value
  for (const Access& piece : pieces_of(piecewise)) {
    const Sizes conditions = with_indices(piece.conditions, index);
    if (std::ranges::any_of(conditions, [](const Expr& expr) { return provably_non_negative(-expr - 1); }))
      continue;
    int applies = kNone;
    for (const Expr& condition : conditions) {
      if (provably_non_negative(condition)) continue;
      applies = both(applies, add({.kind = Kind::Index, .dtype = DType::Bool, .expr = condition}));
    }
    cases.emplace_back(applies, element(piece.source, with_indices(piece.index, index), both(mask, applies)));
    if (applies == kNone) break;
    mask = both(mask, logic(ScalarOp::Not, {applies}));
  }
  int result = cases.back().second;
  for (size_t k = cases.size() - 1; k-- > 0;) {
    result = add({.kind = Kind::Map,
                  .dtype = piecewise.result()->type.dtype,
                  .op = ScalarOp::Where,
                  .operands = {cases[k].first, cases[k].second, result}});
  }
  return result;
}

}  // namespace firesteel

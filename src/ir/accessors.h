// Typed readings of the arguments of primitives.
#pragma once

#include "ir/graph.h"
#include "ir/number.h"
#include "support/errors.h"

namespace firesteel {

/// The node that makes `value`, if it is this primitive.
inline Node* made_by(const Value* value, Primitive primitive) {
  return value->producer != nullptr && value->producer->primitive == primitive ? value->producer : nullptr;
}

template <class Enum, class Table>
Enum named_by_first_arg(const Node& node, const Table& table) {
  const auto& name = node.args[0].as<std::string>();
  const std::optional<Enum> found = find_named<Enum>(table, name);
  if (!found) fail("unknown operation \"", name, '"');
  return *found;
}

inline ScalarOp scalar_op_of(const Node& map) { return named_by_first_arg<ScalarOp>(map, kScalarOps); }
inline Combiner combiner_of(const Node& node) { return named_by_first_arg<Combiner>(node, kCombiners); }

inline Attribute to_attribute(const Number& number) {
  return std::visit([](auto value) { return Attribute(value); }, number);
}

inline std::optional<Number> constant_of(const Value* value) {
  const Node* node = made_by(value, Primitive::Constant);
  if (node == nullptr) return std::nullopt;
  const Attribute& number = node->args[0];
  return number.is<double>() ? Number(number.as<double>()) : Number(number.as<Expr>().constant());
}

/// Which element of `source` to take: a Reindex, one piece of a Piecewise, or a Scatter's target.
struct Access {
  Value* source;
  Sizes index;
  std::vector<Value*> index_tensors;
  Sizes conditions;
};

inline Access access_of(const Node& node) {
  if (node.primitive == Primitive::Scatter)
    return {node.operand(1), node.args[3].sizes(), node.args[4].values()};
  return {node.operand(0), node.args[1].sizes(), node.args[2].values()};
}

inline std::vector<Access> pieces_of(const Node& piecewise) {
  std::vector<Access> pieces;
  for (const Attribute& piece : piecewise.args) {
    const auto& parts = piece.as<Attributes>();
    pieces.push_back({parts[0].as<Value*>(), parts[1].sizes(), {}, parts[2].sizes()});
  }
  return pieces;
}

/// The Reindex that makes `value`, if it reads no index tensor.
inline Node* as_view(const Value* value) {
  Node* node = made_by(value, Primitive::Reindex);
  return node != nullptr && node->args[2].as<Attributes>().empty() ? node : nullptr;
}

}  // namespace firesteel

#include "ir/graph.h"

#include <bit>

#include <algorithm>
#include "support/numbers.h"
#include "support/text.h"

namespace firesteel {
namespace {

template <class AttributeType, class Visit>
void for_each_value(AttributeType& attribute, const Visit& visit) {
  if (auto* value = std::get_if<Value*>(&attribute)) visit(*value);
  if (auto* list = std::get_if<Attributes>(&attribute)) {
    for (auto& element : *list) for_each_value(element, visit);
  }
}

}  // namespace

Sizes Attribute::sizes() const {
  Sizes result;
  result.reserve(as<Attributes>().size());
  for (const Attribute& element : as<Attributes>()) result.push_back(element.as<Expr>());
  return result;
}

std::vector<Value*> Attribute::values() const {
  std::vector<Value*> result;
  for_each_value(*this, [&](Value* value) { result.push_back(value); });
  return result;
}

size_t Attribute::hash() const {
  if (is<Expr>()) return as<Expr>().hash();
  if (is<Value*>()) return hash_combine(index(), as<Value*>()->id);
  if (is<double>()) return std::bit_cast<size_t>(as<double>());
  if (is<std::string>()) return std::hash<std::string>()(as<std::string>());
  size_t seed = index();
  if (is<Attributes>()) {
    for (const Attribute& element : as<Attributes>()) seed = hash_combine(seed, element.hash());
  }
  return seed;
}

bool Attribute::operator==(const Attribute& other) const {
  if (is<double>() && other.is<double>()) return hash() == other.hash();
  return static_cast<const variant&>(*this) == static_cast<const variant&>(other);
}

std::string Node::device() const {
  const auto seen =
      std::ranges::find_if(results, [](const Value* value) { return value->type.device != kOpaqueDevice; });
  return seen == results.end() ? "cpu" : (*seen)->type.device;
}

std::vector<Value*> Node::operands() const {
  std::vector<Value*> result;
  for (const Attribute& arg : args) for_each_value(arg, [&](Value* value) { result.push_back(value); });
  return result;
}

void Node::replace_operands(FunctionRef<Value*(Value*)> replacement) {
  for (Attribute& arg : args) for_each_value(arg, [&](Value*& value) { value = replacement(value); });
}

Value* Graph::add_value(TensorType type, Node* producer) {
  const int id = static_cast<int>(values_.size());
  return values_.emplace_back(std::make_unique<Value>(Value{id, std::move(type), producer})).get();
}

Value* Graph::add_input(TensorType type) { return inputs.emplace_back(add_value(std::move(type), nullptr)); }

Node* Graph::append(Node node, std::vector<TensorType> result_types) {
  Node* added = nodes.emplace_back(std::make_unique<Node>(std::move(node))).get();
  added->results.clear();
  for (TensorType& type : result_types) {
    type.is_aligned = true;
    type.is_given_up = false;
    added->results.push_back(add_value(std::move(type), added));
  }
  return added;
}

bool can_stand_for(const TensorType& a, const TensorType& b) {
  return a.dtype == b.dtype && a.device == b.device && may_be_equal(a.sizes, b.sizes);
}

std::vector<TensorType> types_of(std::span<Value* const> values) {
  std::vector<TensorType> types;
  for (const Value* value : values) types.push_back(value->type);
  return types;
}

std::vector<int> count_uses(const Graph& graph) {
  std::vector<int> uses(graph.value_count());
  for (const auto& node : graph.nodes) {
    for (const Value* operand : node->operands()) ++uses[operand->id];
  }
  for (const Output& output : graph.outputs) ++uses[output.value->id];
  return uses;
}

std::string describe(const Origin& origin) {
  if (!origin.source) return origin.op;
  const SourceLine& source = *origin.source;
  return concat(origin.op, " at ", source.file, ':', source.line,
                source.code.empty() ? "" : concat(" (", source.code, ')'));
}

std::string describe(const Node& node) {
  return describe(node.origin.op.empty() ? Origin{node.origin.source, node.op} : node.origin);
}

}  // namespace firesteel

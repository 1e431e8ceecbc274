#include "passes/editor.h"

#include <algorithm>
#include <unordered_set>

#include "ir/ops/op_table.h"
#include "ir/text.h"

namespace firesteel {
namespace {

bool contains(const auto& items, const auto* item) { return std::ranges::find(items, item) != items.end(); }

/// A view of an input, or a tensor made from nothing, costs nothing to keep for its other users.
bool may_stay(const Node& node, const Match& match) {
  if (node.ordered || node.operands().empty()) return !node.ordered;
  const Value* source = node.operand(0);
  return is_view(node) && (contains(match.inputs, source) || may_stay(*source->producer, match));
}

}  // namespace

std::vector<Value*> inline_graph(Builder& builder, const Graph& part, std::span<Value* const> inputs) {
  std::vector<Value*> images(part.value_count());
  for (size_t k = 0; k < inputs.size(); ++k) images[part.inputs[k]->id] = inputs[k];
  for (const auto& node : part.nodes) {
    Node copied = *node;
    copied.origin = builder.origin();
    copied.replace_operands([&](Value* operand) { return images[operand->id]; });
    const Node* added = builder.graph().append(std::move(copied), types_of(node->results));
    for (size_t k = 0; k < node->results.size(); ++k) images[node->results[k]->id] = added->results[k];
  }
  std::vector<SizeRule>& rules = builder.assume().late().rules;
  rules.insert(rules.end(), part.late.rules.begin() + static_cast<int64_t>(part.inherited_rules),
               part.late.rules.end());
  std::vector<Value*> outputs;
  for (const Output& output : part.outputs) outputs.push_back(images[output.value->id]);
  return outputs;
}

Editor::Editor(Graph& graph, Assumptions& assume)
    : graph_(graph), assume_(assume), users_(graph.value_count()) {
  positions_.reserve(graph.nodes.size());
  for (const auto& node : graph.nodes) add(node.get(), static_cast<double>(positions_.size()));
  for (const Output& output : graph.outputs) users_[output.value->id].push_back(nullptr);
}

void Editor::add(Node* node, double position) {
  positions_[node] = position;
  by_op_[node->op].push_back(node);
  if (node->ordered) ordered_.push_back(node);
  for (const Value* operand : node->operands()) users_[operand->id].push_back(node);
}

void Editor::remove(Node* node) {
  positions_.erase(node);
  // A value with very many users is an input that they share. Its list is cleaned only when it is short.
  constexpr size_t kShort = 64;
  for (const Value* operand : node->operands()) {
    if (users_[operand->id].size() <= kShort) std::erase(users_[operand->id], node);
  }
}

std::vector<Node*> Editor::nodes_of(const std::string& op) const {
  const auto found = by_op_.find(op);
  return found == by_op_.end() ? std::vector<Node*>() : found->second;
}

bool Editor::depends_on(const Match& match, double first) const {
  std::unordered_set<const Node*> seen;
  for (std::vector<Value*> pending = match.inputs; !pending.empty();) {
    const Value* value = pending.back();
    pending.pop_back();
    if (position_of(value) < first || !seen.insert(value->producer).second) continue;
    if (contains(match.nodes, value->producer)) return true;
    std::ranges::copy(value->producer->operands(), std::back_inserter(pending));
  }
  return false;
}

std::optional<std::string> Editor::obstacle(const Match& match) const {
  const auto [first, last] =
      std::ranges::minmax(match.nodes, {}, [&](const Node* node) { return positions_.at(node); });
  const auto is_outside = [&](const Node* user) {
    return user == nullptr || (is_alive(user) && !contains(match.nodes, user));
  };
  for (const Node* node : match.nodes) {
    if (node->origin.is_backward != first->origin.is_backward)
      return "it reaches from the forward into the backward";
    if (!node->mutated_args.empty() || !node->binds.empty())
      return concat(describe(*node), " has an effect that would be lost");
    for (const Value* result : node->results) {
      if (!contains(match.outputs, result) && std::ranges::any_of(users_[result->id], is_outside) &&
          !may_stay(*node, match))
        return concat("the result of ", describe(*node), " is needed elsewhere");
    }
  }
  const auto is_between = [&](const Node* node) {
    return is_alive(node) && !node->mutated_args.empty() && positions_.at(node) > positions_.at(first) &&
           positions_.at(node) < positions_.at(last);
  };
  if (std::ranges::any_of(match.nodes, &Node::ordered) && std::ranges::any_of(ordered_, is_between))
    return "a mutation lies between its ops";
  if (depends_on(match, positions_.at(first))) return "one of its inputs depends on one of its outputs";
  return std::nullopt;
}

void Editor::replace(const Match& match, const Graph& replacement) {
  ensure(replacement.outputs.size() == match.outputs.size(), "the replacement returns ",
         replacement.outputs.size(), " tensors, not ", match.outputs.size());
  const Node* earliest =
      std::ranges::min(match.outputs, {}, [&](const Value* value) { return position_of(value); })->producer;
  const double position = positions_.at(earliest) - 0x1p-12;
  const bool is_in_order =
      std::ranges::all_of(match.inputs, [&](const Value* input) { return position_of(input) <= position; });

  const size_t first_new = graph_.nodes.size();
  Builder builder(graph_, assume_, earliest->origin, earliest->result()->type.device);
  std::vector<Value*> values = inline_graph(builder, replacement, match.inputs);
  for (size_t k = 0; k < values.size(); ++k) values[k] = standing_for(builder, values[k], *match.outputs[k]);
  users_.resize(graph_.value_count());
  for (size_t k = first_new; k < graph_.nodes.size(); ++k) add(graph_.nodes[k].get(), position);

  for (size_t k = 0; k < values.size(); ++k) {
    const auto redirect = [&](Value* value) { return value == match.outputs[k] ? values[k] : value; };
    for (Node* user : std::exchange(users_[match.outputs[k]->id], {})) {
      if (user != nullptr && (!is_alive(user) || contains(match.nodes, user))) continue;
      if (user != nullptr) user->replace_operands(redirect);
      for (Output& output : user == nullptr ? std::span(graph_.outputs) : std::span<Output>())
        output.value = redirect(output.value);
      users_[values[k]->id].push_back(user);
    }
  }
  for (Node* node : match.nodes) {
    if (!may_stay(*node, match)) remove(node);
  }
  if (!is_in_order) sort();
}

/// Keeps the present order, except that a node's operands are moved up before it.
void Editor::sort() {
  std::vector<const Node*> alive;
  for (const auto& node : graph_.nodes) {
    if (is_alive(node.get())) alive.push_back(node.get());
  }
  std::ranges::stable_sort(alive, {}, [&](const Node* node) { return positions_.at(node); });
  std::unordered_map<const Node*, double> placed;
  for (const Node* root : alive) {
    for (std::vector<const Node*> pending{root}; !pending.empty();) {
      const Node* node = pending.back();
      for (const Value* operand : placed.contains(node) ? std::vector<Value*>() : node->operands()) {
        if (operand->producer != nullptr && !placed.contains(operand->producer))
          pending.push_back(operand->producer);
      }
      if (pending.back() != node) continue;
      placed.try_emplace(node, static_cast<double>(placed.size()));
      pending.pop_back();
    }
  }
  positions_ = std::move(placed);
}

void Editor::finish() {
  std::vector<std::pair<double, std::unique_ptr<Node>>> alive;
  for (std::unique_ptr<Node>& node : std::exchange(graph_.nodes, {})) {
    if (const auto found = positions_.find(node.get()); found != positions_.end())
      alive.emplace_back(found->second, std::move(node));
  }
  std::ranges::stable_sort(alive, {}, [](const auto& entry) { return entry.first; });
  for (auto& [position, node] : alive) graph_.nodes.push_back(std::move(node));
}

}  // namespace firesteel

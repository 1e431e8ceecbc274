// A collective's result is being written until it is waited for. So its start gives an opaque value,
// which nothing copies or reads, and each gets a wait of its own here.
#include <algorithm>
#include <map>

#include "ir/ops/op_table.h"
#include "passes/passes.h"

namespace firesteel {
namespace {

using Nodes = std::vector<std::unique_ptr<Node>>;

/// A start moves up to its operands, but no further than where the effect before it stood. That keeps
/// their order, which is the same on every rank, and bounds the memory in flight.
void start_early(Nodes& nodes) {
  std::map<const Node*, int> written_at;
  std::map<const Node*, int> moved_after;
  for (int position = 0, last_effect = -1; const auto& node : nodes) {
    int earliest = last_effect;
    for (const Value* operand : node->operands()) {
      if (operand->producer != nullptr) earliest = std::max(earliest, written_at.at(operand->producer));
    }
    moved_after[node.get()] = starts_collective(node->op) ? earliest : position;
    if (node->ordered) last_effect = position;
    written_at[node.get()] = position++;
  }
  std::ranges::stable_sort(nodes, {}, [&](const auto& node) { return moved_after.at(node.get()); });
}

/// What an input's producer started is waited for before all else. The other waits are dropped.
Nodes without_waits(Graph& graph) {
  std::map<const Value*, Value*> same;
  const auto resolved = [&](Value* value) { return same.contains(value) ? same[value] : value; };
  Nodes others;
  for (auto& node : std::exchange(graph.nodes, {})) {
    node->replace_operands(resolved);
    if (node->op != kWaitOp) {
      others.push_back(std::move(node));
      continue;
    }
    Value* awaited = same[node->result()] = node->operand(0);
    while (awaited->producer != nullptr && is_view(*awaited->producer))
      awaited = awaited->producer->operand(0);
    node->args = {awaited};
    node->result()->type = awaited->type;
    node->fallback_reason.clear();
    if (awaited->producer == nullptr) graph.nodes.push_back(std::move(node));
  }
  for (Output& output : graph.outputs) output.value = resolved(output.value);
  return others;
}

}  // namespace

void overlap_collectives(Graph& graph, PassContext& /*context*/) {
  if (std::ranges::none_of(graph.nodes, [](const auto& node) { return is_collective(node->op); })) return;
  Nodes nodes = without_waits(graph);
  start_early(nodes);

  // Waits, and views of what they give, are held back until something needs them.
  std::map<const Node*, std::unique_ptr<Node>> held;
  std::vector<const Node*> held_order;
  const auto hold = [&](std::unique_ptr<Node> node) {
    held[held_order.emplace_back(node.get())] = std::move(node);
  };
  const std::function<void(const Node*)> release = [&](const Node* node) {
    auto entry = held.extract(node);
    if (!entry) return;
    release(node->operand(0)->producer);
    graph.nodes.push_back(std::move(entry.mapped()));
  };
  for (auto& node : nodes) {
    if (is_view(*node) && held.contains(node->operand(0)->producer)) {
      hold(std::move(node));
      continue;
    }
    for (const Value* operand : node->operands()) release(operand->producer);
    if (!starts_collective(node->op)) {
      graph.nodes.push_back(std::move(node));
      continue;
    }
    const std::vector<Value*> results = std::exchange(node->results, {});
    node->fallback_reason.clear();
    const Node* start = graph.append(std::move(*node),
                                     {results.size(), TensorType{{}, DType::U8, std::string(kOpaqueDevice)}});
    for (size_t k = 0; k < results.size(); ++k) {
      auto wait = std::make_unique<Node>(Node{.op = std::string(kWaitOp),
                                              .args = {start->results[k]},
                                              .results = {results[k]},
                                              .origin = start->origin,
                                              .ordered = true});
      results[k]->producer = wait.get();
      hold(std::move(wait));
    }
  }
  std::ranges::for_each(held_order, release);
}

}  // namespace firesteel

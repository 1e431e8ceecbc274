// Replaces sets of nodes anywhere in a graph, each at a cost that does not grow with the graph.
#pragma once

#include <unordered_map>

#include "ir/builder.h"

namespace firesteel {

/// Nodes that compute `outputs` from `inputs`.
struct Match {
  std::vector<Value*> inputs;
  std::vector<Value*> outputs;
  std::vector<Node*> nodes;
};

/// Copies the nodes of `part` to the builder's graph, with its origin, and gives what it returns.
std::vector<Value*> inline_graph(Builder& builder, const Graph& part, std::span<Value* const> inputs);

/// The graph is out of order until `finish`.
class Editor {
 public:
  Editor(Graph& graph, Assumptions& assume);

  /// In order. It is a copy, since replacing adds nodes.
  std::vector<Node*> nodes_of(const std::string& op) const;
  const std::vector<Node*>& users_of(const Value* value) const { return users_[value->id]; }
  bool is_alive(const Node* node) const { return positions_.contains(node); }

  /// Why the nodes cannot be taken out, if they cannot.
  std::optional<std::string> obstacle(const Match& match) const;
  /// `replacement` takes the match's inputs. Throws CompileError if its outputs have other types.
  void replace(const Match& match, const Graph& replacement);
  void finish();

 private:
  double position_of(const Value* value) const {
    return value->producer ? positions_.at(value->producer) : -1;
  }
  bool depends_on(const Match& match, double first) const;
  void add(Node* node, double position);
  void remove(Node* node);
  void sort();

  Graph& graph_;
  Assumptions& assume_;
  std::unordered_map<const Node*, double> positions_;
  std::unordered_map<std::string, std::vector<Node*>> by_op_;
  std::vector<std::vector<Node*>> users_;  // for each value; null stands for an output of the graph
  std::vector<const Node*> ordered_;
};

}  // namespace firesteel

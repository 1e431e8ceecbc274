#pragma once

#include "ir/graph.h"

namespace firesteel {

/// Builds a graph from parts of another, and keeps track of what each value has become.
class GraphCopier {
 public:
  /// The new graph starts empty, with the same symbols and what is known of them.
  explicit GraphCopier(const Graph& source);

  bool has(const Value* value) const { return images_[value->id] != nullptr; }
  Value* image_of(const Value* value) const { return images_[value->id]; }
  void set_image(const Value* value, Value* image) { images_[value->id] = image; }

  Value* add_input(const Value* value) { return images_[value->id] = graph.add_input(value->type); }
  /// Its operands must have been copied. A subgraph is copied too, since passes change it in place.
  Node* copy(const Node& node);
  void copy(const Output& output);

  Graph graph;

 private:
  std::vector<Value*> images_;
};

Graph copy_of(const Graph& source);

}  // namespace firesteel

// Turns reads and writes of tensors that share storage into a graph of immutable values.
#pragma once

#include "torch/trace/trace_tensor.h"

namespace firesteel {

class MemoryModel {
 public:
  MemoryModel(Graph& graph, SharedAssumptions assume) : graph_(&graph), assume_(std::move(assume)) {}

  /// Where the nodes that follow come from.
  Origin origin;

  Graph& graph() const { return *graph_; }
  /// Nodes go into `graph` from now on. Gives the graph that they went into before.
  Graph& switch_to(Graph& graph) { return *std::exchange(graph_, &graph); }
  const SharedAssumptions& assumptions() const { return assume_; }

  Node* append(Node node, std::vector<TensorType> types);
  /// Appends an op of the table.
  Value* emit(std::string op, Attributes args, const std::string& device);

  Value* scalar(const Attribute& number, DType dtype) {
    return emit("aten::scalar_tensor", {number, dtype, {}, {}, {}}, "cpu");
  }

  /// A tensor in a storage of its own.
  at::Tensor new_tensor(Value* value, const Expr& offset = 0) const;
  at::Tensor new_view(const TraceTensor& base, Layout layout, Value* value) const;
  at::Tensor strided_view(const TraceTensor& base, Layout layout);

  Value* read(TraceTensor& tensor);
  /// `value` has the tensor's sizes, and is converted to its dtype.
  void write(TraceTensor& tensor, Value* value);

 private:
  /// The elements at `layout`, of a storage in which `base` lies at `base_layout`.
  Value* elements_at(Value* base, const Layout& base_layout, const Layout& layout);

  Graph* graph_;
  SharedAssumptions assume_;
};

/// Whether the two are the same run of memory, without gaps, in whatever order.
bool cover_same_memory(const Layout& a, const Layout& b, Assumptions& assume);

}  // namespace firesteel

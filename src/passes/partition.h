// Cuts a joint graph into a forward and a backward graph, choosing what to save and what to recompute.
#pragma once

#include "passes/passes.h"

namespace firesteel {

/// A graph whose nodes say whether they belong to the backward pass. Its last outputs are gradients.
struct Joint {
  Graph& graph;
  std::vector<Value*> tangents;  // the inputs that hold the gradients of outputs
  size_t forward_outputs;
  size_t forward_rules;
  /// Values that are saved whatever the backward needs, after the others.
  std::vector<Value*> seeds;
  /// Inputs that change after the forward has run.
  std::vector<Value*> overwritten;
};

/// An input of the forward graph, or one of its outputs.
struct Saved {
  bool is_input;
  int position;
};

struct Partition {
  /// After its own outputs come the values that only the backward wants, in any layout.
  Graph forward;
  /// It takes the saved values, then the tangents.
  Graph backward;
  std::vector<Saved> saved;
  /// The inputs and outputs that eager would have saved. Changing one before the backward is an error.
  std::vector<Saved> watched;
  std::vector<Saved> seeds;
};

Partition partition(Joint joint, PassContext& context);

/// Drops what the backward turned out not to read, once it has been lowered to primitives.
void drop_unused_saved_values(Partition& parts, size_t forward_outputs);

/// The backward graph for a call that has only some of the last `is_given.size()` inputs. What
/// depends on the others alone is left out, and so cannot turn a made-up zero into a NaN.
struct Pruned {
  Graph graph;
  std::vector<bool> has_output;
};
Pruned prune(const Graph& backward, const std::vector<bool>& is_given, PassContext& context);

}  // namespace firesteel

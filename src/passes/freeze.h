#pragma once

#include "ir/graph.h"

namespace firesteel {

/// Takes what depends on the `frozen` inputs alone out of a graph of primitives, which gets inputs for
/// it after its own. Gives the graph that computes those, from the same inputs.
Graph split_frozen(Graph& graph, std::span<const int> frozen);

}  // namespace firesteel

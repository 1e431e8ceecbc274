#pragma once

#include "ir/graph.h"

namespace firesteel {

/// Symbols, by their ids, with a value for each.
using FixedSizes = std::vector<std::pair<int, int64_t>>;

Expr specialized(const Expr& expr, const FixedSizes& sizes);
/// A copy in which the values stand for their symbols.
Graph specialized(const Graph& graph, const FixedSizes& sizes);

}  // namespace firesteel

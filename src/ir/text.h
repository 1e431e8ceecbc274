// The text form of a graph. docs/ir.md gives its grammar.
#pragma once

#include <ostream>
#include <string_view>

#include "ir/graph.h"

namespace firesteel {

std::ostream& operator<<(std::ostream& out, const TensorType& type);
std::ostream& operator<<(std::ostream& out, const Graph& graph);

inline constexpr size_t kMaxTextBytes = size_t{256} << 20;
inline constexpr int kMaxTextDepth = 64;

/// Throws CompileError, with the line and column, on text that is malformed or past a limit.
Graph parse_graph(std::string_view text);

}  // namespace firesteel

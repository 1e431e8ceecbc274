#pragma once

#include "ir/graph.h"

namespace firesteel {

/// Checks definitions, uses, outputs and the types of primitives, subgraphs included. The types of
/// ATen ops are checked against their rules as they are decomposed.
/// Throws CompileError, naming the op and the user's line.
void verify(const Graph& graph);
/// Checks that a pass has kept the number, sizes and dtypes of a graph's outputs.
void verify_outputs(std::span<const Output> before, std::span<const Output> after);

}  // namespace firesteel

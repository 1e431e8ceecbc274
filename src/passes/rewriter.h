#pragma once

#include "ir/builder.h"
#include "passes/passes.h"

namespace firesteel {

/// Gives the values that replace a node's results, or none to keep the node. The builder adds
/// nodes just before it, with its origin.
using Visitor = FunctionRef<std::vector<Value*>(Node&, Builder&)>;

/// Visits each node once, in order, after its operands have been replaced. Enters subgraphs.
void rewrite(Graph& graph, PassContext& context, Visitor visit);

}  // namespace firesteel

#pragma once

#include "ir/graph.h"
#include "ir/ops/call.h"

namespace firesteel {

/// What a pass may consult and add to.
struct PassContext {
  Assumptions& assume;
  Capabilities capabilities;
};

void remove_dead_code(Graph& graph, PassContext& context);
void merge_common_subexpressions(Graph& graph, PassContext& context);
/// Replaces ATen ops by primitives. What remains is called through the dispatcher.
void decompose(Graph& graph, PassContext& context);
/// Computes what constants and indices alone decide, where the result is exactly eager's.
void fold_constants(Graph& graph, PassContext& context);
/// Joins views of views, and drops those that change nothing.
void simplify_views(Graph& graph, PassContext& context);
/// Moves an activation into the cuBLAS product before it.
void fuse_activations(Graph& graph, PassContext& context);
/// Adds a sparse gradient straight onto a dense one, and not onto zeros first.
void merge_gradient_sums(Graph& graph, PassContext& context);

struct Pass {
  std::string_view name;
  void (*run)(Graph&, PassContext&);
};

/// Takes a traced graph to primitives, verifying it after each pass. `after` sees each result.
void run_passes(Graph& graph, PassContext& context, FunctionRef<void(const Pass&, const Graph&)> after);

}  // namespace firesteel

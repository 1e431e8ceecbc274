#pragma once

#include <functional>

#include "ir/graph.h"
#include "ir/target.h"

namespace firesteel {

/// What a pass may consult and add to.
struct PassContext {
  Assumptions& assume;
  Capabilities capabilities;
  /// Traces a call of one of PyTorch's composite ops. It is empty where there is no PyTorch.
  std::function<Subgraph(const Node&)> expand;
  /// The user named the running pass, so it fires also where it is not sure to pay.
  bool was_asked_for = false;
};

// Rewrites of ATen ops. Each gives the number of places that it changed.

/// With E = cat([sin x, cos x]), swapping the halves of E gives cat([cos x, sin x]).
int64_t timestep_flip(Graph& graph, PassContext& context);
/// Products that share their left factor become one.
int64_t merge_matmuls(Graph& graph, PassContext& context);
int64_t fuse_attention(Graph& graph, PassContext& context);
int64_t fuse_gelu(Graph& graph, PassContext& context);

struct Rewrite {
  std::string_view name;
  int64_t (*run)(Graph&, PassContext&);
};

/// In the order in which they run by default.
inline constexpr std::array kRewrites = {
    Rewrite{"timestep_flip", timestep_flip}, Rewrite{"fuse_gelu", fuse_gelu},
    Rewrite{"fuse_attention", fuse_attention}, Rewrite{"merge_matmuls", merge_matmuls}};

// The passes that take a graph down to primitives.

void remove_dead_code(Graph& graph, PassContext& context);
void merge_common_subexpressions(Graph& graph, PassContext& context);
/// Starts collectives early, and waits for them late.
void overlap_collectives(Graph& graph, PassContext& context);
/// Moves an activation into the cuBLAS product before it.
void fuse_activations(Graph& graph, PassContext& context);
/// Replaces ATen ops by primitives. What remains is called through the dispatcher.
void decompose(Graph& graph, PassContext& context);
/// Computes what constants and indices alone decide, where the result is exactly eager's.
void fold_constants(Graph& graph, PassContext& context);
/// Adds a sparse gradient straight onto a dense one, and not onto zeros first.
void merge_gradient_sums(Graph& graph, PassContext& context);
/// Joins views of views, and drops those that change nothing.
void simplify_views(Graph& graph, PassContext& context);

struct Pass {
  std::string_view name;
  void (*run)(Graph&, PassContext&);
  bool is_required = false;
};

std::span<const Pass> lowering_passes();
/// Runs them all but the `disabled`, verifying the graph after each. `after` sees each result.
void run_passes(Graph& graph, PassContext& context, std::span<const std::string> disabled,
                FunctionRef<void(const Pass&, const Graph&)> after);

}  // namespace firesteel

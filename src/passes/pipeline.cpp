#include "ir/verifier.h"
#include "passes/passes.h"
#include "support/errors.h"

namespace firesteel {

void run_passes(Graph& graph, PassContext& context, FunctionRef<void(const Pass&, const Graph&)> after) {
  static constexpr Pass kDeadCode{"remove_dead_code", remove_dead_code};
  static constexpr Pass kViews{"simplify_views", simplify_views};
  static constexpr Pass kCommon{"merge_common_subexpressions", merge_common_subexpressions};
  static constexpr std::array kPipeline = {
      kCommon,
      kDeadCode,
      Pass{"fuse_activations", fuse_activations},
Pass{"decompose", decompose},
      kDeadCode,
      Pass{"fold_constants", fold_constants},
      
      Pass{"merge_gradient_sums", merge_gradient_sums},
kViews,
      kCommon,
      kDeadCode,
  };
  for (const Pass& pass : kPipeline) {
    try {
      pass.run(graph, context);
      verify(graph);
    } catch (const CompileError& error) {
      fail(error.what(), " (in the pass ", pass.name, ')');
    }
    after(pass, graph);
  }
}

}  // namespace firesteel

#include <algorithm>
#include "ir/verifier.h"
#include "passes/passes.h"
#include "support/errors.h"

namespace firesteel {

std::span<const Pass> lowering_passes() {
  static constexpr Pass kDeadCode{"remove_dead_code", remove_dead_code, true};
  static constexpr Pass kViews{"simplify_views", simplify_views, true};
  static constexpr Pass kCommon{"merge_common_subexpressions", merge_common_subexpressions};
  static constexpr std::array kPipeline = {
      Pass{"fuse_activations", fuse_activations},
      Pass{"overlap_collectives", overlap_collectives, true},
      Pass{"decompose", decompose, true},
      kDeadCode,
      Pass{"fold_constants", fold_constants},

      Pass{"merge_gradient_sums", merge_gradient_sums},
      kViews,
      kCommon,
      kDeadCode,
  };
  return kPipeline;
}

void run_passes(Graph& graph, PassContext& context, std::span<const std::string> disabled,
                FunctionRef<void(const Pass&, const Graph&)> after) {
  for (const Pass& pass : lowering_passes()) {
    if (std::ranges::count(disabled, pass.name) != 0) continue;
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

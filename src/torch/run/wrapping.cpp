#include "torch/run/wrapping.h"

#include <torch/csrc/autograd/variable.h>

#include "torch/conversions.h"

namespace firesteel {

at::Tensor Wrapping::around(std::vector<at::Tensor> parts, std::span<const int64_t> symbols) const {
  const c10::DimVector values = evaluate(sizes, symbols);
  at::Tensor wrapper = build(std::move(parts), {values.begin(), values.end()});
  // Its metadata may say that it needs a gradient, which would make it a leaf.
  if (wrapper.requires_grad() && !wrapper.grad_fn()) wrapper.set_requires_grad(false);
  return wrapper;
}

void mark_as_view(const at::Tensor& view, const at::Tensor& base, bool has_gradient) {
  using namespace torch::autograd;
  if (view.is_inference() || base.is_inference()) return;
  impl::set_version_counter(view, impl::version_counter(base));
  if (!has_gradient) return;
  view.unsafeGetTensorImpl()->set_autograd_meta(std::make_unique<DifferentiableViewMeta>(
      view.unsafeGetTensorImpl(),
      ViewInfo(base.is_view() ? at::Tensor(base._base()) : base, nullptr, nullptr), std::nullopt, false,
      CreationMeta::MULTI_OUTPUT_NODE));
}

}  // namespace firesteel

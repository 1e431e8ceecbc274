// Wrapper subclasses at the edges of a trace. In between, their own dispatch runs on trace tensors.
#include "torch/trace/trace.h"

namespace firesteel {
namespace {

at::Tensor root_of(const at::Tensor& tensor) {
  return tensor.is_view() ? at::Tensor(tensor._base()) : tensor;
}

}  // namespace

void Trace::set_wrapper(int position, const at::Tensor& wrapper, const std::vector<int>& parts) {
  stand_ins_[position] = wrapper.set_requires_grad(false);
  for (const int part : parts) traced_.wrappers.emplace(part, position);
  if (std::get<at::Tensor>(args_[position]).requires_grad()) track_gradient(position);
}

std::pair<std::vector<c10::SymInt>, std::vector<c10::SymInt>> Trace::layout_of(int position) const {
  const auto symbolic = [&](const Sizes& exprs) {
    std::vector<c10::SymInt> integers;
    for (const Expr& expr : exprs) integers.push_back(to_symint(expr, traced_.assume));
    return integers;
  };
  const Layout& layout = traced_.signature.layout(position);
  return {symbolic(layout.sizes), symbolic(layout.strides)};
}

std::vector<Trace::Traced> Trace::after_their_parts(std::span<const Traced> outputs) {
  std::vector<Traced> all;
  for (const Traced& output : outputs) {
    const auto* tensor = std::get_if<at::Tensor>(&output);
    if (tensor == nullptr || !is_wrapper(*tensor)) continue;
    auto [parts, wrapping] = flatten(*tensor);
    wrapped_.try_emplace(tensor->unsafeGetTensorImpl(), OutputRecipe{.source = OutputRecipe::Source::Parts,
                                                                     .position = static_cast<int>(all.size()),
                                                                     .wrapping = std::move(wrapping)});
    all.insert(all.end(), parts.begin(), parts.end());
  }
  traced_.hidden_outputs = all.size();
  all.insert(all.end(), outputs.begin(), outputs.end());
  return all;
}

OutputRecipe Trace::wrapper_recipe(const at::Tensor& output, std::span<const Traced> outputs) {
  OutputRecipe recipe = wrapped_.at(output.unsafeGetTensorImpl());
  const int position = static_cast<int>(traced_.outputs.size());
  const auto shares_root = [&](const at::Tensor& other) {
    return other.defined() && root_of(other).is_same(root_of(output));
  };
  for (int other = position - 1; other >= static_cast<int>(traced_.hidden_outputs); --other) {
    const auto* earlier = std::get_if<at::Tensor>(&outputs[other]);
    if (earlier != nullptr && shares_root(*earlier))
      recipe.viewed = {OutputRecipe::Source::EarlierOutput, other};
  }
  if (const auto input = std::ranges::find_if(stand_ins_, shares_root); input != stand_ins_.end())
    recipe.viewed = {OutputRecipe::Source::Argument, static_cast<int>(input - stand_ins_.begin())};
  require(!output.requires_grad() || output.grad_fn() || output.is_view(),
          "it makes a tensor that requires a gradient");
  recipe.detaches = !output.grad_fn();
  if (output.grad_fn()) differentiable_.push_back({{.position = position}, output});
  return recipe;
}

at::Tensor Trace::new_tangent(const at::Tensor& output) {
  if (!is_wrapper(output)) {
    TensorType type = recorder_.traced(output).value->type;
    type = {{type.sizes, preserved_strides(type, assume()), 0}, type.dtype, type.device};
    return memory_.new_tensor(
        traced_.training->tangents.emplace_back(traced_.graph.add_input(std::move(type))));
  }
  const size_t first = traced_.graph.nodes.size();
  at::Tensor tangent = tangent_like(output, [&](const at::Tensor& part) { return new_tangent(part); });
  // A subclass may run ops to say what its gradient is like. Only their types are wanted.
  for (const auto& node : std::span(traced_.graph.nodes).subspan(first)) node->ordered = false;
  return tangent;
}

void Trace::add_wrapped_gradient(const at::Tensor& gradient) {
  auto [parts, wrapping] = flatten(gradient);
  WrappedGradient& wrapped =
      *(traced_.training->wrapped_gradients.back() = {.wrapping = std::move(wrapping)});
  for (const at::Tensor& part : parts) {
    // A jagged tensor's offsets must stay the same object.
    wrapped.arguments.push_back(gradient.is_nested() ? argument_of(part) : std::nullopt);
    if (wrapped.arguments.back()) continue;
    TraceTensor& tensor = recorder_.traced(part);
    traced_.graph.outputs.push_back({memory_.read(tensor), strides_to_keep(tensor.layout)});
  }
}

}  // namespace firesteel

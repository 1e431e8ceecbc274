// Traces the backward pass into the same graph, by running PyTorch's autograd on trace tensors.
#include <ATen/core/grad_mode.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/functions/utils.h>

#include "torch/autograd_nodes.h"
#include "torch/trace/trace.h"

namespace firesteel {
namespace {

struct PassOn final : torch::autograd::Node {
  using Node::Node;
  torch::autograd::variable_list apply(torch::autograd::variable_list&& gradients) override {
    return std::move(gradients);
  }
};

}  // namespace

/// The program may write to an argument that is not a leaf, so a twin of it collects its gradient.
void Trace::track_gradient(int position) {
  const at::Tensor& stand_in = stand_ins_[position];
  if (std::get<at::Tensor>(args_[position]).is_leaf()) {
    leaves_.emplace_back(position, stand_in.set_requires_grad(true));
    return;
  }
  const at::Tensor& twin =
      leaves_.emplace_back(position, stand_in.variable_data().set_requires_grad(true)).second;
  torch::autograd::set_history(
      stand_in, make_node<PassOn>(torch::autograd::edge_list{torch::autograd::impl::gradient_edge(twin)}));
  first_histories_[position] = stand_in.grad_fn().get();
}

bool Trace::has_new_history(int position) const {
  const at::Tensor& stand_in = stand_ins_[position];
  const auto first = first_histories_.find(position);
  return stand_in.defined() &&
         stand_in.grad_fn().get() != (first == first_histories_.end() ? nullptr : first->second);
}

/// Whether a node that is not PyTorch's own lies between a view and the tensor that owns its memory.
bool Trace::has_custom_history(const at::Tensor& tensor) {
  const torch::autograd::Node* owner = tensor.is_view() ? tensor._base().grad_fn().get() : nullptr;
  for (const torch::autograd::Node* node = tensor.grad_fn().get();
       node != nullptr && node != owner && node->num_outputs() > 0;
       node = node->next_edge(0).function.get()) {
    // The names of PyTorch's own nodes end in the number of their overload.
    if (node->name().ends_with("Backward")) return true;
    if (!tensor.is_view()) break;
  }
  return false;
}

void Trace::trace_backward() {
  Training& training = traced_.training.emplace();
  Graph& graph = traced_.graph;
  training.forward_outputs = graph.outputs.size();
  training.forward_rules = assume().late().rules.size();
  training.seeds = recorder_.seeds();
  training.written_arguments = traced_.signature.mutated;
  for (const auto& node : graph.nodes) {
    // The running statistics of a batch norm do not bear on its result.
    if (!node->mutated_args.empty() && node->op.ends_with("batch_norm")) continue;
    for (const Value* operand : node->operands()) {
      const bool is_overwritten =
          operand->producer == nullptr &&
          TraceTensor::of(bases_[std::ranges::find(graph.inputs, operand) - graph.inputs.begin()])
                  ->memory->version > 0;
      training.reads_what_it_overwrites |= is_overwritten && is_float(operand->type.dtype);
    }
  }
  memory_.origin = {.is_backward = true};
  std::vector<int> versions;
  for (const at::Tensor& base : bases_) versions.push_back(TraceTensor::of(base)->memory->version);

  torch::autograd::variable_list outputs;
  torch::autograd::variable_list tangents;
  // A call has its plain results before its wrappers.
  std::ranges::stable_partition(differentiable_, [](const auto& each) { return each.first.result >= 0; });
  for (const auto& [source, tensor] : differentiable_) {
    training.differentiable.push_back(source);
    outputs.push_back(tensor);
    tangents.push_back(new_tangent(tensor));
  }
  torch::autograd::variable_list leaves;
  for (const auto& [position, leaf] : leaves_) leaves.push_back(leaf);
  require(!leaves.empty(), "it makes a tensor that requires a gradient");

  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const torch::autograd::variable_list gradients =
      torch::autograd::grad(outputs, leaves, tangents, false, false, true);
  for (size_t k = 0; k < gradients.size(); ++k) {
    if (!gradients[k].defined()) continue;
    training.gradient_arguments.push_back(leaves_[k].first);
    training.wrapped_gradients.emplace_back();
    if (is_wrapper(gradients[k])) {
      add_wrapped_gradient(gradients[k]);
      continue;
    }
    require(gradients[k].layout() == at::kStrided, "a gradient is sparse");
    // In its parameter's layout, autograd takes a gradient without a copy.
    const Sizes strides = preserved_strides(traced_.signature.layout(leaves_[k].first), assume());
    graph.outputs.push_back({memory_.read(recorder_.traced(gradients[k])), strides});
  }
  for (size_t input = 0; input < versions.size(); ++input)
    require(TraceTensor::of(bases_[input])->memory->version == versions[input],
            "its backward writes to an input");
}

}  // namespace firesteel

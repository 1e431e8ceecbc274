#include "torch/run/backward.h"

#include <ATen/ops/empty_strided.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/saved_variable.h>

#include "torch/autograd_nodes.h"
#include "torch/conversions.h"
#include "torch/run/host.h"

namespace firesteel {

using torch::autograd::SavedVariable;
using torch::autograd::variable_list;

class Backward::Node final : public torch::autograd::Node {
 public:
  Node(std::shared_ptr<Backward> backward, torch::autograd::edge_list edges, std::span<const int64_t> sizes)
      : torch::autograd::Node(std::move(edges)),
        backward_(std::move(backward)),
        sizes_(sizes.begin(), sizes.end()) {}

  std::string name() const override { return "FiresteelBackward"; }

  /// Every tensor argument is kept, for second derivatives. Only those that are unpacked must stay unchanged.
  void save_arguments(Arguments args) {
    arguments_.reserve(args.size());
    for (const Argument& arg : args) {
      const auto* tensor = std::get_if<at::Tensor>(&arg);
      numbers_.push_back(tensor ? Argument(at::Tensor()) : arg);
      // An inference tensor cannot be saved, and nothing that needs a gradient was made from it.
      tensor && !tensor->is_inference() ? arguments_.emplace_back(*tensor, false) : arguments_.emplace_back();
    }
  }

  void save_results(const Tensors& results) {
    results_.resize(results.size());
    std::vector<bool> is_kept(results.size());
    for (const auto* list : {&backward_->saved_, &backward_->watched_, &backward_->seeds_}) {
      for (const Saved& saved : *list) {
        if (!saved.is_input) is_kept[saved.position] = true;
      }
    }
    for (size_t k = 0; k < results.size(); ++k) {
      if (is_kept[k]) results_[k] = SavedVariable(results[k], results[k].requires_grad());
    }
  }

  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    release();
  }

  variable_list apply(variable_list&& tangents) override {
    const bool is_traced = !at::GradMode::is_enabled() && open(tangents);
    std::unique_lock lock(mutex_);
    TORCH_CHECK(!is_released_, torch::autograd::ERR_BACKWARD_TWICE);
    if (!is_traced) return rerun(tangents, lock);
    // A hook may hand out what it has packed only once.
    std::map<std::pair<bool, int>, at::Tensor> unpacked;
    for (const auto* list : {&backward_->watched_, &backward_->saved_}) {
      for (const Saved& saved : *list) {
        const auto [entry, is_new] = unpacked.try_emplace({saved.is_input, saved.position});
        if (is_new) entry->second = unpack(saved);
      }
    }
    Tensors inputs;
    for (const Saved& saved : backward_->saved_)
      inputs.push_back(as_input(unpacked[{saved.is_input, saved.position}], inputs.size()));
    const Training& training = backward_->training_;
    std::map<int, at::Tensor> kept_parts;
    for (const auto& wrapped : training.wrapped_gradients) {
      for (const std::optional<int> part :
           wrapped ? std::span(wrapped->arguments) : std::span<const std::optional<int>>()) {
        if (part) kept_parts.try_emplace(*part, unpack({true, *part}));
      }
    }
    // From here on the program holds the only references, and frees each after its last use.
    unpacked.clear();
    if (!torch::autograd::get_current_graph_task_keep_graph()) release();
    lock.unlock();

    std::vector<bool> is_given;
    for (at::Tensor& tangent : tangents) {
      const size_t position = backward_->saved_.size() + is_given.size();
      if (is_given.emplace_back(tangent.defined())) inputs.push_back(as_input(std::move(tangent), position));
    }
    const Form& form = backward_->form_for(is_given);
    std::vector<int64_t> sizes = sizes_;
    Tensors results = form.executable->run(std::move(inputs), sizes);
    auto next = results.begin();
    auto exists = form.has_output.begin();
    const auto take = [&] { return *exists++ ? std::move(*next++) : at::Tensor(); };
    variable_list gradients;
    for (const auto& wrapped : training.wrapped_gradients) {
      if (!wrapped) {
        gradients.push_back(take());
        continue;
      }
      Tensors parts;
      for (const std::optional<int> part : wrapped->arguments)
        parts.push_back(part ? kept_parts[*part] : take());
      const bool is_whole = std::ranges::all_of(parts, [](const at::Tensor& part) { return part.defined(); });
      gradients.push_back(is_whole ? wrapped->wrapping.around(std::move(parts), sizes) : at::Tensor());
    }
    return gradients;
  }

 private:
  static Gradients optionals(const variable_list& tensors) {
    Gradients given;
    for (const at::Tensor& tensor : tensors)
      given.push_back(tensor.defined() ? std::optional(tensor) : std::nullopt);
    return given;
  }

  /// Replaces the tangents by their parts, if those are what the program takes.
  bool open(variable_list& tangents) const {
    const Training& training = backward_->training_;
    if (training.differentiable.back().result >= 0 && std::ranges::none_of(tangents, is_wrapper)) return true;
    const std::optional<Gradients> parts = backward_->open_tangents(optionals(tangents));
    if (!parts || parts->size() != training.tangents.size()) return false;
    variable_list opened;
    for (const Value* input : std::span(backward_->graph_.inputs).last(parts->size())) {
      const at::Tensor& part = opened.emplace_back((*parts)[opened.size()].value_or(at::Tensor()));
      if (part.defined() && (part.sizes() != c10::IntArrayRef(evaluate(input->type.sizes, sizes_)) ||
                             part.scalar_type() != to_scalar_type(input->type.dtype) ||
                             part.device().str() != input->type.device))
        return false;
    }
    tangents = std::move(opened);
    return true;
  }

  void release() {
    is_released_ = true;
    arguments_.clear();
    results_.clear();
  }

  at::Tensor unpack(const Saved& saved) {
    return (saved.is_input ? arguments_ : results_)[saved.position].unpack(getptr());
  }

  /// A gradient may have any layout, and so may what a hook gives back. Copying it costs one pass.
  at::Tensor as_input(at::Tensor tensor, size_t position) const {
    const TensorType& type = backward_->graph_.inputs[position]->type;
    if (type.device == kOpaqueDevice) return tensor;
    const c10::DimVector strides = evaluate(type.strides, sizes_);
    if (tensor.layout() != at::kStrided) tensor = tensor.to_dense();
    if (is_plain(tensor) && has_strides(tensor, strides) && (!type.is_aligned || is_aligned(tensor)))
      return tensor;
    at::Tensor copy = at::empty_strided(tensor.sizes(), strides, tensor.options());
    copy_once(copy, tensor);
    return copy;
  }

  variable_list rerun(const variable_list& tangents, std::unique_lock<std::mutex>& lock) {
    std::vector<Argument> args = numbers_;
    for (size_t k = 0; k < args.size(); ++k) {
      if (std::holds_alternative<at::Tensor>(args[k])) args[k] = arguments_[k].unpack();
    }
    Tensors seeds;
    for (const Saved& seed : backward_->seeds_) seeds.push_back(unpack(seed));
    lock.unlock();
    variable_list gradients;
    for (const std::optional<at::Tensor>& gradient : backward_->rerun(args, seeds, optionals(tangents)))
      gradients.push_back(gradient.value_or(at::Tensor()));
    return gradients;
  }

  std::shared_ptr<Backward> backward_;
  std::vector<int64_t> sizes_;
  std::vector<Argument> numbers_;
  std::vector<SavedVariable> arguments_;
  std::vector<SavedVariable> results_;
  bool is_released_ = false;
};

Backward::Backward(Partition parts, const Program& forward, const TracedGraph& traced,
                   const Capabilities& capabilities, const Settings& settings)
    : training_(*traced.training),
      graph_(std::move(parts.backward)),
      capabilities_(capabilities),
      settings_(settings),
      saved_(std::move(parts.saved)),
      watched_(std::move(parts.watched)),
      seeds_(std::move(parts.seeds)) {
  // The outputs that are written into inputs come after the caller's, and are not among the results.
  const auto write_backs = static_cast<int>(parts.forward.outputs.size() - forward.results.size());
  for (auto* list : {&saved_, &watched_, &seeds_}) {
    for (Saved& saved : *list) {
      if (saved.is_input) saved.position = traced.input_arguments[saved.position];
      if (!saved.is_input && saved.position >= static_cast<int>(training_.forward_outputs))
        saved.position -= write_backs;
    }
  }
  // A write to a wrapper counts on the wrapper, and not on its parts.
  for (size_t k = 0; k < watched_.size(); ++k) {
    for (auto [next, end] = traced.wrappers.equal_range(watched_[k].position);
         watched_[k].is_input && next != end; ++next)
      watched_.push_back({true, next->second});
  }
  for (size_t k = 0; k < saved_.size(); ++k) {
    if (saved_[k].is_input) continue;
    take_layout(graph_.inputs[k]->type, forward.results[saved_[k].position]);
    graph_.inputs[k]->type.is_given_up = true;
  }
  whole_ = form_for(std::vector(training_.tangents.size(), true)).executable.get();
}

const Backward::Form& Backward::form_for(const std::vector<bool>& is_given) {
  const std::scoped_lock lock(mutex_);
  Form& form = forms_[is_given];
  if (form.executable) return form;
  Assumptions assume;
  PassContext context{assume, capabilities_};
  Pruned pruned = prune(graph_, is_given, context);
  return form = {std::make_unique<Executable>(schedule(pruned.graph, capabilities_), settings_),
                 std::move(pruned.has_output)};
}

NodePointer Backward::attach(Arguments args, const Tensors& results, std::span<const int64_t> sizes) {
  torch::autograd::edge_list edges;
  for (const int position : training_.gradient_arguments)
    edges.push_back(torch::autograd::impl::gradient_edge(std::get<at::Tensor>(args[position])));
  const auto node = make_node<Node>(shared_from_this(), std::move(edges), sizes);
  for (const Differentiable& output : training_.differentiable) {
    if (output.result >= 0) torch::autograd::set_history(results[output.result], node);
  }
  node->save_arguments(args);
  return node;
}

void Backward::save_results(torch::autograd::Node& node, const Tensors& results) {
  static_cast<Node&>(node).save_results(results);
}

}  // namespace firesteel

#include "torch/run/variant.h"

#include <chrono>

#include "passes/passes.h"
#include "torch/conversions.h"
#include "torch/run/host.h"

namespace firesteel {

Variant::Variant(const TracedGraph& traced)
    : signature_(traced.signature),
      captured_(traced.captured),
      input_arguments_(traced.input_arguments),
      outputs_(traced.outputs),
      symbol_count_(traced.signature.symbols().size()) {}

Variant::Variant(TracedGraph& traced, const Settings& settings, const Stages& stages) : Variant(traced) {
  auto last = std::chrono::steady_clock::now();
  const auto lap = [&](std::string_view stage) {
    const auto now = std::chrono::steady_clock::now();
    auto entry = std::ranges::find(times_, stage, &StageTime::stage);
    if (entry == times_.end()) entry = times_.insert(entry, {std::string(stage), 0});
    entry->seconds += std::chrono::duration<double>(now - std::exchange(last, now)).count();
  };
  PassContext context{*traced.assume, host_capabilities()};
  const auto run_stage = [&](std::string_view stage, Graph& graph) {
    stages.run(stage, graph);
    last = std::chrono::steady_clock::now();
  };
  const auto lower = [&](std::string_view stage, Graph& graph) {
    run_stage(stage, graph);
    run_passes(graph, context, settings.disabled_passes, [&](const Pass& pass, const Graph&) {
      lap(pass.name);
      stages.after_lowering_pass(pass.name, graph);
    });
  };
  run_stage("joint", traced.graph);
  std::optional<Partition> parts;
  if (const std::optional<Training>& training = traced.training) {
    Joint joint{traced.graph, training->tangents, training->forward_outputs, training->forward_rules,
                training->seeds};
    std::vector<Value*> inputs = traced.graph.inputs;
    std::erase_if(inputs,
                  [&](const Value* input) { return std::ranges::count(training->tangents, input) != 0; });
    for (size_t input = 0; input < inputs.size(); ++input) {
      if (std::ranges::count(training->written_arguments, input_arguments_[input]) != 0)
        joint.overwritten.push_back(inputs[input]);
    }
    parts = partition(std::move(joint), context);
    lap("partition");
    lower("backward", parts->backward);
    drop_unused_saved_values(*parts, training->forward_outputs);
  }
  Graph& forward = parts ? parts->forward : traced.graph;
  lower("forward", forward);
  signature_.guards = traced.assume->guards();
  symbol_count_ = traced.assume->symbols().size();
  Program program = schedule(forward, context.capabilities);
  lap("schedule");
  executable_ = std::make_unique<Executable>(std::move(program), settings);
  if (parts)
    backward_ = std::make_shared<Backward>(*std::move(parts), executable_->program(), traced,
                                           context.capabilities, settings);
  lap("generate code");
}

std::vector<Variant::Returned> Variant::run(Arguments args, std::span<int64_t> sizes) const {
  const auto tensor_at = [&](int position) -> const at::Tensor& {
    return std::get<at::Tensor>(args[position]);
  };
  for (const int position : signature_.mutated) {
    // Asking for mutable data ends any copy-on-write sharing.
    tensor_at(position).mutable_data_ptr();
    tensor_at(position).unsafeGetTensorImpl()->bump_version();
  }
  std::vector<at::Tensor> inputs;
  inputs.reserve(executable_->program().buffers.size());
  for (const int position : input_arguments_) inputs.push_back(tensor_at(position));
  const std::vector<at::Tensor> results = executable_->run(std::move(inputs), sizes);
  if (backward_) {
    backward_->attach(args, results, sizes);
    const at::AutoGradMode recorded(true);
    for (const Differentiable& output : backward_->training().differentiable) {
      if (output.is_argument) tensor_at(output.position).copy_(results[output.result]);
    }
  }

  std::vector<Returned> returned;
  returned.reserve(outputs_.size());
  for (const OutputRecipe& recipe : outputs_) {
    using enum OutputRecipe::Source;
    if (recipe.source == Integer) returned.emplace_back(recipe.value.evaluate(sizes));
    if (recipe.source == Condition) returned.emplace_back(recipe.value.evaluate(sizes) != 0);
    if (recipe.source == EarlierOutput) returned.push_back(returned[recipe.position]);
    if (recipe.source != Argument && recipe.source != Result) continue;
    at::Tensor tensor = recipe.source == Result ? results[recipe.position] : tensor_at(recipe.position);
    if (recipe.detaches && tensor.requires_grad()) tensor = tensor.detach();
    if (const std::optional<Layout>& view = recipe.view) {
      tensor = tensor.as_strided(evaluate(view->sizes, sizes), evaluate(view->strides, sizes),
                                 tensor.storage_offset() + view->offset.evaluate(sizes));
    }
    returned.emplace_back(std::move(tensor));
  }
  return returned;
}

}  // namespace firesteel

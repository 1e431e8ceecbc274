#include "torch/run/variant.h"

#include <chrono>

#include <torch/csrc/autograd/functions/utils.h>
#include "passes/passes.h"
#include "support/parallel.h"
#include "torch/conversions.h"
#include "torch/run/host.h"

namespace firesteel {
namespace {

using Observer = FunctionRef<void(std::string_view stage, const Graph* graph)>;

/// Takes ATen graphs to machine code. Without training, `parts` is a forward graph alone.
Code compile(Partition parts, const TracedGraph& traced, Assumptions& assume, const Settings& settings,
             Observer after) {
  PassContext context{assume, host_capabilities()};
  const auto lower = [&](Graph& graph) {
    run_passes(graph, context, settings.disabled_passes,
               [&](const Pass& pass, const Graph&) { after(pass.name, &graph); });
  };
  if (traced.training) {
    lower(parts.backward);
    drop_unused_saved_values(parts, traced.training->forward_outputs);
  }
  lower(parts.forward);
  std::vector<int> weights;
  for (int input = 0; !traced.training && input < std::ssize(traced.input_arguments); ++input) {
    if (std::ranges::binary_search(settings.frozen_arguments, traced.input_arguments[input]) &&
        std::ranges::count(traced.signature.mutated, traced.input_arguments[input]) == 0)
      weights.push_back(input);
  }
  auto frozen = weights.empty()
                    ? nullptr
                    : std::make_unique<FrozenValues>(parts.forward, weights, context.capabilities, settings);
  Program program = schedule(parts.forward, context.capabilities);
  after("schedule", nullptr);
  Code code{.symbol_count = assume.symbols().size(),
            .executable = std::make_unique<Executable>(std::move(program), settings),
            .frozen = std::move(frozen)};
  if (traced.training)
    code.backward = std::make_shared<Backward>(std::move(parts), code.executable->program(), traced,
                                               context.capabilities, settings);
  after("generate code", nullptr);
  return code;
}

Partition specialized(const Partition& parts, const FixedSizes& sizes) {
  return {specialized(parts.forward, sizes), specialized(parts.backward, sizes), parts.saved, parts.watched,
          parts.seeds};
}

}  // namespace

bool Code::serves(std::span<const int64_t> values) const {
  return std::ranges::all_of(sizes, [&](const auto& fixed) { return values[fixed.first] == fixed.second; }) &&
         std::ranges::all_of(guards, [&](const Expr& guard) { return guard.evaluate(values) != 0; });
}

Variant::Variant(const TracedGraph& traced)
    : signature_(traced.signature),
      captured_(traced.captured),
      input_arguments_(traced.input_arguments),
      wrappers_(traced.wrappers),
      outputs_(traced.outputs),
      hidden_outputs_(traced.hidden_outputs),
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
  run_stage("joint", traced.graph);
  Partition parts;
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
    run_stage("backward", parts.backward);
  } else {
    parts.forward = std::move(traced.graph);
  }
  run_stage("forward", parts.forward);
  const Partition general = settings.compile_sizes.empty() ? Partition() : specialized(parts, {});
  codes_.push_back(compile(std::move(parts), traced, *traced.assume, settings,
                           [&](std::string_view stage, const Graph* graph) {
                             lap(stage);
                             if (graph != nullptr) stages.after_lowering_pass(stage, *graph);
                           }));
  signature_.guards = traced.assume->guards();
  if (!settings.compile_sizes.empty() && !signature_.dynamic_sizes().empty()) {
    add_codes_for_sizes(general, traced, settings);
    lap("compile_sizes");
  }
  symbol_count_ = std::ranges::max_element(codes_, {}, &Code::symbol_count)->symbol_count;
}

void Variant::add_codes_for_sizes(const Partition& parts, const TracedGraph& traced,
                                  const Settings& settings) {
  const size_t count = settings.compile_sizes.size();
  const int64_t threads = compile_threads(Target::Cuda);
  Settings each = settings;
  each.programs_at_once = std::min(threads, static_cast<int64_t>(count));
  std::vector<Code> codes(count);
  std::vector<std::string> problems(count);
  in_parallel(count, threads, [&](size_t k) {
    try {
      const FixedSizes sizes = signature_.fixed_to(settings.compile_sizes[k]);
      Assumptions assume(traced.assume->symbols());
      codes[k] =
          compile(specialized(parts, sizes), traced, assume, each, [](std::string_view, const Graph*) {});
      codes[k].sizes = sizes;
      codes[k].guards = assume.guards();
    } catch (const std::runtime_error& error) {  // an op may be invalid at just this size
      problems[k] = concat('(', join(settings.compile_sizes[k]), "): ", error.what());
    }
    ++settings.progress->sizes_done;
  });
  for (size_t k = 0; k < count; ++k) {
    if (codes[k].executable) codes_.push_back(std::move(codes[k]));
    if (!problems[k].empty()) skipped_sizes_.push_back(problems[k]);
  }
}

void Variant::note_write(Arguments args, int position) const {
  std::get<at::Tensor>(args[position]).unsafeGetTensorImpl()->bump_version();
  for (auto [next, end] = wrappers_.equal_range(position); next != end; ++next)
    note_write(args, next->second);
}

at::Tensor Variant::wrapper_for(const OutputRecipe& recipe, Arguments args,
                                const std::vector<Returned>& returned, std::span<const int64_t> sizes) const {
  std::vector<at::Tensor> parts;
  for (const Returned& part : std::span(returned).subspan(recipe.position, recipe.wrapping.part_count))
    parts.push_back(std::get<at::Tensor>(part));
  at::Tensor wrapper = recipe.wrapping.around(parts, sizes);
  if (const auto& viewed = recipe.viewed) {
    const bool is_argument = viewed->first == OutputRecipe::Source::Argument;
    mark_as_view(wrapper,
                 is_argument ? std::get<at::Tensor>(args[viewed->second])
                             : std::get<at::Tensor>(returned[viewed->second]),
                 !recipe.detaches);
    return wrapper;
  }
  // A write counts on the wrapper alone, but it is a part that the backward may save.
  for (size_t k = 0; k < parts.size(); ++k) {
    if (outputs_[recipe.position + k].source == OutputRecipe::Source::Result)
      mark_as_view(parts[k], wrapper, false);
  }
  return wrapper;
}

std::vector<Variant::Returned> Variant::run(Arguments args, std::span<int64_t> sizes) const {
  const auto tensor_at = [&](int position) -> const at::Tensor& {
    return std::get<at::Tensor>(args[position]);
  };
  for (const int position : signature_.mutated) {
    // Asking for mutable data ends any copy-on-write sharing.
    tensor_at(position).mutable_data_ptr();
    note_write(args, position);
  }
  const Code& code =
      *std::find_if(codes_.rbegin(), codes_.rend(), [&](const Code& each) { return each.serves(sizes); });
  std::vector<at::Tensor> inputs;
  inputs.reserve(code.executable->program().buffers.size());
  for (const int position : input_arguments_) inputs.push_back(tensor_at(position));
  if (code.frozen) code.frozen->append_to(inputs, sizes);
  const std::vector<at::Tensor> results = code.executable->run(std::move(inputs), sizes);
  const NodePointer node = code.backward ? code.backward->attach(args, results, sizes) : nullptr;
  const auto differentiable =
      node ? std::span(code.backward->training().differentiable) : std::span<const Differentiable>();
  for (const Differentiable& output : differentiable) {
    const at::AutoGradMode recorded(true);
    if (output.is_argument && output.result >= 0) tensor_at(output.position).copy_(results[output.result]);
  }

  std::vector<Returned> returned;
  returned.reserve(outputs_.size());
  for (const OutputRecipe& recipe : outputs_) {
    using enum OutputRecipe::Source;
    if (recipe.source == Integer) returned.emplace_back(recipe.value.evaluate(sizes));
    if (recipe.source == Condition) returned.emplace_back(recipe.value.evaluate(sizes) != 0);
    if (recipe.source == EarlierOutput) returned.push_back(returned[recipe.position]);
    if (recipe.source == Parts) returned.emplace_back(wrapper_for(recipe, args, returned, sizes));
    if (recipe.source != Argument && recipe.source != Result) continue;
    at::Tensor tensor = recipe.source == Result ? results[recipe.position] : tensor_at(recipe.position);
    if (recipe.detaches && tensor.requires_grad()) tensor = tensor.detach();
    if (const std::optional<Layout>& view = recipe.view) {
      tensor = tensor.as_strided(evaluate(view->sizes, sizes), evaluate(view->strides, sizes),
                                 tensor.storage_offset() + view->offset.evaluate(sizes));
    }
    returned.emplace_back(std::move(tensor));
  }
  for (const Differentiable& output : differentiable) {
    if (output.result >= 0) continue;
    if (output.is_argument) {
      const at::Tensor& wrapper = tensor_at(output.position);
      torch::autograd::impl::rebase_history(wrapper, {node, node->add_input_metadata(wrapper)});
    } else {
      torch::autograd::set_history(std::get<at::Tensor>(returned[output.position]), node);
    }
  }
  if (node) Backward::save_results(*node, results);
  returned.erase(returned.begin(), returned.begin() + static_cast<ptrdiff_t>(hidden_outputs_));
  return returned;
}

}  // namespace firesteel

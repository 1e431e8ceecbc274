#include "torch/trace/trace.h"

#include <c10/core/DefaultDtype.h>
#include <c10/core/InferenceMode.h>

#include "torch/conversions.h"
#include "torch/run/host.h"

namespace firesteel {
namespace {

const TraceStorage* root_of(const TraceStorage* storage) {
  return storage->alias_of ? root_of(storage->alias_of.get()) : storage;
}

const TraceTensor* trace_tensor_in(const Trace::Traced& traced) {
  const auto* tensor = std::get_if<at::Tensor>(&traced);
  return tensor ? TraceTensor::of(*tensor) : nullptr;
}

}  // namespace

Trace::Trace(std::vector<Argument> args, std::span<const Dynamism> dynamism, std::vector<Overlap> overlaps,
             std::vector<int> changing)
    : args_(std::move(args)),
      caller_count_(args_.size()),
      changing_(std::move(changing)),
      traced_{Signature(args_, dynamism)},
      memory_(traced_.graph, traced_.assume),
      recorder_(memory_, *this),
      stand_ins_(args_.size()) {
  traced_.signature.overlaps = std::move(overlaps);
  intercept_new_ops();

  traced_.graph.default_float = to_dtype(c10::get_default_dtype_as_scalartype());
}

at::Tensor Trace::add_input(int position, const Layout& layout) {
  const auto& real = std::get<at::Tensor>(args_[position]);
  require(is_plain(real), "an input is neither a dense tensor nor a subclass with __tensor_flatten__");
  require(real.is_cpu() || real.is_cuda(), "there is no code generator for the device ", real.device());

  Value* input = traced_.graph.add_input(
      {{layout.sizes, layout.strides, 0}, to_dtype(real.scalar_type()), real.device().str()});
  input->type.is_aligned = is_aligned(real);
  const c10::InferenceMode like_real(real.is_inference());
  at::Tensor tensor = memory_.new_tensor(input, layout.offset);
  TraceTensor::of(tensor)->memory->input = static_cast<int>(bases_.size());
  traced_.input_arguments.push_back(position);
  return bases_.emplace_back(std::move(tensor));
}

at::Tensor Trace::stand_in(int position) {
  if (stand_ins_[position].defined()) return stand_ins_[position];
  const auto& real = std::get<at::Tensor>(args_[position]);
  const Signature& signature = traced_.signature;
  const auto includes = [&](const Overlap& overlap) {
    return std::ranges::count(overlap.members, position) != 0;
  };
  const auto overlap = std::ranges::find_if(signature.overlaps, includes);
  if (overlap == signature.overlaps.end()) {
    stand_ins_[position] = add_input(position, signature.layout(position));
  } else {
    const auto size = static_cast<int64_t>(real.itemsize());
    const Expr start = signature.layout(overlap->members[0]).offset;
    const at::Tensor base = add_input(overlap->members[0], {{overlap->bytes / size}, {1}, start});
    for (size_t k = 0; k < overlap->members.size(); ++k) {
      const int member = overlap->members[k];
      require(std::get<at::Tensor>(args_[member]).dtype() == real.dtype() && overlap->offsets[k] % size == 0,
              "it writes to an input that shares memory with one of another dtype");
      Layout layout = signature.layout(member);
      layout.offset = start + overlap->offsets[k] / size;
      stand_ins_[member] = memory_.strided_view(*TraceTensor::of(base), layout);
    }
  }
  return stand_ins_[position];
}

std::vector<std::optional<Trace::Traced>> Trace::make_inputs() {
  std::vector<std::optional<Traced>> inputs(args_.size());
  for (int position = 0; position < std::ssize(args_); ++position) {
    if (const auto* real = std::get_if<at::Tensor>(&args_[position])) {
      if (is_wrapper(*real)) continue;
      inputs[position] = stand_in(position);
      if (real->requires_grad()) track_gradient(position);
    } else if (std::holds_alternative<int64_t>(args_[position]) &&
               !traced_.signature.integer(position).is_constant()) {
      inputs[position] = to_symint(traced_.signature.integer(position), traced_.assume);
    }
  }
  return inputs;
}

at::Tensor Trace::capture(const at::Tensor& real) {
  require(&memory_.graph() == &traced_.graph, "a branch or a loop uses a constant tensor");
  for (size_t position = 0; position < args_.size(); ++position) {
    const auto* known = std::get_if<at::Tensor>(&args_[position]);
    if (known != nullptr && known->is_same(real)) return stand_ins_[position];
  }

  args_.emplace_back(real);
  stand_ins_.emplace_back();
  traced_.captured.push_back(real);
  traced_.signature.add(real, {});
  const int position = static_cast<int>(args_.size()) - 1;
  stand_in(position);
  if (real.requires_grad()) track_gradient(position);
  return stand_ins_[position];
}

c10::Scalar Trace::read_input(int input) {
  const int position = traced_.input_arguments[input];
  const auto& real = std::get<at::Tensor>(args_[position]);
  traced_.signature.fix_contents(position, real);
  const Interception real_ops(nullptr);
  return real.item();
}

void Trace::depend_on_offset(int input) {
  traced_.signature.fix_storage_offset(traced_.input_arguments[input]);
}

void Trace::depend_on_offsets() {
  for (int input = 0; input < std::ssize(bases_); ++input) depend_on_offset(input);
}

std::vector<int> Trace::mutated_arguments() const {
  std::vector<int> mutated;
  for (int position = 0; position < std::ssize(stand_ins_); ++position) {
    const TraceTensor* tensor = TraceTensor::of(stand_ins_[position]);
    if (tensor != nullptr && tensor->memory->version > 0) mutated.push_back(position);
  }
  return mutated;
}

std::vector<Overlap> Trace::overlaps_found() const {
  std::vector<Overlap> overlaps = find_overlaps(args_, mutated_arguments());
  for (const Overlap& overlap : overlaps) {
    require(std::ranges::max(overlap.members) < static_cast<int>(caller_count_),
            "it writes to memory that a constant of the graph shares");
  }
  return overlaps;
}

std::optional<int> Trace::argument_of(const at::Tensor& stand_in) const {
  const auto same =
      std::ranges::find_if(stand_ins_, [&](const at::Tensor& each) { return each.is_same(stand_in); });
  return same == stand_ins_.end() ? std::nullopt : std::optional<int>(same - stand_ins_.begin());
}

Sizes Trace::strides_to_keep(const Layout& layout) const {
  return is_nested(layout, assume()) ? layout.strides : contiguous_strides(layout.sizes);
}

OutputRecipe Trace::recipe_for(const at::Tensor& output, std::span<const Traced> outputs) {
  using Source = OutputRecipe::Source;

  const at::Tensor ours = TraceTensor::of(output) || is_wrapper(output) ? output : capture(output);
  for (int position = 0; position < std::ssize(traced_.outputs); ++position) {
    const auto* earlier = std::get_if<at::Tensor>(&outputs[position]);
    if (earlier != nullptr && earlier->is_same(ours)) return {Source::EarlierOutput, position};
  }
  if (const std::optional<int> same = argument_of(ours)) return {Source::Argument, *same};
  if (is_wrapper(ours)) return wrapper_recipe(ours, outputs);

  TraceTensor& tensor = *TraceTensor::of(ours);
  const TraceStorage& storage = *tensor.memory;
  Layout view = tensor.layout;
  view.offset = view.offset - storage.layout.offset;
  // A view of an argument is taken again outside, where autograd would not know of a custom gradient.
  const bool comes_from_wrapper =
      (output.is_view() && is_wrapper(output._base())) ||
      (storage.input >= 0 && !stand_ins_[traced_.input_arguments[storage.input]].requires_grad() &&
       storage.version == 0);
  const bool has_own_gradient = output.grad_fn() && (comes_from_wrapper || has_custom_history(output));
  if (storage.input >= 0 && !has_own_gradient)
    return {Source::Argument, traced_.input_arguments[storage.input], view, !output.requires_grad()};
  require(!output.requires_grad() || output.grad_fn() || output.is_view(),
          "it makes a tensor that requires a gradient");

  bool is_alone = true;
  for (const Traced& other : outputs) {
    const TraceTensor* sibling = trace_tensor_in(other);
    if (sibling == nullptr || sibling == &tensor || root_of(sibling->memory.get()) != root_of(&storage))
      continue;
    require(sibling->memory == tensor.memory, "two outputs view the same memory as different dtypes");
    is_alone = false;
  }
  require(has_own_gradient || root_of(&storage)->input < 0, "an output views an input as another dtype");
  std::vector<Output>& results = traced_.graph.outputs;
  const auto [entry, is_new] = result_of_.emplace(&storage, static_cast<int>(results.size()));
  const int position = static_cast<int>(traced_.outputs.size());
  // With nothing else to share memory with, only the output's own elements need to exist.
  if (has_own_gradient ? storage.input >= 0 || is_alone : is_alone && is_nested(tensor.layout, assume())) {
    const int result = static_cast<int>(results.size());
    results.push_back({memory_.read(tensor), strides_to_keep(tensor.layout)});
    if (output.grad_fn()) differentiable_.push_back({{.result = result, .position = position}, output});
    return {Source::Result, result};
  }
  if (is_new) results.push_back({storage.contents, storage.layout.strides});
  if (output.grad_fn()) {
    const at::Tensor& base = output.is_view() ? at::Tensor(output._base()) : output;
    const auto known =
        std::ranges::find(differentiable_, entry->second, [](const auto& each) { return each.first.result; });
    require(!has_own_gradient || !output.is_view(),
            "a custom gradient belongs to a view that another output shares");
    require(TraceTensor::of(base)->layout == storage.layout &&
                (known == differentiable_.end() || known->second.is_same(base)),
            "outputs share memory in a way that autograd does not know of");
    if (known == differentiable_.end())
      differentiable_.push_back(
          {{.result = entry->second, .position = position, .is_base = output.is_view()}, base});
  }
  return {Source::Result, entry->second, tensor.layout == storage.layout ? std::nullopt : std::optional(view),
          !output.grad_fn()};
}

/// New contents that have a gradient become a result, which is copied in under autograd's eyes.
void Trace::add_writes() {
  Graph& graph = traced_.graph;
  std::vector<Output> write_backs;
  for (size_t input = 0; input < bases_.size(); ++input) {
    const int position = traced_.input_arguments[input];
    const TraceStorage& storage = *TraceTensor::of(bases_[input])->memory;
    if (storage.version == 0) continue;
    if (!has_new_history(position)) {
      write_backs.push_back({storage.contents, storage.layout.strides, graph.inputs[input]});
      continue;
    }
    differentiable_.push_back(
        {{.result = static_cast<int>(graph.outputs.size()), .position = position, .is_argument = true},
         bases_[input]});
    graph.outputs.push_back({storage.contents, preserved_strides(storage.layout, assume())});
  }
  for (int position = 0; position < std::ssize(stand_ins_); ++position) {
    if (is_wrapper(stand_ins_[position]) && has_new_history(position))
      differentiable_.push_back({{.position = position, .is_argument = true}, stand_ins_[position]});
  }
  for (const Overlap& overlap : traced_.signature.overlaps) {
    require(std::ranges::none_of(overlap.members,
                                 [&](int member) { return stand_ins_[member].requires_grad(); }) ||
                !at::GradMode::is_enabled(),
            "it writes to inputs that share memory and need gradients");
  }
  graph.outputs.insert(graph.outputs.end(), write_backs.begin(), write_backs.end());
}

void Trace::finish(std::span<const Traced> given) {
  using Source = OutputRecipe::Source;
  const Interception recording(&recorder_);
  const std::vector<Traced> outputs = after_their_parts(given);
  for (const Traced& output : outputs) {
    OutputRecipe recipe{};
    if (const auto* integer = std::get_if<c10::SymInt>(&output)) {
      recipe = {.source = Source::Integer, .value = to_expr(*integer)};
    } else if (const auto* condition = std::get_if<c10::SymBool>(&output)) {
      recipe = {.source = Source::Condition,
                .value = condition->is_heap_allocated() ? ExprNode::expr_of(condition->toSymNodeImpl())
                                                        : Expr(condition->as_bool_unchecked())};
    } else {
      recipe = recipe_for(std::get<at::Tensor>(output), outputs);
    }
    traced_.outputs.push_back(std::move(recipe));
  }
  add_writes();
  traced_.signature.mutated = mutated_arguments();
  if (!differentiable_.empty()) trace_backward();
}

TracedGraph& Trace::result() {
  traced_.signature.guards = assume().guards();
  traced_.graph.symbols = assume().symbols();
  traced_.graph.late = assume().late();
  return traced_;
}

}  // namespace firesteel

#include "torch/trace/recorder.h"

#include <ATen/native/ConvUtils.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <torch/csrc/autograd/function.h>
#include "torch/trace/arguments.h"
#include "torch/trace/real_node.h"

namespace firesteel {
namespace {

using c10::IValue;

/// Batch norm updates its running statistics without its schema saying so.
std::vector<int> written_arguments(const OpFacts& facts, const std::vector<IValue>& args) {
  if (!facts.name.ends_with("batch_norm") && facts.name != "aten::_native_batch_norm_legit")
    return facts.written;
  return facts.name.starts_with("aten::") && args[5].isBool() && args[5].toBool() ? std::vector{3, 4}
                                                                                  : std::vector<int>();
}

/// Eager refuses an in-place op whose source overlaps its target in part.
bool overlap_in_part(const TraceTensor& a, const TraceTensor& b, Assumptions& assume) {
  const Layout& x = a.layout;
  const Layout& y = b.layout;
  if (a.memory != b.memory || x == y || x.numel() == 0 || y.numel() == 0 || !is_dense(x, assume) ||
      !is_dense(y, assume))
    return false;
  if (x.offset == y.offset && x.numel() == y.numel()) return x.strides != y.strides;
  return assume.below(x.offset, y.offset + y.numel()) && assume.below(y.offset, x.offset + x.numel());
}

/// Whether channels stay last depends on the kernel that PyTorch picks for these sizes.
void settle_convolution_layout(const std::vector<IValue>& args, TensorType& result, Assumptions& assume) {
  if (suggested_format(result, assume) == MemoryFormat::Contiguous) return;
  const at::Tensor& input = args[0].toTensor();
  const at::Tensor& weight = args[1].toTensor();
  const at::native::ConvBackend backend = at::native::select_conv_backend(
      input, weight, args[2].toOptional<at::Tensor>(), args[3].toSymIntVector(), args[4].toSymIntVector(),
      args[5].toSymIntVector(), args[6].toBool(), args[7].toSymIntVector(), args[8].toSymInt(), std::nullopt);
  result.strides = strides_for(
      result.sizes,
      static_cast<MemoryFormat>(at::native::_determine_backend_memory_format(input, weight, backend)));
}

/// Packs tensors, in order, as the schema returns them. At most one result is a list.
std::vector<IValue> pack_results(const c10::FunctionSchema& schema, const std::vector<IValue>& args,
                                 std::span<const IValue> tensors) {
  std::vector<IValue> results;
  for (const c10::Argument& result : schema.returns()) {
    if (is_written(result)) {
      const auto same_alias = [&](const c10::Argument& argument) {
        return argument.alias_info() && *argument.alias_info() == *result.alias_info();
      };
      results.push_back(
          args.at(std::ranges::find_if(schema.arguments(), same_alias) - schema.arguments().begin()));
      continue;
    }
    const bool is_list = result.type()->kind() == c10::TypeKind::ListType;
    const size_t count = is_list ? tensors.size() - (schema.returns().size() - results.size() - 1) : 1;
    require(count <= tensors.size(), "its results do not fit its schema");
    c10::List<at::Tensor> list;
    for (size_t k = 0; is_list && k < count; ++k) list.push_back(tensors[k].toTensor());
    results.push_back(is_list ? IValue(list) : tensors[0]);
    tensors = tensors.subspan(count);
  }
  return results;
}

}  // namespace

const OpFacts& Recorder::facts_of(const c10::OperatorHandle& op) {
  return facts_.try_emplace(&op.schema(), op, splitting_ops).first->second;
}

TraceTensor& Recorder::traced(const at::Tensor& tensor) {
  TraceTensor* ours = TraceTensor::of(tensor);
  // Autograd has already taken the real tensor for the operand.
  require(ours != nullptr || !tensor.requires_grad() || !at::GradMode::is_enabled(),
          "a constant of the graph requires a gradient");
  return ours ? *ours : *TraceTensor::of(context_.capture(tensor));
}

void Recorder::set_source(std::shared_ptr<const SourceLine> source) {
  memory_.origin.source = sources_[at::sequence_number::peek()] = std::move(source);
}

std::vector<Value*> Recorder::seeds() const {
  std::vector<Value*> values;
  for (const auto& [place, seed] : seeds_) {
    if (place.first == &memory_.graph()) values.push_back(seed);
  }
  return values;
}

void Recorder::use_seed(const at::Tensor& seed) {
  seeds_[{&memory_.graph(), seed.device().str()}] = memory_.read(traced(seed));
}

void Recorder::record(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  if (const auto running = memory_.origin.is_backward ? torch::autograd::get_current_node() : nullptr) {
    const auto after = sources_.upper_bound(running->sequence_nr());
    memory_.origin.source = after == sources_.begin() ? nullptr : std::prev(after)->second;
  }
  assume_.place = [name = facts_of(op).name, source = memory_.origin.source] {
    return describe(Origin{source, name});
  };
  if (facts_of(op).is_composite) return run_composite(op, stack);
  if (facts_of(op).is_written_in_ops)
    return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, stack);
  const auto first = stack.end() - std::ssize(op.schema().arguments());
  const Values args(std::make_move_iterator(first), std::make_move_iterator(stack.end()));
  stack.erase(first, stack.end());
  try {
    std::ranges::move(run(op, args), std::back_inserter(stack));
  } catch (const Unsupported& why) {
    unsupported(facts_of(op).name, ": ", why.what());
  }
}

Attribute Recorder::attribute_for(const IValue& leaf) {
  if (leaf.isSymInt() || leaf.isInt()) return to_expr(leaf.toSymInt());
  if (leaf.isSymBool() || leaf.isBool()) return leaf.toSymBool().guard_bool(__FILE__, __LINE__);
  if (leaf.isSymFloat())
    return dynamic_cast<const RealNode&>(*unwrapped(leaf.toSymFloat().toSymNodeImpl())).as_attribute(memory_);
  const at::Tensor& tensor = leaf.toTensor();
  if (TraceTensor::of(tensor) != nullptr || !is_number(tensor)) return memory_.read(traced(tensor));
  const std::optional<IValue> symbolic = context_.symbolic_number(tensor);
  return symbolic ? attribute_for(*symbolic) : number_attribute(real_element_of(tensor));
}

Node Recorder::node_for(const c10::OperatorHandle& op, const Values& args) {
  Node node{.op = facts_of(op).name, .ordered = facts_of(op).has_effects};
  for (size_t k = 0; k < args.size(); ++k)
    node.args.push_back(to_attribute(args[k], op.schema().arguments()[k].real_type(),
                                     [&](const IValue& leaf) { return attribute_for(leaf); }));
  if (const std::optional<size_t> dropout = facts_of(op).dropout_argument)
    node.ordered &= node.args[*dropout] != Attribute(0.0);
  return node;
}

std::string Recorder::device_of(const OpFacts& facts, const Node& node) const {
  if (facts.device_argument && node.args[*facts.device_argument].is<std::string>()) {
    const c10::Device device(node.args[*facts.device_argument].as<std::string>());
    require(!device.is_meta(), "it makes a tensor on the meta device");
    if (device.is_cpu()) return "cpu";
    return (device.has_index() ? device : c10::impl::getDeviceGuardImpl(device.type())->getDevice()).str();
  }
  // A CPU scalar may take part in an op on another device, but a copy goes where its target is.
  for (const Value* operand : node.operands()) {
    if (operand->type.is_number) continue;
    if (operand->type.device != "cpu" || facts.name == "aten::copy") return operand->type.device;
  }
  return "cpu";
}

/// One number from PyTorch's generator seeds all the random ops of a call.
Value* Recorder::seed_on(const std::string& device) {
  Value*& seed = seeds_[{&memory_.graph(), device}];
  if (seed != nullptr) return seed;
  Node draw{.op = "aten::randint.low",
            .args = {-(int64_t{1} << 62), int64_t{1} << 62, Sizes(), DType::I64, {}, device, {}},
            .ordered = true};
  seed = memory_.append(std::move(draw), {TensorType{{}, DType::I64, device}})->result();
  // At the start it does not cut a CUDA graph in two.
  std::ranges::rotate(memory_.graph().nodes, memory_.graph().nodes.end() - 1);
  return seed;
}

std::optional<std::vector<TensorType>> Recorder::infer(const OpFacts& facts, Node& node) {
  if (facts.is_splitting) node.fallback_reason = kSplittingOp;
  if (facts.is_splitting || (facts.definition && facts.definition->is_library && !facts.definition->types))
    return std::nullopt;
  const size_t given = node.args.size();
  try {
    const std::string device = device_of(facts, node);
    if (facts.definition && facts.definition->is_random)
      node.args.insert(node.args.end(), {seed_on(device), random_ops_++});
    std::vector<TensorType> types = infer_types(node, device, memory_.graph().default_float, assume_);
    node.ordered = false;
    return types;
  } catch (const Unsupported& why) {
    node.args.resize(given);
    node.fallback_reason = why.what();
    return std::nullopt;
  }
}

Recorder::Values Recorder::run(const c10::OperatorHandle& op, const Values& args) {
  const OpFacts& facts = facts_of(op);
  if (std::optional<Values> results = run_special(facts, args)) return *std::move(results);
  if (facts.changes_layout || (facts.definition && facts.definition->view)) return run_view(op, args);
  if (facts.functional && !facts.is_splitting &&
      (!facts.has_effects || facts_of(*facts.functional).definition)) {
    const bool has_out = op.schema().arguments().back().is_out();
    if (facts_of(*facts.functional).definition || (has_out && !facts_of(*facts.functional).is_composite))
      return run_through_functional(op, args);
  }
  return run_general(op, args);
}

void Recorder::resize(TraceTensor& tensor, Value* contents) {
  require(tensor.layout.numel() == 0 && tensor.memory->input < 0 && tensor.memory.use_count() == 1,
          "it resizes a tensor that is in use");
  const Layout layout{contents->type.sizes, contents->type.strides, 0};
  tensor.memory = std::make_shared<TraceStorage>(TraceStorage{contents, layout});
  tensor.move_to(layout, contents);
}

Recorder::Values Recorder::run_view(const c10::OperatorHandle& op, const Values& args) {
  TraceTensor& self = traced(args[0].toTensor());
  if (facts_of(op).changes_layout) {
    const std::optional<c10::OperatorHandle>& functional = facts_of(op).functional;
    require(functional && facts_of(*functional).returns_view,
            "it changes a tensor's size or storage in place");
    require(self.memory->input < 0 || self.layout != self.memory->layout,
            "it changes the layout of an input in place");
    const Values view = run(*functional, args);
    const TraceTensor& moved = traced(view[0].toTensor());
    self.move_to(moved.layout, moved.value);
    return {args[0]};
  }
  Node node = node_for(op, args);
  const Expr origin = self.layout.offset - node.operand(0)->type.offset;
  std::vector<TensorType> types =
      infer_types(node, self.value->type.device, memory_.graph().default_float, assume_);
  Values views;
  for (Value* view : memory_.append(std::move(node), std::move(types))->results) {
    views.emplace_back(
        memory_.new_view(self, {view->type.sizes, view->type.strides, origin + view->type.offset}, view));
  }
  return pack_results(op.schema(), args, views);
}

Recorder::Values Recorder::run_through_functional(const c10::OperatorHandle& op, const Values& args) {
  const OpFacts& facts = facts_of(op);
  const bool has_out = op.schema().arguments().back().is_out();
  const Values inputs(args.begin(), args.end() - (has_out ? std::ssize(facts.written) : 0));
  const Values results = run(*facts.functional, inputs);
  for (size_t k = 0; k < results.size(); ++k) {
    TraceTensor& target = traced(args[facts.written[k]].toTensor());
    for (const IValue& input : inputs) {
      const TraceTensor* source = is_tensor(input) ? TraceTensor::of(input.toTensor()) : nullptr;
      require(source == nullptr || !overlap_in_part(target, *source, assume_),
              "its source and its target overlap");
    }
    Value* value = memory_.read(traced(results[k].toTensor()));
    const TensorType& type = target.value->type;
    require(has_out ? value->type.dtype == type.dtype
                    : c10::canCast(to_scalar_type(value->type.dtype), to_scalar_type(type.dtype)),
            "its result is ", value->type.dtype, " and its target ", type.dtype);
    if (assume_.same(value->type.sizes, target.layout.sizes)) {
      memory_.write(target, value);
    } else {
      require(has_out, "its result does not fit its target");
      resize(target, value);
    }
  }
  return pack_results(op.schema(), args, {});
}

Recorder::Values Recorder::run_general(const c10::OperatorHandle& op, const Values& args) {
  const OpFacts& facts = facts_of(op);
  Node node = node_for(op, args);
  node.mutated_args = written_arguments(facts, args);
  std::vector<TraceTensor*> targets;
  for (const int position : node.mutated_args) {
    for_each_leaf(args[position], [&](const IValue& leaf) {
      if (is_tensor(leaf)) targets.push_back(&traced(leaf.toTensor()));
    });
  }

  const int first_new = static_cast<int>(assume_.symbols().size());
  std::vector<Inferred> returned;
  std::optional<std::vector<TensorType>> types = infer(facts, node);
  if (types) {
    if (facts.name == "aten::convolution") settle_convolution_layout(args, types->front(), assume_);
    returned.resize(types->size() - targets.size(), TensorType());
  } else {
    types.emplace();

    if (!std::ranges::all_of(op.schema().returns(), is_written))
      returned = context_.infer_elsewhere(op, args);
    for (const Inferred& result : returned) {
      if (const auto* type = std::get_if<TensorType>(&result)) types->push_back(*type);
      if (std::holds_alternative<std::monostate>(result))
        types->push_back({{}, DType::U8, std::string(kOpaqueDevice)});
    }
    for (const TraceTensor* target : targets) {
      // The op works on copies, so it would not see that two of its arguments are one.
      for (const IValue& arg : args) {
        for_each_leaf(arg, [&](const IValue& leaf) {
          const TraceTensor* other = is_tensor(leaf) ? TraceTensor::of(leaf.toTensor()) : nullptr;
          require(other == nullptr || other == target || other->memory != target->memory ||
                      facts.name.starts_with("aten::"),
                  "it writes to memory that another of its arguments shares");
        });
      }
      require(!op.schema().arguments().back().is_out() || target->layout.numel() != 0,
              "it resizes its result");
      types->push_back(target->value->type);
      types->back().offset = 0;
    }
  }

  for (int symbol = first_new; symbol < std::ssize(assume_.symbols()); ++symbol) {
    if (std::ranges::count(assume_.late().rules, symbol, &SizeRule::symbol) == 0)
      node.binds.push_back(symbol);
  }
  node.ordered |= !node.binds.empty();
  std::span<Value* const> values = memory_.append(std::move(node), *std::move(types))->results;
  Values results;
  for (const Inferred& result : returned) {
    if (const auto* integer = std::get_if<c10::SymInt>(&result)) {
      results.emplace_back(*integer);
      continue;
    }
    const bool is_masked = facts.mask_argument && !args[*facts.mask_argument].toBoolList()[results.size()];
    results.emplace_back(is_masked || !std::holds_alternative<TensorType>(result)
                             ? at::Tensor()
                             : memory_.new_tensor(values[0]));
    values = values.subspan(1);
    if (!facts.returns_view) continue;
    TraceStorage& alias = *TraceTensor::of(results.back().toTensor())->memory;
    alias.alias_of = traced(args[0].toTensor()).memory;
    alias.is_aliased = alias.alias_of->is_aliased = true;
  }
  for (size_t k = 0; k < targets.size(); ++k) memory_.write(*targets[k], values[k]);
  return pack_results(op.schema(), args, results);
}

}  // namespace firesteel

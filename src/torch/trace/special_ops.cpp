// The ops that the recorder does not turn into one node.
#include "torch/trace/arguments.h"
#include "torch/trace/real_node.h"

namespace firesteel {

using c10::IValue;

std::optional<Recorder::Values> Recorder::run_special(const OpFacts& facts, const Values& args) {
  const std::string& name = facts.name;
  if (name == "aten::as_strided") return Values{as_strided(args)};
  if (name == "aten::lift_fresh" || name == "aten::lift_fresh_copy")
    return Values{literal(args[0].toTensor())};
  if (name == "aten::detach_") return Values{args[0]};
  if (name == "aten::is_same_size")
    return Values{static_cast<bool>(
        assume_.same(traced(args[0].toTensor()).layout.sizes, traced(args[1].toTensor()).layout.sizes))};
  if (name == "aten::resize_") {
    TraceTensor& tensor = traced(args[0].toTensor());
    if (assume_.same(tensor.layout.sizes, sizes_of(args[1])) && args[2].isNone()) return Values{args[0]};
    const TensorType& type = tensor.value->type;
    const Attribute format = args[2].isNone() ? Attribute() : Attribute(args[2].toInt());
    resize(tensor, memory_.emit("aten::empty.memory_format",
                                {sizes_of(args[1]), type.dtype, {}, type.device, {}, format}, type.device));
    return Values{args[0]};
  }
  if (name == "aten::_local_scalar_dense") return Values{element_of(args[0].toTensor())};
  if (name == "aten::_assert_scalar") {
    const c10::Scalar condition = args[0].toScalar();
    const Expr holds = condition.isSymBool() ? ExprNode::expr_of(condition.toSymBool().toSymNodeImpl())
                                             : Expr(condition.toBool());
    assume_.place = [source = memory_.origin.source] { return describe(Origin{source, "a check"}); };
    require(Question(assume_, {holds}), args[1].toStringRef());
    return Values{};
  }
  require(!is_collective(name) || facts.written.empty(), "a collective that works in place is not traced");
  if (name == "_c10d_functional::wait_tensors") {
    c10::List<at::Tensor> done;
    for (const at::Tensor& each : args[0].toTensorVector())
      done.push_back(run(find_op(std::string(kWaitOp)), {each})[0].toTensor());
    return Values{done};
  }
  if (std::optional<Values> converted = with_masks_as_indices(facts, args))
    return run(find_op(name), *converted);
  require(name != "aten::_conj" && name != "aten::_neg_view",
          "lazily conjugated and negated tensors are not traced");
  return std::nullopt;
}

c10::Scalar Recorder::element_of(const at::Tensor& given) {
  TraceTensor& tensor = traced(given);
  const TraceStorage& storage = *tensor.memory;
  const bool is_argument =
      storage.input >= 0 && storage.version == 0 && storage.layout.numel() == 1 && tensor.is_cpu();
  if (is_argument && context_.is_fixed(storage.input)) return context_.read_input(storage.input);
  require(assume_.same(tensor.layout.numel(), 1), "it takes a tensor of one element");
  Value* value = memory_.read(tensor);
  const DType dtype = value->type.dtype;
  const std::string device = value->type.device;
  if (is_float(dtype)) {
    value = memory_.emit(
        "aten::_to_copy",
        {memory_.emit("aten::view", {value, Sizes()}, device), DType::F64, {}, {}, {}, false, {}}, device);
    const auto fix = [this, input = is_argument ? storage.input : -1] {
      require(input >= 0, "it needs the value of a float that depends on data");
      return context_.read_input(input).toDouble();
    };
    return c10::SymFloat(
        c10::SymNode(c10::make_intrusive<RealNode>([value](MemoryModel&) { return value; }, fix)));
  }
  require(!is_opaque(dtype), "an element of type ", dtype, " is not traced");
  const Expr symbol = assume_.new_late_size({lowest_integer(dtype), highest_integer(dtype)});
  memory_.append(
      {.op = "aten::_local_scalar_dense", .args = {value}, .ordered = true, .binds = {symbol.as_atom()->id}},
      {});
  if (dtype != DType::Bool) return to_symint(symbol, memory_.assumptions());
  return c10::SymBool(
      c10::SymNode(c10::make_intrusive<ExprNode>(less(0, symbol), true, memory_.assumptions())));
}

/// A mask selects what its nonzero positions do. Each mask is counted once, so that all that it
/// selects has one size, in the backward pass too.
std::optional<Recorder::Values> Recorder::with_masks_as_indices(const OpFacts& facts, const Values& args) {
  const bool writes = facts.name == "aten::index_put" || facts.name == "aten::_index_put_impl";
  if (!writes && facts.name != "aten::index.Tensor") return std::nullopt;
  const auto is_mask = [](const IValue& index) {
    return is_tensor(index) && index.toTensor().scalar_type() == at::kBool && index.toTensor().dim() > 0;
  };
  const c10::ArrayRef<IValue> given = args[1].toListRef();
  const bool fills = writes && std::ranges::count_if(given, is_tensor) == 1 &&
                     traced(args[2].toTensor()).layout.numel() == 1;
  if (fills || std::ranges::none_of(given, is_mask)) return std::nullopt;
  const Sizes& sizes = traced(args[0].toTensor()).layout.sizes;
  c10::List<std::optional<at::Tensor>> indices;
  for (const IValue& index : given) {
    if (!is_mask(index)) {
      indices.push_back(index.toOptional<at::Tensor>());
      continue;
    }
    TraceTensor& mask = traced(index.toTensor());
    at::Tensor& positions = nonzeros_[memory_.read(mask)];
    if (!positions.defined()) positions = run(find_op("aten::nonzero"), {index})[0].toTensor();
    for (int dim = 0; dim < mask.layout.rank(); ++dim) {
      require(indices.size() < sizes.size(), "there are too many indices");
      require(assume_.same(sizes[indices.size()], mask.layout.sizes[dim]), "the mask does not fit");
      indices.push_back(run(find_op("aten::select.int"), {positions, 1, dim})[0].toTensor());
    }
  }
  Values converted = args;
  converted[1] = indices;
  return converted;
}

at::Tensor Recorder::as_strided(const Values& args) {
  const TraceTensor& self = traced(args[0].toTensor());
  const TraceStorage& storage = *self.memory;
  const Layout layout{sizes_of(args[1]), sizes_of(args[2]),
                      args[3].isNone() ? self.layout.offset : to_expr(args[3].toSymInt())};
  if (!args[3].isNone() && storage.input >= 0) context_.depend_on_offset(storage.input);
  const Layout& known = storage.layout;
  const bool is_within = layout == self.layout || layout.numel() == 0 ||
                         (is_dense(known, assume_) && !assume_.below(layout.offset, known.offset) &&
                          !assume_.below(known.offset + known.numel(), layout.offset + layout.span()));
  require(is_within, "it reaches memory outside its tensor");
  return memory_.strided_view(self, layout);
}

/// A tensor written out in the program. It is fresh on each call, so it may be written to.
at::Tensor Recorder::literal(const at::Tensor& real) {
  if (TraceTensor::of(real) != nullptr) return real;
  const std::string device = real.device().str();
  if (real.numel() != 1 || is_opaque(to_dtype(real.scalar_type())))
    return memory_.new_tensor(memory_.emit("aten::clone", {memory_.read(traced(real)), {}}, device));
  return memory_.new_tensor(memory_.emit("aten::full",
                                         {Sizes(real.dim(), 1),
                                          number_attribute(real_element_of(real)),
                                          to_dtype(real.scalar_type()),
                                          {},
                                          device,
                                          {}},
                                         device));
}

}  // namespace firesteel

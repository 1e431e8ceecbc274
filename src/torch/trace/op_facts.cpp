#include "torch/trace/op_facts.h"

#include <torch/csrc/jit/runtime/operator.h>

#include "torch/conversions.h"

namespace firesteel {
namespace {

/// Overload names do not pair up (`pow_.Scalar` is `pow.Tensor_Scalar`), so the arguments decide.
std::optional<c10::OperatorHandle> find_functional(const c10::FunctionSchema& schema, size_t results) {
  std::string name = schema.name();
  std::vector<c10::Argument> arguments = schema.arguments();
  if (std::erase_if(arguments, [](const c10::Argument& argument) { return argument.is_out(); }) == 0) {
    if (!name.ends_with('_') || !is_written(arguments[0])) return std::nullopt;
    const size_t augmented = name.find("::__i");
    name = augmented == std::string::npos ? name.substr(0, name.size() - 1) : name.erase(augmented + 4, 1);
  }
  for (const auto& candidate : torch::jit::getAllOperatorsFor(c10::Symbol::fromQualString(name))) {
    const c10::FunctionSchema& other = candidate->schema();
    const auto same_type = [](const c10::Argument& a, const c10::Argument& b) {
      return *a.real_type() == *b.real_type();
    };
    if (candidate->isC10Op() && !other.is_mutable() && other.returns().size() == results &&
        std::ranges::equal(arguments, other.arguments(), same_type)) {
      return c10::Dispatcher::singleton().findSchema(other.operator_name());
    }
  }
  return std::nullopt;
}

/// PyTorch's own code for these only calls other ops. A foreach op, taken tensor by tensor, fuses.
bool expands_well(const c10::OperatorHandle& op) {
  const std::string& name = op.schema().name();
  return op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd) &&
         (name.starts_with("aten::_foreach_") || name == "aten::binary_cross_entropy_with_logits" ||
          name == "aten::soft_margin_loss" || name == "aten::soft_margin_loss_backward");
}

}  // namespace

OpFacts::OpFacts(const c10::OperatorHandle& op, std::span<const std::string> splitting_ops)
    : name(c10::toString(op.operator_name())),
      definition(op_table().find(name)),
      is_splitting(std::ranges::any_of(
          splitting_ops,
          [&](const std::string& each) { return each == name || each == op.schema().name(); })),
      is_composite(definition == nullptr && !is_splitting &&
                   op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
                   !op.hasKernelForDispatchKey(c10::DispatchKey::CPU) &&
                   !op.hasKernelForDispatchKey(c10::DispatchKey::CUDA)),
      is_written_in_ops(!is_splitting && expands_well(op)),
      // Nothing says whether an op from elsewhere is pure, so each call of it is kept, in order.
      has_effects(!name.starts_with("aten::") || op.hasTag(at::Tag::nondeterministic_seeded) ||
                  (op.schema().returns().empty() && !op.schema().is_mutable())),
      returns_view(std::ranges::any_of(
          op.schema().returns(),
          [](const c10::Argument& result) { return result.alias_info() && !is_written(result); })),
      changes_layout(op.hasTag(at::Tag::inplace_view)) {
  const c10::FunctionSchema& schema = op.schema();
  for (int position = 0; position < std::ssize(schema.arguments()); ++position) {
    const c10::Argument& argument = schema.arguments()[position];
    if (is_written(argument)) written.push_back(position);
    if (argument.name() == "device") device_argument = position;
    if (argument.name() == "output_mask" && definition != nullptr) mask_argument = position;
    if (argument.name() == "dropout_p" && name.starts_with("aten::")) dropout_argument = position;
  }
  if (!written.empty() && name.starts_with("aten::")) functional = find_functional(schema, written.size());
}

}  // namespace firesteel

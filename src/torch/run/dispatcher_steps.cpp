// Calls library ops and fallbacks through PyTorch's dispatcher.
#include <ATen/core/LegacyTypeDispatch.h>

#include "torch/conversions.h"
#include "torch/run/frame.h"
#include "torch/run/host.h"
#include "torch/run/signature.h"

namespace firesteel {

at::Tensor Frame::tensor_of(const View& view) const {
  const at::Tensor& whole = tensors_[view.buffer];
  if (executable_.device_of(view.buffer).is_meta()) return whole;
  const c10::DimVector sizes = values(view.sizes);
  const c10::DimVector strides = values(view.strides);
  if (view.offset == 0 && whole.sizes() == c10::IntArrayRef(sizes) &&
      whole.strides() == c10::IntArrayRef(strides))
    return whole;
  // Made directly, since an input that stands for overlapping arguments is not itself that large.
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      c10::TensorImpl::VIEW, c10::Storage(whole.storage()), whole.key_set(), whole.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides,
                                                      whole.storage_offset() + value(view.offset));
  return tensor;
}

void Frame::run_call(const c10::OperatorHandle& op, const Step& step) {
  const auto& call = std::get<DispatcherCall>(step.action);
  // Autograd and autocast have done their part in the trace.
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const c10::FunctionSchema& schema = op.schema();
  torch::jit::Stack stack;
  stack.reserve(call.args.size());
  auto operand = call.operands.begin();
  for (const Attribute& arg : call.args)
    stack.push_back(to_ivalue(arg, schema.arguments()[stack.size()].type(), sizes_, [&] {
      const at::Tensor tensor = tensor_of(*operand);
      const bool is_number = std::ranges::count(call.numbers, operand++ - call.operands.begin()) != 0;
      return is_number ? c10::IValue(tensor.item()) : c10::IValue(tensor);
    }));
  op.callBoxed(stack);

  std::vector<at::Tensor> returned;
  for (size_t k = 0; k < stack.size(); ++k) {
    if (is_written(schema.returns()[k])) continue;
    for_each_leaf(stack[k], [&](const c10::IValue& leaf) {
      if (!call.binds.empty() && call.results.empty()) sizes_[call.binds[0]] = leaf.toScalar().toLong();
      if (leaf.isTensor() || leaf.isNone())
        returned.push_back(leaf.isTensor() ? leaf.toTensor() : at::Tensor());
    });
  }
  stack.clear();
  adopt_all(step, std::move(returned));
}

void Frame::run_bodies(const std::vector<std::shared_ptr<const Executable>>& bodies, const Step& step) {
  const auto& call = std::get<DispatcherCall>(step.action);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  std::vector<at::Tensor> operands;
  for (const View& operand : call.operands) operands.push_back(tensor_of(operand));
  if (call.op == kBranchOp) {
    const Executable& branch = *bodies[operands[0].item<bool>() ? 0 : 1];
    operands.erase(operands.begin());
    return adopt_all(step, branch.run(std::move(operands), sizes_));
  }
  while (bodies[0]->run(operands, sizes_)[0].item<bool>())
    std::ranges::move(bodies[1]->run(operands, sizes_), operands.begin());
  operands.resize(call.results.size());
  adopt_all(step, std::move(operands));
}

void Frame::adopt_all(const Step& step, std::vector<at::Tensor> returned) {
  const auto& call = std::get<DispatcherCall>(step.action);

  TORCH_CHECK(returned.size() == call.results.size(), call.op, " returned ", returned.size(),
              " tensors, but its fake implementation ", call.results.size());
  // The first result that has a late size has the last word on it.
  for (size_t k = call.binds.empty() ? 0 : returned.size(); k-- > 0;) {
    const Sizes& expected = program().buffers[call.results[k]].type.sizes;
    for (int dim = 0; dim < std::min(std::ssize(expected), returned[k].dim()); ++dim) {
      const Atom* symbol = expected[dim].as_atom();
      if (symbol != nullptr && symbol->is_late && std::ranges::count(call.binds, symbol->id) != 0)
        sizes_[symbol->id] = returned[k].size(dim);
    }
  }
  for (size_t k = 0; k < returned.size(); ++k) {
    const bool is_used = std::ranges::count(step.release_after, call.results[k]) == 0;
    if (is_used) adopt(call, call.results[k], std::move(returned[k]));
  }
}

/// A prediction of strides can be wrong, and a result can share memory that we must not write.
void Frame::adopt(const DispatcherCall& call, int buffer, at::Tensor result) {
  const TensorType& type = program().buffers[buffer].type;
  if (type.device == kOpaqueDevice) {
    tensors_[buffer] = std::move(result);
    return;
  }
  const c10::DimVector sizes = values(type.sizes);
  const c10::DimVector strides = values(type.strides);
  // A CUDA graph's results exist before it runs.
  const bool has_place = tensors_[buffer].defined();
  if (!result.defined() || (result.numel() == 0 && value(type.numel()) == 0))
    return has_place ? void() : allocate(buffer);
  TORCH_CHECK(result.sizes() == c10::IntArrayRef(sizes) && result.scalar_type() == to_scalar_type(type.dtype),
              call.op, " returned ", result.scalar_type(), result.sizes(), ", but its fake implementation ",
              to_scalar_type(type.dtype), c10::IntArrayRef(sizes));
  const bool usable = !has_place && is_plain(result) && result.use_count() == 1 &&
                      result.storage().use_count() == 1 && result.device() == executable_.device_of(buffer) &&
                      is_aligned(result) && has_strides(result, strides);
  if (usable) {
    if (result.strides() != c10::IntArrayRef(strides))
      result.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
    return hold(buffer, std::move(result));
  }
  if (!has_place) allocate(buffer);
  copy_once(tensors_[buffer], result);
}

}  // namespace firesteel

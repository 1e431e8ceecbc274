#include "torch/run/frame.h"

#include <ATen/EmptyTensor.h>
#include <ATen/record_function.h>

#include <c10/core/StreamGuard.h>
#include <set>
#include "codegen/cuda/compiler.h"
#include "support/scratch.h"
#include "torch/conversions.h"
#include "torch/run/host_memory.h"

namespace firesteel {

void* current_stream(c10::Device device) {
  return device.is_cpu() ? nullptr
                         : c10::impl::getDeviceGuardImpl(device.type())->getStream(device).native_handle();
}

Frame::Frame(const Executable& executable, std::vector<at::Tensor> inputs, std::span<int64_t> sizes,
             std::span<const std::span<std::byte>> slots)
    : executable_(executable), sizes_(sizes), data_(program().buffers.size()), tensors_(std::move(inputs)) {
  // The inputs are the first buffers.
  for (size_t id = 0; id < tensors_.size(); ++id)
    data_[id] = tensors_[id].defined() ? const_cast<void*>(tensors_[id].const_data_ptr()) : nullptr;
  tensors_.resize(data_.size());
  for (size_t id = 0; !slots.empty() && id < data_.size(); ++id) {
    const Buffer& buffer = program().buffers[id];
    if (buffer.home != Buffer::Home::Slot) continue;
    // Threads share out a buffer from its start to its end. In the middle of its slot, each half stays in the
    // caches of the threads that had that memory before, which may be on another die than the rest.
    const std::span<std::byte> slot = slots[buffer.place];
    data_[id] =
        slot.data() + (std::ssize(slot) - value(executable_.bytes_of(id))) / 2 / kCacheLine * kCacheLine;
  }
}

void Frame::run(size_t begin, size_t end) {
  const bool is_profiled = at::hasCallbacks();
  c10::OptionalDeviceGuard on_device;
  for (size_t position = begin; position < end; ++position) {
    const Step& step = program().steps[position];
    const Executable::Prepared& prepared = executable_.prepared(position);
    std::optional<at::RecordFunction> profiled;
    if (is_profiled && profiled.emplace(at::RecordScope::FUNCTION).isActive())
      profiled->before("firesteel " + label_of(step));
    if (!prepared.device.is_cpu() && on_device.current_device() != prepared.device) {
      on_device.reset_device(prepared.device);
      cuda::ensure_context(prepared.device.index());
    }
    for (const int buffer : step.allocate_before) {
      if (!tensors_[buffer].defined()) allocate(buffer);
    }
    if (const Launch* launch = launch_of(step)) {
      const auto* contraction = std::get_if<Contraction>(&step.action);
      if (program().kernels[launch->kernel].target == Target::Cuda) {
        run_on_cuda(*launch, prepared.device);
      } else {
        contraction ? run_contraction(*contraction) : run_rows(*launch);
      }
    }
    if (prepared.op) run_call(*prepared.op, step);
    if (!prepared.bodies.empty()) run_bodies(prepared.bodies, step);
    apply(step.rules_after);
    for (const int buffer : step.release_after) release(buffer);
  }
}

void Frame::apply(const std::vector<SizeRule>& rules) {
  for (const SizeRule& rule : rules) {
    const int64_t result = value(rule.expr);
    if (rule.symbol >= 0) sizes_[rule.symbol] = result;
    if (rule.symbol >= 0 || result != 0) continue;
    std::set<std::string> values;
    rule.expr.any_atom([&](const Atom& atom) {
      if (atom.kind == AtomKind::Size) values.insert(concat('s', atom.id, " = ", sizes_[atom.id]));
      return false;
    });
    raise({rule.message.starts_with("the index is") ? "IndexError" : "RuntimeError",
           concat(rule.message, ". It needs ", rule.expr, ", and has ", join(values), '.')});
  }
}

std::vector<at::Tensor> Frame::take_results() {
  std::vector<at::Tensor> results;
  results.reserve(program().results.size());
  for (const View& result : program().results) {
    // No step writes a result that has no elements.
    if (!tensors_[result.buffer].defined() && !executable_.device_of(result.buffer).is_meta())
      allocate(result.buffer);
    results.push_back(tensor_of(result));
  }
  return results;
}

c10::DimVector Frame::values(const Sizes& exprs) const { return evaluate(exprs, sizes_); }

void Frame::allocate(int buffer) {
  const TensorType& type = program().buffers[buffer].type;
  const c10::Device device = executable_.device_of(buffer);
  const auto empty = [&](c10::Allocator* allocator, c10::DispatchKey key) {
    return at::detail::empty_strided_generic(values(type.sizes), values(type.strides), allocator,
                                             c10::DispatchKeySet(key), to_scalar_type(type.dtype));
  };
  if (device.is_cpu()) return hold(buffer, empty(host_allocator(), c10::DispatchKey::CPU));
  const c10::DeviceGuard on_device(device);
  c10::OptionalStreamGuard on_stream;
  if (result_stream && result_stream->device() == device && program().buffers[buffer].keeps_address)
    on_stream.reset_stream(*result_stream);
  hold(buffer, empty(c10::GetAllocator(c10::kCUDA), c10::DispatchKey::CUDA));
}

void Frame::hold(int buffer, at::Tensor tensor) {
  data_[buffer] = tensor.mutable_data_ptr();
  tensors_[buffer] = std::move(tensor);
}

void Frame::run_on_cuda(const Launch& launch, c10::Device device) {
  const auto& kernel = static_cast<const cuda::CompiledKernel&>(executable_.kernel(launch, device));
  c10::SmallVector<void*, 32> pointers;
  for (const int buffer : launch.buffers) {
    if (buffer != kNone) pointers.push_back(data_[buffer]);
  }
  c10::DataPtr scratch;
  if (kernel.scratch_bytes != 0)
    scratch = c10::GetAllocator(device.type())->allocate(value(kernel.scratch_bytes));
  pointers.push_back(scratch.get());
  // The first kernel waits for whatever made the inputs. Those after it may then read them early.
  if (kernel.launch(pointers, sizes_, current_stream(device), launched_on_ == device)) launched_on_ = device;
}

}  // namespace firesteel

#include "torch/executable.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/record_function.h>

#include "library/cpu/blocked_product.h"
#include "support/scratch.h"
#include "torch/conversions.h"
#include "torch/host.h"

namespace firesteel {
namespace {

[[noreturn]] void raise(const Failure& failure) {
  TORCH_CHECK_INDEX(failure.exception != "IndexError", failure.message);
  TORCH_CHECK(false, failure.message);
}

std::array<int64_t, 3> triple(const Attribute& list, std::span<const int64_t> sizes) {
  const auto at = [&](size_t k) { return list.as<Attributes>()[k].as<Expr>().evaluate(sizes); };
  return {at(0), at(1), at(2)};
}

}  // namespace

/// The state of one call.
class Executable::Frame {
 public:
  Frame(const Executable& executable, std::span<const at::Tensor* const> inputs,
        std::span<const int64_t> sizes)
      : executable_(executable),
        program_(executable.program_),
        inputs_(inputs),
        sizes_(sizes),
        slots_(slot_offsets()),
        arena_(slots_.back()),
        data_(program_.buffers.size()),
        tensors_(program_.buffers.size()) {}

  std::vector<at::Tensor> run() {
    for (size_t id = 0; id < data_.size(); ++id) {
      const Buffer& buffer = program_.buffers[id];
      if (buffer.home == Buffer::Home::Slot) data_[id] = arena_.data() + slots_[buffer.place];
      if (buffer.home == Buffer::Home::Input)
        data_[id] = const_cast<void*>(inputs_[buffer.place]->const_data_ptr());
    }
    const bool is_profiled = at::hasCallbacks();
    for (size_t position = 0; position < program_.steps.size(); ++position) {
      const Step& step = program_.steps[position];
      std::optional<at::RecordFunction> profiled;
      if (is_profiled && profiled.emplace(at::RecordScope::FUNCTION).isActive())
        profiled->before("firesteel " + name_of(step));
      for (const int buffer : step.allocate_before) hold(buffer, allocate(buffer));
      if (const auto* launch = std::get_if<Launch>(&step.action)) run_rows(*launch);
      if (const auto* contraction = std::get_if<Contraction>(&step.action)) run_contraction(*contraction);
      if (const auto& op = executable_.ops_[position]) run_call(*op, step);
      for (const int buffer : step.release_after) tensors_[buffer].reset();
    }
    std::vector<at::Tensor> results;
    results.reserve(program_.results.size());
    for (const View& result : program_.results) {
      // No step writes a result that has no elements.
      if (!tensors_[result.buffer].defined()) hold(result.buffer, allocate(result.buffer));
      at::Tensor& tensor = results.emplace_back(std::move(tensors_[result.buffer]));
      if (static_cast<const Layout&>(result) != program_.buffers[result.buffer].type)
        tensor.unsafeGetTensorImpl()->set_sizes_and_strides(values(result.sizes), values(result.strides));
    }
    return results;
  }

 private:
  using Pointers = c10::SmallVector<void*, 16>;

  int64_t value(const Expr& expr) const { return expr.evaluate(sizes_); }
  c10::DimVector values(const Sizes& exprs) const { return evaluate(exprs, sizes_); }

  c10::SmallVector<int64_t, 16> slot_offsets() const {
    c10::SmallVector<int64_t, 16> offsets{0};
    for (const Sizes& slot : program_.slots) {
      int64_t bytes = 0;
      for (const Expr& size : slot) bytes = std::max(bytes, value(size));
      offsets.push_back(offsets.back() + round_up(bytes, kCacheLine));
    }
    return offsets;
  }

  at::Tensor allocate(int buffer) const {
    const TensorType& type = program_.buffers[buffer].type;
    at::Tensor tensor =
        at::detail::empty_strided_cpu(values(type.sizes), values(type.strides), to_scalar_type(type.dtype));
    prefer_huge_pages(tensor.mutable_data_ptr(), static_cast<int64_t>(tensor.storage().nbytes()));
    return tensor;
  }

  void hold(int buffer, at::Tensor tensor) {
    data_[buffer] = tensor.mutable_data_ptr();
    tensors_[buffer] = std::move(tensor);
  }

  Pointers pointers_for(const Launch& launch) const {
    Pointers pointers;
    for (const int buffer : launch.buffers) pointers.push_back(buffer == kNone ? nullptr : data_[buffer]);
    return pointers;
  }

  void run_rows(const Launch& launch) {
    const cpu::CompiledKernel& kernel = *executable_.code_.kernels[launch.kernel];
    const cpu::Span units{0, value(kernel.units)};
    if (units.size() == 0) return;
    const Pointers pointers = pointers_for(launch);
    const ThreadPool& threads = host_machine().threads;
    const int64_t parts = std::min(cpu::threads_for(threads, value(kernel.cycles)), units.size());
    const int64_t scratch_bytes = value(kernel.scratch_bytes);
    int32_t failure = 0;
    threads.run(parts, [&](int64_t part) {
      thread_local Scratch scratch;
      const cpu::Span own = units.part(part, parts);
      kernel.rows(pointers.data(), sizes_.data(), &failure, scratch.reserve<std::byte>(scratch_bytes),
                  own.begin, own.end);
    });
    if (failure != 0) raise(launch.failures[failure - 1]);
  }

  cpu::Strided strided(const View& view) const {
    cpu::Strided result{.data = data_[view.buffer], .dtype = program_.buffers[view.buffer].type.dtype};
    result.data = result.at(value(view.offset));
    for (int dim = 0; dim < view.rank(); ++dim) {
      result.sizes[dim] = value(view.sizes[dim]);
      result.strides[dim] = value(view.strides[dim]);
    }
    return result;
  }

  void run_contraction(const Contraction& step) {
    if (std::ranges::any_of(step.result_sizes, [&](const Expr& size) { return value(size) == 0; })) return;
    const cpu::EpilogueFunction function = executable_.code_.kernels[step.epilogue.kernel]->epilogue;
    const Pointers pointers = pointers_for(step.epilogue);
    int32_t failure = 0;
    const auto epilogue = [&](const cpu::Tile& tile) {
      function(pointers.data(), sizes_.data(), &failure, &tile);
    };
    const auto operand = [&](size_t k) {
      return k < step.operands.size() ? strided(step.operands[k]) : cpu::Strided();
    };
    const Attributes& parameters = step.parameters;
    if (step.kind == Primitive::Matmul) {
      cpu::matmul(host_machine(), operand(0), operand(1), epilogue);
    } else if (step.kind == Primitive::Convolution) {
      const Sizes& result = step.result_sizes;
      cpu::convolution(host_machine(), operand(0), operand(1),
                       {triple(parameters[0], sizes_),
                        triple(parameters[1], sizes_),
                        triple(parameters[2], sizes_),
                        {value(result[2]), value(result[3]), value(result[4])},
                        value(parameters[3].as<Expr>())},
                       epilogue);
    } else {
      cpu::attention(host_machine(),
                     {operand(0), operand(1), operand(2), operand(3),
                      static_cast<float>(parameters[0].as<double>()), parameters[1].as<bool>()},
                     epilogue);
    }
    if (failure != 0) raise(step.epilogue.failures[failure - 1]);
  }

  at::Tensor tensor_of(const View& view) {
    const Buffer& buffer = program_.buffers[view.buffer];
    const at::Tensor& whole =
        buffer.home == Buffer::Home::Input ? *inputs_[buffer.place] : tensors_[view.buffer];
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

  void run_call(const c10::OperatorHandle& op, const Step& step) {
    const auto& call = std::get<DispatcherCall>(step.action);
    // Autograd and autocast have done their part in the trace.
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const c10::FunctionSchema& schema = op.schema();
    torch::jit::Stack stack;
    stack.reserve(call.args.size());
    auto operand = call.operands.begin();
    for (const Attribute& arg : call.args)
      stack.push_back(to_ivalue(arg, schema.arguments()[stack.size()].type(), sizes_,
                                [&] { return tensor_of(*operand++); }));
    op.callBoxed(stack);

    std::vector<at::Tensor> returned;
    for (size_t k = 0; k < stack.size(); ++k) {
      if (is_written(schema.returns()[k])) continue;
      for_each_leaf(stack[k], [&](const c10::IValue& leaf) {
        returned.push_back(leaf.isTensor() ? leaf.toTensor() : at::Tensor());
      });
    }
    stack.clear();
    if (returned.size() != call.results.size())
      std::erase_if(returned, [](const at::Tensor& tensor) { return !tensor.defined(); });
    TORCH_CHECK(returned.size() == call.results.size(), call.op, " returned ", returned.size(),
                " tensors, but its fake implementation ", call.results.size());
    for (size_t k = 0; k < returned.size(); ++k) {
      const bool is_used = std::ranges::count(step.release_after, call.results[k]) == 0;
      if (is_used) adopt(call, call.results[k], std::move(returned[k]));
    }
  }

  /// A prediction of strides can be wrong, and a result can share memory that we must not write.
  void adopt(const DispatcherCall& call, int buffer, at::Tensor result) {
    const TensorType& type = program_.buffers[buffer].type;
    const c10::DimVector sizes = values(type.sizes);
    const c10::DimVector strides = values(type.strides);
    if (!result.defined() || (result.numel() == 0 && value(type.numel()) == 0))
      return hold(buffer, allocate(buffer));
    TORCH_CHECK(
        result.sizes() == c10::IntArrayRef(sizes) && result.scalar_type() == to_scalar_type(type.dtype),
        call.op, " returned ", result.scalar_type(), result.sizes(), ", but its fake implementation ",
        to_scalar_type(type.dtype), c10::IntArrayRef(sizes));
    bool usable =
        result.use_count() == 1 && result.storage().use_count() == 1 && !result.is_conj() && !result.is_neg();
    for (size_t dim = 0; dim < sizes.size(); ++dim)
      usable = usable && (sizes[dim] == 1 || result.strides()[dim] == strides[dim]);
    if (usable) {
      if (result.strides() != c10::IntArrayRef(strides))
        result.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
      return hold(buffer, std::move(result));
    }
    hold(buffer, allocate(buffer));
    // Along a stride of zero all elements are one, and a copy may write it only once.
    at::Tensor target = tensors_[buffer];
    for (int64_t dim = 0; dim < target.dim(); ++dim) {
      if (strides[dim] == 0 && sizes[dim] > 1)
        std::tie(target, result) = std::pair(target.narrow(dim, 0, 1), result.narrow(dim, 0, 1));
    }
    target.copy_(result);
  }

  const Executable& executable_;
  const Program& program_;
  std::span<const at::Tensor* const> inputs_;
  std::span<const int64_t> sizes_;
  c10::SmallVector<int64_t, 16> slots_;
  Arena arena_;
  std::vector<void*> data_;
  std::vector<at::Tensor> tensors_;
};

Executable::Executable(Program program)
    : program_(std::move(program)),
      code_(cpu::compile_kernels(program_.kernels, program_.kernel_texts, host_isa(),
                                 host_machine().threads.size())) {
  for (const Step& step : program_.steps) {
    const auto* call = std::get_if<DispatcherCall>(&step.action);
    ops_.push_back(call ? std::optional(find_op(call->op)) : std::nullopt);
  }
}

Executable::~Executable() { Arena::trim(); }

std::vector<at::Tensor> Executable::run(std::span<const at::Tensor* const> inputs,
                                        std::span<const int64_t> sizes) const {
  return Frame(*this, inputs, sizes).run();
}

}  // namespace firesteel

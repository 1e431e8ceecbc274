// The state of one call of a program, and the running of its steps.
#pragma once

#include <c10/core/DeviceGuard.h>

#include "torch/run/executable.h"

namespace firesteel {

class Frame {
 public:
  /// `slots` are those of the call's scratch memory.
  Frame(const Executable& executable, std::vector<at::Tensor> inputs, std::span<int64_t> sizes,
        std::span<const std::span<std::byte>> slots);

  void run(size_t begin, size_t end);
  void apply(const std::vector<SizeRule>& rules);
  std::vector<at::Tensor> take_results();

  const Program& program() const { return executable_.program(); }
  std::span<const int64_t> sizes() const { return sizes_; }
  int64_t value(const Expr& expr) const { return expr.evaluate(sizes_); }
  const at::Tensor& tensor(int buffer) const { return tensors_[buffer]; }
  void* data(int buffer) const { return data_[buffer]; }
  void allocate(int buffer);
  void release(int buffer) { tensors_[buffer].reset(); }
  /// The next kernel waits for all that is ahead of it in its stream.
  void forget_launches() { launched_on_.reset(); }

  /// Under which the buffers that keep their addresses are allocated.
  std::optional<c10::Stream> result_stream;

 private:
  c10::DimVector values(const Sizes& exprs) const;
  void hold(int buffer, at::Tensor tensor);

  // In cpu_steps.cpp.
  c10::SmallVector<void*, 16> pointers_for(const Launch& launch) const;
  void run_rows(const Launch& launch) const;
  void run_contraction(const Contraction& step) const;

  void run_on_cuda(const Launch& launch, c10::Device device);

  // In dispatcher_steps.cpp.
  at::Tensor tensor_of(const View& view) const;
  void run_call(const c10::OperatorHandle& op, const Step& step);
  void run_bodies(const std::vector<std::shared_ptr<const Executable>>& bodies, const Step& step);
  void adopt_all(const Step& step, std::vector<at::Tensor> returned);
  void adopt(const DispatcherCall& call, int buffer, at::Tensor result);

  const Executable& executable_;
  std::span<int64_t> sizes_;
  std::vector<void*> data_;
  std::vector<at::Tensor> tensors_;
  std::optional<c10::Device> launched_on_;
};

/// The driver's handle of PyTorch's current stream.
void* current_stream(c10::Device device);

}  // namespace firesteel

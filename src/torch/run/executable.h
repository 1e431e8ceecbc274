// A program with its compiled kernels. It runs all in one call.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "codegen/generator.h"
#include "schedule/program.h"

namespace firesteel {

class SegmentGraphs;

struct Settings {
  bool cuda_graphs = true;
  std::vector<std::string> disabled_passes;
  /// Each has a value for each dynamic size, and gets a program of its own.
  std::vector<std::vector<int64_t>> compile_sizes;
  std::shared_ptr<cache::Store> store;
  std::vector<int> frozen_arguments;
  std::shared_ptr<Progress> progress = std::make_shared<Progress>();
  int64_t programs_at_once = 1;  // that share the cores as they compile
};

/// Makes an input's type that of the result of another program, which chose its layout.
inline void take_layout(TensorType& input, const View& result) {
  input.strides = result.strides;
  input.is_aligned = divide_exactly(result.offset * byte_size(input.dtype), 16).has_value();
}

/// How many threads compile for `target`.
int64_t compile_threads(Target target);

class Executable {
 public:
  /// What is looked up once for a step.
  struct Prepared {
    c10::Device device;
    std::optional<c10::OperatorHandle> op;
    std::vector<std::shared_ptr<const Executable>> bodies;
  };

  /// Compiles the program's kernels.
  Executable(Program program, const Settings& settings);
  Executable(const Executable&) = delete;
  Executable& operator=(const Executable&) = delete;
  ~Executable();

  /// Any number of threads may call this at once. `sizes` has the symbols' values and two words more.
  std::vector<at::Tensor> run(std::vector<at::Tensor> inputs, std::span<int64_t> sizes) const;

  const Program& program() const { return program_; }
  const Prepared& prepared(size_t step) const { return prepared_[step]; }
  /// For a buffer in a slot.
  const Expr& bytes_of(size_t buffer) const { return slot_bytes_[buffer]; }
  c10::Device device_of(int buffer) const { return devices_[buffer]; }
  const LoadedKernel& kernel(const Launch& launch, c10::Device device) const {
    return *kernels_[device.index() + 1][launch.kernel];
  }

  int64_t cuda_graphs() const;
  /// The generated code of each kernel.
  std::vector<std::string> listings() const;

 private:
  /// The kernels that run on each device.
  using Uses = std::vector<std::pair<c10::Device, std::vector<int>>>;
  Uses kernel_uses() const;

  Program program_;
  std::vector<Prepared> prepared_;
  std::vector<c10::Device> devices_;
  Sizes slot_bytes_;
  std::vector<std::vector<std::shared_ptr<const LoadedKernel>>> kernels_;  // for the CPU, then for each GPU

  std::vector<std::unique_ptr<SegmentGraphs>> segments_;
  bool keeps_addresses_ = false;
};

}  // namespace firesteel

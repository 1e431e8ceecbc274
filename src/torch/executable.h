// Runs a program, all in one call.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "codegen/cpu/jit.h"
#include "schedule/program.h"

namespace firesteel {

class Executable {
 public:
  /// Compiles the program's kernels.
  explicit Executable(Program program);
  Executable(const Executable&) = delete;
  Executable& operator=(const Executable&) = delete;
  ~Executable();

  /// Any number of threads may call this at once. `sizes` has the symbols' values and two words more.
  std::vector<at::Tensor> run(std::span<const at::Tensor* const> inputs,
                              std::span<const int64_t> sizes) const;

  const Program& program() const { return program_; }
  int64_t kernels_compiled() const { return code_.newly_compiled; }

 private:
  class Frame;

  Program program_;
  cpu::CompiledKernels code_;
  std::vector<std::optional<c10::OperatorHandle>> ops_;  // for each step
};

}  // namespace firesteel

// Writes a kernel as CUDA C++.
#pragma once

#include "codegen/cuda/code_writer.h"
#include "codegen/cuda/thread_plan.h"

namespace firesteel::cuda {

/// The kernel takes the buffers that callers see, then its scratch memory, then these sizes.
struct Source {
  std::string text;
  std::vector<int> sizes;
};

Source emit_kernel(const std::string& name, const Kernel& kernel, const KernelPlan& plan);
void emit_stage(CodeWriter& out, const Kernel& kernel, const NestPlan& nest, const StagePlan& stage);

/// Which of the spread's threads this one is.
std::string thread_in(const Spread& spread);

}  // namespace firesteel::cuda

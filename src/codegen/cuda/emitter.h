// Writes a kernel as CUDA C++.
#pragma once

#include "codegen/cuda/code_writer.h"
#include "codegen/cuda/tile_plan.h"

namespace firesteel::cuda {

/// The kernel takes the buffers that callers see, then its scratch memory, then these sizes, then its tensor
/// maps.
struct Source {
  std::string text;
  std::vector<int> sizes;
};

Source emit_kernel(const std::string& name, const Kernel& kernel, const KernelPlan& plan);
Source emit_kernel(const std::string& name, const Kernel& kernel, const TilePlan& plan);

/// `bounds` are the threads of a block and, after a comma, the blocks that a multiprocessor should hold.
Source with_signature(const std::string& name, const Kernel& kernel, const std::string& bounds,
                      const std::vector<std::string>& last_parameters, const CodeWriter& body);
void declare_registers(CodeWriter& out, const NestPlan& nest);
void emit_stage(CodeWriter& out, const Kernel& kernel, const NestPlan& nest, const StagePlan& stage);

/// Which of the spread's threads this one is.
std::string thread_in(const Spread& spread);

}  // namespace firesteel::cuda

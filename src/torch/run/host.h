// This machine, as PyTorch sees it.
#pragma once

#include <ATen/core/Tensor.h>
#include "ir/ops/call.h"
#include "library/cpu/contractions.h"

namespace firesteel {

/// Follows PyTorch's choice, and so ATEN_CPU_CAPABILITY.
cpu::Isa host_isa();
Capabilities host_capabilities();
/// For tests: programs that are compiled from now on give CPU tensors CUDA kernels.
void emulate_cuda(bool emulates);
/// Whether kernels may read the tensor in whole vectors. On the CPU they may at any address.
bool is_aligned(const at::Tensor& tensor);
/// Runs on PyTorch's intra-op threads, and so obeys `torch.set_num_threads`.
const cpu::Machine& host_machine();

}  // namespace firesteel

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

/// One call's memory for intermediate results. It goes back to a pool that all programs share, so
/// that its pages stay mapped, and warm in the cache.
class Arena {
 public:
  explicit Arena(int64_t bytes);
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  std::byte* data() const { return block_.data; }
  /// Frees the memory that no call is using.
  static void trim();

  struct Block {
    std::byte* data = nullptr;
    int64_t bytes = 0;
  };

 private:
  Block block_;
};

/// Asks for huge pages under fresh memory, which then takes far fewer faults to touch.
void prefer_huge_pages(void* data, int64_t bytes);

}  // namespace firesteel

#include "torch/run/host_memory.h"

#include <c10/core/CPUAllocator.h>
#include <pthread.h>

namespace firesteel {
namespace {

void release(void* block) {
  c10::profiledCPUMemoryReporter().Delete(block);
  host_heap().release(block);
}

class HostAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    constexpr size_t kLarge = size_t{1} << 20;
    return bytes < kLarge ? c10::GetCPUAllocator()->allocate(bytes)
                          : from_host_heap(static_cast<int64_t>(bytes));
  }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
};

}  // namespace

PageHeap& host_heap() {
  static PageHeap* heap = [] {
    // A child would otherwise inherit the lock from a thread that it does not have.
    const auto unlock = [] { heap->mutex().unlock(); };
    pthread_atfork([] { host_heap().mutex().lock(); }, unlock, unlock);
    return new PageHeap();  // tensors may outlive static destructors
  }();
  return *heap;
}

c10::DataPtr from_host_heap(int64_t bytes) {
  if (bytes == 0) return {nullptr, c10::kCPU};
  void* block = host_heap().allocate(bytes);
  TORCH_CHECK_WITH(OutOfMemoryError, block != nullptr, "not enough memory: a compiled graph needs ", bytes,
                   " more bytes");
  c10::profiledCPUMemoryReporter().New(block, bytes);
  return {block, block, release, c10::kCPU};
}

c10::Allocator* host_allocator() {
  static auto* allocator = new HostAllocator();
  return allocator;
}

}  // namespace firesteel

// The CPU memory of intermediate results and of large tensors. All programs share it.
#pragma once

#include <c10/core/Allocator.h>

#include "support/page_heap.h"

namespace firesteel {

PageHeap& host_heap();
/// Throws if there is not that much.
c10::DataPtr from_host_heap(int64_t bytes);
/// Small tensors come from PyTorch's own allocator.
c10::Allocator* host_allocator();

}  // namespace firesteel

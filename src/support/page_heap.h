// Large blocks of memory whose pages stay mapped from one call to the next. A fresh page costs a fault and
// its zeroing, which take longer than most kernels that then fill it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <set>
#include <unordered_map>

namespace firesteel {

class PageHeap {
 public:
  PageHeap() = default;
  PageHeap(const PageHeap&) = delete;
  PageHeap& operator=(const PageHeap&) = delete;
  ~PageHeap() { trim(); }

  /// Null if the system has no more. What is mapped never exceeds the peak of use by more than a little.
  std::byte* allocate(int64_t bytes);
  /// Past a small amount, the system may take unused pages back when it is short of memory.
  void release(void* block);
  /// Unmaps all that is unused, and what is released from now until the next allocation.
  void trim();
  int64_t unused_bytes() const;
  std::mutex& mutex() { return mutex_; }

 private:
  void add_unused(std::byte* begin, int64_t bytes);
  void take_unused(std::byte* begin, int64_t bytes);
  void unmap_down_to(int64_t unused_bytes);

  mutable std::mutex mutex_;
  std::unordered_map<void*, int64_t> used_;
  std::map<std::byte*, int64_t> unused_;
  std::set<std::pair<int64_t, std::byte*>> unused_by_size_;
  int64_t used_bytes_ = 0;
  int64_t unused_bytes_ = 0;
  int64_t peak_bytes_ = 0;
  bool keeps_unused_ = false;
};

}  // namespace firesteel

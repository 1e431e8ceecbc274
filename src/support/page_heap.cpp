#include "support/page_heap.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "support/numbers.h"

namespace firesteel {
namespace {

constexpr int64_t kHugePage = int64_t{2} << 20;
constexpr int64_t kSmallAmount = int64_t{64} << 20;

int64_t in_pages(int64_t bytes) {
  static const int64_t kPage = sysconf(_SC_PAGESIZE);
  return round_up(bytes, kPage);
}

}  // namespace

std::byte* PageHeap::allocate(int64_t bytes) {
  bytes = in_pages(bytes);
  const std::scoped_lock lock(mutex_);
  keeps_unused_ = true;
  auto fit = unused_by_size_.lower_bound({bytes, nullptr});
  if (fit == unused_by_size_.end()) {
    // The slack lets a pattern of sizes that repeats settle on blocks that fit it.
    constexpr int64_t kSlack = 16;
    const int64_t peak = std::max(peak_bytes_, used_bytes_ + bytes);
    unmap_down_to(peak + std::max(peak / kSlack, kSmallAmount) - used_bytes_ - bytes);
    const int64_t mapped = round_up(bytes, kHugePage);
    void* fresh = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (fresh == MAP_FAILED) return nullptr;
    madvise(fresh, mapped, MADV_HUGEPAGE);
    add_unused(static_cast<std::byte*>(fresh), mapped);
    fit = unused_by_size_.lower_bound({bytes, nullptr});
  }
  std::byte* block = fit->second;
  take_unused(block, bytes);
  used_[block] = bytes;
  used_bytes_ += bytes;
  peak_bytes_ = std::max(peak_bytes_, used_bytes_);
  return block;
}

void PageHeap::release(void* block) {
  const std::scoped_lock lock(mutex_);
  const int64_t bytes = used_.extract(block).mapped();
  used_bytes_ -= bytes;
  add_unused(static_cast<std::byte*>(block), bytes);
  if (!keeps_unused_) return unmap_down_to(0);
  // Whole huge pages only, since the system would split the others.
  const auto address = reinterpret_cast<intptr_t>(block);
  const int64_t skipped = round_up(address, kHugePage) - address;
  if (unused_bytes_ > kSmallAmount && bytes - skipped >= kHugePage)
    madvise(static_cast<std::byte*>(block) + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_FREE);
}

void PageHeap::trim() {
  const std::scoped_lock lock(mutex_);
  unmap_down_to(0);
  keeps_unused_ = false;
  peak_bytes_ = used_bytes_;
}

int64_t PageHeap::unused_bytes() const {
  const std::scoped_lock lock(mutex_);
  return unused_bytes_;
}

void PageHeap::add_unused(std::byte* begin, int64_t bytes) {
  if (const auto after = unused_.find(begin + bytes); after != unused_.end()) {
    bytes += after->second;
    take_unused(after->first, after->second);
  }
  if (auto before = unused_.lower_bound(begin); before != unused_.begin()) {
    if (const auto [start, size] = *--before; start + size == begin) {
      take_unused(start, size);
      begin = start;
      bytes += size;
    }
  }
  unused_[begin] = bytes;
  unused_by_size_.insert({bytes, begin});
  unused_bytes_ += bytes;
}

/// From the start of an unused stretch.
void PageHeap::take_unused(std::byte* begin, int64_t bytes) {
  const int64_t whole = unused_.extract(begin).mapped();
  unused_by_size_.erase({whole, begin});
  unused_bytes_ -= whole;
  if (bytes < whole) add_unused(begin + bytes, whole - bytes);
}

/// The smallest stretches go first, since they are the least likely to fit.
void PageHeap::unmap_down_to(int64_t unused_bytes) {
  while (unused_bytes_ > unused_bytes) {
    const auto [whole, begin] = *unused_by_size_.begin();
    const int64_t bytes = std::min(whole, in_pages(unused_bytes_ - unused_bytes));
    take_unused(begin, bytes);
    munmap(begin, bytes);
  }
}

}  // namespace firesteel

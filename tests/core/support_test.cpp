#include <gmock/gmock.h>

#include <algorithm>
#include <random>
#include <span>

#include "support/page_heap.h"
#include "support/thread_pool.h"

namespace firesteel {
namespace {

constexpr int64_t kMebibyte = 1 << 20;

TEST(PageHeap, BlocksNeverOverlapAndKeepTheirContents) {
  PageHeap heap;
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::vector<std::span<std::byte>> blocks(20);
  for (int step = 0; step < 400; ++step) {
    const size_t k = random() % blocks.size();
    const auto mark = static_cast<std::byte>(k + 1);
    if (!blocks[k].empty()) {
      ASSERT_EQ(std::ranges::count(blocks[k], mark), blocks[k].size());
      heap.release(blocks[k].data());
    }
    const auto bytes = static_cast<int64_t>(1 + random() % (9 * kMebibyte) / (1 + random() % 9));
    blocks[k] = {heap.allocate(bytes), static_cast<size_t>(bytes)};
    std::ranges::fill(blocks[k], mark);
    if (step % 150 == 0) heap.trim();
  }
  for (const auto& block : blocks) heap.release(block.data());
}

TEST(PageHeap, ReleasedNeighboursServeALargerBlock) {
  PageHeap heap;
  std::byte* whole = heap.allocate(8 * kMebibyte);
  heap.release(whole);
  const std::array parts{heap.allocate(3 * kMebibyte), heap.allocate(kMebibyte),
                         heap.allocate(4 * kMebibyte)};
  for (const size_t k : {0, 2, 1}) heap.release(parts[k]);
  EXPECT_EQ(heap.allocate(8 * kMebibyte), whole);
  heap.release(whole);
}

TEST(PageHeap, GrowingBlocksLeaveLittleBehind) {
  PageHeap heap;
  for (int64_t size = 100; size <= 400; size += 10) heap.release(heap.allocate(size * kMebibyte));
  EXPECT_LE(heap.unused_bytes(), 470 * kMebibyte);
  std::byte* survivor = heap.allocate(kMebibyte);
  heap.trim();
  heap.release(survivor);
  EXPECT_EQ(heap.unused_bytes(), 0);
  EXPECT_EQ(heap.allocate(int64_t{1} << 60), nullptr);
}

TEST(SharedTasks, EachRunsOnce) {
  for (const int64_t threads : {1, 3, 50}) {
    std::vector<int> counts(17);
    share_tasks(CallingThread(), threads, std::ssize(counts), [&](int64_t task) { ++counts[task]; });
    EXPECT_THAT(counts, testing::Each(1));
  }
}

}  // namespace
}  // namespace firesteel

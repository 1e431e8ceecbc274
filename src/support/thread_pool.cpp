#include "support/thread_pool.h"

#include <algorithm>
#include <atomic>
#include <vector>

#include "support/scratch.h"

namespace firesteel {

void share_tasks(const ThreadPool& pool, int64_t threads, int64_t tasks, FunctionRef<void(int64_t)> task) {
  if (threads >= tasks) return pool.run(tasks, task);
  struct alignas(kCacheLine) Counter {
    std::atomic<int64_t> taken;
  };
  std::vector<Counter> counters(threads);
  pool.run(threads, [&](int64_t thread) {
    for (int64_t turn = 0; turn < threads; ++turn) {
      const int64_t owner = (thread + turn) % threads;
      const int64_t first = tasks * owner / threads;
      const int64_t count = tasks * (owner + 1) / threads - first;
      std::atomic<int64_t>& taken = counters[owner].taken;
      while (taken.load(std::memory_order_relaxed) < count) {
        if (const int64_t index = taken.fetch_add(1, std::memory_order_relaxed); index < count)
          task(first + index);
      }
    }
  });
}

}  // namespace firesteel

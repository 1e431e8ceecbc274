#pragma once

#include <atomic>
#include <future>
#include <vector>

#include "support/function_ref.h"

namespace firesteel {

/// For compiling: calls `task(0)` to `task(count - 1)` on the calling thread and on others that end with it.
inline void in_parallel(size_t count, int64_t threads, FunctionRef<void(size_t)> task) {
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t number = next++; number < count; number = next++) task(number);
  };
  std::vector<std::future<void>> helpers;
  while (helpers.size() + 1 < std::min<size_t>(count, threads))
    helpers.push_back(std::async(std::launch::async, work));
  work();
  for (std::future<void>& helper : helpers) helper.get();
}

}  // namespace firesteel

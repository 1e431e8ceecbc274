#pragma once

#include <cstdint>

#include "support/function_ref.h"

namespace firesteel {

/// The host's threads. Firesteel starts none of its own.
class ThreadPool {
 public:
  virtual ~ThreadPool() = default;
  virtual int64_t size() const = 0;
  /// Calls `task(0)` to `task(count - 1)`, in parallel where it can. `count` is at most `size()`.
  virtual void run(int64_t count, FunctionRef<void(int64_t)> task) const = 0;
};

class CallingThread final : public ThreadPool {
 public:
  int64_t size() const override { return 1; }
  void run(int64_t count, FunctionRef<void(int64_t)> task) const override {
    for (int64_t index = 0; index < count; ++index) task(index);
  }
};

/// Each of `threads` threads does its own stretch of the tasks in order, and then helps with the others'.
void share_tasks(const ThreadPool& pool, int64_t threads, int64_t tasks, FunctionRef<void(int64_t)> task);

}  // namespace firesteel

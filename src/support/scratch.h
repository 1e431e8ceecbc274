#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>

#include "support/numbers.h"

namespace firesteel {

inline constexpr int64_t kCacheLine = 64;

/// Aligned memory that only grows, and loses its contents when it does.
class Scratch {
 public:
  template <class T>
  T* reserve(int64_t count) {
    const int64_t bytes = round_up(count * static_cast<int64_t>(sizeof(T)), kCacheLine);
    if (bytes > capacity_) {
      capacity_ = 0;
      memory_.reset();
      memory_.reset(std::aligned_alloc(kCacheLine, bytes));
      if (!memory_) throw std::bad_alloc();
      capacity_ = bytes;
    }
    return static_cast<T*>(memory_.get());
  }

 private:
  std::unique_ptr<void, decltype(&std::free)> memory_{nullptr, std::free};
  int64_t capacity_ = 0;
};

}  // namespace firesteel

#pragma once

#include <stdexcept>

#include "support/text.h"

namespace firesteel {

/// A valid program that this stage does not handle. The caller takes a more general path.
struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A malformed graph, or a fault of the compiler.
struct CompileError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class... Parts>
[[noreturn]] void unsupported(const Parts&... why) {
  throw Unsupported(concat(why...));
}

template <class... Parts>
void require(bool supported, const Parts&... why_not) {
  if (!supported) unsupported(why_not...);
}

template <class... Parts>
[[noreturn]] void fail(const Parts&... what) {
  throw CompileError(concat(what...));
}

template <class... Parts>
void ensure(bool holds, const Parts&... what) {
  if (!holds) fail(what...);
}

}  // namespace firesteel

// The header for a pass that is built outside Firesteel, and loaded from a shared library.
#pragma once

#include "ir/ops/op_table.h"
#include "passes/editor.h"
#include "passes/passes.h"
#include "passes/rewriter.h"

namespace firesteel {

struct Plugin {
  /// Identifies the headers that it was built with, since the types in them may change.
  const char* interface;
  const char* name;
  int64_t (*run)(Graph&, PassContext&);
};

}  // namespace firesteel

/// `function` takes a graph and a PassContext, and gives the number of places that it changed.
#define FIRESTEEL_PASS(function)                    \
  extern "C" __attribute__((visibility("default"))) \
  const firesteel::Plugin firesteel_plugin = {FIRESTEEL_INTERFACE, #function, function}

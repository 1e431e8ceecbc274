#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "ir/text.h"
#include "ir/verifier.h"
#include "passes/passes.h"
#include "schedule/program.h"
#include "support/errors.h"

namespace firesteel {

inline Graph verified(std::string_view text) {
  Graph graph = parse_graph(text);
  verify(graph);
  return graph;
}

inline Program scheduled(std::string_view text, const Capabilities& capabilities = {}) {
  Graph graph = verified(text);
  Assumptions assume;
  PassContext context{assume, capabilities};
  run_passes(graph, context, {}, [](const Pass&, const Graph&) {});
  return schedule(graph, capabilities);
}

inline auto fails_with(const std::string& part) {
  return testing::ThrowsMessage<CompileError>(testing::HasSubstr(part));
}

}  // namespace firesteel

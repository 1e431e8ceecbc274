// Any text is refused with a CompileError, or gives a graph that prints and parses back the same.
#include <cstdlib>

#include "ir/ops/op_table.h"
#include "ir/text.h"
#include "ir/verifier.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  using namespace firesteel;
  std::string printed;
  try {
    const Graph graph = parse_graph({data, size});
    verify(graph);
    Assumptions assume(graph.symbols);
    verify_types(graph, assume);
    printed = concat(graph);
  } catch (const CompileError&) {
    return 0;
  }
  if (concat(parse_graph(printed)) != printed) std::abort();
  return 0;
}

// Finds what one function computes in a graph, and puts what another computes in its place.
#pragma once

#include <functional>

#include "passes/editor.h"

namespace firesteel {

/// A pattern is first found loosely, by its ops and how they connect, in the form that its example
/// gave it. It is then traced again for the types and numbers that were found, and must match exactly.
struct Replacement {
  using Tracer = std::function<Subgraph(const std::vector<TensorType>& inputs, const Attributes& numbers)>;

  Subgraph example;
  Attributes example_numbers;
  /// Gives null where the function, or the user's condition, refuses these inputs.
  Tracer search;
  Tracer replacement;
};

struct Findings {
  std::vector<Match> matches;
  std::vector<Attributes> numbers;  // for each match
  /// Why the candidates that came closest were not taken.
  std::vector<std::string> near_misses;
};

/// With `applies` unset, the graph stays as it is, and matches may overlap.
Findings find_and_replace(Editor& editor, const Replacement& rule, bool applies);

}  // namespace firesteel

#pragma once

#include <cstdint>
#include <limits>
#include <utility>
#include <vector>

namespace firesteel {

/// A directed graph whose vertices have costs.
struct CutProblem {
  static constexpr int64_t kUncuttable = std::numeric_limits<int64_t>::max() >> 12;

  std::vector<int64_t> costs;
  std::vector<std::pair<int, int>> edges;
  std::vector<int> sources;
  std::vector<int> sinks;
};

/// The cheapest vertices that every path from a source to a sink meets. Of equally cheap cuts, it is
/// the nearest to the sinks.
std::vector<int> minimum_cut(const CutProblem& problem);

}  // namespace firesteel

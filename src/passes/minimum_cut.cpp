#include "passes/minimum_cut.h"

#include <boost/graph/adjacency_list.hpp>
#include <boost/graph/boykov_kolmogorov_max_flow.hpp>

namespace firesteel {
namespace {

using Traits = boost::adjacency_list_traits<boost::vecS, boost::vecS, boost::directedS>;

struct Vertex {
  boost::default_color_type color;
  int64_t distance;
  Traits::edge_descriptor predecessor;
};

struct Edge {
  int64_t capacity;
  int64_t residual;
  Traits::edge_descriptor reverse;
};

using Network = boost::adjacency_list<boost::vecS, boost::vecS, boost::directedS, Vertex, Edge>;

}  // namespace

// Each vertex becomes an edge from its entry to its exit. The flow runs from the sinks to the
// sources, since the algorithm marks the side that its start still reaches.
std::vector<int> minimum_cut(const CutProblem& problem) {
  const size_t count = problem.costs.size();
  const size_t start = 2 * count;
  const size_t end = start + 1;
  const auto entry = [](size_t vertex) { return 2 * vertex; };
  const auto exit = [](size_t vertex) { return 2 * vertex + 1; };
  Network network(end + 1);
  const auto connect = [&](size_t from, size_t to, int64_t capacity) {
    const auto forward = add_edge(from, to, Edge{capacity}, network).first;
    network[forward].reverse = add_edge(to, from, Edge{0, 0, forward}, network).first;
  };
  for (size_t vertex = 0; vertex < count; ++vertex)
    connect(exit(vertex), entry(vertex), problem.costs[vertex]);
  for (const auto& [from, to] : problem.edges) connect(entry(to), exit(from), CutProblem::kUncuttable);
  for (const int sink : problem.sinks) connect(start, exit(sink), CutProblem::kUncuttable);
  for (const int source : problem.sources) connect(entry(source), end, CutProblem::kUncuttable);
  boost::boykov_kolmogorov_max_flow(network, get(&Edge::capacity, network), get(&Edge::residual, network),
                                    get(&Edge::reverse, network), get(&Vertex::predecessor, network),
                                    get(&Vertex::color, network), get(&Vertex::distance, network),
                                    get(boost::vertex_index, network), start, end);
  std::vector<int> cut;
  for (size_t vertex = 0; vertex < count; ++vertex) {
    if (network[exit(vertex)].color == boost::black_color &&
        network[entry(vertex)].color != boost::black_color)
      cut.push_back(static_cast<int>(vertex));
  }
  return cut;
}

}  // namespace firesteel

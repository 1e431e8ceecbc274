// Decides which pointwise values get memory of their own, and which are recomputed where used.
#pragma once

#include <optional>

#include "ir/graph.h"

namespace firesteel {

/// What a contraction asks of an operand's layout. Each level meets those before it.
enum class LayoutNeed : uint8_t { None, UnitStrideInMatrix, UnitStrideLast, Contiguous };

LayoutNeed need_of_operand(const Node& contraction, size_t position);
bool meets(const Layout& layout, LayoutNeed need);

struct Materialization {
  bool stored = false;
  LayoutNeed need = LayoutNeed::None;
  std::optional<Sizes> strides;  // that an output asks for
};

/// Indexed by value id.
std::vector<Materialization> choose_materialization(const Graph& graph);

}  // namespace firesteel

// Decides which pointwise values get memory of their own, and which are recomputed where used.
#pragma once

#include <optional>

#include "ir/graph.h"
#include "ir/target.h"

namespace firesteel {

/// What a contraction asks of an operand's layout. On one target, each level meets those before it.
enum class LayoutNeed : uint8_t {
  None,
  UnitStrideInMatrix,
  UnitStrideLast,
  Contiguous,
  // On CUDA, where all other strides must also be multiples of 16 bytes:
  AlignedInMatrix,
  AlignedLast,
};

LayoutNeed need_of_operand(const Node& contraction, size_t position, const Capabilities& capabilities);
bool meets(const Layout& layout, LayoutNeed need);
/// Strides that meet the need, in the order given if they can.
Sizes strides_meeting(const Sizes& sizes, const Dims& order, LayoutNeed need);

struct Materialization {
  bool stored = false;
  LayoutNeed need = LayoutNeed::None;
  std::optional<Sizes> strides;  // that an output asks for
};

/// Indexed by value id.
std::vector<Materialization> choose_materialization(const Graph& graph, const Capabilities& capabilities);

}  // namespace firesteel

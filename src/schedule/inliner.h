#pragma once

#include <unordered_map>

#include "ir/accessors.h"
#include "schedule/plan.h"

namespace firesteel {

/// Where each value lies in memory, by id. The others are recomputed.
using Placements = std::vector<std::optional<View>>;

/// Writes the body of a definition: the instructions for one element of a value.
class Inliner {
 public:
  Inliner(Definition& definition, const Placements& placements, const std::vector<Buffer>& buffers)
      : definition_(definition), placements_(placements), buffers_(buffers) {}

  /// The instruction that holds `value[index]`.
  int element(const Value* value, const Sizes& index, int mask = kNone);
  int load(const View& view, const Sizes& index, int mask = kNone);
  /// The index into the access's source, for the element of its result at `index`.
  Sizes source_index(const Access& access, const Sizes& index, int mask = kNone);
  void credit(const Origin& origin);

 private:
  struct Known {
    Sizes index;
    int mask;
    int instruction;
  };

  int add(Instruction instruction);
  int logic(ScalarOp op, std::vector<int> operands);
  int both(int a, int b);
  int compute(const Node& node, const Sizes& index, int mask);
  int choose(const Node& piecewise, const Sizes& index, int mask);

  Definition& definition_;
  const Placements& placements_;
  const std::vector<Buffer>& buffers_;
  std::unordered_multimap<const Value*, Known> known_;
};

}  // namespace firesteel

#include "schedule/materialization.h"

#include <algorithm>

#include "ir/accessors.h"
#include "ir/tiling.h"

namespace firesteel {
namespace {

bool is_contraction(const Node& node) { return node.primitive >= Primitive::Matmul; }

/// The narrow operand is the cheaper one to store.
bool widens(const Node& node) {
  return node.primitive == Primitive::Map && scalar_op_of(node) == ScalarOp::Cast &&
         byte_size(node.result()->type.dtype) > byte_size(node.operand(1)->type.dtype);
}

double elements(const Value* value) { return std::max(1.0, static_cast<double>(value->type.numel().hint())); }

/// The work of recomputing one element from memory.
struct Cost {
  double operations = 0;
  double loads = 0;
  bool follows_contraction = false;

  /// A value that follows a contraction is stored for free, by the epilogue.
  bool is_cheap() const {
    return operations <= (loads < 0.1 ? 16 : 6) && loads <= 1.25 && !follows_contraction;
  }
};

class Chooser {
 public:
  Chooser(const Graph& graph, const Capabilities& capabilities)
      : graph_(graph),
        capabilities_(capabilities),
        choices_(graph.value_count()),
        uses_(graph.value_count()),
        costs_(graph.value_count()) {}

  std::vector<Materialization> choose() && {
    for (const Output& output : graph_.outputs) {
      const Node* view = output.has_any_layout ? as_view(output.value) : nullptr;
      Materialization& choice = choices_[(view ? view->operand(0) : output.value)->id];
      choice.stored = true;
      if (!choice.strides && !output.has_any_layout) choice.strides = output.strides;
      use(output.value, kShared);
    }
    for (size_t k = graph_.nodes.size(); k-- > 0;) note_uses(*graph_.nodes[k]);
    for (const Value* input : graph_.inputs) costs_[input->id] = {.loads = 1};
    for (const auto& node : graph_.nodes) decide(*node);
    return std::move(choices_);
  }

 private:
  // A context names the loop nest and the index under which a value is evaluated.
  static constexpr int kUnused = -1;
  static constexpr int kShared = -2;

  struct Uses {
    int context = kUnused;
    int count = 0;
  };

  void use(const Value* value, int context) {
    Uses& uses = uses_[value->id];
    uses.context = uses.context == kUnused || uses.context == context ? context : kShared;
    ++uses.count;
  }

  int new_context() { return next_context_++; }

  void note_access(const Access& access, const Value* result, int context, bool shared) {
    const bool repeats = elements(result) > elements(access.source) * 1.01 || !access.index_tensors.empty();
    // The parts of a concatenation are smaller than the result, yet read once.
    const bool is_part =
        made_by(result, Primitive::Piecewise) && access.source->type.rank() == result->type.rank();
    use(access.source, shared || (repeats && !is_part) ? kShared : new_context());
    for (const Value* tensor : access.index_tensors) use(tensor, context);
  }

  void note_uses(const Node& node) {
    if (!is_elementwise(node.primitive)) return note_uses_by_root(node);
    const Value* result = node.result();
    const Materialization& choice = choices_[result->id];
    const bool is_root = choice.stored || choice.need != LayoutNeed::None;
    const bool shared = !is_root && uses_[result->id].context == kShared;
    const int context = is_root || shared ? new_context() : uses_[result->id].context;
    if (node.primitive == Primitive::Piecewise) {
      for (const Access& piece : pieces_of(node)) note_access(piece, result, context, false);
    } else if (node.primitive == Primitive::Reindex) {
      const Access access = access_of(node);
      // A view is never worth storing for its own sake: its source is.
      note_access(access, result, context, shared && as_view(result));
      if (choice.need != LayoutNeed::None && elements(result) > elements(access.source))
        choices_[access.source->id].stored = true;
    } else {
      for (const Value* operand : node.operands()) use(operand, shared && widens(node) ? kShared : context);
    }
  }

  void note_uses_by_root(const Node& node) {
    const std::vector<Value*> operands = node.operands();
    const int context = new_context();
    for (size_t k = 0; k < operands.size(); ++k) {
      const bool is_base = node.primitive == Primitive::Scatter && k == 0;
      use(operands[k], is_base ? new_context() : context);
      Materialization& choice = choices_[operands[k]->id];
      if (is_contraction(node)) choice.need = std::max(choice.need, need_of_operand(node, k, capabilities_));
      // A chain of updates starts in the layout in which it has to end.
      if (is_base && !choice.strides && made_by(operands[k], Primitive::Scatter))
        choice.strides = choices_[node.result()->id].strides;
    }
  }

  Cost cost_of(const Node& node) const {
    Cost cost;
    if (node.primitive == Primitive::Map) cost.operations = info(scalar_op_of(node)).cost;
    if (node.primitive == Primitive::Check || node.primitive == Primitive::Iota) cost.operations = 1;
    if (node.primitive == Primitive::Piecewise) cost.operations = 2.0 * static_cast<double>(node.args.size());
    for (const Value* operand : node.operands()) {
      const Cost& part = costs_[operand->id];
      const Uses& uses = uses_[operand->id];
      // Within one context a value is computed once, however often it is used.
      const double share = uses.context == kShared ? 1 : 1.0 / uses.count;
      cost.operations += part.operations * share;
      cost.loads += part.loads * share * std::min(1.0, elements(operand) / elements(node.result()));
      cost.follows_contraction |= part.follows_contraction && elements(operand) == elements(node.result());
    }
    return cost;
  }

  void decide(const Node& node) {
    if (!is_elementwise(node.primitive)) {
      for (const Value* result : node.results)
        costs_[result->id] = {.loads = 1, .follows_contraction = is_contraction(node)};
      return;
    }
    // Bounds the depth of inlining and the size of a loop body.
    constexpr double kMaxOperations = 400;
    const Value* result = node.result();
    Materialization& choice = choices_[result->id];
    const Cost cost = cost_of(node);
    const bool worth_storing =
        (uses_[result->id].context == kShared && !cost.is_cheap()) || cost.operations > kMaxOperations;
    choice.stored |= worth_storing && !as_view(result) && !widens(node);
    costs_[result->id] = choice.stored || choice.need != LayoutNeed::None ? Cost{.loads = 1} : cost;
  }

  const Graph& graph_;
  const Capabilities& capabilities_;
  std::vector<Materialization> choices_;
  std::vector<Uses> uses_;
  std::vector<Cost> costs_;
  int next_context_ = 0;
};

}  // namespace

LayoutNeed need_of_operand(const Node& contraction, size_t position, const Capabilities& capabilities) {
  if (capabilities.target_for(contraction.device()) == Target::Cuda) {
    if (!is_half(contraction.operand(position)->type.dtype)) return LayoutNeed::Contiguous;
    return contraction.primitive == Primitive::Matmul ? LayoutNeed::AlignedInMatrix : LayoutNeed::AlignedLast;
  }
  switch (contraction.primitive) {
    case Primitive::Convolution: return position == 0 ? LayoutNeed::UnitStrideLast : LayoutNeed::Contiguous;
    case Primitive::Attention: return LayoutNeed::UnitStrideLast;
    default: return LayoutNeed::UnitStrideInMatrix;
  }
}

bool meets(const Layout& layout, LayoutNeed need) {
  const auto is_unit = [&](int from_end) {
    const int dim = layout.rank() - from_end;
    return layout.strides[dim] == 1 || layout.sizes[dim] == 1;
  };
  const auto has_aligned_lines = [&](int from_end) {
    const auto is_aligned = [](const Expr& expr) {
      return expr.is_constant() && expr.constant() % kLineAlignment == 0;
    };
    return is_unit(from_end) && is_aligned(layout.offset) &&
           std::ranges::all_of(all_dims(layout.rank()), [&](int dim) {
             return dim == layout.rank() - from_end || layout.sizes[dim] == 1 ||
                    (is_aligned(layout.strides[dim]) && layout.strides[dim] != 0);
           });
  };
  switch (need) {
    case LayoutNeed::AlignedInMatrix: return has_aligned_lines(1) || has_aligned_lines(2);
    case LayoutNeed::AlignedLast: return has_aligned_lines(1);
    case LayoutNeed::UnitStrideInMatrix: return is_unit(1) || is_unit(2);
    case LayoutNeed::UnitStrideLast: return is_unit(1);
    case LayoutNeed::Contiguous:
      return same_strides(layout.sizes, layout.strides, contiguous_strides(layout.sizes));
    default: return true;
  }
}

Sizes strides_meeting(const Sizes& sizes, const Dims& order, LayoutNeed need) {
  const auto in_order = [&](const Dims& dims) {
    Sizes padded = sizes;
    if (need >= LayoutNeed::AlignedInMatrix)
      padded[dims.back()] = ceildiv(sizes[dims.back()], kLineAlignment) * kLineAlignment;
    return dense_strides(padded, dims);
  };
  for (const Sizes& strides : {dense_strides(sizes, order), in_order(order)}) {
    if (meets({sizes, strides, 0}, need)) return strides;
  }
  return in_order(all_dims(static_cast<int>(sizes.size())));
}

std::vector<Materialization> choose_materialization(const Graph& graph, const Capabilities& capabilities) {
  return Chooser(graph, capabilities).choose();
}

}  // namespace firesteel

// Formulas that models write out by hand, and that have a cheaper form.
#include <cmath>
#include <numbers>

#include <algorithm>
#include "ir/ops/op_table.h"
#include "passes/editor.h"
#include "passes/passes.h"
#include "passes/rewriter.h"

namespace firesteel {
namespace {

const Node* made_by(const Value* value, std::string_view op) {
  return value != nullptr && value->producer != nullptr && value->producer->op == op &&
                 value->producer->fallback_reason.empty()
             ? value->producer
             : nullptr;
}

std::optional<double> number_in(const Attribute& arg) {
  if (arg.is<double>()) return arg.as<double>();
  return arg.is<Expr>() && arg.as<Expr>().is_constant() ? std::optional<double>(arg.as<Expr>().constant())
                                                        : std::nullopt;
}

bool is_last_dim(const Attribute& dim, const Value* value) {
  return dim == Attribute(-1) || dim == Attribute(value->type.rank() - 1);
}

/// Reads a graph backwards through values that have one use, and so can go.
class Reader {
 public:
  /// This one reads through any value.
  Reader() = default;
  explicit Reader(const Graph& graph) : uses_(count_uses(graph)) {}

  const Node* inner(const Value* value, std::string_view op) const {
    const bool can_go =
        value != nullptr && (uses_.empty() || (value->id < std::ssize(uses_) && uses_[value->id] == 1));
    return can_go ? made_by(value, op) : nullptr;
  }

  /// `x` and `y`, where the value is `op(x, y)`.
  std::pair<Value*, Value*> operands(const Value* value, std::string_view op) const {
    const Node* node = inner(value, op);
    if (node == nullptr || node->operands().size() != 2 ||
        (node->args.size() > 2 && node->args[2] != Attribute(1)))
      return {};
    return {node->operand(0), node->operand(1)};
  }

  /// `x`, where the value is `op(x, number)`.
  Value* operand_with(const Value* value, std::string_view op, double number) const {
    const Node* node = inner(value, op);
    const bool fits = node != nullptr && std::abs(number_in(node->args[1]).value_or(0) / number - 1) < 1e-7 &&
                      (node->args.size() == 2 || node->args[2] == Attribute(1));
    return fits && node->args[0].is<Value*>() ? node->operand(0) : nullptr;
  }

  /// Steps over what keeps the elements and their order.
  Value* before_reshapes(Value* value) const {
    for (const char* op : {"aten::view", "aten::_unsafe_view", "aten::expand", "aten::clone", "aten::alias",
                           "aten::detach", "aten::_to_copy"}) {
      const Node* node = inner(value, op);
      const TensorType* source = node ? &node->operand(0)->type : nullptr;
      if (source && source->numel() == value->type.numel() && is_float(source->dtype) &&
          source->device == value->type.device)
        return before_reshapes(node->operand(0));
    }
    return value;
  }

 private:
  std::vector<int> uses_;
};

/// Counts the nodes of the outermost graph for which `visit` gives a replacement.
int64_t replace_each(Graph& graph, PassContext& context, std::string_view op,
                     FunctionRef<Value*(const Node&, Builder&)> visit) {
  if (std::ranges::none_of(graph.nodes, [&](const auto& node) { return node->op == op; })) return 0;
  int64_t count = 0;
  rewrite(graph, context, [&](Node& node, Builder& builder) -> std::vector<Value*> {
    Value* value = &builder.graph() == &graph && node.op == op && node.fallback_reason.empty()
                       ? visit(node, builder)
                       : nullptr;
    if (value == nullptr) return {};
    ++count;
    return {standing_for(builder, value, *node.result())};
  });
  if (count > 0) remove_dead_code(graph, context);
  return count;
}

/// Whether `part` is `whole[..., start:start + width]`, by any spelling.
bool is_columns(const Value* part, const Value* whole, const Expr& start, const Expr& width) {
  const Value* source = part;
  while (made_by(source, "aten::slice.Tensor") || made_by(source, "aten::alias"))
    source = source->producer->operand(0);
  Layout expected = whole->type;
  expected.sizes.back() = width;
  expected.offset += start * expected.strides.back();
  return source == whole && expected == part->type;
}

constexpr std::string_view kAdd = "aten::add.Tensor";
constexpr std::string_view kMul = "aten::mul.Tensor";
constexpr std::string_view kPow = "aten::pow.Tensor_Scalar";
constexpr double kGeluScale = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kGeluCube = 0.044715;

/// `x`, where the value is tanh(sqrt(2 / pi) * (x + 0.044715 * x^3)).
Value* gelu_input(const Reader& read, const Value* bend) {
  const Node* node = read.inner(bend, "aten::tanh");
  const auto [x, cubed] =
      read.operands(node ? read.operand_with(node->operand(0), kMul, kGeluScale) : nullptr, kAdd);
  return x != nullptr && is_float(x->type.dtype) &&
                 read.operand_with(read.operand_with(cubed, kMul, kGeluCube), kPow, 3) == x
             ? x
             : nullptr;
}

/// 0.5 * x * (1 + tanh(...)).
Value* as_gelu(const Reader& read, const Node& node, Builder& builder) {
  if (node.operands().size() != 2) return nullptr;
  Value* x = gelu_input(read, read.operand_with(node.operand(1), kAdd, 1));
  return x != nullptr && read.operand_with(node.operand(0), kMul, 0.5) == x
             ? append_op(builder, "aten::gelu", {x, std::string("tanh")})
             : nullptr;
}

/// What autograd makes of that: the sum of what reaches `x` through the tanh, the cube and the half.
Value* as_gelu_gradient(const Node& node, Builder& builder) {
  const Reader read;
  const auto [inside, outside] = read.operands(node.result(), kAdd);
  const auto [linear, cubic] = read.operands(inside, kAdd);
  const auto [gradient, gate] = read.operands(read.operand_with(outside, kMul, 0.5), kMul);
  Value* bend = read.operand_with(gate, kAdd, 1);
  Value* x = gelu_input(read, bend);
  const auto [of_bend, saved] =
      read.operands(read.operand_with(linear, kMul, kGeluScale), "aten::tanh_backward");
  const auto [same_gradient, half] = read.operands(of_bend, kMul);
  const auto [of_cube, slope] = read.operands(cubic, kMul);
  const bool fits = x != nullptr && saved == bend && same_gradient == gradient &&
                    gradient->type.dtype == x->type.dtype && gradient->type.sizes == x->type.sizes &&
                    read.operand_with(half, kMul, 0.5) == x &&
                    read.operand_with(of_cube, kMul, kGeluCube) == linear &&
                    read.operand_with(read.operand_with(slope, "aten::mul.Scalar", 3), kPow, 2) == x;
  return fits ? append_op(builder, "aten::gelu_backward", {gradient, x, std::string("tanh")}) : nullptr;
}

/// The scores of an attention, as they were before the softmax.
struct Scores {
  const Node* product = nullptr;
  double scale = 1;
  Value* mask = nullptr;  // a bias, or where the scores are set to minus infinity
};

Scores read_scores(const Reader& read, Value* value) {
  Scores scores;
  const Sizes& sizes = value->type.sizes;
  const auto step = [&](const Node* node) { value = read.before_reshapes(node->operand(0)); };
  value = read.before_reshapes(value);
  const Node* added = read.inner(value, "aten::add.Tensor");
  const Node* filled = read.inner(value, "aten::masked_fill.Scalar");
  if (added && added->args[1].is<Value*>() && added->args[2] == Attribute(1) &&
      added->operand(0)->type.sizes == sizes) {
    scores.mask = added->operand(1);
    step(added);
  } else if (filled && number_in(filled->args[2]) == -std::numeric_limits<double>::infinity() &&
             filled->operand(0)->type.sizes == sizes) {
    scores.mask = filled->operand(1);
    step(filled);
  }
  for (const bool divides : {false, true}) {
    const Node* scaled = read.inner(value, divides ? "aten::div.Tensor" : "aten::mul.Tensor");
    const std::optional<double> number = scaled ? number_in(scaled->args[1]) : std::nullopt;
    if (!number || !(*number > 0 && std::isfinite(*number))) continue;
    scores.scale *= divides ? 1 / *number : *number;
    step(scaled);
  }
  scores.product = read.inner(value, "aten::bmm");
  return scores;
}

Value* as_attention(const Reader& read, const Node& mix, Builder& builder, const PassContext& context) {
  const Node* softmax = read.inner(read.before_reshapes(mix.operand(0)), "aten::_softmax");
  if (softmax == nullptr || !is_last_dim(softmax->args[1], softmax->result())) return nullptr;
  const Sizes& sizes = softmax->result()->type.sizes;
  const Scores scores = read_scores(read, softmax->operand(0));
  const TensorType& weights = mix.operand(0)->type;
  const TensorType& values = mix.operand(1)->type;
  if (scores.product == nullptr || sizes.size() < 3 || sizes.size() > 4 ||
      scores.product->result()->type.sizes != weights.sizes ||
      !std::ranges::equal(std::span(sizes).last(2), std::span(weights.sizes).last(2)) ||
      weights.numel().is_late() || weights.numel() == 0 ||
      scores.product->operand(0)->type.sizes[2] != values.sizes[2] ||
      scores.product->result()->type.dtype != values.dtype || values.dtype == DType::F64)
    return nullptr;
  // CUDA's kernels scale a bias, which turns the lowest finite number into minus infinity.
  const bool is_bias = scores.mask != nullptr && scores.mask->type.dtype != DType::Bool;
  if (is_bias &&
      (!builder.on_cpu() || scores.mask->type.dtype != values.dtype || scores.mask->type.is_number))
    return nullptr;

  const auto op = [&](const char* name, Attributes args) {
    return append_op(builder, concat("aten::", name), std::move(args));
  };
  const auto with_heads = [&](Value* x) {
    Value* dense = op("clone", {x, static_cast<int>(MemoryFormat::Contiguous)});
    return op("view", {dense, Sizes{sizes.size() == 4 ? sizes[0] : 1, sizes[sizes.size() - 3],
                                    x->type.sizes[1], x->type.sizes[2]}});
  };
  Value* mask = scores.mask;
  if (mask != nullptr) {
    Sizes padded = mask->type.sizes;
    padded.insert(padded.begin(), 4 - padded.size(), 1);
    mask = op("view", {op("clone", {is_bias ? mask : op("logical_not", {mask}),
                                    static_cast<int>(MemoryFormat::Contiguous)}),
                       padded});
  }
  const Node attention{.op = "aten::scaled_dot_product_attention",
                       .args = {with_heads(scores.product->operand(0)),
                                with_heads(op("transpose.int", {scores.product->operand(1), 1, 2})),
                                with_heads(mix.operand(1)), mask ? Attribute(mask) : Attribute(), 0.0, false,
                                scores.scale, false}};
  Value* result = inline_graph(builder, *context.expand(attention), attention.operands())[0];
  if (mask != nullptr) {
    // A row that is masked throughout is NaN in a softmax, and zero in fused attention.
    Value* is_masked = is_bias ? op("isneginf", {mask}) : op("logical_not", {mask});
    result = op("masked_fill.Scalar",
                {result, op("all.dim", {is_masked, -1, true}), std::numeric_limits<double>::quiet_NaN()});
  }
  return op("view",
            {op("clone", {result, static_cast<int>(MemoryFormat::Contiguous)}), mix.result()->type.sizes});
}

}  // namespace

int64_t timestep_flip(Graph& graph, PassContext& context) {
  return replace_each(graph, context, "aten::cat", [](const Node& node, Builder& builder) -> Value* {
    const std::vector<Value*> halves = node.args[0].values();
    if (halves.size() != 2 || !is_last_dim(node.args[1], node.result())) return nullptr;
    const Value* whole = halves[0];
    while (whole->producer != nullptr && is_view(*whole->producer)) whole = whole->producer->operand(0);
    const Node* joined = made_by(whole, "aten::cat");
    const std::vector<Value*> waves = joined ? joined->args[0].values() : std::vector<Value*>();
    if (waves.size() != 2 || !is_last_dim(joined->args[1], whole) || !made_by(waves[0], "aten::sin") ||
        !made_by(waves[1], "aten::cos") || waves[0]->producer->args != waves[1]->producer->args)
      return nullptr;
    const Expr& width = waves[0]->type.sizes.back();
    if (!is_columns(halves[0], whole, width, width) || !is_columns(halves[1], whole, 0, width))
      return nullptr;
    return append_op(builder, "aten::cat", {Attributes{waves[1], waves[0]}, -1});
  });
}

int64_t fuse_gelu(Graph& graph, PassContext& context) {
  const int64_t gradients = replace_each(graph, context, kAdd, [](const Node& node, Builder& builder) {
    return as_gelu_gradient(node, builder);
  });
  const Reader read(graph);
  return gradients + replace_each(graph, context, kMul, [&](const Node& node, Builder& builder) {
           return as_gelu(read, node, builder);
         });
}

int64_t fuse_attention(Graph& graph, PassContext& context) {
  if (!context.expand) return 0;
  const Reader read(graph);
  return replace_each(graph, context, "aten::bmm", [&](const Node& node, Builder& builder) {
    return as_attention(read, node, builder, context);
  });
}

}  // namespace firesteel

#include <cmath>
#include <limits>

#include "ir/ops/matmul.h"
#include "ir/ops/normalization.h"
#include "ir/ops/op_table.h"
#include "ir/ops/statistics.h"
#include "ir/ops/tiles.h"

namespace firesteel {
namespace {

constexpr int64_t kFewQueries = 4;

/// The query heads that share a key head are the rows of one product.
Tensor per_key_head(const Attention& attention, Tensor x) {
  const Expr heads = attention.key.size(1);
  return reshape(x, {x.size(0) * heads, floordiv(x.size(1), heads) * x.size(2), x.size(3)});
}

Tensor scores_of(Call& call, const Attention& attention) {
  const Tensor products = batched_product(call, per_key_head(attention, widen(attention.query)),
                                          transpose(per_key_head(attention, attention.key), 1, 2));
  Tensor scores = reshape(products, attention.score_sizes()) * attention.scale;
  if (attention.bias) scores = scores + cast(*attention.bias, scores.dtype());
  if (attention.causal) {
    const Sizes index = indices_over(scores.sizes());
    scores = where(call.iota(index[2] - index[3], scores.sizes()) >= 0, scores,
                   -std::numeric_limits<double>::infinity());
  }
  return scores;
}

/// As two matrix products, which suits few queries. Also gives the log of each row's total.
std::pair<Tensor, Tensor> in_steps(Call& call, const Attention& attention) {
  const Tensor scores = scores_of(call, attention);
  const Exponentials parts(scores, {3}, true);
  const Tensor mixed =
      batched_product(call, per_key_head(attention, parts.weights), per_key_head(attention, attention.value));
  return {reshape(mixed, attention.result_sizes()) / parts.total,
          reshape(parts.shift + log(parts.total), {scores.size(0), scores.size(1), scores.size(2)})};
}

/// Where an op's schema has its arguments. The key and the value follow the query.
struct Positions {
  int query = 0;
  std::optional<int> bias;
  int dropout;
  int causal;
  int scale;
  int result = 0;  // of a backward, which has the log totals next
};

Attention read_attention(Call& call, Positions at) {
  Attention attention{.query = call.tensor(at.query),
                      .key = call.tensor(at.query + 1),
                      .value = call.tensor(at.query + 2),
                      .causal = call.flag(at.causal)};
  if (at.bias && call.has(*at.bias)) attention.bias = expand(call.floats(*at.bias), attention.score_sizes());
  attention.scale = call.has(at.scale) ? call.real(at.scale)
                                       : 1 / std::sqrt(call.assume().specialize(attention.query.size(3)));
  return attention;
}

/// The operand with one entry where eager repeats it along one of the first `count` dimensions.
Tensor unexpanded(Call& call, int position, int count) {
  const TensorType& type = call.type(position);
  Sizes sizes = type.sizes;
  for (int dim = 0; dim < type.rank() - (4 - count); ++dim) {
    if (type.strides[dim] == 0) sizes[dim] = 1;
  }
  const Tensor once = reindex(call.tensor(position), sizes, indices_over(sizes));
  sizes.insert(sizes.begin(), 4 - type.rank(), 1);
  return reshape(once, sizes);
}

/// With a bias that is not repeated in memory. It is nothing unless the sizes are fixed, and fit.
std::optional<Attention> read_for_tiles(Call& call, Positions at) {
  const TensorType& query = call.type(at.query);
  const TensorType& key = call.type(at.query + 1);
  if (query.rank() != 4 || !query.numel().is_constant() || !key.numel().is_constant() || query.numel() == 0 ||
      key.numel() == 0 || key.sizes != call.type(at.query + 2).sizes || key.sizes[0] != query.sizes[0] ||
      key.sizes[3] != query.sizes[3] || !divide_exactly(query.sizes[1], key.sizes[1]) ||
      call.real(at.dropout) != 0)
    return std::nullopt;
  Attention attention = read_attention(call, at);
  if (attention.bias) {
    const Tensor bias = unexpanded(call, *at.bias, 3);
    attention.bias = expand(bias, {bias.size(0), bias.size(1), bias.size(2), key.sizes[2]});
  }
  return attention;
}

std::optional<Tensors> gradients_in_tiles(Call& call, Positions at) {
  const std::optional<Attention> attention = read_for_tiles(call, at);
  if (!attention || attention->key.size(1) != attention->query.size(1) ||
      (call.node().results.size() > 3 && call.needs_result(3)))
    return std::nullopt;
  // The kernels give them an extra dimension, or padding.
  const Tensor log_totals = call.tensor(at.result + 1);
  Sizes sizes = attention->result_sizes();
  sizes.back() = 1;
  Sizes index = indices_over(sizes);
  index.resize(log_totals.rank());
  return tiles::attention_gradients(call, *attention, call.tensor(0), call.tensor(at.result),
                                    reindex(log_totals, sizes, index));
}

/// The op's first two results, as far as they are needed.
std::optional<Tensors> in_tiles(Call& call, Positions at) {
  std::optional<Attention> attention = read_for_tiles(call, at);
  if (!attention) return std::nullopt;
  attention->key = unexpanded(call, 1, 2);
  attention->value = unexpanded(call, 2, 2);
  const TensorType& query = call.type(0);
  const std::vector<Value*>& results = call.node().results;
  const bool trains = results.size() > 1 && call.needs_result(1);
  if (trains && results[1]->type.numel() * query.sizes[3] != query.numel()) return std::nullopt;
  std::optional<Tensors> own = tiles::attention(call, *attention, trains);
  if (!own) return std::nullopt;
  // A backward takes the result as eager lays it out.
  const bool is_as_eager = trains && results[0]->type.strides[3] == 1;
  (*own)[0] =
      tiles::stored((*own)[0], query.dtype, is_as_eager ? memory_order(results[0]->type) : Dims{0, 2, 1, 3});
  if (trains) (*own)[1] = reshape((*own)[1], results[1]->type.sizes);
  return own;
}

/// Without dropout, nothing reads the contents of the results that follow the first two.
Tensors with_empty_rest(Call& call, Tensors results) {
  for (const Value* unused : std::span(call.node().results).subspan(results.size()))
    results.push_back(call.emit(Primitive::Empty, {}, unused->type));
  return results;
}

/// PyTorch's CUDA kernels work on tiles of 64 queries or more, so one query is faster in our loops.
Results attention_on_cuda(Call& call, Positions at) {
  const TensorType& query = call.type(0);
  const bool returns_weights = at.causal + 2 == at.scale && call.flag(at.causal + 1);
  if (query.rank() != 4 || call.real(at.dropout) != 0 || returns_weights) return call.by_library();
  bool decodes = query.sizes[2] == 1 && !call.flag(at.causal);
  for (size_t k = 1; k < call.node().results.size(); ++k) decodes = decodes && !call.needs_result(k);
  if (decodes && call.assume().same(query.sizes[0], call.type(1).sizes[0]))
    return with_empty_rest(call, {cast(in_steps(call, read_attention(call, at)).first, query.dtype)});
  const std::optional<Tensors> own = in_tiles(call, at);
  return own ? with_empty_rest(call, *own) : call.by_library();
}

/// PyTorch keeps cuDNN's plans under a key that lacks the strides of the gradient, and so misreads one in
/// another layout than an earlier call's. Ours all have one layout, and a key of their own: the probability
/// of dropout has other bits, and is the same as a float.
void keep_own_cudnn_plan(Call& call, Positions at, Attributes& args) {
  const Tensor gradient = call.tensor(0);
  const double dropout = call.real(at.dropout);
  args[0] = restride(gradient, dense_strides(gradient.sizes(), {0, 2, 1, 3})).value;
  args[at.dropout] = dropout == 0 ? -0.0 : std::nextafter(dropout, 0.0);
}

Results gradient_on_cuda(Call& call, Positions at) {
  if (const std::optional<Tensors> own = gradients_in_tiles(call, at)) return with_empty_rest(call, *own);
  Node stateless{.args = call.args_in_eager_layout()};
  if (call.node().op.find("cudnn") != std::string::npos && call.type(0).rank() == 4)
    keep_own_cudnn_plan(call, at, stateless.args);
  if (call.node().ordered) return call.by_library_with(std::move(stateless.args));
  // Without dropout the random state is not read, so it need not be saved, nor keep the call out of a CUDA
  // graph.
  stateless.replace_operands([&](Value* operand) {
    const TensorType& type = operand->type;
    return type.device == kOpaqueDevice ? call.emit(Primitive::Empty, {}, type.dtype, type.sizes).value
                                        : operand;
  });
  return call.call_library(call.node().op, std::move(stateless.args), types_of(call.node().results));
}

Sizes flash_strides(Call& call, const Sizes& sizes) {
  return sizes.size() == 4 ? strides::preserved(call, sizes) : dense_strides(sizes, {0, 2, 1});
}

/// In steps, all scores lie in memory at once. PyTorch's kernels hold only a block of them.
bool has_few_scores(const Attention& attention) {
  return product(attention.score_sizes()).hint() <= int64_t{1} << 24;
}

Results flash_gradient_on_cpu(Call& call) {
  const DType dtype = call.type(0).dtype;
  const Positions at{.query = 1, .bias = 8, .dropout = 6, .causal = 7, .scale = 9, .result = 4};
  if (const std::optional<Tensors> own = gradients_in_tiles(call, at)) return *own;
  const Attention attention = read_attention(call, at);
  if (!has_own_matrix_kernels(call, dtype) || !has_few_scores(attention) || call.real(6) != 0)
    return call.by_library();
  const auto flat = [&](Tensor x) { return per_key_head(attention, x); };
  const auto like = [&](Tensor x, Tensor operand) { return cast(reshape(x, operand.sizes()), dtype); };
  const Tensor gradient = call.floats(0);
  const Tensor offset = sum(gradient * call.floats(4), {3});
  const Tensor weights = exp(scores_of(call, attention) - reshape(call.floats(5), offset.sizes()));
  const Tensor of_weights =
      reshape(batched_product(call, flat(gradient), transpose(flat(attention.value), 1, 2)), weights.sizes());
  const Tensor of_scores = flat(weights * (of_weights - offset) * attention.scale);
  return {
      like(batched_product(call, of_scores, flat(attention.key)), attention.query),
      like(batched_product(call, transpose(of_scores, 1, 2), flat(widen(attention.query))), attention.key),
      like(batched_product(call, transpose(flat(weights), 1, 2), flat(gradient)), attention.value)};
}

Results flash_attention_on_cpu(Call& call) {
  const DType dtype = call.type(0).dtype;
  require(is_float(dtype) && call.real(3) == 0, "it is lowered for floats, without dropout");
  for (const int position : {0, 1, 2}) {
    require(call.type(position).rank() == 4 && call.type(position).dtype == dtype, "the operands do not fit");
    if (call.assume().same(call.type(position).numel(), 0)) unsupported("an operand is empty");
  }
  const Positions at{.bias = 5, .dropout = 3, .causal = 4, .scale = 6};
  const Attention attention = read_attention(call, at);
  require(call.assume().same(attention.key.sizes(), attention.value.sizes()) &&
              call.assume().same(attention.query.size(0), attention.key.size(0)) &&
              call.assume().same(mod(attention.query.size(1), attention.key.size(1)), 0),
          "the sizes do not fit");
  const bool few = attention.query.size(2).hint() <= kFewQueries;
  if (const std::optional<Tensors> own = !few && call.generates_cuda() ? in_tiles(call, at) : std::nullopt)
    return with_empty_rest(call, *own);
  const bool trains = call.node().results.size() > 1 && call.needs_result(1);
  if (dtype == DType::F64 ||
      (!few && (!has_own_matrix_kernels(call, dtype) || (trains && !has_few_scores(attention))))) {
    const Sizes sizes = attention.result_sizes();
    const Sizes rows(sizes.begin(), sizes.end() - 1);
    return call.call_library(call.node().op, call.args_in_eager_layout(),
                             {call.type_for(dtype, sizes, flash_strides(call, sizes)),
                              call.type_for(compute_type(dtype), rows, flash_strides(call, rows))});
  }
  auto [result, log_total] = in_steps(call, attention);
  if (!few && !trains) {
    result =
        call.emit(Primitive::Attention,
                  {widen(attention.query).value, widen(attention.key).value, widen(attention.value).value,
                   attention.bias_argument(), attention.scale, attention.causal},
                  DType::F32, attention.result_sizes());
  }
  return {cast(result, dtype), log_total};
}

}  // namespace

void define_attention(OpTable& table) {
  table.define({"_scaled_dot_product_flash_attention_for_cpu"}, flash_attention_on_cpu, flash_strides);
  table.define_library({"_scaled_dot_product_flash_attention_for_cpu_backward"}, flash_gradient_on_cpu);
  const auto on_cuda = [&](std::string_view kernel, Positions at, Positions back) {
    table.define_library({concat("_scaled_dot_product_", kernel, "_attention")},
                         [at](Call& call) { return attention_on_cuda(call, at); });
    table.define_library({concat("_scaled_dot_product_", kernel, "_attention_backward")},
                         [back](Call& call) { return gradient_on_cuda(call, back); });
  };
  on_cuda("flash", {.dropout = 3, .causal = 4, .scale = 6},
          {.query = 1, .dropout = 10, .causal = 11, .scale = 14, .result = 4});
  on_cuda("efficient", {.bias = 3, .dropout = 5, .causal = 6, .scale = 7},
          {.query = 1, .bias = 4, .dropout = 9, .causal = 11, .scale = 12, .result = 5});
  on_cuda("cudnn", {.bias = 3, .dropout = 5, .causal = 6, .scale = 8},
          {.query = 1, .bias = 8, .dropout = 13, .causal = 14, .scale = 15, .result = 4});
}

}  // namespace firesteel

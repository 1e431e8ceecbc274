#include "ir/ops/tiles.h"

#include <algorithm>

#include "ir/ops/op_table.h"
#include "ir/ops/statistics.h"
#include "ir/tiling.h"
#include "support/numbers.h"

namespace firesteel::tiles {
namespace {

/// Of the GPU on which the times below were measured. A smaller one slows both ways alike.
constexpr int kProcessors = 132;

/// The operands need one half-precision dtype, and fixed sizes that the copy engine can count.
bool can_tile(const Call& call, const Tensors& operands) {
  const auto suits = [&](Tensor x) {
    return is_half(x.dtype()) && x.dtype() == operands[0].dtype() &&
           std::ranges::all_of(x.sizes(), &Expr::is_constant) && x.numel().range().within(1, INT32_MAX);
  };
  const auto runs_tiles = call.capabilities().runs_tiles;
  return call.generates_cuda() && runs_tiles != nullptr && std::ranges::all_of(operands, suits) &&
         runs_tiles(call.device());
}

bool is_aligned(const Expr& size) { return size.constant() % kLineAlignment == 0; }

/// Whether a kernel would pass over the value only to apply pointwise ops. A residual sum mostly rides on the
/// norm that reads it.
bool feeds_pointwise(const Call& call, const Value* value) {
  return std::ranges::any_of(call.readers_of(value), [&](const Node* reader) {
    if (reader->results.empty() || reader->result()->type.numel() != value->type.numel()) return false;
    if (is_view(*reader)) return feeds_pointwise(call, reader->result());
    return reader->op != "aten::add.Tensor" && reader->op != "aten::clone" &&
           is_cheap(*reader, call.default_float(), call.assume());
  });
}

/// Compares estimates, in microseconds. `depth` is the length of each sum.
bool beats_library(const Call& call, const ProductSizes& sizes, int64_t depth, double operand_bytes,
                   bool saves_a_pass) {
  const auto results = static_cast<double>(sizes.batch * sizes.rows * sizes.columns[0]);
  const double memory = (operand_bytes + 2 * results) / 3e6;
  const double work = results * static_cast<double>(depth) / 4e8;
  // Where the time goes into reading large weights once, there is too little to gain for a compilation.
  const double weights = 2 * static_cast<double>(sizes.columns[0] * depth) / 3e6;
  if (weights > std::max(work, 5.0)) return false;
  // cuDNN takes longer than cuBLAS to reach its full rate.
  const double library =
      4.6 + std::max(work + (sizes.channels == 0 ? 0 : std::min(work, 7 + work / 10)), memory);
  const double pass = saves_a_pass || feeds_pointwise(call, call.node().result()) ? 1.5 + results / 1.5e6 : 0;
  // Libraries split a long sum, and so use all of the memory's speed however few the tiles are.
  const auto tiles = static_cast<double>(sizes.batch * ceil_div(sizes.rows, kTileSide) *
                                         ceil_div(sizes.columns[0], kTileSide));
  const double idle = sizes.rows < kTileSide ? 4 : std::clamp(kProcessors / tiles, 1.0, 4.0);
  return std::max(choose_tiling(sizes, kProcessors).microseconds, memory * idle) <= library + pass;
}

double bytes_of(Tensor x) { return 2 * static_cast<double>(x.numel().constant()); }

/// `x[N, H, W, C]` with the taps of each window along W as its channels, and `weight` likewise. A few
/// channels alone would fill little of a step.
void fold_width(Tensor& x, Tensor& weight, Window& window) {
  const Expr taps = ceildiv(window.length, kLineAlignment) * kLineAlignment;
  const Expr channels = ceildiv(x.size(3), 4) * 4;  // so that pixels start at multiples of 64 bytes
  const Piece zero{x.builder->constant(0.0, x.dtype()), {}, {}};
  const auto fold = [&](Tensor y, const Expr& count, const Window& each) {
    const Sizes sizes{y.size(0), y.size(1), count, channels, taps};
    const Sizes at = indices_over(sizes);
    const Expr column = each.begin(at[2], y.size(2)) + at[4] * each.dilation;
    const Piece inside{y,
                       {at[0], at[1], column, at[3]},
                       {column, y.size(2) - 1 - column, each.length - 1 - at[4], y.size(3) - 1 - at[3]}};
    return reshape(restride(piecewise(sizes, {inside, zero}), contiguous_strides(sizes)),
                   {sizes[0], sizes[1], count, channels * taps});
  };
  x = fold(x, window.count, window);
  weight = fold(weight, 1, {.count = 1, .length = window.length});
  window = {.count = window.count, .length = 1};
}

/// The limits of the copy engine's walk over an image.
bool can_walk(const Window& window) {
  const Expr reach = (window.length - 1) * window.dilation;
  return std::ranges::all_of(Sizes{window.stride, window.padding, window.dilation}, &Expr::is_constant) &&
         window.stride.range().within(1, 8) && window.padding.range().within(0, 127) &&
         reach.range().within(0, 127);
}

bool suits_tiles(const Call& call, const Attention& attention, int64_t most_features) {
  Tensors operands{attention.query, attention.key, attention.value};
  if (attention.bias) operands.push_back(*attention.bias);
  const Sizes scores = attention.score_sizes();
  const Expr& width = attention.query.size(3);
  if (!can_tile(call, operands) || !is_aligned(width) || width.constant() > most_features ||
      attention.value.size(3) != width || (attention.causal && scores[2] != scores[3]))
    return false;
  // Libraries take larger blocks, which win once there are many, unless a bias slows them down.
  const int64_t blocks = (scores[0] * scores[1] * ceildiv(scores[2], kTileSide)).constant();
  const int64_t steps =
      ceil_div(blocks, kProcessors) * (ceildiv(scores[3], kTileSide) * ceildiv(width, kTileSide)).constant();
  return attention.bias || steps <= (attention.causal ? 512 : 48);
}

}  // namespace

std::optional<Tensor> product(Call& call, Tensor a, Tensor b, const TensorType& left,
                              const TensorType& right) {
  if (!can_tile(call, {a, b}) || left.rank() < 2 || right.rank() < 2) return std::nullopt;
  const auto repeats = [](const TensorType& type) { return std::ranges::count(type.strides, Expr(0)) != 0; };
  const bool has_left_along_sum = left.strides.back() == 1;
  const bool has_right_along_sum = right.strides.back() != 1;
  // Rows of an odd length are dealt to tiles by where they start within a vector.
  const bool can_skew = has_left_along_sum && has_right_along_sum && a.size(0) == 1 && is_aligned(a.size(1));
  if (repeats(left) || repeats(right) || !is_aligned(a.size(has_left_along_sum ? 2 : 1)) ||
      !is_aligned(b.size(has_right_along_sum ? 1 : 2)) || !(is_aligned(b.size(2)) || can_skew))
    return std::nullopt;
  const int64_t depth = a.size(2).constant();
  const int64_t skews = is_aligned(b.size(2)) ? 1 : kLineAlignment;
  const ProductSizes sizes{a.size(0).constant() * skews,
                           a.size(1).constant() / skews,
                           {b.size(2).constant()},
                           ceil_div(depth, kTileSide),
                           has_right_along_sum};
  if (!beats_library(call, sizes, depth, bytes_of(a) + bytes_of(b), skews > 1)) return std::nullopt;
  return call.emit(Primitive::Matmul, {a.value, b.value}, DType::F32, {a.size(0), a.size(1), b.size(2)});
}

std::optional<Tensor> convolution(Call& call, Tensor x, Tensor weight, std::vector<Window> windows) {
  if (!can_tile(call, {x, weight}) || windows.size() > 2 || !is_aligned(weight.size(0)) ||
      !std::ranges::all_of(windows, can_walk))
    return std::nullopt;
  Sizes result_sizes{x.size(0)};
  for (const Window& window : windows) result_sizes.push_back(window.count);
  const Expr rows = firesteel::product(result_sizes);
  result_sizes.push_back(weight.size(0));
  const auto channels_last = [&](Tensor y) {
    if (y.rank() == 3) y = reshape(y, {y.size(0), y.size(1), 1, y.size(2)});
    return permute(y, {0, 2, 3, 1});
  };
  x = channels_last(x);
  weight = channels_last(weight);
  if (windows.size() == 1) windows.insert(windows.begin(), {.count = 1, .length = 1});
  const bool has_odd_channels = !is_aligned(x.size(3));
  if (has_odd_channels &&
      round_up(x.size(3).constant(), 4) * round_up(windows[1].length.constant(), kLineAlignment) > kTileSide)
    return std::nullopt;
  if (has_odd_channels) fold_width(x, weight, windows[1]);

  const int64_t taps = (weight.size(1) * weight.size(2)).constant();
  const int64_t channels = x.size(3).constant();
  const bool is_product = taps == 1 && std::ranges::all_of(windows, [](const Window& each) {
                            return each.stride == 1 && each.padding == 0;
                          });
  const ProductSizes sizes{.rows = rows.constant(),
                           .columns = {weight.size(0).constant()},
                           .steps = taps * ceil_div(channels, kTileSide),
                           .channels = is_product ? 0 : channels};
  // cuDNN's kernels take whole steps too, and leave the bias to a pass of its own.
  if (sizes.rows > INT32_MAX ||
      (!has_odd_channels && !beats_library(call, sizes, taps * round_up(channels, kTileSide / 2),
                                           bytes_of(x) + bytes_of(weight), call.has(2))))
    return std::nullopt;
  if (is_product) {
    const Tensor right = transpose(reshape(weight, {1, weight.size(0), channels}), 1, 2);
    return reshape(call.emit(Primitive::Matmul, {reshape(x, {1, rows, channels}).value, right.value},
                             DType::F32, {1, rows, weight.size(0)}),
                   result_sizes);
  }
  const auto both = [&](Expr Window::* field) { return Sizes{windows[0].*field, windows[1].*field}; };
  return reshape(call.emit(Primitive::PixelConvolution,
                           {x.value, weight.value, both(&Window::stride), both(&Window::padding),
                            both(&Window::dilation)},
                           DType::F32, {x.size(0), windows[0].count, windows[1].count, weight.size(0)}),
                 result_sizes);
}

std::optional<Tensors> attention(Call& call, const Attention& attention, bool with_log_totals) {
  if (!suits_tiles(call, attention, 2 * kTileSide)) return std::nullopt;
  const Sizes scores = attention.score_sizes();
  std::vector<TensorType> types{call.type_for(DType::F32, attention.result_sizes())};
  if (with_log_totals) types.push_back(call.type_for(DType::F32, {scores[0], scores[1], scores[2]}));
  return call.emit_all(Primitive::Attention,
                       {attention.query.value, attention.key.value, attention.value.value,
                        attention.bias_argument(), attention.scale, attention.causal},
                       std::move(types));
}

std::optional<Tensors> attention_gradients(Call& call, const Attention& attention, Tensor gradient,
                                           Tensor result, Tensor log_totals) {
  if (!suits_tiles(call, attention, kTileSide) || gradient.dtype() != attention.query.dtype())
    return std::nullopt;
  const Tensor offsets = stored(sum(widen(gradient) * widen(result), {3}), DType::F32);
  const auto of_side = [&](bool of_keys, const Sizes& sizes) {
    return stored(call.emit(Primitive::AttentionGradient,
                            {attention.query.value, attention.key.value, attention.value.value,
                             gradient.value, log_totals.value, offsets.value, attention.bias_argument(),
                             attention.scale, attention.causal, of_keys},
                            DType::F32, sizes),
                  gradient.dtype(), Dims{0, 2, 1, 3});
  };
  const Sizes& sizes = attention.key.sizes();
  const Tensor of_queries = of_side(false, attention.query.sizes());
  const Tensor side_by_side = of_side(true, {sizes[0], sizes[1], sizes[2], 2 * kTileSide});
  const Tensor apart = stored(reshape(side_by_side, {sizes[0], sizes[1], sizes[2], 2, kTileSide}),
                              gradient.dtype(), Dims{3, 0, 2, 1, 4});
  const Sizes at = indices_over(sizes);
  const auto half = [&](int which) { return reindex(apart, sizes, {at[0], at[1], at[2], which, at[3]}); };
  return Tensors{of_queries, half(0), half(1)};
}

Tensor stored(Tensor result, DType dtype, std::optional<Dims> order) {
  return restride(cast(result, dtype),
                  dense_strides(result.sizes(), order.value_or(all_dims(result.rank()))));
}

}  // namespace firesteel::tiles

#include <algorithm>

#include "ir/ops/op_table.h"
#include "ir/ops/statistics.h"
#include "ir/ops/windows.h"

namespace firesteel {
namespace {

using Windows = std::vector<Window>;

/// Reads (kernel_size, stride, padding), then the dilation if there is one, then ceil_mode.
Windows sliding_windows(Call& call, int count, bool dilated) {
  const TensorType& x = call.type(0);
  require((x.rank() == count + 1 || x.rank() == count + 2) &&
              call.assume().below(0, x.sizes[x.rank() - count - 1]),
          "there are no channels");
  require(dilated || count == 2 || !call.on_cpu() || !is_half(x.dtype),
          "the CPU has it only in full precision");
  require(!dilated || count == 2 || x.rank() == 5 || !call.on_cpu() ||
              suggested_format(x, call.assume()) == MemoryFormat::Contiguous,
          "the CPU does not take one volume with its second dimension last");
  const Sizes lengths = call.per_dim(1, count);
  const Sizes strides = call.sizes(2).empty() ? lengths : call.per_dim(2, count);
  const Sizes paddings = call.per_dim(3, count);
  const Sizes dilations = dilated ? call.per_dim(4, count) : Sizes(count, 1);
  Windows windows;
  for (const int dim : last_dims(call.type(0).rank(), count)) {
    const size_t k = windows.size();
    require(!call.assume().below(lengths[k], paddings[k] * 2), "the padding is wider than half the window");
    windows.push_back(Window::sliding(call.type(0).sizes[dim], lengths[k], strides[k], paddings[k],
                                      dilations[k], call.flag(dilated ? 5 : 4), call.assume()));
  }
  return windows;
}

Windows adaptive_windows(Call& call, int count) {
  const Sizes counts = call.per_dim(1, count);
  Windows windows;
  for (const int dim : last_dims(call.type(0).rank(), count)) {
    require(call.assume().below(0, call.type(0).sizes[dim] * counts[windows.size()]), "a size is zero");
    windows.push_back(Window::covering(call.type(0).sizes[dim], counts[windows.size()]));
  }
  return windows;
}

Tensor fold_windows(Combiner combiner, Tensor x, const Windows& windows) {
  const Tensor extracted = extract_windows(x, windows, identity_of(combiner, x.dtype()));
  return reduce(combiner, extracted, last_dims(extracted.rank(), static_cast<int>(windows.size())), false);
}

Results max_pool(Call& call, const Windows& windows) {
  const Tensor x = widen(call.tensor(0));
  require(x.dtype() != DType::Bool, "it is not defined for bool");
  const Tensor highest = fold_windows(Combiner::Max, x, windows);
  // Turns the position within the window into one within the plane.
  Tensor within = fold_windows(Combiner::ArgMax, x, windows);
  // Vectors of 64-bit integers have no fast division.
  if (std::ranges::all_of(windows, [](const Window& each) { return each.length.range().within(0, 1 << 10); }))
    within = cast(within, DType::I32);
  Tensor position = call.iota(0);
  Expr plane_stride = 1;
  for (int dim = x.rank() - 1; const Window& window : Windows(windows.rbegin(), windows.rend())) {
    const Expr begin = window.begin(Expr::index(dim, window.count), x.size(dim));
    const Tensor length = call.iota(window.length, {}, within.dtype());
    // Padding wins a tie with -inf, where eager names the first real element.
    const Tensor first_real = call.iota(ceildiv(max(-begin, 0), window.dilation), highest.sizes());
    const Tensor step = maximum(cast(map(ScalarOp::Rem, {within, length}), DType::I64), first_real);
    position = position + (call.iota(begin, highest.sizes()) + step * call.iota(window.dilation)) *
                              call.iota(plane_stride);
    within = within / length;
    plane_stride *= x.size(dim--);
  }
  return {cast(highest, call.type(0).dtype), position};
}

Tensor average_pool(Call& call, const Windows& windows) {
  const Tensor x = call.floats(0);
  const Tensor total = fold_windows(Combiner::Sum, x, windows);
  const bool counts_padding = call.flag(5);
  Expr divisor = 1;
  for (int dim = x.rank() - static_cast<int>(windows.size()); const Window& window : windows) {
    const Expr index = Expr::index(dim, window.count);
    const Expr& size = x.size(dim++);
    const Expr margin = counts_padding ? window.padding : 0;
    divisor *= window.adaptive
                   ? window.end(index, size) - window.begin(index, size)
                   : min(window.end(index, size), size + margin) - max(window.begin(index, size), -margin);
  }
  if (call.has(6)) divisor = call.integer(6);
  require(divisor != 0, "the divisor is zero");
  return cast(total / call.iota(divisor, total.sizes(), x.dtype()), call.type(0).dtype);
}

Tensor image_to_columns(Call& call) {
  const Tensor image = call.tensor(0);
  require(is_float(image.dtype()) && (image.rank() == 3 || image.rank() == 4), "it takes images of floats");
  Windows windows;
  for (const int k : {0, 1}) {
    windows.push_back(Window::sliding(image.size(k - 2), call.per_dim(1, 2)[k], call.per_dim(4, 2)[k],
                                      call.per_dim(3, 2)[k], call.per_dim(2, 2)[k], false, call.assume()));
  }
  const Tensor extracted = extract_windows(image, windows, 0.0);
  Sizes sizes(image.sizes().begin(), image.sizes().end() - 1);
  sizes[sizes.size() - 2] *= windows[0].length * windows[1].length;
  sizes.back() = windows[0].count * windows[1].count;
  return reshape(permute(extracted, order_with_last(extracted.rank(), last_dims(image.rank(), 2))), sizes);
}

}  // namespace

Window Window::sliding(const Expr& size, const Expr& length, const Expr& stride, const Expr& padding,
                       const Expr& dilation, bool round_up, Assumptions& assume) {
  for (const Expr& positive : {size, length, stride, dilation, padding + 1}) {
    require(assume.below(0, positive), "the window's geometry is out of range");
  }
  const Expr travel = size + padding * 2 - (length - 1) * dilation - 1;
  Expr count = (round_up ? ceildiv(travel, stride) : floordiv(travel, stride)) + 1;
  // The last window must start within the tensor or its leading padding.
  if (round_up && !assume.below((count - 1) * stride, size + padding)) count += -1;
  require(assume.below(0, count), "the window does not fit");
  return {count, length, stride, padding, dilation};
}

Window Window::covering(const Expr& size, const Expr& count) {
  if (const std::optional<Expr> length = divide_exactly(size, count)) return {count, *length, *length};
  return {.count = count, .length = ceildiv(size, count) + 1, .adaptive = true};
}

Expr Window::begin(const Expr& index, const Expr& size) const {
  return adaptive ? floordiv(index * size, count) : index * stride - padding;
}

Expr Window::end(const Expr& index, const Expr& size) const {
  return adaptive ? ceildiv((index + 1) * size, count) : begin(index, size) + (length - 1) * dilation + 1;
}

Tensor extract_windows(Tensor x, const std::vector<Window>& windows, const Number& outside) {
  Sizes sizes = x.sizes();
  Sizes index = indices_over(sizes);
  Sizes inside;
  for (int dim = x.rank() - static_cast<int>(windows.size()); const Window& window : windows) {
    const Expr which = Expr::index(dim, window.count);
    index[dim] = window.begin(which, x.size(dim)) +
                 Expr::index(static_cast<int>(sizes.size()), window.length) * window.dilation;
    inside.push_back(index[dim]);
    inside.push_back((window.adaptive ? window.end(which, x.size(dim)) : x.size(dim)) - 1 - index[dim]);
    sizes[dim++] = window.count;
    sizes.push_back(window.length);
  }
  return piecewise(sizes, {{x, index, inside}, {x.builder->constant(outside, x.dtype()), {}, {}}});
}

void define_pooling(OpTable& table) {
  for (const int count : {2, 3}) {
    // Without a batch dimension the result is contiguous. So is that of a volume, but for plain max pooling.
    const StrideRule batched = [count](Call& call, const Sizes& sizes) {
      return std::ssize(sizes) == count + 2 ? strides::suggested(call, sizes) : contiguous_strides(sizes);
    };
    const StrideRule rule = count == 2 ? batched : strides::contiguous;
    table.define(
        {concat("max_pool", count, "d_with_indices")},
        [=](Call& call) { return max_pool(call, sliding_windows(call, count, true)); }, batched);
    table.define(
        {concat("adaptive_max_pool", count, 'd')},
        [=](Call& call) { return max_pool(call, adaptive_windows(call, count)); }, rule);
    table.define(
        {concat("avg_pool", count, 'd')},
        [=](Call& call) { return average_pool(call, sliding_windows(call, count, false)); }, rule);
    table.define(
        {concat("_adaptive_avg_pool", count, 'd')},
        [=](Call& call) { return average_pool(call, adaptive_windows(call, count)); }, rule);
  }
  table.define({"im2col"}, image_to_columns);
}

}  // namespace firesteel

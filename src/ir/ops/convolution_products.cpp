#include <algorithm>

#include "ir/ops/convolution.h"
#include "ir/ops/matmul.h"
#include "ir/ops/statistics.h"

namespace firesteel::convolution {
namespace {

Sizes each_of(const Windows& windows, Expr Window::* field) {
  Sizes values;
  for (const Window& window : windows) values.push_back(window.*field);
  return values;
}

Sizes joined(Sizes first, const Sizes& rest) {
  first.insert(first.end(), rest.begin(), rest.end());
  return first;
}

/// As [batch, windows..., channels, taps...].
Tensor patches_of(Tensor x, const Windows& windows) {
  Dims order = order_with_last(x.rank(), {1});
  for (int dim = x.rank(); dim < 2 * x.rank() - 2; ++dim) order.push_back(dim);
  return permute(extract_windows(x, windows, 0.0), order);
}

}  // namespace

Tensor by_patches(Call& call, Tensor x, Tensor weight, const Windows& windows) {
  const Sizes places = joined({x.size(0)}, each_of(windows, &Window::count));
  const Expr rows = product(places);
  const Expr depth = product(std::span(weight.sizes()).subspan(1));
  const Tensor patches = reshape(patches_of(x, windows), {rows, depth});
  const Tensor columns = transpose(reshape(weight, {weight.size(0), depth}), 0, 1);
  const Tensor result =
      call.generates_cuda()
          ? call.call_library_into("aten::mm",
                                   {restride(patches, {depth, 1}).value, restride(columns, {1, depth}).value},
                                   call.type_for(weight.dtype(), {rows, weight.size(0)}))
          : batched_product(call, reshape(patches, {1, rows, depth}),
                            reshape(columns, {1, depth, weight.size(0)}));
  return permute(reshape(result, joined(places, {weight.size(0)})), inverse(order_with_last(x.rank(), {1})));
}

Tensor by_own_kernels(Call& call, Tensor x, Tensor weight, Windows windows, const Expr& groups) {
  const Sizes sizes = joined({x.size(0), weight.size(0)}, each_of(windows, &Window::count));
  const size_t missing = 3 - windows.size();
  const auto as_volume = [&](Sizes each) {
    each.insert(each.begin() + 2, missing, 1);
    return each;
  };
  if (weight.size(1) == 1 && weight.size(0) == groups) weight = widen(weight);
  windows.insert(windows.begin(), missing, Window{.count = 1, .length = 1});
  return reshape(
      call.emit(Primitive::Convolution,
                {reshape(widen(x), as_volume(x.sizes())).value,
                 reshape(weight, as_volume(weight.sizes())).value, each_of(windows, &Window::stride),
                 each_of(windows, &Window::padding), each_of(windows, &Window::dilation), groups},
                DType::F32, as_volume(sizes)),
      sizes);
}

Tensor depthwise_by_loops(Tensor x, Tensor weight, const Windows& windows) {
  const int count = static_cast<int>(windows.size());
  Dims order = order_with_last(weight.rank(), {0});
  weight = restride(widen(weight), dense_strides(weight.sizes(), order));
  Sizes sizes = weight.sizes();
  sizes.insert(sizes.begin() + 1, count - 1, 1);
  const Tensor products = widen(extract_windows(x, windows, 0.0)) * reshape(weight, sizes);
  return reduce(Combiner::Sum, products, last_dims(products.rank(), count), false);
}

Tensor transposed_by_own_kernels(Call& call, Tensor x, Tensor weight, const Windows& windows,
                                 const Expr& groups, const Sizes& sizes) {
  const Expr inputs = floordiv(weight.size(0), groups);
  const Sizes taps = each_of(windows, &Window::length);
  const Sizes turned = joined({groups, weight.size(1), inputs}, taps);
  const Sizes at = indices_over(turned);
  Sizes tap{at[0] * inputs + at[2], at[1]};
  Sizes spread = x.sizes();
  Windows plain;
  for (size_t k = 0; k < windows.size(); ++k) {
    const Window& window = windows[k];
    tap.push_back(taps[k] - 1 - at[k + 3]);
    spread[k + 2] *= window.stride;
    plain.push_back(
        {sizes[k + 2], taps[k], 1, (taps[k] - 1) * window.dilation - window.padding, window.dilation});
  }
  if (spread != x.sizes()) {
    Sizes index = indices_over(spread);
    Sizes is_step;
    for (size_t k = 0; k < windows.size(); ++k) {
      is_step.push_back(-mod(index[k + 2], windows[k].stride));
      index[k + 2] = floordiv(index[k + 2], windows[k].stride);
    }
    x = piecewise(spread, {{x, index, is_step}, {call.constant(0.0, x.dtype()), {}, {}}});
  }
  weight = reshape(reindex(weight, turned, tap), joined({groups * weight.size(1), inputs}, taps));
  return by_own_kernels(call, x, weight, plain, groups);
}

Tensor weight_gradient(Call& call, Tensor image, Tensor gradient, const Windows& windows,
                       const Expr& groups) {
  const int count = static_cast<int>(windows.size());
  const Sizes taps = each_of(windows, &Window::length);
  if (groups == 1) {
    const Expr& batch = image.size(0);
    const Expr positions = product(each_of(windows, &Window::count));
    const Tensor products = batched_product(
        call, reshape(gradient, {batch, gradient.size(1), positions}),
        reshape(patches_of(image, windows), {batch, positions, image.size(1) * product(taps)}));
    return reshape(reduce(Combiner::Sum, products, {0}, false),
                   joined({gradient.size(1), image.size(1)}, taps));
  }
  const Tensor products = widen(extract_windows(image, windows, 0.0)) *
                          reshape(widen(gradient), joined(gradient.sizes(), Sizes(count, 1)));
  Dims places = all_dims(image.rank());
  places.erase(places.begin() + 1);
  return reshape(reduce(Combiner::Sum, products, places, false), joined({groups, 1}, taps));
}

}  // namespace firesteel::convolution

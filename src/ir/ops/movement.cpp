// Ops that copy elements to places that sizes alone decide.
#include <algorithm>

#include "ir/ops/creation.h"

namespace firesteel {
namespace {

/// A tensor of sizes [0] may stand beside any other in a `cat`.
bool is_placeholder(const Sizes& sizes) { return sizes == Sizes{0}; }

Sizes shared_format(Call& call, const Sizes& sizes) {
  std::optional<MemoryFormat> shared;
  for (const Value* part : call.arg(0).values()) {
    const MemoryFormat format = suggested_format(part->type, call.assume());
    if (shared.value_or(format) != format) return contiguous_strides(sizes);
    shared = format;
  }
  return strides_for(sizes, shared.value_or(MemoryFormat::Contiguous));
}

Layout with_new_dim(Layout layout, int dim) {
  layout.strides.insert(layout.strides.begin() + dim,
                        dim < layout.rank() ? layout.sizes[dim] * layout.strides[dim] : 1);
  layout.sizes.insert(layout.sizes.begin() + dim, 1);
  return layout;
}

/// `stack` concatenates its parts as they are, unless the new dimension is the last.
Sizes stacked_format(Call& call, const Sizes& sizes) {
  const int rank = static_cast<int>(sizes.size());
  const int dim = call.dim(1, rank);
  std::optional<MemoryFormat> shared;
  for (const Value* part : call.arg(0).values()) {
    const MemoryFormat format =
        suggested_format(dim == rank - 1 ? with_new_dim(part->type, dim) : Layout(part->type), call.assume());
    if (format == MemoryFormat::Contiguous) return contiguous_strides(sizes);
    shared = format;
  }
  if (dim == rank - 1 || !shared) return strides_for(sizes, shared.value_or(MemoryFormat::Contiguous));
  Sizes joined = sizes;
  joined.erase(joined.begin() + dim);
  const Expr part_size = joined[dim];
  joined[dim] *= sizes[dim];
  Sizes strides = strides_for(joined, *shared);
  strides.insert(strides.begin() + dim, strides[dim] * part_size);
  return strides;
}

/// Whether it is, but for a cast, the result of an elementary function.
bool is_costly(Tensor part) {
  const Node* map = made_by(part.value, Primitive::Map);
  if (map == nullptr) return false;
  if (scalar_op_of(*map) == ScalarOp::Cast) return is_costly(part.builder->wrap(map->operand(1)));
  return info(scalar_op_of(*map)).cost > info(ScalarOp::Div).cost;
}

Tensor concatenate(Call& call, Tensors parts, int dim, const StrideRule& stride_rule) {
  DType dtype = parts[0].dtype();
  for (const Tensor& part : parts) dtype = promote(dtype, part.dtype());
  std::erase_if(parts, [](const Tensor& part) { return is_placeholder(part.sizes()); });
  if (parts.empty()) return call.constant(0.0, dtype, {0});
  require(parts[0].rank() > 0, "it needs a dimension");
  Sizes sizes = parts[0].sizes();
  sizes[dim] = 0;
  for (const Tensor& part : parts) {
    require(part.rank() == parts[0].rank(), "the ranks differ");
    sizes[dim] += part.size(dim);
  }

  // Choosing the part for each element lets the result fuse, but evaluates every part for it.
  // That pays where the result is small, or the parts share its rows.
  constexpr int64_t kSmall = 4096;
  constexpr size_t kFewParts = 4;
  const bool shares_rows = parts.size() == 2 && dim == parts[0].rank() - 1 &&
                           (call.generates_cuda() || std::ranges::none_of(parts, is_costly));
  const bool choose =
      shares_rows || parts.size() == 1 || (parts.size() <= kFewParts && product(sizes).hint() <= kSmall);
  std::vector<Piece> pieces;
  Tensor result = call.emit(Primitive::Empty, {}, call.type_for(dtype, sizes, stride_rule(call, sizes)));
  Expr start = 0;
  for (const Tensor& part : parts) {
    Sizes expected = sizes;
    expected[dim] = part.size(dim);
    require(call.assume().same(part.sizes(), expected), "the sizes differ");
    Sizes index = indices_over(choose ? sizes : part.sizes());
    index[dim] += choose ? -start : start;
    start += part.size(dim);
    if (part.size(dim) == 0) continue;
    if (choose) {
      pieces.push_back({cast(part, dtype), index, {part.size(dim) - 1 - index[dim]}});
    } else {
      result = scatter(Combiner::Replace, result, cast(part, dtype), index);
    }
  }
  return pieces.empty() ? result : piecewise(sizes, pieces);
}

Tensor cat(Call& call) {
  const Tensors parts = call.tensors(0);
  require(!parts.empty(), "the list is empty");
  const int rank = std::ranges::max(parts, {}, &Tensor::rank).rank();
  return concatenate(call, parts, call.dim(1, rank), shared_format);
}

Tensor stack(Call& call) {
  Tensors parts = call.tensors(0);
  require(!parts.empty(), "the list is empty");
  const int dim = call.dim(1, parts[0].rank() + 1);
  for (Tensor& part : parts) {
    require(dim <= part.rank(), "the ranks differ");
    part = reshape(part, with_new_dim(part.value->type, dim).sizes);
  }
  return concatenate(call, parts, dim, stacked_format);
}

/// The padded sizes, and for each index the unpadded one, which may lie outside the tensor.
ViewIndex padded(Call& call) {
  const Sizes amounts = call.sizes(1);
  ViewIndex result{call.type(0).sizes, {}};
  const size_t rank = result.sizes.size();
  require(amounts.size() % 2 == 0 && amounts.size() <= 2 * rank, "the padding has the wrong length");
  for (size_t k = 0; k < amounts.size(); ++k) result.sizes[rank - 1 - k / 2] += amounts[k];
  for (Expr& size : result.sizes) size = call.assume().as_size(size);
  result.index = indices_over(result.sizes);
  for (size_t k = 0; k < amounts.size(); k += 2) result.index[rank - 1 - k / 2] += -amounts[k];
  return result;
}

Tensor pad_with_constant(Call& call) {
  const Tensor x = call.tensor(0);
  const ViewIndex view = padded(call);
  Sizes inside = view.index;
  for (int dim = 0; dim < x.rank(); ++dim) inside.push_back(x.size(dim) - 1 - view.index[dim]);
  return piecewise(view.sizes, {{x, view.index, inside}, {call.operand(2, x.dtype()), {}, {}}});
}

Sizes constant_pad_strides(Call& call, const Sizes& sizes) {
  const Sizes amounts = call.sizes(1);
  const bool grows =
      std::ranges::any_of(amounts, [&](const Expr& amount) { return call.assume().below(0, amount); });
  return grows ? strides::suggested(call, sizes)
               : preserved_strides({sizes, call.type(0).strides, 0}, call.assume());
}

Tensor pad_with_edge(Call& call, bool reflect) {
  const Tensor x = call.tensor(0);
  require(x.dtype() != DType::Bool, "it is not defined for bool");
  ViewIndex view = padded(call);
  const Sizes amounts = call.sizes(1);
  for (size_t k = 0; k < amounts.size(); ++k) {
    const int dim = x.rank() - 1 - static_cast<int>(k / 2);
    require(call.assume().below(reflect ? max(amounts[k], 0) : 0, x.size(dim)), "the padding is too wide");
    Expr& index = view.index[dim];
    const Expr edge = k % 2 == 0 ? 0 : x.size(dim) - 1;
    const Expr beyond = reflect ? edge * 2 - index : edge;
    index = k % 2 == 0 ? max(index, beyond) : min(index, beyond);
  }
  return reindex(x, view.sizes, view.index);
}

Tensor flip(Call& call) {
  const Tensor x = call.tensor(0);
  Sizes index = indices_over(x.sizes());
  for (const int dim : call.dims(1, x.rank())) index[dim] = x.size(dim) - 1 - index[dim];
  return reindex(x, x.sizes(), index);
}

Tensor roll(Call& call) {
  const Tensor self = call.tensor(0);
  const Sizes shifts = call.sizes(1);
  const bool flat = call.sizes(2).empty();
  const Sizes dims = flat ? Sizes{0} : call.sizes(2);
  require(shifts.size() == dims.size() && (flat || self.rank() > 0),
          "the shifts and dimensions differ in number");
  if (call.assume().same(self.numel(), 0)) return self;
  Tensor x = flat ? reshape(self, {self.numel()}) : self;
  for (size_t k = 0; k < dims.size(); ++k) {
    const int dim = Call::wrap_dim(dims[k].hint(), x.rank());
    Sizes index = indices_over(x.sizes());
    index[dim] = mod(index[dim] - shifts[k], x.size(dim));
    x = reindex(x, x.sizes(), index);
  }
  return reshape(x, self.sizes());
}

Tensor repeat(Call& call) {
  const Tensor x = call.tensor(0);
  Sizes sizes = checked_sizes(call, 1);
  const int added = static_cast<int>(sizes.size()) - x.rank();
  require(added >= 0, "it drops dimensions");

  Sizes index;
  for (int dim = 0; dim < x.rank(); ++dim) {
    sizes[dim + added] *= x.size(dim);
    index.push_back(mod(Expr::index(dim + added, sizes[dim + added]), x.size(dim)));
  }
  return reindex(x, sizes, index);
}

/// Trades channels for height and width, or back.
Tensor shuffle_pixels(Call& call, bool to_space) {
  const Tensor x = call.tensor(0);
  const int64_t factor = call.fixed(1);
  require(x.rank() >= 3 && factor > 0, "it needs channels, a height and a width");
  const Expr batch = product(std::span(x.sizes()).first(x.rank() - 3));
  const Expr channels = to_space ? floordiv(x.size(-3), factor * factor) : x.size(-3);
  const Expr height = to_space ? x.size(-2) : floordiv(x.size(-2), factor);
  const Expr width = to_space ? x.size(-1) : floordiv(x.size(-1), factor);
  const Sizes deep{batch, channels, factor, factor, height, width};
  const Dims to_wide{0, 1, 4, 2, 5, 3};
  require(call.assume().same(product(deep), x.numel()), "the factor does not divide the sizes");
  Sizes sizes(x.sizes().begin(), x.sizes().end() - 3);
  if (to_space) {
    sizes.insert(sizes.end(), {channels, height * factor, width * factor});
    return reshape(permute(reshape(x, deep), to_wide), sizes);
  }
  sizes.insert(sizes.end(), {channels * factor * factor, height, width});
  return reshape(permute(reshape(x, permuted(deep, to_wide)), inverse(to_wide)), sizes);
}

Tensor shuffle_channels(Call& call) {
  const Tensor x = call.tensor(0);
  const int64_t groups = call.fixed(1);
  require(x.rank() > 2 && groups > 0 && call.assume().below(0, x.numel()) &&
              call.assume().same(mod(x.size(1), groups), 0),
          "it needs elements, and groups that divide the channels");
  Sizes index = indices_over(x.sizes());
  index[1] = mod(index[1], groups) * floordiv(x.size(1), groups) + floordiv(index[1], groups);
  return reindex(x, x.sizes(), index);
}

Sizes suggested_on_cpu(Call& call, const Sizes& sizes) {
  return call.on_cpu() ? strides::suggested(call, sizes) : contiguous_strides(sizes);
}

}  // namespace

void define_movement(OpTable& table) {
  table.define({"cat"}, cat, shared_format);
  table.define({"stack"}, stack, stacked_format);
  table.define({"constant_pad_nd"}, pad_with_constant, constant_pad_strides);
  for (const int dims : {1, 2, 3}) {
    // One image without a batch dimension is contiguous. One volume passes for a batch of images.
    const auto rule = [dims](Call& call, const Sizes& sizes) {
      return dims == 3 || std::ssize(sizes) == dims + 2 ? suggested_on_cpu(call, sizes)
                                                        : contiguous_strides(sizes);
    };
    table.define(
        {concat("reflection_pad", dims, 'd')}, [](Call& call) { return pad_with_edge(call, true); }, rule);
    table.define(
        {concat("replication_pad", dims, 'd')}, [](Call& call) { return pad_with_edge(call, false); }, rule);
  }
  table.define({"flip"}, flip, strides::preserved);
  table.define({"roll"}, roll, [](Call& call, const Sizes& sizes) {
    return call.sizes(2).empty() || !call.on_cpu() ? contiguous_strides(sizes)
                                                   : strides::suggested(call, sizes);
  });
  table.define({"repeat"}, repeat);
  table.define({"channel_shuffle"}, shuffle_channels, suggested_on_cpu);
  table.define({"pixel_shuffle"}, [](Call& call) { return shuffle_pixels(call, true); }, strides::suggested);
  table.define({"pixel_unshuffle"}, [](Call& call) { return shuffle_pixels(call, false); }, suggested_on_cpu);
}

}  // namespace firesteel

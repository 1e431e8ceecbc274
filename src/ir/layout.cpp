#include "ir/layout.h"

#include <algorithm>
#include <numeric>

#include "support/errors.h"

namespace firesteel {
namespace {

Dims channels_last_order(int rank) {
  Dims order = all_dims(rank);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

bool is_dense_in(const Layout& layout, const Dims& order, Assumptions& assume) {
  Expr expected = 1;
  for (size_t k = order.size(); k-- > 0;) {
    const int dim = order[k];
    if (assume.same(layout.sizes[dim], 1)) continue;
    if (!assume.same(layout.strides[dim], expected)) return false;
    expected *= layout.sizes[dim];
  }
  return true;
}

/// Sorts dimensions by the first operand whose strides tell them apart. A pair that none tells
/// apart does not end the search for a dimension's place, so this is no ordinary sort.
Dims order_by_operands(const Sizes& sizes, const std::vector<Sizes>& strides, Assumptions& assume) {
  const auto belongs_outside = [&](int a, int b) -> std::optional<bool> {
    for (const Sizes& operand : strides) {
      if (assume.same(operand[a], 0) || assume.same(operand[b], 0)) continue;
      if (!assume.same(operand[a], operand[b])) return assume.below(operand[b], operand[a]);
      if (assume.below(sizes[b], sizes[a])) return true;
    }
    return std::nullopt;
  };
  Dims inner_first = all_dims(static_cast<int>(sizes.size()));
  std::ranges::reverse(inner_first);
  for (size_t next = 1; next < inner_first.size(); ++next) {
    size_t place = next;
    for (size_t other = next; other-- > 0;) {
      const std::optional<bool> outside = belongs_outside(inner_first[other], inner_first[place]);
      if (!outside) continue;
      if (!*outside) break;
      std::swap(inner_first[other], inner_first[std::exchange(place, other)]);
    }
  }
  std::ranges::reverse(inner_first);
  return inner_first;
}

}  // namespace

Expr Layout::span() const {
  if (numel() == 0) return 0;
  Expr last = 0;
  for (int dim = 0; dim < rank(); ++dim) last += (sizes[dim] - 1) * strides[dim];
  return max(last + 1, 0);
}

bool may_be_equal(std::span<const Expr> a, std::span<const Expr> b) {
  return std::ranges::equal(
      a, b, [](const Expr& x, const Expr& y) { return x.is_late() || y.is_late() || x.hint() == y.hint(); });
}

Expr wrapped_index(const Expr& index, const Expr& size, const Expr& limit, Assumptions& assume) {
  // Clamping first keeps the extremes of int64 from overflowing.
  const Expr near = index.is_late() && index.range().low < 0 ? max(min(index, limit), -size - 1) : index;
  require(!assume.below(near, -size), "the index is out of range");
  require(assume.below(near, limit), "the index is out of range");
  const std::optional<bool> is_negative = assume.decide(less(index, 0));
  if (is_negative) return assume.refined(*is_negative ? index + size : index);
  return assume.define(near + less(near, 0) * size, limit - 1);
}

Dims all_dims(int rank) {
  Dims dims(rank);
  std::iota(dims.begin(), dims.end(), 0);
  return dims;
}

Sizes permuted(const Sizes& sizes, const Dims& order) {
  Sizes result;
  for (const int dim : order) result.push_back(sizes[dim]);
  return result;
}

Dims inverse(const Dims& order) {
  Dims result(order.size());
  for (size_t k = 0; k < order.size(); ++k) result[order[k]] = static_cast<int>(k);
  return result;
}

Sizes dense_strides(const Sizes& sizes, const Dims& order) {
  Sizes strides(sizes.size());
  Expr stride = 1;
  for (size_t k = order.size(); k-- > 0;) {
    strides[order[k]] = stride;
    if (sizes[order[k]] != 0) stride *= sizes[order[k]];
  }
  return strides;
}

Sizes contiguous_strides(const Sizes& sizes) {
  return dense_strides(sizes, all_dims(static_cast<int>(sizes.size())));
}

Sizes strides_for(const Sizes& sizes, MemoryFormat format) {
  if (format == MemoryFormat::Contiguous) return contiguous_strides(sizes);
  const int rank = static_cast<int>(sizes.size());
  require(format != MemoryFormat::Preserve && rank == (format == MemoryFormat::ChannelsLast ? 4 : 5),
          "the memory format does not fit the rank");
  return dense_strides(sizes, channels_last_order(rank));
}

Dims memory_order(const Layout& layout) {
  Dims order = all_dims(layout.rank());
  std::ranges::stable_sort(order, std::greater(), [&](int dim) { return layout.strides[dim].hint(); });
  return order;
}

bool same_strides(const Sizes& sizes, const Sizes& a, const Sizes& b) {
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] != 1 && a[dim] != b[dim]) return false;
  }
  return true;
}

bool is_dense(const Layout& layout, Assumptions& assume) {
  return layout.numel() == 0 || is_dense_in(layout, memory_order(layout), assume);
}

bool is_nested(const Layout& layout, Assumptions& assume) {
  if (layout.numel() == 0) return true;
  const Dims order = memory_order(layout);
  Expr reach = 0;
  for (size_t k = order.size(); k-- > 0;) {
    const int dim = order[k];
    if (assume.same(layout.sizes[dim], 1)) continue;
    if (!assume.below(reach, layout.strides[dim])) return false;
    reach += (layout.sizes[dim] - 1) * layout.strides[dim];
  }
  return true;
}

Sizes index_at(const Layout& layout, const Expr& address) {
  Sizes index(layout.sizes.size());
  Expr rest = address - layout.offset;
  for (const int dim : memory_order(layout)) {
    if (layout.sizes[dim].hint() == 1) continue;
    index[dim] = floordiv(rest, layout.strides[dim]);
    rest = rest - index[dim] * layout.strides[dim];
  }
  return index;
}

MemoryFormat suggested_format(const Layout& layout, Assumptions& assume) {
  const int rank = layout.rank();
  if ((rank != 4 && rank != 5) || assume.same(layout.strides[1], 0)) return MemoryFormat::Contiguous;
  const Dims order = channels_last_order(rank);
  Expr least = 0;
  for (int k = rank; k-- > 0;) {
    const int dim = order[k];
    if (assume.same(layout.sizes[dim], 0) || assume.below(layout.strides[dim], least))
      return MemoryFormat::Contiguous;
    // With every other size at one, the strides cannot tell the formats apart.
    if (dim == 0 && assume.same(least, layout.strides[1])) return MemoryFormat::Contiguous;
    least = layout.strides[dim] * layout.sizes[dim];
  }
  return rank == 4 ? MemoryFormat::ChannelsLast : MemoryFormat::ChannelsLast3d;
}

Sizes elementwise_strides(const Sizes& sizes, std::span<const Layout> operands, Assumptions& assume) {
  const int rank = static_cast<int>(sizes.size());
  const auto all = [&](const auto& predicate) { return std::ranges::all_of(operands, predicate); };
  if (product(sizes) == 0) return contiguous_strides(sizes);
  if (all([&](const Layout& operand) { return assume.same(operand.sizes, sizes); })) {
    const auto all_dense_in = [&](const Dims& order) {
      return all([&](const Layout& operand) { return is_dense_in(operand, order, assume); });
    };
    if (all_dense_in(all_dims(rank))) return contiguous_strides(sizes);
    if (rank == 4 && all_dense_in(channels_last_order(rank)))
      return strides_for(sizes, MemoryFormat::ChannelsLast);
    if (is_dense(operands[0], assume) &&
        all([&](const Layout& operand) { return assume.same(operand.strides, operands[0].strides); })) {
      return operands[0].strides;
    }
  }
  std::vector<Sizes> broadcast;
  for (const Layout& operand : operands) {
    Sizes& strides = broadcast.emplace_back(rank);
    for (int dim = 0; dim < operand.rank(); ++dim) {
      const int aligned = dim + rank - operand.rank();
      if (assume.same(operand.sizes[dim], sizes[aligned])) strides[aligned] = operand.strides[dim];
    }
  }
  return dense_strides(sizes, order_by_operands(sizes, broadcast, assume));
}

Sizes preserved_strides(const Layout& layout, Assumptions& assume) {
  if (is_dense(layout, assume)) return layout.strides;
  return dense_strides(layout.sizes, order_by_operands(layout.sizes, {layout.strides}, assume));
}

}  // namespace firesteel

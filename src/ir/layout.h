// Strided layouts, and the rules by which eager PyTorch picks them.
#pragma once

#include <span>
#include <vector>

#include "symbolic/assumptions.h"
#include "symbolic/expr.h"

namespace firesteel {

/// Dimension numbers. As an order in memory, the outermost comes first.
using Dims = std::vector<int>;

struct Layout {
  Sizes sizes;
  Sizes strides;
  Expr offset;

  int rank() const { return static_cast<int>(sizes.size()); }
  Expr numel() const { return product(sizes); }
  Expr address(std::span<const Expr> index) const { return offset + dot(index, strides); }
  /// Elements from the first to the last, gaps included.
  Expr span() const;
  bool operator==(const Layout&) const = default;
};

/// Numbered as c10::MemoryFormat is.
enum class MemoryFormat : uint8_t { Contiguous, Preserve, ChannelsLast, ChannelsLast3d };

/// Sizes that differ as expressions may be equal by a guard or a check, so the traced values decide.
bool may_be_equal(std::span<const Expr> a, std::span<const Expr> b);
/// An index that may count from the end of `size`, as one in [0, limit). It is checked, at run time if need
/// be.
Expr wrapped_index(const Expr& index, const Expr& size, const Expr& limit, Assumptions& assume);

Dims all_dims(int rank);
Sizes permuted(const Sizes& sizes, const Dims& order);
Dims inverse(const Dims& order);

Sizes dense_strides(const Sizes& sizes, const Dims& order);
Sizes contiguous_strides(const Sizes& sizes);
Sizes strides_for(const Sizes& sizes, MemoryFormat format);
/// The dimensions by falling stride, at the traced sizes.
Dims memory_order(const Layout& layout);
/// Whether both reach the same addresses. Strides of size-one dimensions do not count.
bool same_strides(const Sizes& sizes, const Sizes& a, const Sizes& b);

bool is_dense(const Layout& layout, Assumptions& assume);
/// True when each stride steps over all that the smaller strides reach, so no two elements meet.
bool is_nested(const Layout& layout, Assumptions& assume);
/// The index of the element at `address` in a nested layout.
Sizes index_at(const Layout& layout, const Expr& address);

/// Tensor::suggest_memory_format.
MemoryFormat suggested_format(const Layout& layout, Assumptions& assume);
/// What TensorIterator allocates for these operands.
Sizes elementwise_strides(const Sizes& sizes, std::span<const Layout> operands, Assumptions& assume);
/// What `empty_like` allocates.
Sizes preserved_strides(const Layout& layout, Assumptions& assume);

}  // namespace firesteel

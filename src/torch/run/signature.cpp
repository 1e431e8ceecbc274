#include "torch/run/signature.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include "torch/run/host.h"
#include "torch/run/wrapping.h"

namespace firesteel {
namespace {

/// The keys that say what kind of tensor it is. Inference tensors differ only in the others.
c10::DispatchKeySet kind_of(const at::Tensor& tensor) {
  return tensor.key_set() - c10::autograd_dispatch_keyset_with_ADInplaceOrView;
}

uint64_t bits_of(const Argument& arg) {
  if (const auto* real = std::get_if<double>(&arg)) return std::bit_cast<uint64_t>(*real);
  const auto* address = std::get_if<const void*>(&arg);
  return address ? reinterpret_cast<uintptr_t>(*address) : 0;
}

std::string_view bytes_of(const at::Tensor& scalar) {
  return {static_cast<const char*>(scalar.const_data_ptr()), scalar.itemsize()};
}

/// Symbols are numbered as they first appear, so each is bound there and compared afterwards.
class Binder {
 public:
  explicit Binder(std::span<int64_t> sizes) : sizes_(sizes) {}

  bool fits(const Expr& expr, int64_t value) {
    if (expr.is_constant()) return expr.constant() == value;
    const Atom* symbol = expr.as_atom();
    if (symbol == nullptr || symbol->kind != AtomKind::Size || symbol->id != bound_)
      return expr.evaluate(sizes_) == value;
    sizes_[bound_++] = value;
    return value >= symbol->range.low && value <= symbol->range.high;
  }
  bool fits(const Sizes& exprs, c10::IntArrayRef values) {
    return std::ranges::equal(exprs, values,
                              [&](const Expr& expr, int64_t value) { return fits(expr, value); });
  }

 private:
  std::span<int64_t> sizes_;
  int bound_ = 0;
};

}  // namespace

bool is_plain(const at::Tensor& tensor) {
  const c10::DispatchKeySet functions =
      kind_of(tensor) - c10::autocast_dispatch_keyset - c10::DispatchKeySet(c10::DispatchKey::Dense);
  return functions.highestFunctionalityKey() == c10::DispatchKey::Undefined && !tensor.is_meta();
}

std::vector<Overlap> find_overlaps(Arguments args, std::span<const int> mutated) {
  if (mutated.empty()) return {};
  struct Extent {
    intptr_t begin;
    intptr_t end;
    int position;
  };
  std::vector<Extent> extents;
  extents.reserve(args.size());
  for (int position = 0; position < std::ssize(args); ++position) {
    const auto* tensor = std::get_if<at::Tensor>(&args[position]);
    if (tensor == nullptr || is_wrapper(*tensor) || tensor->numel() == 0) continue;
    int64_t span = tensor->numel();
    if (!tensor->is_contiguous()) {
      span = 1;
      for (int64_t dim = 0; dim < tensor->dim(); ++dim) span += (tensor->size(dim) - 1) * tensor->stride(dim);
    }
    const auto begin = reinterpret_cast<intptr_t>(tensor->const_data_ptr());
    extents.push_back({begin, begin + span * static_cast<int64_t>(tensor->itemsize()), position});
  }
  std::ranges::sort(extents, {},
                    [](const Extent& extent) { return std::pair(extent.begin, extent.position); });
  std::vector<Overlap> overlaps;
  for (size_t first = 0, next = 0; first < extents.size(); first = next) {
    intptr_t end = extents[first].end;
    for (next = first + 1; next < extents.size() && extents[next].begin < end; ++next)
      end = std::max(end, extents[next].end);
    const std::span group(extents.data() + first, next - first);
    if (group.size() == 1 || std::ranges::find_first_of(group, mutated, {}, &Extent::position) == group.end())
      continue;
    Overlap& overlap = overlaps.emplace_back(Overlap{.bytes = end - group[0].begin});
    for (const Extent& extent : group) {
      overlap.members.push_back(extent.position);
      overlap.offsets.push_back(extent.begin - group[0].begin);
    }
  }
  std::ranges::sort(overlaps, {}, &Overlap::members);
  return overlaps;
}

Signature::Signature(Arguments args, std::span<const Dynamism> dynamism) {
  for (size_t position = 0; position < args.size(); ++position)
    add(args[position], dynamism.empty() ? Dynamism() : dynamism[position]);
}

void Signature::add(const Argument& arg, const Dynamism& dynamism) {
  Parameter& parameter = parameters_.emplace_back(Parameter{.kind = arg.index(), .bits = bits_of(arg)});
  if (const auto* integer = std::get_if<int64_t>(&arg)) {
    parameter.layout.offset = dynamism.empty() ? *integer : symbol_for(dynamism[0], *integer, Range::kLowest);
  }
  const auto* tensor = std::get_if<at::Tensor>(&arg);
  if (tensor == nullptr) return;
  parameter.keys = kind_of(*tensor);
  parameter.requires_grad = tensor->requires_grad();
  if (!is_plain(*tensor) && (!is_wrapper(*tensor) || tensor->is_nested())) return;
  parameter.layout = symbolic_layout(*tensor, dynamism);
  parameter.dtype = tensor->dtype();
  parameter.device = tensor->device();
  parameter.is_aligned = !is_wrapper(*tensor) && is_aligned(*tensor);
}

Expr Signature::symbol_for(const std::optional<DynamicSize>& dynamic, int64_t value, int64_t least) {
  if (dynamic && dynamic->is_unbacked) least = std::min<int64_t>(least, 0);
  if (!dynamic || value < std::max(least, -kLargestSize) || value > kLargestSize) return value;
  for (size_t id = 0; id < symbols_.size(); ++id) {
    if (symbol_names_[id] == dynamic->name && (dynamic->is_unbacked || symbols_[id].hint() == value))
      return symbols_[id];
  }
  const Range range{std::max({least, std::min(dynamic->least, value), -kLargestSize}), kLargestSize};
  symbol_names_.push_back(dynamic->name);
  values_.push_back(value);
  return symbols_.emplace_back(Expr::size(static_cast<int>(symbols_.size()), range,
                                          dynamic->is_unbacked ? std::max<int64_t>(value, 2) : value,
                                          dynamic->is_unbacked));
}

Layout Signature::symbolic_layout(const at::Tensor& tensor, const Dynamism& dynamism) {
  Layout layout{{tensor.sizes().begin(), tensor.sizes().end()},
                {tensor.strides().begin(), tensor.strides().end()},
                tensor.storage_offset()};
  const int rank = layout.rank();
  if (std::ssize(dynamism) != 2 * rank) return layout;
  // Sizes of zero and one change what ops do, so they get programs of their own.
  for (int dim = 0; dim < rank; ++dim) layout.sizes[dim] = symbol_for(dynamism[dim], tensor.size(dim), 2);
  // A stride is what the dimensions inside it span, if that is what it comes to now.
  Dims order = memory_order(layout);
  std::ranges::reverse(order);
  std::vector<bool> is_derived(rank);
  const auto derive = [&](int dim) {
    for (const int inner : order) {
      if (inner == dim || layout.sizes[inner] == 1 || !is_derived[inner]) continue;
      const Expr span = layout.strides[inner] * layout.sizes[inner];
      if (span.evaluate(values_) == tensor.stride(dim)) return std::optional(span);
    }
    return std::optional<Expr>();
  };
  for (const int dim : order) {
    is_derived[dim] = !dynamism[rank + dim] || tensor.stride(dim) < 2;
    if (const std::optional<Expr> span = is_derived[dim] ? std::nullopt : derive(dim)) {
      layout.strides[dim] = *span;
      is_derived[dim] = true;
    }
  }
  for (int dim = 0; dim < rank; ++dim) {
    if (!is_derived[dim]) layout.strides[dim] = symbol_for(dynamism[rank + dim], tensor.stride(dim), 2);
  }
  return layout;
}

Sizes Signature::dynamic_sizes() const {
  Sizes found = symbols_;
  std::erase_if(found, [&](const Expr& symbol) {
    return std::ranges::none_of(parameters_, [&](const Parameter& parameter) {
      return parameter.layout.offset == symbol || std::ranges::count(parameter.layout.sizes, symbol) != 0;
    });
  });
  return found;
}

FixedSizes Signature::fixed_to(std::span<const int64_t> values) const {
  const Sizes dynamic = dynamic_sizes();
  std::vector<int64_t> traced;
  FixedSizes fixed;
  for (const Expr& symbol : dynamic) {
    const int id = symbol.as_atom()->id;
    const size_t place = values.size() < dynamic.size()
                             ? std::ranges::find(traced, values_[id]) - traced.begin()
                             : traced.size();
    if (place == traced.size()) traced.push_back(values_[id]);
    if (place < values.size()) fixed.emplace_back(id, values[place]);
  }
  require(traced.size() == values.size(), "the graph has ", dynamic.size(),
          " dynamic sizes, and so takes tuples of that many");
  for (const auto& [id, value] : fixed)
    require(Range{value, value}.within(symbols_[id].range().low, symbols_[id].range().high),
            "Dynamo's graph is for sizes from ", symbols_[id].range().low, " on");
  for (const Expr& guard : guards) require(specialized(guard, fixed) != 0, "the graph assumes ", guard);
  return fixed;
}

void Signature::fix_contents(int position, const at::Tensor& tensor) {
  parameters_[position].contents = bytes_of(tensor);
}

bool Signature::matches(Arguments args, std::span<int64_t> sizes) const {
  if (args.size() != parameters_.size()) return false;
  Binder binder(sizes);
  for (size_t position = 0; position < args.size(); ++position) {
    const Parameter& expected = parameters_[position];
    const Argument& arg = args[position];
    if (arg.index() != expected.kind) return false;
    if (const auto* tensor = std::get_if<at::Tensor>(&arg)) {
      if (kind_of(*tensor) != expected.keys || tensor->requires_grad() != expected.requires_grad)
        return false;
      if (expected.dtype == caffe2::TypeMeta()) continue;  // it is jagged, or was not traced
      const bool fits = tensor->dtype() == expected.dtype && tensor->device() == expected.device &&

                        (!expected.is_aligned || is_aligned(*tensor)) &&
                        binder.fits(expected.layout.sizes, tensor->sizes()) &&
                        binder.fits(expected.layout.strides, tensor->strides()) &&
                        (!expected.offset_matters || expected.layout.offset == tensor->storage_offset()) &&
                        (expected.contents.empty() || expected.contents == bytes_of(*tensor));
      if (!fits) return false;
    } else if (const auto* integer = std::get_if<int64_t>(&arg)) {
      if (!binder.fits(expected.layout.offset, *integer)) return false;
    } else if (bits_of(arg) != expected.bits) {
      return false;
    }
  }
  return std::ranges::all_of(guards, [&](const Expr& guard) { return guard.evaluate(sizes) != 0; }) &&
         find_overlaps(args, mutated) == overlaps;
}

}  // namespace firesteel

// Reads and writes at places that tensors name.
#include "ir/ops/indexing.h"

#include <algorithm>

#include "ir/ops/pointwise.h"

namespace firesteel {
namespace {

constexpr IndexRules kSubscript{.wraps = true, .exception = "IndexError"};
constexpr IndexRules kSlices{.wraps = false, .exception = "IndexError"};
constexpr IndexRules kElements{.wraps = false, .exception = "RuntimeError"};

Tensor at_least_1d(Tensor x) { return x.rank() == 0 ? reshape(x, {1}) : x; }

/// The indices over `sizes`, with the first index tensor in place of the one at `dim`.
Sizes indices_but(const Sizes& sizes, int dim, const Expr& extent) {
  Sizes index = indices_over(sizes);
  index[dim] = Expr::data(0, extent);
  return index;
}

/// A subscript may be on the CPU while the tensor is not.
Tensor index_tensor(Call& call, const Attribute& given) {
  const Tensor index = call.on_own_device(given);
  return index.value->type.device == "cpu" && !call.on_cpu() ? call.transfer(index, false)
                                                             : call.tensor(given);
}

/// What `x[i, :, j]` selects.
struct Subscript {
  Sizes sizes;
  Sizes index;
  Tensors index_tensors;
  std::vector<Layout> layouts;  // of the source and the index tensors, aligned with the result
};

Subscript subscript(Call& call) {
  const TensorType& x = call.type(0);
  const auto& given = call.arg(1).as<Attributes>();
  require(std::ssize(given) <= x.rank(), "there are too many indices");
  Dims indexed;
  Sizes shared;
  for (int dim = 0; dim < std::ssize(given); ++dim) {
    if (given[dim].is_none()) continue;
    indexed.push_back(dim);
    shared = broadcast_sizes(shared, given[dim].as<Value*>()->type.sizes, call.assume());
  }
  require(!indexed.empty(), "there is no index");
  // The indices' dimensions stand where the indexed ones did if those are adjacent, else first.
  const int place = indexed.back() - indexed.front() + 1 == std::ssize(indexed) ? indexed.front() : 0;
  const int shared_rank = static_cast<int>(shared.size());
  Dims others = order_with_last(x.rank(), indexed);
  others.resize(x.rank() - indexed.size());

  Subscript result{.sizes = permuted(x.sizes, others), .index = Sizes(x.rank())};
  result.sizes.insert(result.sizes.begin() + place, shared.begin(), shared.end());
  Sizes source_strides = permuted(x.strides, others);
  source_strides.insert(source_strides.begin() + place, shared.size(), 0);
  result.layouts.push_back({result.sizes, source_strides, 0});
  for (int k = 0; k < std::ssize(others); ++k) {
    result.index[others[k]] = Expr::index(k < place ? k : k + shared_rank, x.sizes[others[k]]);
  }
  for (const int dim : indexed) {
    result.index[dim] = Expr::data(static_cast<int>(result.index_tensors.size()), x.sizes[dim]);
    Layout aligned = given[dim].as<Value*>()->type;
    aligned.sizes.resize(aligned.sizes.size() + others.size() - place, 1);
    aligned.strides.resize(aligned.sizes.size(), 1);
    result.index_tensors.push_back(
        reshape(checked_index(index_tensor(call, given[dim]), x.sizes[dim], kSubscript), aligned.sizes));
    result.layouts.push_back(std::move(aligned));
  }
  return result;
}

/// `x[mask] = value` for a single value, which needs no count of the mask.
std::optional<Tensor> masked_assignment(Call& call) {
  const std::vector<Value*> indices = call.arg(1).values();
  if (indices.size() != 1 || indices[0]->type.dtype != DType::Bool || call.type(2).numel() != 1)
    return std::nullopt;
  const Tensor x = call.tensor(0);
  const auto& given = call.arg(1).as<Attributes>();
  const auto first = std::ranges::find(given, Attribute(indices[0])) - given.begin();
  Sizes aligned = indices[0]->type.sizes;
  require(first + std::ssize(aligned) <= x.rank(), "the mask has too many dimensions");
  const Sizes covered(x.sizes().begin() + first, x.sizes().begin() + first + std::ssize(aligned));
  require(call.assume().same(aligned, covered), "the mask does not fit");
  aligned.resize(x.rank() - first, 1);
  Tensor value = reshape(call.operand(2, x.dtype()), {});
  if (call.flag(3)) value = cast(widen(x) + widen(value), x.dtype());
  return where(reshape(call.tensor(Attribute(indices[0])), aligned), value, x);
}

Tensor index_put(Call& call) {
  if (const std::optional<Tensor> assigned = masked_assignment(call)) return *assigned;
  const Subscript target = subscript(call);
  Tensor values = call.tensor(2);
  while (values.rank() > std::ssize(target.sizes) && values.size(0) == 1) {
    values = reshape(values, Sizes(values.sizes().begin() + 1, values.sizes().end()));
  }
  return scatter(call.flag(3) ? Combiner::Sum : Combiner::Replace, call.tensor(0),
                 expand(values, target.sizes), target.index, target.index_tensors);
}

Tensor embedding(Call& call) {
  const Tensor table = call.tensor(0);
  require(table.rank() == 2, "the table is not a matrix");
  const Tensor tokens = call.tensor(1);
  Sizes sizes = tokens.sizes();
  sizes.push_back(1);
  const Tensor rows = reshape(checked_index(tokens, table.size(0), kSlices), sizes);
  sizes.back() = table.size(1);
  return reindex(table, sizes, {Expr::data(0, table.size(0)), Expr::index(tokens.rank(), table.size(1))},
                 {rows});
}

/// The arguments (self, dim, index) of an op on whole slices or on single elements.
struct Target {
  Tensor base;
  int dim;
  Tensor index;
};

Target target_of(Call& call, IndexRules rules) {
  const Tensor base = at_least_1d(call.tensor(0));
  const int dim = call.dim(1, base.rank());
  return {base, dim, checked_index(at_least_1d(call.tensor(2)), base.size(dim), rules)};
}

Target slices_of(Call& call, IndexRules rules) {
  const Target target = target_of(call, rules);
  require(target.index.rank() == 1, "the index is not a vector");
  return target;
}

Target elements_of(Call& call) {
  const Target target = target_of(call, kElements);
  require(target.index.rank() == target.base.rank(), "the index has another rank");
  for (int dim = 0; dim < target.base.rank(); ++dim) {
    if (dim != target.dim)
      require(!call.assume().below(target.base.size(dim), target.index.size(dim)), "the index is too large");
  }
  return target;
}

Tensor write(Call& call, Combiner combiner, const Target& target, Tensor updates) {
  const Sizes index = indices_but(updates.sizes(), target.dim, target.base.size(target.dim));
  return reshape(scatter(combiner, target.base, updates, index, {target.index}), call.type(0).sizes);
}

Tensor write_slices(Call& call, Combiner combiner, IndexRules rules, Tensor updates, bool broadcasts) {
  Target target = slices_of(call, rules);
  Sizes sizes = target.base.sizes();
  sizes[target.dim] = target.index.size(0);
  if (!broadcasts)
    require(call.assume().same(at_least_1d(updates).sizes(), sizes), "the source does not fit");
  target.index = along(target.index, target.dim, target.base.rank());
  return write(call, combiner, target, expand(updates, sizes));
}

Tensor write_elements(Call& call, Combiner combiner, bool include_self = true) {
  Target target = elements_of(call);
  const Sizes& sizes = target.index.sizes();
  if (!include_self) {
    const Tensor identity =
        call.constant(identity_of(combiner, target.base.dtype()), target.base.dtype(), sizes);
    target.base = at_least_1d(write(call, Combiner::Replace, target, identity));
  }
  if (!call.is_tensor(3))
    return write(call, combiner, target, expand(call.operand(3, target.base.dtype()), sizes));
  const Tensor source = at_least_1d(call.tensor(3));
  require(source.rank() == target.index.rank(), "the source has another rank");
  for (int dim = 0; dim < source.rank(); ++dim)
    require(!call.assume().below(source.size(dim), sizes[dim]), "the source is too small");
  return write(call, combiner, target, reindex(source, sizes, indices_over(sizes)));
}

Combiner named_combiner(const std::string& name) {
  if (name == "sum" || name == "add") return Combiner::Sum;
  if (name == "prod" || name == "multiply") return Combiner::Product;
  require(name == "amax" || name == "amin", "the reduction \"", name, "\" is not lowered");
  return name == "amax" ? Combiner::Max : Combiner::Min;
}

void define_reads(OpTable& table) {
  table.define(
      {"index.Tensor", "_unsafe_index.Tensor"},
      [](Call& call) {
        const Subscript source = subscript(call);
        return reindex(call.tensor(0), source.sizes, source.index, source.index_tensors);
      },
      [](Call& call, const Sizes& sizes) {
        return elementwise_strides(sizes, subscript(call).layouts, call.assume());
      });
  table.define({"embedding"}, embedding);
  table.define({"index_select"}, [](Call& call) {
    const Target source = slices_of(call, kSlices);
    require(call.type(0).rank() > 0 || source.index.size(0) == 1, "a scalar has one element");
    const Tensor selected = select_along(source.base, source.dim, source.index);
    return call.type(0).rank() == 0 ? reshape(selected, {}) : selected;
  });
  table.define({"gather"}, [](Call& call) {
    const Target source = elements_of(call);
    return reshape(gather_along(source.base, source.dim, source.index), call.type(2).sizes);
  });
  table.define({"take"}, [](Call& call) {
    const Tensor x = call.tensor(0);
    const Tensor index = checked_index(call.tensor(1), x.numel(), kSubscript);
    return reindex(reshape(x, {x.numel()}), index.sizes(), {Expr::data(0, x.numel())}, {index});
  });
}

void define_writes(OpTable& table) {
  table.define({"index_put", "_index_put_impl", "_unsafe_index_put"}, index_put, strides::preserved);
  table.define({"index_copy"}, [](Call& call) {
    return write_slices(call, Combiner::Replace, kSlices, call.tensor(3), false);
  });
  table.define({"index_add"}, [](Call& call) {
    const Tensor source = call.tensor(3);
    return write_slices(call, Combiner::Sum, kSlices, cast(scaled(call, widen(source), 4), source.dtype()),
                        false);
  });
  table.define(
      {"index_fill.int_Scalar", "index_fill.int_Tensor"},
      [](Call& call) {
        return write_slices(call, Combiner::Replace, kSubscript, call.operand(3, call.type(0).dtype), true);
      },
      strides::preserved);
  table.define({"scatter.src", "scatter.value"},
               [](Call& call) { return write_elements(call, Combiner::Replace); });
  table.define({"scatter_add"}, [](Call& call) { return write_elements(call, Combiner::Sum); });
  table.define({"scatter.reduce", "scatter.value_reduce", "scatter_reduce.two"}, [](Call& call) {
    return write_elements(call, named_combiner(call.text(4)), !call.has(5) || call.flag(5));
  });
}

}  // namespace

Tensor checked_index(Tensor index, const Expr& size, IndexRules rules) {
  require(index.dtype() == DType::I64 || index.dtype() == DType::I32, "the index is ", index.dtype());
  // A bad index reads element zero, which must therefore exist.
  const Expr is_fine = size.is_late() ? 1 - equal(size, 0) * less(0, index.numel()) : less(0, size);
  require(Question(index.builder->assume(), {is_fine}), "the indexed dimension is empty");
  const Tensor limit = index.builder->iota(size);
  index = cast(index, DType::I64);
  if (rules.wraps) index = where(index < 0, index + limit, index);
  const std::string message =
      size.is_constant() ? concat("index out of range for a dimension of size ", size) : "index out of range";
  return where(check((index >= 0) & (index < limit), rules.exception, message), index, 0);
}

Tensor gather_along(Tensor x, int dim, Tensor index) {
  return reindex(x, index.sizes(), indices_but(index.sizes(), dim, x.size(dim)), {index});
}

Tensor select_along(Tensor x, int dim, Tensor index) {
  Sizes sizes = x.sizes();
  sizes[dim] = index.numel();
  return gather_along(x, dim, expand(along(index, dim, x.rank()), sizes));
}

void define_indexing(OpTable& table) {
  define_reads(table);
  define_writes(table);
}

}  // namespace firesteel

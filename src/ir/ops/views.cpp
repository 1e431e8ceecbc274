// Views, as arithmetic on layouts, and the ops that write through them.
#include <algorithm>

#include "ir/ops/creation.h"

namespace firesteel {
namespace {

using Layouts = std::vector<Layout>;

int existing_dim(const Call& call, const Layout& x, int position) {
  require(x.rank() > 0, "it needs a dimension");
  return call.dim(position, x.rank());
}

Layout without(Layout x, int dim) {
  x.sizes.erase(x.sizes.begin() + dim);
  x.strides.erase(x.strides.begin() + dim);
  return x;
}

Layout narrowed(Layout x, int dim, const Expr& start, const Expr& length) {
  x.offset += start * x.strides[dim];
  x.sizes[dim] = length;
  return x;
}

Layout permuted(const Layout& x, const Dims& order) {
  return {firesteel::permuted(x.sizes, order), firesteel::permuted(x.strides, order), x.offset};
}

Layout transposed(const Layout& x, int a, int b) {
  Dims order = all_dims(x.rank());
  if (a != b) std::swap(order[a], order[b]);
  return permuted(x, order);
}

/// A bound from data, brought into [0, size]. If its range does not tell how, the program works it out.
Expr late_bound(const Expr& given, const Expr& size, Assumptions& assume) {
  const Expr near = max(min(given, size), -size);
  const auto shown = [&](const Expr& a, const Expr& b) {
    return assume.decide(at_least(a, b)).value_or(false);
  };
  if (shown(given, 0) && shown(size, given)) return given;
  if (shown(-1, given) && shown(given, -size)) return given + size;
  return assume.define(near + less(near, 0) * size, size);
}

// The rules that scatter ops share take the position of their first argument after the tensors.

Layout slice(Call& call, Layout x, int first) {
  const int dim = existing_dim(call, x, first);
  Expr size = x.sizes[dim];
  Assumptions& assume = call.assume();
  const auto bound = [&](int position, const Expr& otherwise) {
    if (!call.has(position)) return otherwise;
    const Expr given = call.integer(position);
    // No size is this large, and arithmetic on such a bound would overflow.
    constexpr int64_t kBeyondAnySize = int64_t{1} << 60;
    if (given.is_constant() && given.constant() > kBeyondAnySize) return size;
    if (given.is_constant() && given.constant() < -kBeyondAnySize) return Expr(0);
    if (given.is_late() || size.is_late()) return late_bound(given, size, assume);
    if (assume.below(given, 0)) return assume.below(given + size, 0) ? Expr(0) : given + size;
    return assume.below(size, given) ? size : given;
  };
  const Expr start = bound(first + 1, 0);
  const Expr end = bound(first + 2, size);
  Expr step = call.integer(first + 3);
  require(assume.below(0, step), "the step is not positive");
  // A step beyond the size picks one element either way, and could overflow a stride.
  if (step.is_late()) step = assume.define(min(assume.refined(step) - 1, size), size) + 1;
  const std::optional<bool> is_empty = assume.decide(less(end, start));
  const Expr length = floordiv(end - start - 1, step) + 1;
  x = narrowed(std::move(x), dim, start,
               !is_empty   ? assume.define(max(length, 0), size)
               : *is_empty ? 0
                           : assume.as_size(length));
  x.strides[dim] *= step;
  return x;
}

Layout select(Call& call, Layout x, int first) {
  const int dim = existing_dim(call, x, first);
  const Expr index = wrapped_index(call.integer(first + 1), x.sizes[dim], x.sizes[dim], call.assume());
  return without(narrowed(std::move(x), dim, index, 1), dim);
}

Layout diagonal(Call& call, Layout x, int first) {
  const int64_t shift = call.fixed(first);
  const int rows = existing_dim(call, x, first + 1);
  const int columns = existing_dim(call, x, first + 2);
  require(rows != columns, "the dimensions are the same");
  const int64_t down = std::max<int64_t>(-shift, 0);
  const int64_t right = std::max<int64_t>(shift, 0);
  const Expr length = max(min(x.sizes[rows] - down, x.sizes[columns] - right), 0);
  if (!call.assume().same(length, 0)) x.offset += x.strides[rows] * down + x.strides[columns] * right;
  x.sizes.push_back(length);
  x.strides.push_back(x.strides[rows] + x.strides[columns]);
  return without(without(std::move(x), std::max(rows, columns)), std::min(rows, columns));
}

Layouts expand_view(Call& call, const Layout& x) {
  Layout result{call.sizes(1), {}, x.offset};
  const int added = result.rank() - x.rank();
  require(added >= 0, "it drops dimensions");
  result.strides.resize(result.rank());
  for (int dim = result.rank(); dim-- > 0;) {
    Expr& size = result.sizes[dim];
    if (dim < added) {
      size = call.assume().as_size(size);
      if (size == 1 && x.rank() > 0) result.strides[dim] = result.sizes[dim + 1] * result.strides[dim + 1];
    } else if (size != -1 && !call.assume().same(size, x.sizes[dim - added]) &&
               call.assume().same(x.sizes[dim - added], 1)) {
      size = call.assume().as_size(size);
    } else {
      if (size != -1)
        require(call.assume().same(size, x.sizes[dim - added]), "it expands a size that is not one");
      size = x.sizes[dim - added];
      result.strides[dim] = x.strides[dim - added];
    }
  }
  return {result};
}

Layouts squeeze(Call& call, Layout x) {
  const Dims dims = call.has(1) ? call.dims(1, x.rank()) : all_dims(x.rank());
  for (int dim = x.rank(); dim-- > 0;) {
    if (std::ranges::count(dims, dim) == 0) continue;
    if (call.assume().same(x.sizes[dim], 1)) {
      x = without(std::move(x), dim);
    } else {
      require(!call.assume().same(x.sizes[dim], 1),
              "a size that depends on data is one, which would change the rank");
    }
  }
  return {x};
}

Layouts unsqueeze(Call& call, Layout x) {
  const int dim = call.dim(1, x.rank() + 1);
  x.strides.insert(x.strides.begin() + dim, dim < x.rank() ? x.sizes[dim] * x.strides[dim] : 1);
  x.sizes.insert(x.sizes.begin() + dim, 1);
  return {x};
}

Layouts split_into(Call& call, const Layout& x, int dim, const Sizes& lengths) {
  Layouts parts;
  Expr start = 0;
  for (const Expr& length : lengths) {
    parts.push_back(narrowed(x, dim, start, call.assume().as_size(length)));
    start += call.assume().refined(length);
  }
  require(call.assume().same(start, x.sizes[dim]), "the lengths do not add up to the size");
  return parts;
}

Layouts split(Call& call, const Layout& x) {
  const int dim = existing_dim(call, x, 2);
  const Expr length = call.integer(1);
  Sizes lengths;
  Expr rest = x.sizes[dim];
  for (; call.assume().below(length, rest); rest = rest - length) {
    require(call.assume().below(0, length), "the length is not positive");
    lengths.push_back(length);
  }
  lengths.push_back(rest);
  return split_into(call, x, dim, lengths);
}

Layouts unbind(Call& call, const Layout& x) {
  const int dim = existing_dim(call, x, 1);
  Layouts parts = split_into(call, x, dim, Sizes(call.assume().specialize(x.sizes[dim]), 1));
  for (Layout& part : parts) part = without(std::move(part), dim);
  return parts;
}

Layouts unfold(Call& call, Layout x) {
  const Expr length = call.integer(2);
  const Expr step = call.integer(3);
  if (x.rank() == 0) return {{{length}, {0}, x.offset}};
  const int dim = call.dim(1, x.rank());
  require(!call.assume().below(x.sizes[dim], length), "the window does not fit");
  require(call.assume().below(0, step), "the step is not positive");
  x.sizes.push_back(length);
  x.strides.push_back(x.strides[dim]);
  x.sizes[dim] = call.assume().as_size(floordiv(x.sizes[dim] - length, step) + 1);
  x.strides[dim] *= step;
  return {x};
}

Sizes inferred_sizes(Call& call) {
  Sizes sizes = call.sizes(1);
  const Expr numel = call.assume().refined(call.type(0).numel());
  for (Expr& size : sizes) size = size == -1 ? size : call.assume().as_size(size);
  if (const auto open = std::ranges::find(sizes, -1); open != sizes.end()) {
    const Expr known = -product(sizes);
    require(call.assume().below(0, known), "the size to infer is ambiguous");
    *open = call.assume().as_size(floordiv(numel, known));
  }
  require(call.assume().same(product(sizes), numel), "the number of elements changes");
  return sizes;
}

/// Each run of dimensions that is contiguous within itself can be cut anew.
Layouts view(Call& call, const Layout& x) {
  Assumptions& assume = call.assume();
  Layout result{inferred_sizes(call), {}, x.offset};
  const bool is_late = std::ranges::any_of(result.sizes, &Expr::is_late) || x.numel().is_late();
  if (x.rank() == 0 || assume.same(x.numel(), 0) ||
      (is_late && same_strides(x.sizes, x.strides, contiguous_strides(x.sizes)))) {
    result.strides = result.sizes == x.sizes ? x.strides : contiguous_strides(result.sizes);
    return {result};
  }
  result.strides.resize(result.rank());
  int next = result.rank() - 1;
  for (int dim = x.rank() - 1; dim >= 0;) {
    const Expr step = x.strides[dim];
    Expr run = x.sizes[dim--];
    while (dim >= 0 && (assume.same(x.sizes[dim], 1) || assume.same(x.strides[dim], run * step)))
      run *= x.sizes[dim--];
    Expr taken = 1;
    for (; next >= 0 && (assume.below(taken, run) || assume.same(result.sizes[next], 1)); --next) {
      result.strides[next] = taken * step;
      taken *= result.sizes[next];
    }
    require(assume.same(taken, run), "the sizes do not suit the strides");
  }
  return {result};
}

/// The offset counts from the tensor's first element: the tracer rewrites it so.
Layout strided(Call& call, const Layout& x, int first) {
  return {call.sizes(first), call.sizes(first + 1),
          x.offset + (call.has(first + 2) ? call.integer(first + 2) : 0)};
}

ViewIndex strided_index(Call& call, int first) {
  const Layout& base = call.type(0);
  const Layout view = strided(call, base, first);
  require(is_nested(base, call.assume()), "the tensor overlaps itself");
  return {view.sizes, index_at(base, view.address(indices_over(view.sizes)))};
}

Tensor write_through(Call& call, const ViewIndex& view) {
  const Tensor base = call.tensor(0);
  require(call.assume().same(call.type(1).sizes, view.sizes), "the sizes of the view and the source differ");
  return scatter(Combiner::Replace, base, cast(expand(call.tensor(1), view.sizes), base.dtype()), view.index);
}

/// The scatter ops copy the whole storage of a tensor that has gaps, and keep its strides.
Sizes same_as_base(Call& call, const Sizes& sizes) {
  return is_nested(call.type(0), call.assume()) ? call.type(0).strides : strides::preserved(call, sizes);
}

void define_with_scatter(OpTable& table, std::string_view name, std::string_view scatter_name,
                         Layout (*rule)(Call&, Layout, int)) {
  table.define_view({name}, [rule](Call& call, Layout x) { return Layouts{rule(call, std::move(x), 1)}; });
  table.define(
      {scatter_name},
      [rule](Call& call) {
        const auto views = [&](Layout x) { return Layouts{rule(call, std::move(x), 2)}; };
        return write_through(call, view_indices(call.type(0).sizes, views)[0]);
      },
      same_as_base);
}

}  // namespace

void define_views(OpTable& table) {
  table.define_view({"alias", "detach"}, [](Call&, const Layout& x) { return Layouts{x}; });
  table.define_view({"t"}, [](Call&, const Layout& x) {
    require(x.rank() <= 2, "it takes a matrix");
    return Layouts{x.rank() < 2 ? x : transposed(x, 0, 1)};
  });
  table.define_view({"transpose.int"}, [](Call& call, const Layout& x) {
    return Layouts{transposed(x, call.dim(1, x.rank()), call.dim(2, x.rank()))};
  });
  table.define_view({"permute"},
                    [](Call& call, const Layout& x) { return Layouts{permuted(x, call.dims(1, x.rank()))}; });
  table.define_view({"expand"}, expand_view);
  table.define_view({"squeeze", "squeeze.dim", "squeeze.dims"}, squeeze);
  table.define_view({"unsqueeze"}, unsqueeze);
  table.define_view({"split.Tensor", "unsafe_split.Tensor"}, split);
  table.define_view({"split_with_sizes", "unsafe_split_with_sizes"}, [](Call& call, const Layout& x) {
    return split_into(call, x, existing_dim(call, x, 2), call.sizes(1));
  });
  table.define_view({"unbind.int"}, unbind);
  table.define_view({"unfold"}, unfold);
  define_with_scatter(table, "slice.Tensor", "slice_scatter", slice);
  define_with_scatter(table, "select.int", "select_scatter", select);
  define_with_scatter(table, "diagonal", "diagonal_scatter", diagonal);

  const auto reshaped = [](Call& call) { return reshape(call.tensor(0), inferred_sizes(call)); };
  table.define_view({"view", "_unsafe_view"}, view, reshaped);
  table.define_view(
      {"_reshape_alias"},
      [](Call& call, const Layout& x) { return Layouts{{call.sizes(1), call.sizes(2), x.offset}}; },
      reshaped);
  table.define_view(
      {"as_strided"}, [](Call& call, const Layout& x) { return Layouts{strided(call, x, 1)}; },
      [](Call& call) {
        const ViewIndex view = strided_index(call, 1);
        return reindex(call.tensor(0), view.sizes, view.index);
      });
  table.define(
      {"as_strided_scatter"},
      [](Call& call) {
        require(is_nested(strided(call, call.type(0), 2), call.assume()), "the view overlaps itself");
        return write_through(call, strided_index(call, 2));
      },
      same_as_base);
  table.define(
      {"copy"},
      [](Call& call) {
        return expand(copied(call, 1, call.type(0).dtype, call.flag(2)), call.type(0).sizes);
      },
      same_as_base);
}

}  // namespace firesteel

// Sums and moments that reductions and normalisations share. Reduced dimensions stay, as size one.
#pragma once

#include "ir/builder.h"

namespace firesteel {

inline Tensor sum(Tensor x, const Dims& dims) { return reduce(Combiner::Sum, x, dims, true); }

inline Tensor count_of(Tensor x, const Dims& dims) {
  return x.builder->iota(product(permuted(x.sizes(), dims)), {}, x.dtype());
}

inline Tensor mean(Tensor x, const Dims& dims) { return sum(x, dims) / count_of(x, dims); }

struct Moments {
  Tensor mean;
  Tensor centered;
  Tensor squared_error;  // summed
};

/// Two passes, since E[x^2] - E[x]^2 cancels badly under a large mean.
inline Moments moments(Tensor x, const Dims& dims) {
  const Tensor center = mean(x, dims);
  const Tensor centered = x - center;
  return {center, centered, sum(centered * centered, dims)};
}

/// The last `count` dimensions of a tensor of this rank.
inline Dims last_dims(int rank, int count) {
  require(count <= rank, "it needs ", count, " dimensions");
  const Dims all = all_dims(rank);
  return {all.end() - count, all.end()};
}

}  // namespace firesteel

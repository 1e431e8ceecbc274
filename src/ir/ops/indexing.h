#pragma once

#include "ir/ops/op_table.h"

namespace firesteel {

/// How an op treats an index outside [0, size).
struct IndexRules {
  bool wraps;             // a negative index counts from the end
  const char* exception;  // what eager raises
};

/// `index` as int64 within [0, size). A bad element becomes zero and makes the call raise.
Tensor checked_index(Tensor index, const Expr& size, IndexRules rules);

/// `x[..., index[i, j, k], ...]` with the index at `dim`, and each other dimension as it is.
Tensor gather_along(Tensor x, int dim, Tensor index);
/// The slices of `x` along `dim` that the vector `index` names.
Tensor select_along(Tensor x, int dim, Tensor index);

}  // namespace firesteel

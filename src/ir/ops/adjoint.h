// The gradient of an op that is linear in its tensor, read off the op's own decomposition.
#pragma once

#include "ir/ops/op_table.h"

namespace firesteel {

/// The gradient of the first argument of `op`, which has these sizes. `others` are its other
/// arguments, and the call's first is the gradient of its result.
Tensor adjoint(Call& call, const std::string& op, const Sizes& sizes, Attributes others);

}  // namespace firesteel

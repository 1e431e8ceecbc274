// The arguments that factory functions share.
#pragma once

#include "ir/ops/op_table.h"

namespace firesteel {

/// Reads the arguments (dtype, layout, device, pin_memory) that start at `position`.
DType dtype_option(const Call& call, int position, DType otherwise);
Sizes checked_sizes(const Call& call, int position);
/// The operand as `dtype`, on the call's device, wherever it is now.
Tensor copied(Call& call, int position, DType dtype, bool non_blocking);

}  // namespace firesteel

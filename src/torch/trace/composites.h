// Our own forms of the composite ops whose C++ code in PyTorch would fix a size, or stop at one that
// depends on data. They run above autograd, as PyTorch's do.
#pragma once

#include <ATen/core/ivalue.h>

#include <unordered_map>

namespace firesteel {

/// Gives nothing to leave the call to PyTorch's form.
using Composite = std::optional<at::Tensor> (*)(c10::ArrayRef<c10::IValue> args);

const std::unordered_map<std::string, Composite>& composites();

}  // namespace firesteel

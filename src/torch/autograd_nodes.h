// PyTorch's versions differ in the kind of pointer that holds an autograd node.
#pragma once

#include <torch/csrc/autograd/function.h>

namespace firesteel {

using NodePointer = decltype(torch::autograd::Edge::function);

template <class Derived, class... Args>
auto make_node(Args&&... args) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Derived>) {
    return c10::make_intrusive<Derived>(std::forward<Args>(args)...);
  } else {
    return std::make_shared<Derived>(std::forward<Args>(args)...);
  }
}

}  // namespace firesteel

#pragma once

#include <memory>
#include <type_traits>
#include <utility>

namespace firesteel {

template <class Signature>
class FunctionRef;

/// A callable that is borrowed for the length of a call, so it never allocates.
template <class Result, class... Args>
class FunctionRef<Result(Args...)> {
 public:
  template <class Callable>
    requires(!std::is_same_v<Callable, FunctionRef> &&
             std::is_invocable_r_v<Result, const Callable&, Args...>)
  FunctionRef(const Callable& callable)
      : target_(std::addressof(callable)), invoke_([](const void* target, Args... args) -> Result {
          return (*static_cast<const Callable*>(target))(std::forward<Args>(args)...);
        }) {}

  Result operator()(Args... args) const { return invoke_(target_, std::forward<Args>(args)...); }

 private:
  const void* target_;
  Result (*invoke_)(const void*, Args...);
};

}  // namespace firesteel

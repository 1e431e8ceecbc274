#include "torch/trace/interception.h"

#include <c10/core/impl/PyInterpreterHooks.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <mutex>
#include <unordered_map>
#include "torch/conversions.h"
#include "torch/trace/composites.h"

namespace firesteel {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

thread_local OpRecorder* this_threads_recorder = nullptr;

/// Older versions cannot be asked, and register nothing for the key themselves.
bool falls_through(const auto& op) {
  if constexpr (requires { op.lookup(DispatchKeySet()); })
    return op.lookup(DispatchKeySet(DispatchKey::Fake)).isFallthrough();
  return false;
}

/// A subclass may work out its results' types on fake or meta tensors of its own.
bool is_aside(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
  bool has_meta = false;
  bool has_ours = false;
  for (const c10::IValue& arg : torch::jit::last(stack, op.schema().arguments().size())) {
    has_meta |= arg.isDevice() && arg.toDevice().is_meta();
    if (!arg.isTensor() && !arg.isTensorList()) continue;
    for_each_leaf(arg, [&](const c10::IValue& leaf) {
      const DispatchKeySet keys = leaf.toTensor().key_set();
      (keys.has(DispatchKey::Fake) ? has_ours : has_meta) |= keys.has_backend(c10::BackendComponent::MetaBit);
    });
  }
  return has_meta && !has_ours;
}

/// Older versions put our key above Python's, and would switch it off while a subclass dispatches.
void dispatch_in_python(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const DispatchKeySet above =
      DispatchKeySet(DispatchKeySet::FULL) - DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::Fake);
  const c10::impl::ExcludeDispatchKeyGuard below_autograd(above.remove(DispatchKey::Fake));
  (*c10::impl::getGlobalPyInterpreter())->dispatch(op, stack);
}

/// PyTorch's own C++ FakeTensor, and other libraries, use this key too. Their calls pass through.
class Interceptor final : public c10::OperatorKernel {
 public:
  explicit Interceptor(const c10::OperatorHandle& op) {
    if (op.hasComputedKernelForDispatchKey(DispatchKey::Fake) && !falls_through(op)) {
      previous_ = op.getComputedKernelForDispatchKey(DispatchKey::Fake);
    }
  }

  void operator()(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) const {
    if (this_threads_recorder != nullptr && !c10::impl::dispatch_mode_enabled() && !is_aside(op, *stack))
      return keys.has(DispatchKey::Python) ? dispatch_in_python(op, stack)
                                           : this_threads_recorder->record(op, *stack);
    if (previous_) return previous_->callBoxed(op, keys, stack);
    op.redispatchBoxed(keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::Fake), stack);
  }

 private:
  std::optional<c10::SafeKernelFunction> previous_;
};

/// Trace tensors have the Meta key, so this is where autograd would expand a composite op for them.
class CompositeInterceptor final : public c10::OperatorKernel {
 public:
  explicit CompositeInterceptor(const c10::OperatorHandle& op)
      : previous_(op.getComputedKernelForDispatchKey(DispatchKey::AutogradMeta)) {}

  void operator()(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) const {
    this_threads_recorder != nullptr ? run_composite(op, *stack) : previous_.callBoxed(op, keys, stack);
  }

 private:
  c10::SafeKernelFunction previous_;
};

/// Registering over another kernel is meant, so the warning about it is dropped.
class Silence final : public c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

c10::impl::LocalDispatchKeySet keys_for(const OpRecorder* recorder) {
  c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  if (recorder == nullptr) {
    keys.included_ = c10::default_included_set;
    keys.excluded_ = c10::default_excluded_set;
  } else {
    // In the thread's own set, the key also catches ops that take no tensor.
    keys.included_ = keys.included_.add(DispatchKey::Fake);
    keys.excluded_ = keys.excluded_.remove(DispatchKey::Fake);
  }
  return keys;
}

}  // namespace

/// A key has one fallback, and it may be taken, so each op gets a kernel of its own.
void intercept_new_ops() {
  static std::mutex mutex;
  // Never freed: the dispatcher may be gone first when the process ends.
  static auto* registered = new std::unordered_multimap<c10::OperatorName, c10::RegistrationHandleRAII>();
  const std::scoped_lock lock(mutex);
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (registered->contains(name)) continue;
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op) continue;
    const auto add = [&](DispatchKey key, auto interceptor) {
      auto kernel =
          c10::KernelFunction::makeFromBoxedKernel(c10::BoxedKernel::makeFromFunctor(std::move(interceptor)));
      registered->emplace(
          name, dispatcher.registerImpl(name, key, std::move(kernel), std::nullopt, nullptr, "firesteel"));
    };
    add(DispatchKey::Fake, std::make_unique<Interceptor>(*op));
    if (composites().contains(c10::toString(name)))
      add(DispatchKey::AutogradMeta, std::make_unique<CompositeInterceptor>(*op));
  }
}

OpRecorder* current_recorder() { return this_threads_recorder; }

void run_composite(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const auto own = composites().find(c10::toString(op.operator_name()));
  const size_t count = op.schema().arguments().size();
  const std::optional<at::Tensor> result =
      own == composites().end() ? std::nullopt : own->second(torch::jit::last(stack, count));
  if (!result) return op.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, stack);
  torch::jit::drop(stack, count);
  stack.emplace_back(*result);
}

Interception::Interception(OpRecorder* recorder) : outer_(this_threads_recorder), keys_(keys_for(recorder)) {
  this_threads_recorder = recorder;
}

Interception::~Interception() { this_threads_recorder = outer_; }

}  // namespace firesteel

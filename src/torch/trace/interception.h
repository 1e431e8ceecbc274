// Catches ops below autograd, at the Fake dispatch key. What differs between PyTorch versions in
// doing so stays in here.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace firesteel {

class OpRecorder {
 public:
  virtual ~OpRecorder() = default;
  /// Replaces the op's arguments, on top of the stack, by its results.
  virtual void record(const c10::OperatorHandle& op, torch::jit::Stack& stack) = 0;
  /// The random ops on its device take this seed, instead of a new one.
  virtual void use_seed(const at::Tensor& seed) = 0;
};

/// Makes the ops that have been defined since the last call reach a recorder too.
void intercept_new_ops();
OpRecorder* current_recorder();

/// Expands a composite op, in our own way if we have one.
void run_composite(const c10::OperatorHandle& op, torch::jit::Stack& stack);

/// While it lives, this thread's ops go to `recorder`, or to PyTorch as usual if that is null.
class Interception {
 public:
  explicit Interception(OpRecorder* recorder);
  Interception(const Interception&) = delete;
  Interception& operator=(const Interception&) = delete;
  ~Interception();

 private:
  OpRecorder* outer_;
  c10::impl::ForceDispatchKeyGuard keys_;
};

}  // namespace firesteel

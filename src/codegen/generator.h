// What a target provides, and the compilation of kernels that all targets share.
#pragma once

#include <memory>
#include <span>

#include <atomic>
#include "cache/store.h"
#include "schedule/loop_ir.h"

namespace firesteel {

struct NamedKernel {
  const Kernel* kernel;
  std::string name;
};

struct LoadedKernel {
  virtual ~LoadedKernel() = default;

  std::shared_ptr<void> code;  // is unloaded when the last kernel in it goes
};

class Generator {
 public:
  virtual ~Generator() = default;

  /// All that the code depends on, other than the kernel and this build.
  virtual std::string identity() const = 0;
  /// Loaded code serves only the place that it was loaded for, such as one GPU.
  virtual int place() const { return 0; }
  /// Kernels that have the same essence can share code, and `bind` can launch it for any of them. It
  /// depends on the traced sizes too, which a kernel's text leaves out.
  virtual std::string essence(const Kernel& kernel) const = 0;
  /// Gives one object file. Several threads may call this at once.
  virtual std::string compile(std::span<const NamedKernel> kernels) const = 0;
  virtual std::shared_ptr<void> load(const std::string& object) const = 0;
  virtual std::shared_ptr<const LoadedKernel> bind(const NamedKernel& kernel,
                                                   std::shared_ptr<void> code) const = 0;
  /// The generated code, for people to read.
  virtual std::string listing(const NamedKernel& kernel) const = 0;

  /// The name holds a hash of the essence.
  NamedKernel named(const Kernel& kernel) const;
};

/// Counts one compilation's work. Any thread may read it meanwhile.
struct Progress {
  std::atomic<int64_t> kernels_compiled;
  std::atomic<int64_t> kernels_loaded;
  std::atomic<int64_t> sizes_done;
};

/// Compiles, on up to `threads` threads, those kernels that no live program has, nor `store` if there is one.
std::vector<std::shared_ptr<const LoadedKernel>> compile_kernels(const Generator& generator,
                                                                 const std::vector<NamedKernel>& kernels,
                                                                 int64_t threads, cache::Store* store,
                                                                 Progress& progress);

}  // namespace firesteel

// Compiles kernels with NVRTC, and launches them.
#pragma once

#include "codegen/cuda/driver.h"
#include "codegen/cuda/tensor_map.h"
#include "codegen/generator.h"

namespace firesteel::cuda {

struct CompiledKernel : LoadedKernel {
  Handle function = nullptr;
  int threads = 0;
  Expr blocks;
  int64_t most_blocks = 0;  // that are launched; each then takes several turns
  Expr scratch_bytes;
  std::vector<int> sizes;
  unsigned shared_bytes = 0;
  std::vector<TensorMap> maps;  // whose buffers count among the pointers
  bool can_overlap = false;

  /// `pointers` are the buffers that callers see, and then the scratch memory. With `overlaps`, it
  /// may start before the kernel ahead of it in the stream has ended. Gives false if it has no work.
  bool launch(std::span<void*> pointers, std::span<const int64_t> size_values, Handle stream,
              bool overlaps) const;
};

/// For the current device, which is number `device`.
class Compiler final : public Generator {
 public:
  explicit Compiler(int device);

  bool runs_tiles() const;

  std::string identity() const override;
  int place() const override { return device_; }
  std::string essence(const Kernel& kernel) const override;
  std::string compile(std::span<const NamedKernel> kernels) const override;
  std::shared_ptr<void> load(const std::string& object) const override;
  std::shared_ptr<const LoadedKernel> bind(const NamedKernel& kernel,
                                           std::shared_ptr<void> code) const override;
  std::string listing(const NamedKernel& kernel) const override;

 private:
  void prepare_rows(const NamedKernel& named, CompiledKernel& kernel) const;
  void prepare_tiles(const Kernel& source, CompiledKernel& kernel) const;

  int device_;
  int architecture_;  // such as 90
  int processors_;
};

}  // namespace firesteel::cuda

// Compiles kernels to machine code in this process.
#pragma once

#include <memory>
#include <span>

#include "codegen/generator.h"
#include "library/cpu/contractions.h"
#include "schedule/loop_ir.h"

namespace firesteel::cpu {

/// What every kernel takes. A failed check stores its number, from one, in `failure`. `sizes`
/// holds at least two words, since a masked load may read them in place of its own address.
#define FIRESTEEL_KERNEL_PARAMETERS void *const *buffers, const int64_t *sizes, int32_t *failure
/// Runs the units of work from `begin` to `end`, of which there is at least one.
using RowsFunction = void (*)(FIRESTEEL_KERNEL_PARAMETERS, void* scratch, int64_t begin, int64_t end);
using EpilogueFunction = void (*)(FIRESTEEL_KERNEL_PARAMETERS, const Tile* tile);
#undef FIRESTEEL_KERNEL_PARAMETERS

/// Memory that an epilogue reads or writes along with its tile. Columns are adjacent.
struct Stream {
  int buffer;
  DType dtype;
  bool is_written;
  Expr offset;
  Expr batch_stride;
  Expr row_stride;
};

struct CompiledKernel : LoadedKernel {
  RowsFunction rows = nullptr;
  EpilogueFunction epilogue = nullptr;
  Expr units;
  Expr cycles;
  Expr scratch_bytes;  // for each thread
  std::vector<Stream> streams;
};

class Jit final : public Generator {
 public:
  explicit Jit(Isa isa) : isa_(isa) {}

  std::string identity() const override;
  std::string essence(const Kernel& kernel) const override;
  std::string compile(std::span<const NamedKernel> kernels) const override;
  std::shared_ptr<void> load(const std::string& object) const override;
  std::shared_ptr<const LoadedKernel> bind(const NamedKernel& kernel,
                                           std::shared_ptr<void> code) const override;
  std::string listing(const NamedKernel& kernel) const override;

 private:
  Isa isa_;
};

}  // namespace firesteel::cpu

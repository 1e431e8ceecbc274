// Compiles kernels to machine code in this process.
#pragma once

#include <memory>
#include <span>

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

struct CompiledKernel {
  RowsFunction rows = nullptr;
  EpilogueFunction epilogue = nullptr;
  Expr units;
  Expr cycles;
  Expr scratch_bytes;          // for each thread
  std::shared_ptr<void> code;  // is unloaded when the last kernel in it goes
};

struct CompiledKernels {
  std::vector<std::shared_ptr<const CompiledKernel>> kernels;
  int64_t newly_compiled = 0;
};

/// Compiles, on up to `threads` threads, the kernels whose text no live program has compiled yet.
CompiledKernels compile_kernels(std::span<const Kernel> kernels, std::span<const std::string> texts, Isa isa,
                                int64_t threads);

/// The kernel's machine code, as text.
std::string assembly_of(const Kernel& kernel, Isa isa);

}  // namespace firesteel::cpu

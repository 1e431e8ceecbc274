#pragma once

#include <string>

#include "codegen/cpu/vector_plan.h"

namespace llvm {
class Function;
class Module;
}  // namespace llvm

namespace firesteel::cpu {

/// The symbol under which generated code calls Microkernels::transpose_bits.
inline constexpr std::string_view kTransposeSymbol = "firesteel_transpose";

/// Where each local buffer starts in a thread's scratch memory, in bytes, and last the total.
Sizes scratch_layout(const Kernel& kernel, const VectorPlan& plan);

/// Adds a function with the signature of RowsFunction, or of EpilogueFunction.
llvm::Function* emit_kernel(llvm::Module& module, const std::string& name, const Kernel& kernel,
                            const VectorPlan& plan, Isa isa);

}  // namespace firesteel::cpu

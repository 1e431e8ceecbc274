// The kinds of code that are generated, and what lowering knows of the machine and its settings.
#pragma once

#include <cstdint>
#include <string>

namespace firesteel {

enum class Target : uint8_t { Cpu, Cuda };

struct Capabilities {
  /// The CPU has bfloat16 dot products, which our matrix products use, but not our convolutions.
  bool bfloat16_dot_products = false;
  /// The CPU has matrix units (AMX) for bfloat16, which only PyTorch's kernels use.
  bool bfloat16_matrix_units = false;
  /// cuDNN may round float32 to TF32, and so use tensor cores.
  bool tf32_convolutions = false;
  /// Each run must give the same bits, which rules out atomic sums.
  bool deterministic = false;
  /// CPU tensors get CUDA kernels too. Tests run those on an emulator.
  bool emulates_cuda = false;
  /// Whether our tile kernels run on a GPU. Asking loads the driver.
  bool (*runs_tiles)(const std::string& device) = nullptr;

  Target target_for(const std::string& device) const {
    return device != "cpu" || emulates_cuda ? Target::Cuda : Target::Cpu;
  }
};

}  // namespace firesteel

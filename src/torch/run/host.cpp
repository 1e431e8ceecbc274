#include "torch/run/host.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <ATen/core/ivalue.h>
#include <ATen/cpu/Utils.h>
#include <torch/csrc/stable/c/shim.h>

#include <ATen/Context.h>

#include "codegen/cuda/compiler.h"

namespace firesteel {
namespace {

std::atomic<bool> cuda_is_emulated = false;

class TorchThreads final : public ThreadPool {
 public:
  int64_t size() const override { return at::get_num_threads(); }

  // The C entry point is compiled with PyTorch's own OpenMP runtime, whatever compiles this file.
  void run(int64_t count, FunctionRef<void(int64_t)> task) const override {
    if (count == 1) return task(0);
    const auto run_some = [](int64_t begin, int64_t end, void* context) {
      for (int64_t index = begin; index < end; ++index)
        (*static_cast<FunctionRef<void(int64_t)>*>(context))(index);
    };
    TORCH_CHECK(torch_parallel_for(0, count, 1, run_some, &task) == AOTI_TORCH_SUCCESS,
                "a kernel could not allocate its scratch memory");
  }
};

}  // namespace

cpu::Isa host_isa() {
  static const std::string kCapability = at::get_cpu_capability();
  if (kCapability == "AVX512") return cpu::Isa::Avx512;
  return kCapability == "AVX2" ? cpu::Isa::Avx2 : cpu::Isa::Baseline;
}

Capabilities host_capabilities() {
  const bool has_dot_products = cpu::can_multiply_pairs(host_machine().kernels);
  return {.bfloat16_dot_products = has_dot_products,
          .bfloat16_matrix_units = has_dot_products && at::cpu::get_cpu_capabilities()["amx_bf16"].toBool(),
          .tf32_convolutions = at::globalContext().allowTF32CuDNN(at::Float32Op::CONV),
          .deterministic = at::globalContext().deterministicAlgorithms(),
          .emulates_cuda = cuda_is_emulated,
          .runs_tiles = [](const std::string& device) {
            return cuda::Compiler(std::max<int>(c10::Device(device).index(), 0)).runs_tiles();
          }};
}

void emulate_cuda(bool emulates) { cuda_is_emulated = emulates; }

bool is_aligned(const at::Tensor& tensor) {
  return (tensor.is_cpu() && !cuda_is_emulated) ||
         reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
}

const cpu::Machine& host_machine() {
  static const TorchThreads kThreads;
  static const cpu::Machine kMachine{cpu::microkernels_for(host_isa()), kThreads};
  return kMachine;
}

}  // namespace firesteel

#include "torch/run/host.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <ATen/core/ivalue.h>
#include <ATen/cpu/Utils.h>
#include <sys/mman.h>
#include <torch/csrc/stable/c/shim.h>

#include <mutex>

#include <ATen/Context.h>
#include "support/numbers.h"

namespace firesteel {
namespace {

constexpr int64_t kHugePage = int64_t{2} << 20;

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

struct Pool {
  std::mutex mutex;
  std::vector<Arena::Block> blocks;
};

Pool& pool() {
  static auto* pool = new Pool();  // programs may outlive static destructors
  return *pool;
}

void unmap(Arena::Block block) {
  if (block.data != nullptr) munmap(block.data, block.bytes);
}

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
          .emulates_cuda = cuda_is_emulated};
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

void prefer_huge_pages(void* data, int64_t bytes) {
  const auto begin = reinterpret_cast<intptr_t>(data);
  const int64_t skipped = round_up(begin, kHugePage) - begin;
  if (bytes - skipped >= kHugePage)
    madvise(static_cast<char*>(data) + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
}

Arena::Arena(int64_t bytes) {
  if (bytes == 0) return;
  {
    const std::scoped_lock lock(pool().mutex);
    if (!pool().blocks.empty()) {
      block_ = pool().blocks.back();
      pool().blocks.pop_back();
    }
  }
  if (block_.bytes >= bytes) return;
  unmap(std::exchange(block_, {}));
  bytes = round_up(bytes, kHugePage);
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  TORCH_CHECK_WITH(OutOfMemoryError, data != MAP_FAILED, "not enough memory: a compiled graph needs ", bytes,
                   " bytes for its intermediate results");
  prefer_huge_pages(data, bytes);
  block_ = {static_cast<std::byte*>(data), bytes};
}

Arena::~Arena() {
  if (block_.data == nullptr) return;
  const std::scoped_lock lock(pool().mutex);
  pool().blocks.push_back(block_);
}

void Arena::trim() {
  const std::scoped_lock lock(pool().mutex);
  for (const Block& block : std::exchange(pool().blocks, {})) unmap(block);
}

}  // namespace firesteel

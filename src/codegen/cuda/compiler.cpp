#include "codegen/cuda/compiler.h"

#include <algorithm>
#include <mutex>

#include "codegen/cuda/emitter.h"
#include "device_library_text.h"
#include "support/errors.h"
#include "support/numbers.h"

namespace firesteel::cuda {
namespace {

constexpr size_t kMostMaps = 5;
constexpr int kHopper = 90;

enum Attribute : uint8_t { kProcessors = 16, kMajor = 75, kMinor = 76 };

int attribute_of(int device, Attribute attribute) {
  int value = 0;
  succeed(driver().device_attribute(&value, attribute, device));
  return value;
}

/// The newest that NVRTC knows and that is no newer than the GPU.
int nearest_architecture(int wanted) {
  int count = 0;
  nvrtc().architecture_count(&count);
  std::vector<int> known(count);
  nvrtc().architectures(known.data());
  std::erase_if(known, [&](int architecture) { return architecture > wanted; });
  ensure(!known.empty(), "this NVRTC no longer compiles for GPUs of compute capability ", wanted / 10, '.',
         wanted % 10);
  return std::ranges::max(known);
}

class NvrtcProgram {
 public:
  explicit NvrtcProgram(const std::string& source) {
    ensure(nvrtc().create(&handle_, source.c_str(), "kernels.cu", 0, nullptr, nullptr) == 0,
           "NVRTC ran out of memory");
  }
  NvrtcProgram(const NvrtcProgram&) = delete;
  NvrtcProgram& operator=(const NvrtcProgram&) = delete;
  ~NvrtcProgram() { nvrtc().destroy(&handle_); }

  bool compile(std::span<const char* const> options) {
    return nvrtc().compile(handle_, static_cast<int>(options.size()), options.data()) == 0;
  }

  std::string read(int (*size_of)(Handle, size_t*), int (*contents_of)(Handle, char*)) const {
    size_t size = 0;
    size_of(handle_, &size);
    std::string contents(size, '\0');
    contents_of(handle_, contents.data());
    return contents;
  }

 private:
  Handle handle_ = nullptr;
};

}  // namespace

bool CompiledKernel::launch(std::span<void*> pointers, std::span<const int64_t> size_values, Handle stream,
                            bool overlaps) const {
  const int64_t wanted = blocks.evaluate(size_values);
  if (wanted <= 0) return false;
  ensure(wanted <= INT32_MAX, "a kernel has more blocks than a GPU can launch");
  thread_local std::vector<void*> arguments;
  arguments.clear();
  for (void*& pointer : pointers) arguments.push_back(static_cast<void*>(&pointer));
  for (const int size : sizes) arguments.push_back(const_cast<int64_t*>(&size_values[size]));
  std::array<TensorMap::Encoded, kMostMaps> encoded;
  for (size_t k = 0; k < maps.size(); ++k)
    arguments.push_back(&(encoded.at(k) = maps[k].encode(pointers[maps[k].buffer])));
  LaunchAttribute overlap{LaunchAttribute::kMayOverlapPrevious, {1}};
  const LaunchConfig config{
      .grid = {static_cast<unsigned>(ceil_div(wanted, ceil_div(wanted, most_blocks))), 1, 1},
      .block = {static_cast<unsigned>(threads), 1, 1},
      .shared_bytes = shared_bytes,
      .stream = stream,
      .attributes = &overlap,
      .attribute_count = overlaps && can_overlap ? 1U : 0U};
  succeed(driver().launch(&config, function, arguments.data(), nullptr));
  return true;
}

Compiler::Compiler(int device)
    : device_(device),
      architecture_(attribute_of(device, kMajor) * 10 + attribute_of(device, kMinor)),
      processors_(attribute_of(device, kProcessors)) {}

bool Compiler::runs_tiles() const {
  return architecture_ == kHopper && nearest_architecture(kHopper) == kHopper;
}

std::string Compiler::identity() const {
  int major = 0;
  int minor = 0;
  nvrtc().version(&major, &minor);
  return concat("cuda sm_", architecture_, ", NVRTC ", major, '.', minor);
}

/// The number of rows is often just that of the blocks, so programs for different sizes share much.
std::string Compiler::essence(const Kernel& kernel) const { return listing({&kernel, "kernel"}); }

std::string Compiler::compile(std::span<const NamedKernel> kernels) const {
  std::string source(kDeviceLibraryText);
  const bool has_tiles =
      std::ranges::any_of(kernels, [](const NamedKernel& each) { return each.kernel->is_epilogue; });
  if (has_tiles) source += kTileLibraryText;
  for (const NamedKernel& kernel : kernels) source += listing(kernel);
  // For a GPU that is newer than NVRTC, the driver compiles PTX.
  const int nearest = nearest_architecture(architecture_);
  const bool is_exact = nearest == architecture_;
  const std::string target =
      concat("--gpu-architecture=", is_exact ? "sm_" : "compute_", nearest, has_tiles ? "a" : "");
  NvrtcProgram program(source);
  if (!program.compile(std::array{target.c_str(), "--std=c++17", "--fmad=false", "--disable-warnings"}))
    fail("NVRTC: ", program.read(nvrtc().log_size, nvrtc().log).c_str());
  return is_exact ? program.read(nvrtc().cubin_size, nvrtc().cubin)
                  : program.read(nvrtc().ptx_size, nvrtc().ptx);
}

std::shared_ptr<void> Compiler::load(const std::string& object) const {
  ensure_context(device_);
  Handle module = nullptr;
  succeed(driver().load_module(&module, object.data()));
  // A CUDA graph of the user's may still launch its kernels after their program is gone, so it stays for
  // good.
  static std::mutex mutex;
  static auto* kept = new std::vector<std::shared_ptr<void>>();
  const std::scoped_lock lock(mutex);
  return kept->emplace_back(module, [](Handle) {});
}

std::shared_ptr<const LoadedKernel> Compiler::bind(const NamedKernel& named,
                                                   std::shared_ptr<void> code) const {
  const auto kernel = std::make_shared<CompiledKernel>();
  succeed(driver().find_function(&kernel->function, code.get(), named.name.c_str()));
  kernel->most_blocks = INT32_MAX;
  named.kernel->is_epilogue ? prepare_tiles(*named.kernel, *kernel) : prepare_rows(named, *kernel);
  // Before CUDA 12.3, a graph could not hold kernels that overlap.
  int version = 0;
  succeed(driver().version(&version));
  kernel->can_overlap = nearest_architecture(architecture_) >= 90 && version >= 12030;
  return kernel;
}

void Compiler::prepare_rows(const NamedKernel& named, CompiledKernel& kernel) const {
  const KernelPlan plan = plan_threads(*named.kernel);
  kernel.threads = plan.threads;
  kernel.blocks = plan.blocks();
  kernel.scratch_bytes = plan.scratch_bytes;
  kernel.sizes = emit_kernel(named.name, *named.kernel, plan).sizes;
  if (!plan.has_prelude) return;
  constexpr int kMostResident = 4;  // which leaves room for the next kernel to start
  int resident = 0;
  succeed(driver().resident_blocks(&resident, kernel.function, plan.threads, 0));
  kernel.most_blocks = std::clamp(resident, 1, kMostResident) * processors_;
}

void Compiler::prepare_tiles(const Kernel& source, CompiledKernel& kernel) const {
  constexpr int kMostSharedBytes = 8;
  const TilePlan plan = plan_tiles(source, processors_);
  kernel.threads = plan.threads;
  kernel.blocks = plan.blocks;

  if (plan.tiling.is_persistent) kernel.most_blocks = processors_;
  kernel.shared_bytes = plan.shared_bytes;
  kernel.maps = plan.maps;
  for (TensorMap& map : kernel.maps) {
    map.buffer = static_cast<int>(std::ranges::count_if(
        std::span(source.buffers).first(map.buffer),
        [](const KernelBuffer& buffer) { return buffer.role < KernelBuffer::Role::Local; }));
  }
  succeed(driver().set_attribute(kernel.function, kMostSharedBytes, plan.shared_bytes));
}

std::string Compiler::listing(const NamedKernel& kernel) const {
  if (kernel.kernel->is_epilogue)
    return emit_kernel(kernel.name, *kernel.kernel, plan_tiles(*kernel.kernel, processors_)).text;
  return emit_kernel(kernel.name, *kernel.kernel, plan_threads(*kernel.kernel)).text;
}

}  // namespace firesteel::cuda

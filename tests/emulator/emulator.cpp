// Stands in for the CUDA driver and NVRTC, so that generated CUDA runs on a machine without a GPU.
// Each source goes through the real NVRTC, which must accept it, and then through the host compiler.
#define FIRESTEEL_EMULATOR
#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <boost/context/fiber.hpp>
#include <boost/context/pooled_fixedsize_stack.hpp>
#include <fstream>
#include <mutex>
#include <regex>
#include <vector>

#include "codegen/cuda/driver.h"
#include "kernel_environment.h"
#include "support/text.h"

namespace {

using boost::context::fiber;
using firesteel::concat;
using firesteel::cuda::Handle;

constexpr int kFailed = 1;

template <class... Args>
int real_nvrtc(const char* symbol, Args... args) {
  static void* library = dlopen(std::getenv("EMULATOR_NVRTC"), RTLD_LAZY);
  return reinterpret_cast<int (*)(Args...)>(dlsym(library, symbol))(args...);
}

struct Program {
  std::string source;
  std::string result;  // the path of a library, or a log
};

std::string errors_by_nvrtc(const std::string& source, int count, const char* const* options) {
  Handle program = nullptr;
  real_nvrtc("nvrtcCreateProgram", &program, source.c_str(), "kernels.cu", 0, nullptr, nullptr);
  std::string log;
  if (real_nvrtc("nvrtcCompileProgram", program, count, options) != 0) {
    size_t size = 0;
    real_nvrtc("nvrtcGetProgramLogSize", program, &size);
    log.resize(size);
    real_nvrtc("nvrtcGetProgramLog", program, log.data());
  }
  real_nvrtc("nvrtcDestroyProgram", &program);
  return log;
}

Machine machine;

/// Runs one block. Each thread goes as far as it can, so a missing barrier shows as a wrong result.
class Block {
 public:
  Block(void (*entry)(void**), void** arguments, int threads) : waiting_(threads) {
    static boost::context::pooled_fixedsize_stack stacks(size_t{64} << 10);
    current = this;
    for (int thread = 0; thread < threads; ++thread) {
      threads_.emplace_back(std::allocator_arg, stacks, [=, this](fiber&& scheduler) {
        scheduler_ = std::move(scheduler);
        entry(arguments);
        return std::move(scheduler_);
      });
    }
  }

  /// Gives false if threads wait for others that never come.
  bool run(bool backwards) {
    const int count = static_cast<int>(threads_.size());
    for (bool moved = true; moved;) {
      moved = false;
      for (int k = 0; k < count; ++k) {
        const int thread = backwards ? count - 1 - k : k;
        if (!threads_[thread] || waiting_[thread] != 0) continue;
        machine.thread.x = thread;
        threads_[thread] = std::move(threads_[thread]).resume();
        moved = true;
      }
      for (int first = 0; first < count; first += 32) release(first, 32, 32);
      for (const int first_threads : {128, 256}) {
        if (first_threads < count) release(0, first_threads, first_threads);
      }
      release(0, count, Machine::kWholeBlock);
      if (std::exchange(machine.has_new_phase, false)) std::ranges::replace(waiting_, Machine::kAnyPhase, 0);
    }
    return std::ranges::none_of(threads_, [](const fiber& thread) { return static_cast<bool>(thread); });
  }

  static void wait_for(int threads) {
    current->waiting_[machine.thread.x] = threads;
    fiber scheduler = std::move(current->scheduler_).resume();
    current->scheduler_ = std::move(scheduler);
  }

 private:
  void release(int first, int count, int barrier) {
    const auto begin = waiting_.begin() + first;
    if (std::count(begin, begin + count, barrier) == count) std::fill_n(begin, count, 0);
  }

  static inline Block* current = nullptr;
  std::vector<int> waiting_;
  std::vector<fiber> threads_;
  fiber scheduler_;
};

int give(int value, int* result) {
  *result = value;
  return 0;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
#pragma GCC visibility push(default)
extern "C" {

int nvrtcVersion(int* major, int* minor) { return give(0, major) + give(0, minor); }
int nvrtcGetNumSupportedArchs(int* count) { return give(1, count); }
int nvrtcGetSupportedArchs(int* architectures) { return give(90, architectures); }

int nvrtcCreateProgram(Program** program, const char* source) {
  *program = new Program{source};
  return 0;
}

int nvrtcCompileProgram(Program* program, int count, const char* const* options) {
  program->result = errors_by_nvrtc(program->source, count, options);
  if (!program->result.empty()) return kFailed;
  static std::atomic<int> programs = 0;
  const std::string stem = concat(std::getenv("EMULATOR_FOLDER"), '/', getpid(), '_', programs++);
  std::ofstream file(stem + ".cpp");
  file << program->source;
  const std::regex kernel(R"(\) (firesteel_\w+)\()");
  for (std::sregex_iterator name(program->source.begin(), program->source.end(), kernel), end; name != end;
       ++name)
    file << "extern \"C\" void call_" << name->str(1) << "(void** arguments) { call_with(" << name->str(1)
         << ", arguments); }\n";
  file.close();
  program->result = stem + ".so";
  const std::string command =
      concat(FIRESTEEL_KERNEL_COMPILER, " '", stem, ".cpp' -o '", program->result, "'");
  return std::system(command.c_str());  // NOLINT(bugprone-command-processor)
}

int nvrtcGetCUBINSize(Program* program, size_t* size) {
  *size = program->result.size() + 1;
  return 0;
}

int nvrtcGetCUBIN(Program* program, char* text) {
  program->result.copy(text, program->result.size());
  return 0;
}

int nvrtcGetProgramLogSize(Program* program, size_t* size) { return nvrtcGetCUBINSize(program, size); }
int nvrtcGetProgramLog(Program* program, char* text) { return nvrtcGetCUBIN(program, text); }

int nvrtcDestroyProgram(Program** program) {
  delete *program;
  return 0;
}

int cuGetErrorString(int /*status*/, const char** text) {
  *text = machine.has_failed ? "device-side assert triggered" : "threads wait for each other for ever";
  return 0;
}

int cuDriverGetVersion(int* version) { return give(13000, version); }
int cuDeviceGetAttribute(int* value, int attribute) {
  return give(attribute == 75 ? 9 : attribute == 76 ? 0 : 2, value);
}
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks) { return give(2, blocks); }

int cuFuncSetAttribute(Handle /*function*/, int /*attribute*/, int bytes) {
  return bytes <= 227 << 10 ? 0 : kFailed;
}

int cuCtxGetCurrent(Handle* context) {
  *context = &machine;
  return 0;
}

int cuModuleLoadData(Handle* module, const char* path) {
  *module = dlopen(path, RTLD_NOW);
  if (*module == nullptr) return kFailed;
  *static_cast<Machine**>(dlsym(*module, "machine")) = &machine;
  return 0;
}

int cuModuleGetFunction(Handle* function, Handle module, const char* name) {
  *function = dlsym(module, concat("call_", name).c_str());
  return *function == nullptr ? kFailed : 0;
}

int cuLaunchKernelEx(const firesteel::cuda::LaunchConfig* config, void (*entry)(void**), void** arguments) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  machine = {.grid = {config->grid[0]}, .wait_for = Block::wait_for};
  for (; machine.block.x < machine.grid.x; ++machine.block.x) {
    machine.hopper = &fresh_hopper(machine, config->shared_bytes);
    if (!Block(entry, arguments, static_cast<int>(config->block[0])).run(machine.block.x % 2 == 1))
      return kFailed;
  }
  return machine.has_failed ? kFailed : 0;
}

// The rest is looked up with the others, but only called for tensors on a GPU.
#define FIRESTEEL_REFUSE(symbol) \
  int symbol() { return kFailed; }
FIRESTEEL_REFUSE(nvrtcGetPTXSize)
FIRESTEEL_REFUSE(nvrtcGetPTX)
FIRESTEEL_REFUSE(cuCtxSetCurrent)
FIRESTEEL_REFUSE(cuDevicePrimaryCtxRetain)
FIRESTEEL_REFUSE(cuMemcpyDtoDAsync_v2)
FIRESTEEL_REFUSE(cuStreamCreate)
FIRESTEEL_REFUSE(cuStreamIsCapturing)
FIRESTEEL_REFUSE(cuStreamBeginCapture_v2)
FIRESTEEL_REFUSE(cuStreamEndCapture)
FIRESTEEL_REFUSE(cuGraphInstantiateWithFlags)
FIRESTEEL_REFUSE(cuGraphLaunch)
FIRESTEEL_REFUSE(cuGraphDestroy)
FIRESTEEL_REFUSE(cuGraphExecDestroy)
}
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming)

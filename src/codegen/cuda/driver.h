// The CUDA driver and NVRTC. They are loaded on first use, so one build also runs without them.
#pragma once

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace firesteel::cuda {

using Handle = void*;

/// CUlaunchAttribute.
struct LaunchAttribute {
  static constexpr int kMayOverlapPrevious = 6;

  int id;
  alignas(8) std::array<int, 16> value;
};

/// CUlaunchConfig.
struct LaunchConfig {
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned shared_bytes;
  Handle stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

// X(our name, the exported symbol, parameters)
#define FIRESTEEL_DRIVER_FUNCTIONS(X)                                                                \
  X(error_string, cuGetErrorString, int, const char**)                                               \
  X(version, cuDriverGetVersion, int*)                                                               \
  X(device_attribute, cuDeviceGetAttribute, int*, int, int)                                          \
  X(current_context, cuCtxGetCurrent, Handle*)                                                       \
  X(set_context, cuCtxSetCurrent, Handle)                                                            \
  X(primary_context, cuDevicePrimaryCtxRetain, Handle*, int)                                         \
  X(load_module, cuModuleLoadData, Handle*, const void*)                                             \
  X(find_function, cuModuleGetFunction, Handle*, Handle, const char*)                                \
  X(resident_blocks, cuOccupancyMaxActiveBlocksPerMultiprocessor, int*, Handle, int, size_t)         \
  X(set_attribute, cuFuncSetAttribute, Handle, int, int)                                             \
  X(encode_boxes, cuTensorMapEncodeTiled, void*, int, int, void*, const int64_t*, const int64_t*,    \
    const int*, const int*, int, int, int, int)                                                      \
  X(encode_windows, cuTensorMapEncodeIm2col, void*, int, int, void*, const int64_t*, const int64_t*, \
    const int*, const int*, int, int, const int*, int, int, int, int)                                \
  X(launch, cuLaunchKernelEx, const LaunchConfig*, Handle, void**, void**)                           \
  X(copy, cuMemcpyDtoDAsync_v2, void*, const void*, size_t, Handle)                                  \
  X(create_stream, cuStreamCreate, Handle*, unsigned)                                                \
  X(is_capturing, cuStreamIsCapturing, Handle, int*)                                                 \
  X(begin_capture, cuStreamBeginCapture_v2, Handle, int)                                             \
  X(end_capture, cuStreamEndCapture, Handle, Handle*)                                                \
  X(instantiate, cuGraphInstantiateWithFlags, Handle*, Handle, unsigned long long)                   \
  X(launch_graph, cuGraphLaunch, Handle, Handle)                                                     \
  X(destroy_graph, cuGraphDestroy, Handle)                                                           \
  X(destroy_instance, cuGraphExecDestroy, Handle)

#define FIRESTEEL_NVRTC_FUNCTIONS(X)                                                                \
  X(version, nvrtcVersion, int*, int*)                                                              \
  X(architecture_count, nvrtcGetNumSupportedArchs, int*)                                            \
  X(architectures, nvrtcGetSupportedArchs, int*)                                                    \
  X(create, nvrtcCreateProgram, Handle*, const char*, const char*, int, const char**, const char**) \
  X(compile, nvrtcCompileProgram, Handle, int, const char* const*)                                  \
  X(log_size, nvrtcGetProgramLogSize, Handle, size_t*)                                              \
  X(log, nvrtcGetProgramLog, Handle, char*)                                                         \
  X(cubin_size, nvrtcGetCUBINSize, Handle, size_t*)                                                 \
  X(cubin, nvrtcGetCUBIN, Handle, char*)                                                            \
  X(ptx_size, nvrtcGetPTXSize, Handle, size_t*)                                                     \
  X(ptx, nvrtcGetPTX, Handle, char*)                                                                \
  X(destroy, nvrtcDestroyProgram, Handle*)

#define FIRESTEEL_DECLARE(name, symbol, ...) int (*name)(__VA_ARGS__);
struct Driver {
  FIRESTEEL_DRIVER_FUNCTIONS(FIRESTEEL_DECLARE)
};
struct Nvrtc {
  FIRESTEEL_NVRTC_FUNCTIONS(FIRESTEEL_DECLARE)
};
#undef FIRESTEEL_DECLARE

/// Names the libraries, before their first use. NVRTC should be the one that PyTorch came with.
void set_libraries(const std::string& driver, const std::string& nvrtc);
const Driver& driver();
const Nvrtc& nvrtc();

struct DriverError : std::runtime_error {
  using std::runtime_error::runtime_error;
};
void succeed(int status);

/// A thread that has made no CUDA call yet has no context.
void ensure_context(int device);

}  // namespace firesteel::cuda

// Joins the runtime to what PyTorch offers of CUDA only in Python.
#include "codegen/cuda/driver.h"
#include "torch/python/python.h"
#include "torch/run/cuda_graphs.h"
#include "torch/run/host.h"

namespace firesteel {
namespace {

auto pool_function(const char* name) {
  return [name](int device, PoolFunctions::Id id) {
    if (Py_IsInitialized() == 0) return;
    const py::gil_scoped_acquire gil;
    py::module_::import("torch._C").attr(name)(device, id);
  };
}

}  // namespace

void bind_cuda(py::module_& module) {
  module.def("set_cuda_libraries", &cuda::set_libraries);
  module.def("emulate_cuda", &emulate_cuda);
  pool_functions() = {
      .create =
          [] {
            const py::gil_scoped_acquire gil;
            return py::module_::import("torch.cuda").attr("graph_pool_handle")().cast<PoolFunctions::Id>();
          },
      .empty_cache =
          [] {
            const py::gil_scoped_acquire gil;
            py::module_::import("torch.cuda").attr("empty_cache")();
          },
      .begin = pool_function("_cuda_beginAllocateCurrentThreadToPool"),
      .end = pool_function("_cuda_endAllocateToPool"),
      .release = pool_function("_cuda_releasePool")};
}

}  // namespace firesteel

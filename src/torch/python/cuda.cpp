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
  pool_functions() = {.create =
                          [] {
                            const py::gil_scoped_acquire gil;
                            const py::module_ cuda = py::module_::import("torch.cuda");
                            // What plain launches left in the allocator's cache is of no use to a pool.
                            cuda.attr("empty_cache")();
                            return cuda.attr("graph_pool_handle")().cast<PoolFunctions::Id>();
                          },
                      .begin = pool_function("_cuda_beginAllocateCurrentThreadToPool"),
                      .end = pool_function("_cuda_endAllocateToPool"),
                      .release = pool_function("_cuda_releasePool")};
}

}  // namespace firesteel

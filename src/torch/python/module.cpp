#include "support/errors.h"
#include "torch/python/python.h"

PYBIND11_MODULE(_core, module) {
  pybind11::register_local_exception<firesteel::CompileError>(module, "CompileError", PyExc_RuntimeError);
  firesteel::bind_sizes(module);
  firesteel::bind_trace(module);
  firesteel::bind_compiled_graph(module);
  firesteel::bind_cuda(module);
  firesteel::bind_passes(module);
  firesteel::bind_cache(module);
  firesteel::bind_frame_guard(module);
}

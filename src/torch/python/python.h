// What the files of the Python module share.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include "torch/run/signature.h"

namespace firesteel {

namespace py = pybind11;

/// Converts without the GIL being needed afterwards.
std::vector<Argument> to_arguments(const py::tuple& args);

void bind_trace(py::module_& module);
void bind_sizes(py::module_& module);
void bind_compiled_graph(py::module_& module);
void bind_cuda(py::module_& module);
void bind_passes(py::module_& module);
void bind_cache(py::module_& module);
void bind_frame_guard(py::module_& module);

}  // namespace firesteel

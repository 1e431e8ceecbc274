// The cache's folder, as Python sees it.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "cache/store.h"

namespace firesteel {

namespace py = pybind11;
using cache::Store;

void bind_cache(py::module_& module) {
  py::class_<cache::Key>(module, "Key").def(py::init<std::string, std::string, cache::Record, std::string>());
  py::class_<Store::File>(module, "File")
      .def_readonly("path", &Store::File::path)
      .def_readonly("bytes", &Store::File::bytes)
      .def_readonly("last_used", &Store::File::last_used);
  py::class_<cache::Entry>(module, "Entry")
      .def_readonly("record", &cache::Entry::record)
      .def_property_readonly("payload", [](const cache::Entry& self) { return py::bytes(self.payload); });
  py::class_<Store, std::shared_ptr<Store>>(module, "Store")
      .def(py::init<std::filesystem::path, int64_t, cache::Record, bool>())
      .def("folder", &Store::folder)
      .def("variants", &Store::variants)
      .def("read_file", &Store::read_file)
      .def_static("mark_used", &Store::mark_used)
      .def("write", &Store::write)
      .def("files", &Store::files)
      .def("prune", &Store::prune)
      .def("take_messages", [](Store& self) {
        py::list messages;
        // A path need not be UTF-8.
        for (const auto& [is_warning, text] : self.take_messages())
          messages.append(py::make_tuple(is_warning, py::bytes(text)));
        return messages;
      });
}

}  // namespace firesteel

// The trace, and its symbolic sizes, as Python sees them.
#include <torch/csrc/autograd/python_variable.h>

#include <pybind11/functional.h>
#include <torch/csrc/utils/python_symnode.h>
#include "torch/conversions.h"
#include "torch/python/tracing.h"
#include "torch/run/variant.h"
#include "torch/trace/real_node.h"

// Exported by libtorch_python. Its header would double the time that this file takes to compile.
namespace torch::jit {
TORCH_PYTHON_API py::object toPyObject(c10::IValue value);  // NOLINT(readability-identifier-naming)
}

namespace firesteel {
namespace {

std::vector<Dynamism> to_dynamism(const PythonDynamism& given) {
  std::vector<Dynamism> dynamism;
  for (const auto& entries : given) {
    Dynamism& converted = dynamism.emplace_back();
    for (const auto& entry : entries)
      converted.push_back(entry ? std::optional(std::make_from_tuple<DynamicSize>(*entry)) : std::nullopt);
  }
  return dynamism;
}

}  // namespace

PythonTrace::PythonTrace(const py::tuple& args, const PythonDynamism& dynamism, std::vector<Overlap> overlaps,
                         std::vector<int> changing, py::function infer, py::object subclasses)
    : Trace(to_arguments(args), to_dynamism(dynamism), std::move(overlaps), std::move(changing)),
      args_(args),
      infer_(std::move(infer)),
      subclasses_(std::move(subclasses)) {}

std::pair<std::vector<at::Tensor>, Wrapping> PythonTrace::flatten(const at::Tensor& wrapper) {
  using Tensors = std::vector<at::Tensor>;
  const py::gil_scoped_acquire gil;
  auto [parts, sizes, build] =
      subclasses_.attr("flatten")(wrapper)
          .cast<std::tuple<Tensors, std::vector<c10::SymInt>, decltype(Wrapping::build)>>();
  return {parts, {parts.size(), to_exprs(sizes), std::move(build)}};
}

at::Tensor PythonTrace::tangent_like(const at::Tensor& wrapper,
                                     const std::function<at::Tensor(const at::Tensor&)>& new_part) {
  const py::gil_scoped_acquire gil;
  return subclasses_.attr("tangent_like")(wrapper, new_part).cast<at::Tensor>();
}

py::list PythonTrace::inputs() {
  py::list inputs;
  for (size_t position = 0; const std::optional<Traced>& input : make_inputs()) {
    inputs.append(input ? std::visit([](const auto& traced) { return py::cast(traced); }, *input)
                        : py::object(args_[position]));
    ++position;
  }
  return inputs;
}

py::object PythonTrace::item(const at::Tensor& tensor) {
  const c10::Scalar element = element_of(tensor);
  if (!element.isSymFloat()) return torch::jit::toPyObject(element);
  return py::handle(torch::get_symfloat_class())(element.toSymFloat().toSymNodeImpl());
}

void PythonTrace::finish_with(const py::list& outputs) {
  std::vector<Traced> traced;
  for (const py::handle output : outputs) {
    if (THPVariable_Check(output.ptr())) {
      traced.emplace_back(THPVariable_Unpack(output.ptr()));
    } else if (py::isinstance(output, py::module_::import("torch").attr("SymBool"))) {
      traced.emplace_back(output.cast<c10::SymBool>());
    } else {
      traced.emplace_back(output.cast<c10::SymInt>());
    }
  }
  // Autograd must be entered without the GIL.
  const py::gil_scoped_release unlocked;
  finish(traced);
}

std::optional<c10::IValue> PythonTrace::symbolic_number(const at::Tensor& wrapped) {
  const py::gil_scoped_acquire gil;
  const py::object number = py::getattr(py::cast(wrapped), "_wrapped_number", py::none());
  if (number.is_none()) return std::nullopt;
  if (torch::is_symfloat(number)) return number.cast<c10::SymFloat>();
  return torch::is_symbool(number) ? c10::IValue(number.cast<c10::SymBool>())
                                   : c10::IValue(number.cast<c10::SymInt>());
}

std::vector<Inferred> PythonTrace::infer_elsewhere(const c10::OperatorHandle& op,
                                                   c10::ArrayRef<c10::IValue> args) {
  using Integers = std::vector<c10::SymInt>;
  const py::gil_scoped_acquire gil;
  const Interception real_ops(nullptr);
  py::list objects;
  // A float does not bear on any type.
  for (const c10::IValue& arg : args)
    objects.append(torch::jit::toPyObject(arg.isSymFloat() ? c10::IValue(0.5) : arg));
  const py::cpp_function new_size([this](int64_t least, int64_t most) { return new_late_size(least, most); });
  std::vector<Inferred> results;
  for (const py::handle result : infer_(op.schema().name(), op.schema().overload_name(), objects, new_size)) {
    if (!py::isinstance<py::tuple>(result)) {
      Inferred& other = results.emplace_back();
      if (!result.is_none()) other = result.cast<c10::SymInt>();
      continue;
    }
    const auto [sizes, strides, dtype, device] =
        result.cast<std::tuple<Integers, Integers, c10::ScalarType, std::string>>();
    results.emplace_back(TensorType{{to_exprs(sizes), to_exprs(strides), 0}, to_dtype(dtype), device});
  }
  return results;
}

void bind_trace(py::module_& module) {
  py::class_<Settings>(module, "Settings")
      .def(py::init<bool, std::vector<std::string>, std::vector<std::vector<int64_t>>,
                    std::shared_ptr<cache::Store>, std::vector<int>>())
      .def_property_readonly("kernels_compiled",
                             [](const Settings& self) { return self.progress->kernels_compiled.load(); })
      .def_property_readonly("kernels_loaded",
                             [](const Settings& self) { return self.progress->kernels_loaded.load(); })
      .def_property_readonly("sizes_done",
                             [](const Settings& self) { return self.progress->sizes_done.load(); });
  module.def("use_seed", [](const at::Tensor& seed) {
    TORCH_CHECK(current_recorder() != nullptr,
                "create_graph=True cannot repeat the random numbers of a graph that is not traced");
    current_recorder()->use_seed(seed);
  });
  py::class_<Overlap>(module, "Overlap").def("__eq__", [](const Overlap& a, const Overlap& b) {
    return a == b;
  });
  py::class_<SourceLine, std::shared_ptr<SourceLine>>(module, "SourceLine")
      .def(py::init<std::string, int, std::string>())
      .def_readonly("file", &SourceLine::file)
      .def_readonly("line", &SourceLine::line)
      .def_readonly("code", &SourceLine::code);
  py::class_<PythonTrace>(module, "Trace")
      .def(py::init<const py::tuple&, const PythonDynamism&, std::vector<Overlap>, std::vector<int>,
                    py::function, py::object>())
      .def("layout_of", &PythonTrace::layout_of)
      .def("set_wrapper", &PythonTrace::set_wrapper)
      .def("inputs", &PythonTrace::inputs)
      .def("__enter__", &PythonTrace::begin)
      .def("__exit__", [](PythonTrace& self, const py::args&) { self.end(); })
      .def("set_source",
           [](PythonTrace& self, std::shared_ptr<SourceLine> source) { self.set_source(std::move(source)); })
      .def("depend_on_offsets", &PythonTrace::depend_on_offsets)
      .def("split_at", &PythonTrace::split_at)
      .def("set_checkpoint", &PythonTrace::set_checkpoint)
      .def("capture", &PythonTrace::capture)
      .def("item", &PythonTrace::item)
      .def("cond", &PythonTrace::cond)
      .def("while_loop", &PythonTrace::while_loop)
      .def("overlaps_found", &PythonTrace::overlaps_found)
      .def("finish", torch::wrap_pybind_function(
                         [](PythonTrace& self, const py::list& outputs) { self.finish_with(outputs); }))
      .def("value_id", [](PythonTrace& self, const at::Tensor& tensor) { return self.value_of(tensor)->id; })
      .def("was_written",
           [](PythonTrace&, const at::Tensor& tensor) {
             return TraceTensor::of(tensor) && TraceTensor::of(tensor)->memory->version > 0;
           })
      .def("real_inputs", &PythonTrace::real_inputs)
      .def("untraced", [](PythonTrace& self) { return std::make_shared<Variant>(self.result()); })
      .def("compile", &compile);
}

}  // namespace firesteel

// The trace, and its symbolic sizes, as Python sees them.
#include <torch/csrc/autograd/python_variable.h>

#include "torch/conversions.h"
#include "torch/python/python.h"
#include "torch/run/variant.h"

// Exported by libtorch_python. Its header would double the time that this file takes to compile.
namespace torch::jit {
TORCH_PYTHON_API py::object toPyObject(c10::IValue value);  // NOLINT(readability-identifier-naming)
}

namespace firesteel {
namespace {

using PythonDynamism = std::vector<std::vector<std::optional<std::pair<std::string, int64_t>>>>;

std::vector<Dynamism> to_dynamism(const PythonDynamism& given) {
  std::vector<Dynamism> dynamism;
  for (const auto& entries : given) {
    Dynamism& converted = dynamism.emplace_back();
    for (const auto& entry : entries)
      converted.push_back(entry ? std::optional(DynamicSize{entry->first, entry->second}) : std::nullopt);
  }
  return dynamism;
}

class PythonTrace final : public Trace {
 public:
  PythonTrace(const py::tuple& args, const PythonDynamism& dynamism, std::vector<Overlap> overlaps,
              py::function infer)
      : Trace(to_arguments(args), to_dynamism(dynamism), std::move(overlaps)),
        args_(args),
        infer_(std::move(infer)) {}

  py::list inputs() {
    py::list inputs;
    for (size_t position = 0; const std::optional<Traced>& input : make_inputs()) {
      inputs.append(input ? std::visit([](const auto& traced) { return py::cast(traced); }, *input)
                          : py::object(args_[position]));
      ++position;
    }
    return inputs;
  }

  void finish_with(const py::list& outputs) {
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
    finish(traced);
  }

 private:
  std::optional<c10::SymInt> symbolic_number(const at::Tensor& wrapped) override {
    const py::gil_scoped_acquire gil;
    const py::object number = py::getattr(py::cast(wrapped), "_wrapped_number", py::none());
    return number.is_none() ? std::nullopt : std::optional(number.cast<c10::SymInt>());
  }

  std::vector<Inferred> infer_elsewhere(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> args) override {
    using Integers = std::vector<c10::SymInt>;
    const py::gil_scoped_acquire gil;
    const Interception real_ops(nullptr);
    py::list objects;
    for (const c10::IValue& arg : args) objects.append(torch::jit::toPyObject(arg));
    std::vector<Inferred> results;
    for (const py::handle result : infer_(op.schema().name(), op.schema().overload_name(), objects)) {
      if (!py::isinstance<py::tuple>(result)) {
        Inferred& other = results.emplace_back();
 if (!result.is_none()) other = result.cast<c10::SymInt>();
        continue;
      }
      const auto [sizes, strides, dtype, device] = result.cast<std::tuple<Integers, Integers, c10::ScalarType, std::string>>();
      results.emplace_back(TensorType{{to_exprs(sizes), to_exprs(strides), 0}, to_dtype(dtype), device});
    }
    return results;
  }

  py::tuple args_;
  py::function infer_;
};

/// torch.SymInt turns a node that holds a constant into a plain Python number.
py::object constant_node(double value) {
  const py::object real = py::float_(value);
  return py::module_::import("torch.fx.experimental.sym_node")
      .attr("SymNode")(real, py::none(), py::type::of(real), real, py::arg("constant") = real);
}

/// Adds what torch.SymInt's operators call and PyTorch's own binding of C++ nodes lacks.
void bind_sizes(py::module_& module) {
  const auto real = [](const c10::SymNode& node) {
    return constant_node(node->guard_float(__FILE__, __LINE__));
  };
  py::class_<ExprNode, c10::SymNodeImpl, c10::intrusive_ptr<ExprNode>>(module, "Size")
      .def("int_floordiv", &ExprNode::floordiv)
      .def("pow_by_natural", &ExprNode::pow)
      .def("and_", &ExprNode::sym_and)
      .def("or_", &ExprNode::sym_or)
      .def("sym_ite", &ExprNode::sym_ite)
      .def("pos", &ExprNode::clone)
      .def("abs", [](ExprNode& self) { return self.sym_max(self.neg()); })
      .def("sym_sum",
           [](ExprNode& self, const std::vector<c10::SymNode>& terms) {
             c10::SymNode sum = self.wrap_int(0);
             for (const c10::SymNode& term : terms) sum = sum->add(term);
             return sum;
           })
      .def("sym_float", [=](ExprNode& self) { return real(self.sym_float()); })
      .def("int_truediv",
           [=](ExprNode& self, const c10::SymNode& other) { return real(self.truediv(other)); })
      .def("guard_or_false", &ExprNode::guard_or_false)
      .def("guard_or_true", &ExprNode::guard_or_true)
      .def("statically_known_true", &ExprNode::statically_known_true)
      .def("maybe_as_int", &ExprNode::maybe_as_int)
      .def("str", &ExprNode::str)
      .def("_graph_repr", &ExprNode::str);
}

}  // namespace

void bind_trace(py::module_& module) {
  bind_sizes(module);
  py::class_<Settings>(module, "Settings").def(py::init<bool>(), py::arg("cuda_graphs"));
  py::class_<Overlap>(module, "Overlap").def("__eq__", [](const Overlap& a, const Overlap& b) {
    return a == b;
  });
  py::class_<SourceLine, std::shared_ptr<SourceLine>>(module, "SourceLine")
      .def(py::init<std::string, int, std::string>())
      .def_readonly("file", &SourceLine::file)
      .def_readonly("line", &SourceLine::line)
      .def_readonly("code", &SourceLine::code);
  py::class_<PythonTrace>(module, "Trace")
      .def(py::init<const py::tuple&, const PythonDynamism&, std::vector<Overlap>, py::function>())
      .def("inputs", &PythonTrace::inputs)
      .def("__enter__", &PythonTrace::begin)
      .def("__exit__", [](PythonTrace& self, const py::args&) { self.end(); })
      .def("set_source",
           [](PythonTrace& self, std::shared_ptr<SourceLine> source) { self.set_source(std::move(source)); })
      .def("depend_on_offsets", &PythonTrace::depend_on_offsets)
      .def("overlaps_found", &PythonTrace::overlaps_found)
      .def("finish", &PythonTrace::finish_with)
      .def("variant", [](PythonTrace& self, const std::optional<Settings>& settings) {
        const py::gil_scoped_release unlocked;
        return std::make_shared<Variant>(self.result(), settings);
      });
}

}  // namespace firesteel

// Adds what torch.SymInt's and torch.SymFloat's operators call, and PyTorch's binding of C++ nodes lacks.
#include <cmath>

#include <torch/csrc/utils/python_symnode.h>
#include "torch/python/python.h"
#include "torch/trace/real_node.h"
#include "torch/trace/sym_node.h"

namespace firesteel {
namespace {

/// torch.SymInt and its like turn a node that holds a constant into a plain Python value.
py::object constant_node(const py::object& value) {
  return py::module_::import("torch.fx.experimental.sym_node")
      .attr("SymNode")(value, py::none(), py::type::of(value), value, py::arg("constant") = value);
}

void bind_integers(py::module_& module) {
  py::class_<ExprNode, c10::SymNodeImpl, c10::intrusive_ptr<ExprNode>>(module, "Size")
      .def("int_floordiv", &ExprNode::floordiv)
      .def("int_truediv", &ExprNode::truediv)
      .def("pow_by_natural", &ExprNode::pow)
      .def("and_", &ExprNode::sym_and)
      .def("or_", &ExprNode::sym_or)
      .def("sym_ite", &ExprNode::sym_ite)
      .def("sym_float", &ExprNode::sym_float)
      .def("pos", &ExprNode::clone)
      .def("abs", [](ExprNode& self) { return self.sym_max(self.neg()); })
      .def("sym_sum",
           [](ExprNode& self, const std::vector<c10::SymNode>& terms) {
             c10::SymNode sum = self.wrap_int(0);
             for (const c10::SymNode& term : terms) sum = sum->add(term);
             return sum;
           })
      .def("expect_true", &ExprNode::expect_true)
      .def("guard_or_false", &ExprNode::guard_or_false)
      .def("guard_or_true", &ExprNode::guard_or_true)
      .def("statically_known_true", &ExprNode::statically_known_true)
      .def("maybe_as_int", &ExprNode::maybe_as_int)
      .def("is_late", [](const ExprNode& self) { return self.expr().is_late(); })
      .def("traced_value", [](const ExprNode& self) { return self.expr().hint(); })
      .def("bounds",
           [](const ExprNode& self) { return std::pair(self.expr().range().low, self.expr().range().high); })
      .def("str", &ExprNode::str)
      .def("_graph_repr", &ExprNode::str);
}

void bind_reals(py::module_& module) {
  py::class_<RealNode, c10::SymNodeImpl, c10::intrusive_ptr<RealNode>> real(module, "Real");
  real.def("float_truediv", &RealNode::truediv)
      .def("float_pow", &RealNode::pow)
      .def("sym_sqrt", &RealNode::sqrt)
      .def("abs", &RealNode::abs)
      .def("pos", &RealNode::clone)
      .def("sym_float", &RealNode::clone)
      .def("wrap_int",
           [](RealNode& self, int64_t value) { return self.wrap_float(static_cast<double>(value)); })
      .def("str", &RealNode::str)
      .def("_graph_repr", &RealNode::str);
  // What leads to an integer or a truth value, or is rare, works on the traced value.
  const auto on_fixed = [&](const char* method, const char* library, const char* function) {
    real.def(method, [=](const RealNode& self, const py::args& others) {
      py::list operands;
      operands.append(self.fixed());
      for (const py::handle other : others) {
        if (!other.is_none())
          operands.append(py::isinstance<RealNode>(other) ? py::float_(other.cast<RealNode&>().fixed())
                                                          : other);
      }
      return constant_node(py::module_::import(library).attr(function)(*operands));
    });
  };
  for (const char* name : {"eq", "ne", "lt", "le", "gt", "ge", "mod"}) on_fixed(name, "operator", name);
  for (const std::string name : {"floor", "ceil", "trunc"}) {
    real.def(name.c_str(), [name](const RealNode& self) -> py::object {
      if (!self.ratio) return constant_node(py::module_::import("math").attr(name.c_str())(self.fixed()));
      const auto& [dividend, divisor] = *self.ratio;
      const bool rounds_up =
          name == "ceil" || (name == "trunc" && dividend->mul(divisor)->lt(divisor->wrap_int(0))->bool_());
      return py::cast(rounds_up ? dividend->neg()->floordiv(divisor)->neg() : dividend->floordiv(divisor));
    });
  }
  for (const char* name : {"sym_sin", "sym_cos", "sym_tan", "sym_tanh", "sym_log2"})
    on_fixed(name, "math", name + std::strlen("sym_"));
  on_fixed("round", "builtins", "round");
  on_fixed("sym_int", "builtins", "int");
}

}  // namespace

c10::SymNode unwrapped(const c10::SymNode& node) {
  const auto* wrapper = dynamic_cast<const torch::impl::PythonSymNodeImpl*>(node.get());
  if (wrapper == nullptr) return node;
  const py::gil_scoped_acquire gil;
  return py::isinstance<c10::SymNodeImpl>(wrapper->getPyObj()) ? wrapper->getPyObj().cast<c10::SymNode>()
                                                               : node;
}

void bind_sizes(py::module_& module) {
  bind_integers(module);
  bind_reals(module);
}

}  // namespace firesteel

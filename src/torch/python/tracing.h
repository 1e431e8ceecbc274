// The trace, with the parts that need Python.
#pragma once

#include "torch/python/python.h"
#include "torch/run/variant.h"
#include "torch/trace/trace.h"

namespace firesteel {

/// For each argument, the name, the least value and whether it is unbacked, of each dynamic size.
using PythonDynamism = std::vector<std::vector<std::optional<std::tuple<std::string, int64_t, bool>>>>;

class PythonTrace final : public Trace {
 public:
  PythonTrace(const py::tuple& args, const PythonDynamism& dynamism, std::vector<Overlap> overlaps,
              std::vector<int> changing, py::function infer, py::object subclasses);

  py::list inputs();
  py::object item(const at::Tensor& tensor);
  void finish_with(const py::list& outputs);

 private:
  std::optional<c10::IValue> symbolic_number(const at::Tensor& wrapped) override;
  std::vector<Inferred> infer_elsewhere(const c10::OperatorHandle& op,
                                        c10::ArrayRef<c10::IValue> args) override;

  std::pair<std::vector<at::Tensor>, Wrapping> flatten(const at::Tensor& wrapper) override;
  at::Tensor tangent_like(const at::Tensor& wrapper,
                          const std::function<at::Tensor(const at::Tensor&)>& new_part) override;

  py::tuple args_;
  py::function infer_;
  py::object subclasses_;
};

/// Compiles what was traced. `observer` runs the passes of each stage, and sees the graph after the others.
std::shared_ptr<Variant> compile(PythonTrace& trace, const Settings& settings, const py::object& observer);

}  // namespace firesteel

// Checks that a frame is one for which a saved result of Dynamo holds.
#include "torch/python/guard_shortcut.h"

namespace firesteel {
namespace {

using namespace guard;

/// Its state changes only under the GIL, which a step may release.
class FrameGuard {
 public:
  FrameGuard(const py::list& steps, py::dict globals)
      : globals_(std::move(globals)), changes_(steps.size() + kFirstStep) {
    steps_.reserve(steps.size());
    for (const py::handle given : steps) {
      const auto [op, input, number, operand] = given.cast<std::tuple<int, int, int, py::object>>();
      guard::Step& step = steps_.emplace_back(guard::Step{static_cast<Op>(op), input, number, operand});
      if (step.op >= Op::Is && step.op <= Op::CodeIs) step.facts = operand.cast<Identity*>();
      if (step.op == Op::Tensor) step.facts = operand.cast<TensorFacts*>();
      if (PyUnicode_CheckExact(operand.ptr())) PyUnicode_InternInPlace(&step.operand.ptr());
    }
  }

  /// The first step that fails, or zero.
  size_t first_failure(const py::object& locals) const {
    Run run;
    return take_all(locals, run);
  }

  bool holds(const py::object& locals) {
    using enum Shortcut::Outcome::Kind;
    const std::shared_ptr<const Shortcut> shortcut = shortcut_;
    const Shortcut::Outcome outcome = shortcut ? shortcut->take(locals, globals_) : Shortcut::Outcome{Fails};
    if (shortcut && outcome.kind <= Fails) return outcome.kind == Holds;
    Run run;
    if (take_all(locals, run) != 0) return false;
    changes_[outcome.place].in_contents |= outcome.kind == ContentsDiffer;
    changes_[outcome.place].in_identity |= outcome.kind == IdentityDiffers;
    shortcut_ = std::make_shared<Shortcut>(steps_, run, changes_);
    return true;
  }

 private:
  size_t take_all(const py::object& locals, Run& run) const {
    run.values.reserve(changes_.size());
    run.values.insert(run.values.end(), {locals, globals_});
    for (const guard::Step& step : steps_) {
      if (!run.take(step)) return run.values.size() - 1;
    }
    return run.are_distinct() ? 0 : run.values.size();
  }

  std::vector<guard::Step> steps_;
  py::dict globals_;
  std::vector<Changes> changes_;
  std::shared_ptr<const Shortcut> shortcut_;
};

}  // namespace

void bind_frame_guard(py::module_& module) {
  py::class_<Identity>(module, "Identity").def(py::init<py::object>());
  py::class_<TensorFacts>(module, "TensorFacts")
      .def(py::init<at::ScalarType, uint64_t, int, bool, std::vector<int64_t>, std::vector<int64_t>>())
      .def_static("keys_of", &TensorFacts::keys_of);
  py::class_<FrameGuard>(module, "FrameGuard")
      .def(py::init<const py::list&, py::dict>())
      .def("first_failure", &FrameGuard::first_failure)
      .def("__call__", &FrameGuard::holds);
}

}  // namespace firesteel

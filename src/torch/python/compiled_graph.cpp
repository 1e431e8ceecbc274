// The callable that Dynamo gets, and what it tells about its programs.
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include <pybind11/functional.h>
#include <torch/csrc/autograd/forward_grad.h>
#include <torch/csrc/utils/python_symnode.h>
#include "support/text.h"
#include "torch/python/python.h"
#include "torch/run/host.h"
#include "torch/run/variant.h"

namespace firesteel {
namespace {

/// The position and type of a wrapper, an attribute of it, and the position of that among the arguments.
using Fetch = std::tuple<size_t, py::object, py::object, size_t>;

/// Appends the tensors that wrappers are made of. Dynamo has guarded their names and the metadata.
bool add_parts(const std::vector<Fetch>& fetches, const py::args& given, std::vector<Argument>& args) {
  std::vector<py::object> parts;
  const auto at = [&](size_t position) {
    return position < given.size() ? py::handle(PyTuple_GET_ITEM(given.ptr(), position))
                                   : parts[position - given.size()];
  };
  for (const auto& [wrapper, type, name, position] : fetches) {
    if (!py::type::handle_of(at(wrapper)).is(type)) return false;
    py::object part = py::getattr(at(wrapper), name, py::none());
    if (position < args.size() ? !part.is(at(position)) : !THPVariable_Check(part.ptr())) return false;
    if (position < args.size()) continue;
    args.emplace_back(THPVariable_Unpack(part.ptr()));
    parts.push_back(std::move(part));
  }
  return true;
}

/// Picks the variant that suits a call, and has one built if none does. Its state changes only
/// under the GIL.
class CompiledGraph {
 public:
  /// `build(args)` gives a variant, and what turns its outputs into those of Dynamo's graph, or None.
  /// For a variant that was not traced, it gives the graph to run instead. Last come its fetches.
  CompiledGraph(py::function build, py::function eager)
      : build_(std::move(build)), eager_(std::move(eager)) {}

  py::object call(const py::args& objects) {
    // A mode or a transform that is active now must see every op.
    if (c10::impl::dispatch_mode_enabled() || torch::autograd::ForwardADLevel::try_get_by_idx(0) ||
        c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode))
      return eager_(*objects);
    std::vector<Argument> args = to_arguments(objects);
    c10::SmallVector<int64_t, 16> sizes;
    const auto suits = [&](const Entry& entry) {
      args.resize(objects.size());

      if (!add_parts(*entry.fetches, objects, args)) return false;
      args.insert(args.end(), entry.variant->captured().begin(), entry.variant->captured().end());
      sizes.assign(entry.variant->size_count(), 0);
      return entry.variant->matches(args, sizes);
    };
    const auto found = std::ranges::find_if(entries_, suits);
    if (found != entries_.end()) {
      std::rotate(entries_.begin(), found, found + 1);
    } else {
      add_entry(objects);
      TORCH_INTERNAL_ASSERT(suits(entries_.front()),
                            "Firesteel compiled a graph for other arguments than it was given");
    }
    const Entry entry = entries_.front();
    if (entry.variant->codes().empty()) return entry.complete(*objects);

    std::vector<Variant::Returned> returned;
    {
      const py::gil_scoped_release unlocked;
      returned = entry.variant->run(args, sizes);
    }
    py::tuple outputs(returned.size());
    for (size_t k = 0; k < returned.size(); ++k)
      outputs[k] = std::visit([](auto& value) { return py::cast(std::move(value)); }, returned[k]);
    return entry.complete.is_none() ? outputs : entry.complete(outputs);
  }

 private:
  struct Entry {
    std::shared_ptr<Variant> variant;
    py::object complete;
    std::shared_ptr<const std::vector<Fetch>> fetches;
    py::list known_by_address;  // kept, so that no other object gets the address
  };

  void add_entry(const py::args& objects) {
    // Bounds the memory of a graph that is traced anew for each value of something.
    constexpr size_t kMaxVariants = 128;
    auto [variant, complete, fetches] =
        build_(objects).cast<std::tuple<std::shared_ptr<Variant>, py::object, std::vector<Fetch>>>();
    py::list kept;
    for (const py::handle object : objects) {
      if (!THPVariable_Check(object.ptr())) kept.append(object);
    }
    entries_.insert(entries_.begin(), {std::move(variant), std::move(complete),
                                       std::make_shared<std::vector<Fetch>>(std::move(fetches)), kept});
    if (entries_.size() > kMaxVariants) entries_.pop_back();
  }

  py::function build_;
  py::function eager_;
  std::vector<Entry> entries_;  // the last used first
};

std::vector<const Executable*> executables_of(const Variant& variant) {
  std::vector<const Executable*> all;
  for (const Code& code : variant.codes()) {
    all.push_back(code.executable.get());
    if (code.backward) all.push_back(&code.backward->executable());
  }
  return all;
}

void set_backward_helpers(const Variant& variant,
                          const std::function<py::object(py::list, py::object, py::object)>& rerun,
                          const decltype(Backward::open_tangents)& open_tangents) {
  const Backward::Rerun converted = [rerun](const std::vector<Argument>& args, const auto& seeds,
                                            const auto& tangents) {
    const py::gil_scoped_acquire gil;
    py::list objects;
    for (const Argument& arg : args)
      objects.append(std::visit([](const auto& value) { return py::cast(value); }, arg));
    return rerun(objects, py::cast(seeds), py::cast(tangents))
        .template cast<std::vector<std::optional<at::Tensor>>>();
  };
  for (const Code& code : variant.codes()) {
    code.backward->rerun = converted;
    code.backward->open_tangents = open_tangents;
  }
}

/// (kind, name, detail, [(op, source line or None)]) for each step.
py::list describe_steps(const Program& program) {
  py::list steps;
  for (const Step& step : program.steps) {
    py::list origins;
    for (const Origin& origin : step.origins)
      origins.append(py::make_tuple(origin.op, std::const_pointer_cast<SourceLine>(origin.source)));
    const auto add = [&](const char* kind, const std::string& detail) {
      steps.append(py::make_tuple(kind, name_of(step), detail, origins));
    };
    if (const auto* launch = std::get_if<Launch>(&step.action)) {
      add("kernel", program.kernel_texts[launch->kernel]);
    } else if (const auto* contraction = std::get_if<Contraction>(&step.action)) {
      add("contraction", program.kernel_texts[contraction->epilogue.kernel]);
    } else {
      const auto& call = std::get<DispatcherCall>(step.action);
      const bool is_split = call.fallback_reason == kSplittingOp;
      add(call.fallback_reason.empty() ? "library"
          : is_split                   ? "split"
                                       : "fallback",
          is_split ? "" : call.fallback_reason);
      for (const auto& body : call.bodies) steps += describe_steps(*body);
    }
  }
  return steps;
}

}  // namespace

std::vector<Argument> to_arguments(const py::tuple& args) {
  std::vector<Argument> converted;
  converted.reserve(args.size());
  for (const py::handle arg : args) {
    PyObject* object = arg.ptr();
    int overflows = 0;
    if (THPVariable_Check(object)) {
      converted.emplace_back(THPVariable_Unpack(object));
    } else if (PyFloat_CheckExact(object)) {
      converted.emplace_back(PyFloat_AS_DOUBLE(object));
    } else if (const int64_t integer =
                   PyLong_CheckExact(object) ? PyLong_AsLongLongAndOverflow(object, &overflows) : 0;
               PyLong_CheckExact(object) && overflows == 0) {
      converted.emplace_back(integer);
    } else {
      // A symbolic integer here is a ragged size, which the trace takes from its tensor.
      converted.emplace_back(static_cast<const void*>(torch::is_symint(arg) ? nullptr : object));
    }
  }
  return converted;
}

void bind_compiled_graph(py::module_& module) {
  py::class_<Differentiable>(module, "Differentiable")
      .def_readonly("position", &Differentiable::position)
      .def_readonly("is_argument", &Differentiable::is_argument)
      .def_readonly("is_base", &Differentiable::is_base);
  py::class_<Training>(module, "Training")
      .def_readonly("differentiable", &Training::differentiable)
      .def_readonly("gradient_arguments", &Training::gradient_arguments)
      .def_readonly("written_arguments", &Training::written_arguments)
      .def_readonly("reads_what_it_overwrites", &Training::reads_what_it_overwrites);
  py::class_<Variant, std::shared_ptr<Variant>>(module, "Variant")
      .def("steps", [](const Variant& self) { return describe_steps(self.codes()[0].executable->program()); })
      .def("backward_steps",
           [](const Variant& self) {
             const auto& backward = self.codes()[0].backward;
             return backward ? describe_steps(backward->executable().program()) : py::list();
           })
      .def("program_count", [](const Variant& self) { return self.codes().size(); })
      .def("skipped_sizes", &Variant::skipped_sizes)
      .def("cuda_graphs",
           [](const Variant& self) {
             int64_t count = 0;
             for (const Executable* each : executables_of(self)) count += each->cuda_graphs();
             return count;
           })
      .def("program_text",
           [](const Variant& self) {
             std::string text;
             for (const Executable* each : executables_of(self)) text += concat(each->program(), '\n');
             return text;
           })
      .def("listings",
           [](const Variant& self) {
             py::list listings;
             for (const Executable* each : executables_of(self)) listings += py::cast(each->listings());
             return listings;
           })
      .def("guards",
           [](const Variant& self) {
             std::vector<std::string> texts;
             for (const Expr& guard : self.guards()) texts.push_back(concat(guard));
             return texts;
           })
      .def("training",
           [](const Variant& self) {
             const auto& backward = self.codes()[0].backward;
             return backward ? std::optional(backward->training()) : std::nullopt;
           })
      .def("set_backward_helpers", &set_backward_helpers)
      .def("times", [](const Variant& self) {
        py::dict times;
        for (const StageTime& time : self.times()) times[py::str(time.stage)] = time.seconds;
        return times;
      });
  py::class_<CompiledGraph>(module, "CompiledGraph")
      .def(py::init<py::function, py::function>())
      .def("__call__", torch::wrap_pybind_function(
                           [](CompiledGraph& self, const py::args& args) { return self.call(args); }));
}

}  // namespace firesteel

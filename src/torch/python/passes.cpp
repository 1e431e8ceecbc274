// A graph in the middle of its compilation, as passes in Python see and change it.
#include <c10/util/ScopeExit.h>
#include <dlfcn.h>
#include <pybind11/functional.h>

#include <map>
#include "ir/copy.h"
#include "ir/text.h"
#include "ir/verifier.h"
#include "passes/pattern.h"
#include "passes/plugin.h"
#include "torch/conversions.h"
#include "torch/python/tracing.h"
#include "torch/run/host.h"

namespace firesteel {
namespace {

using Integers = std::vector<c10::SymInt>;
/// Sizes, strides, dtype and device.
using Described = std::tuple<Integers, Integers, c10::ScalarType, std::string>;

const Plugin& load_plugin(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW);
  if (library == nullptr) throw py::value_error(concat("The pass library cannot be loaded: ", dlerror()));
  const auto* plugin = static_cast<const Plugin*>(dlsym(library, "firesteel_plugin"));
  if (plugin == nullptr) throw py::value_error(path + " defines no pass. It needs a FIRESTEEL_PASS(...).");
  if (std::string_view(plugin->interface) != FIRESTEEL_INTERFACE)
    throw py::value_error(path + " was built for another Firesteel. Build it again.");
  return *plugin;
}

/// Runs a rewrite, a lowering pass or a library's pass.
int64_t run_named(const std::string& name, Graph& graph, PassContext& context) {
  const Assumptions::Scope facts(context.assume, graph.late);
  const auto* rewrite = std::ranges::find(kRewrites, name, &Rewrite::name);
  const auto lowering = std::ranges::find(lowering_passes(), name, &Pass::name);
  if (rewrite != kRewrites.end()) return rewrite->run(graph, context);
  if (lowering != lowering_passes().end()) return lowering->run(graph, context), 0;
  const std::vector<Output> before = graph.outputs;
  const int64_t count = load_plugin(name).run(graph, context);
  verify_outputs(before, graph.outputs);
  verify(graph);
  verify_types(graph, context.assume);
  return count;
}

class StagedGraph {
 public:
  StagedGraph(PythonTrace& trace, Graph& graph, PassContext context)
      : trace_(trace), graph_(graph), context_(std::move(context)) {}

  /// A run of `replace` passes shares one editor. Anything else needs the graph in order again.
  Graph& settled() {
    if (editor_) editor_->finish();
    if (std::exchange(editor_, nullptr)) remove_dead_code(graph_, context_);
    return graph_;
  }

  int64_t run(const std::string& name, bool was_asked_for) {
    context_.was_asked_for = was_asked_for;
    return run_named(name, settled(), context_);
  }

  Subgraph trace_example(const std::vector<Described>& inputs, const Trace::Body& body) {
    std::vector<TensorType> types;
    for (const auto& [sizes, strides, dtype, device] : inputs)
      types.push_back({{to_exprs(sizes), to_exprs(strides), 0}, to_dtype(dtype), device});
    Subgraph example = trace_pattern(types, body);
    const std::vector<int> uses = count_uses(*example);
    ensure(!example->outputs.empty() &&
               std::ranges::all_of(example->outputs,
                                   [](const Output& output) { return output.value->producer; }) &&
               std::ranges::all_of(example->inputs, [&](const Value* input) { return uses[input->id] > 0; }),
           "a search function must use each tensor that it takes, and compute each that it returns");
    return example;
  }

  /// Gives ([(input ids, output ids, inner ids, numbers)], near misses). With `applies`, only the count of
  /// the first.
  py::tuple replace(const Subgraph& example, const py::list& numbers, const py::function& search,
                    const py::function& replacement, bool applies) {
    const Assumptions::Scope facts(context_.assume, graph_.late);
    if (!editor_) editor_ = std::make_unique<Editor>(graph_, context_.assume);
    const auto tracer = [&](const py::function& function) {
      return [&](const std::vector<TensorType>& types, const Attributes& found) {
        const Subgraph traced = trace_pattern(types, [&](const auto& tensors) {
          return function(tensors, to_python(found)).template cast<std::vector<at::Tensor>>();
        });
        return traced->outputs.empty() && &function == &search ? nullptr : traced;
      };
    };
    Replacement rule{.example = example, .search = tracer(search), .replacement = tracer(replacement)};
    for (const py::handle number : numbers)
      rule.example_numbers.push_back(py::isinstance<py::float_>(number) ? Attribute(number.cast<double>())
                                                                        : Attribute(number.cast<int64_t>()));
    const Findings findings = find_and_replace(*editor_, rule, applies);
    py::list matches;
    for (size_t k = 0; !applies && k < findings.matches.size(); ++k) {
      const Match& match = findings.matches[k];
      std::vector<Value*> inner;
      for (const Node* node : match.nodes) std::ranges::copy(node->results, std::back_inserter(inner));
      matches.append(py::make_tuple(ids_of(match.inputs), ids_of(match.outputs), ids_of(inner),
                                    to_python(findings.numbers[k])));
    }
    return py::make_tuple(applies ? py::object(py::cast(findings.matches.size())) : matches,
                          findings.near_misses);
  }

  /// (inputs, nodes, output ids). A value is (id, type), and within arguments just (id,).
  py::tuple describe_all() {
    const auto typed = [&](std::span<Value* const> values) {
      py::list all;
      for (const Value* value : values) {
        const TensorType& type = value->type;
        all.append(py::make_tuple(value->id, py::make_tuple(to_python(type.sizes), to_python(type.strides),
                                                            to_scalar_type(type.dtype), type.device)));
      }
      return all;
    };
    py::list nodes;
    for (const auto& node : settled().nodes) {
      const OpDef* definition = op_table().find(node->op);
      const auto is_number = [](const Value* value) { return value->type.is_number; };
      const bool is_opaque =
          !node->mutated_args.empty() || !node->binds.empty() || node->op.starts_with("flow::") ||
          (definition && definition->is_random) || node->op.starts_with("aten::as_strided") ||
          std::ranges::any_of(node->operands(), is_number) || std::ranges::any_of(node->results, is_number);
      const std::vector<Value*> operands = node->operands();
      nodes.append(py::make_tuple(
          node->op, to_python(is_opaque ? Attributes(operands.begin(), operands.end()) : node->args),
          typed(node->results), is_opaque, std::const_pointer_cast<SourceLine>(node->origin.source)));
    }
    std::vector<int> outputs;
    for (const Output& output : graph_.outputs) outputs.push_back(output.value->id);
    return py::make_tuple(typed(graph_.inputs), nodes, outputs);
  }

  /// Builds the nodes anew, from what `body` does: it calls ops, and `keep` for a node that was there.
  void rebuild(const Trace::Body& body) {
    const Assumptions::Scope facts(context_.assume, graph_.late);
    old_nodes_ = std::exchange(settled().nodes, {});
    for (const auto& node : old_nodes_) originals_.push_back(*node);
    const auto forget = c10::make_scope_exit([&] { old_nodes_.clear(), originals_.clear(); });
    std::vector<Output> outputs;
    for (Value* value : trace_.trace_into(graph_, body)) outputs.push_back({value});
    verify_outputs(graph_.outputs, outputs);
    for (size_t k = 0; k < outputs.size(); ++k) graph_.outputs[k].value = outputs[k].value;
    verify(graph_);
    remove_dead_code(graph_, context_);
  }

  void take_origin(size_t position) { trace_.memory().origin = originals_.at(position).origin; }

  /// Gives nothing if the operands no longer have the sizes and dtypes that the node had.
  std::optional<std::vector<at::Tensor>> keep(size_t position, const std::vector<at::Tensor>& tensors) {
    Node node = originals_.at(position);
    const std::vector<Value*> before = node.operands();
    std::vector<Value*> operands;
    for (const at::Tensor& tensor : tensors) operands.push_back(trace_.value_of(tensor));
    if (!std::ranges::equal(before, operands,
                            [](const Value* a, const Value* b) { return can_stand_for(b->type, a->type); }))
      return std::nullopt;
    Builder builder(graph_, context_.assume, node.origin, "cpu");
    auto next = operands.begin();
    node.replace_operands([&](Value* old) { return standing_for(builder, *next++, *old); });
    // The first use keeps the node's own values, which the rest of the compiler may know.
    const Node* kept = old_nodes_[position]
                           ? &(*graph_.nodes.emplace_back(std::move(old_nodes_[position])) = node)
                           : graph_.append(node, types_of(node.results));
    std::vector<at::Tensor> results;
    for (Value* value : kept->results) results.push_back(trace_.memory().new_tensor(value));
    return results;
  }

  /// Compiles and runs a copy of the graph, at the traced sizes. It writes to no input.
  std::vector<at::Tensor> evaluate(std::vector<at::Tensor> inputs) {
    Graph copy = copy_of(settled());
    for (Output& output : copy.outputs) output = {output.value, contiguous_strides(output.value->type.sizes)};
    for (Value* input : copy.inputs) input->type.is_aligned = false;
    run_passes(copy, context_, {}, [](const Pass&, const Graph&) {});
    std::vector<int64_t> sizes;
    for (const Expr& symbol : context_.assume.symbols()) sizes.push_back(symbol.hint());
    sizes.resize(sizes.size() + 2);
    return Executable(schedule(copy, context_.capabilities), {.cuda_graphs = false})
        .run(std::move(inputs), sizes);
  }

 private:
  static std::vector<int> ids_of(const std::vector<Value*>& values) {
    std::vector<int> ids;
    for (const Value* value : values) ids.push_back(value->id);
    return ids;
  }

  Subgraph trace_pattern(const std::vector<TensorType>& types, const Trace::Body& body) {
    Subgraph traced = trace_.trace_aside(types, body);
    merge_common_subexpressions(*traced, context_);
    remove_dead_code(*traced, context_);
    return traced;
  }

  py::object to_python(const Attribute& attribute) const {
    if (attribute.is<bool>()) return py::bool_(attribute.as<bool>());
    if (attribute.is<Expr>()) return py::cast(to_symint(attribute.as<Expr>(), trace_.memory().assumptions()));
    if (attribute.is<double>()) return py::float_(attribute.as<double>());
    if (attribute.is<std::string>()) return py::str(attribute.as<std::string>());
    if (attribute.is<DType>()) return py::cast(to_scalar_type(attribute.as<DType>()));
    if (attribute.is<Value*>()) return py::make_tuple(attribute.as<Value*>()->id);
    if (!attribute.is<Attributes>()) return py::none();
    py::list elements;
    for (const Attribute& element : attribute.as<Attributes>()) elements.append(to_python(element));
    return elements;
  }

  PythonTrace& trace_;
  Graph& graph_;
  PassContext context_;
  std::unique_ptr<Editor> editor_;
  std::vector<std::unique_ptr<Node>> old_nodes_;
  std::vector<Node> originals_;
};

PassContext context_for(PythonTrace& trace) {
  return {*trace.memory().assumptions(), host_capabilities(),
          [&trace](const Node& call) { return trace.expand(call); }};
}

std::string optimize_text(const std::string& text, const std::vector<std::string>& names) {
  Graph graph = parse_graph(text);
  verify(graph);
  Assumptions assume(graph.symbols);
  PassContext context{.assume = assume, .was_asked_for = true};
  verify_types(graph, assume);
  for (const std::string& name : names) {
    run_named(name, graph, context);
    verify(graph);
  }
  graph.symbols = assume.symbols();
  return concat(graph);
}

}  // namespace

std::shared_ptr<Variant> compile(PythonTrace& trace, const Settings& settings, const py::object& observer) {
  const bool wants_text = observer.attr("wants_text").cast<bool>();
  const auto run_stage = [&](std::string_view stage, Graph& graph) {
    const py::gil_scoped_acquire gil;
    StagedGraph staged(trace, graph, context_for(trace));
    observer.attr("run_stage")(stage, py::cast(&staged, py::return_value_policy::reference));
    staged.settled();
  };
  const auto after_pass = [&](std::string_view name, const Graph& graph) {
    if (!wants_text) return;
    const py::gil_scoped_acquire gil;
    observer.attr("stage") =
        !graph.nodes.empty() && graph.nodes[0]->origin.is_backward ? "backward" : "forward";
    observer.attr("dump")(name, concat(graph));
  };
  const py::gil_scoped_release unlocked;
  return std::make_shared<Variant>(trace.result(), settings, Stages{run_stage, after_pass});
}

void bind_passes(py::module_& module) {
  py::dict is_required;
  std::vector<std::string_view> rewrites;
  for (const Pass& pass : lowering_passes()) is_required[py::str(std::string(pass.name))] = pass.is_required;
  for (const Rewrite& rewrite : kRewrites) rewrites.push_back(rewrite.name);
  module.attr("LOWERING_PASSES") = is_required;
  module.attr("REWRITES") = rewrites;
  module.def("ops_in_table", [] {
    std::map<std::string, bool> is_library;
    for (const auto& [name, definition] : op_table().all()) is_library[name] = definition.is_library;
    return is_library;
  });
  module.def("plugin_name", [](const std::string& path) { return load_plugin(path).name; });
  module.def("optimize_text", &optimize_text);
  const py::class_<Graph, Subgraph> example(module, "Example");
  py::class_<StagedGraph>(module, "StagedGraph")
      .def(py::init([](PythonTrace& trace) {
             return std::make_unique<StagedGraph>(trace, trace.result().graph, context_for(trace));
           }),
           py::keep_alive<1, 2>())
      .def("text", [](StagedGraph& self) { return concat(self.settled()); })
      .def("run", &StagedGraph::run)
      .def("trace_example", &StagedGraph::trace_example)
      .def("replace", &StagedGraph::replace)
      .def("describe", &StagedGraph::describe_all)
      .def("rebuild", &StagedGraph::rebuild)
      .def("take_origin", &StagedGraph::take_origin)
      .def("keep", &StagedGraph::keep)
      .def("evaluate", &StagedGraph::evaluate);
}

}  // namespace firesteel

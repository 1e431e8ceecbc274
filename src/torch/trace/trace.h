// One run of Dynamo's graph on trace tensors, from its arguments to a finished graph.
#pragma once

#include "torch/run/signature.h"
#include "torch/run/wrapping.h"
#include "torch/trace/recorder.h"

namespace firesteel {

/// How to make one output of Dynamo's graph from a call's arguments and the program's results.
struct OutputRecipe {
  enum class Source : uint8_t { Argument, Result, EarlierOutput, Integer, Condition, Parts };

  Source source;
  int position = 0;
  std::optional<Layout> view;  // its offset counts from the source's first element
  bool detaches = false;
  Expr value;
  // A wrapper is made of the outputs from `position` on.
  Wrapping wrapping;
  std::optional<std::pair<Source, int>> viewed;
};

/// A result of the forward program that has a gradient, and what it is in Dynamo's graph.
struct Differentiable {
  int result = -1;  // a wrapper is none
  int position;
  bool is_argument = false;  // the new contents of that argument, and not that output
  bool is_base = false;      // what that output is a view of
};

/// For each part: the argument that it is, or else it is the backward's next output.
struct WrappedGradient {
  Wrapping wrapping;
  std::vector<std::optional<int>> arguments;
};

/// Where the two passes lie in a joint graph.
struct Training {
  size_t forward_outputs = 0;
  size_t forward_rules = 0;
  std::vector<Differentiable> differentiable;
  std::vector<Value*> tangents;  // for each part of those
  std::vector<Value*> seeds;
  std::vector<int> gradient_arguments;
  std::vector<std::optional<WrappedGradient>> wrapped_gradients;  // for each of those
  std::vector<int> written_arguments;
  bool reads_what_it_overwrites = false;
};

/// A graph with all that it takes to call it.
struct TracedGraph {
  Signature signature;
  /// Tensors that the graph reaches by itself. They count as arguments, after the caller's.
  std::vector<at::Tensor> captured;
  /// For each input of the graph, its argument. For overlapping arguments, the first of them.
  std::vector<int> input_arguments;
  Graph graph;
  SharedAssumptions assume = std::make_shared<Assumptions>(signature.symbols());
  std::multimap<int, int> wrappers;  // from an argument to those that it is a part of
  std::vector<OutputRecipe> outputs;
  size_t hidden_outputs = 0;  // the first ones, which are parts of others
  std::optional<Training> training;
};

/// A subclass adds what needs Python.
class Trace : public TraceContext {
 public:
  using Traced = std::variant<at::Tensor, c10::SymInt, c10::SymBool>;

  using Body = std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)>;

  /// `changing` are the arguments of one element whose value is read on each call, and not compiled in.
  Trace(std::vector<Argument> args, std::span<const Dynamism> dynamism, std::vector<Overlap> overlaps,
        std::vector<int> changing);

  /// Throws Unsupported if an argument cannot be traced. Gives nothing for one that stays as it is.
  std::vector<std::optional<Traced>> make_inputs();
  /// The sizes and strides of an argument that is a wrapper.
  std::pair<std::vector<c10::SymInt>, std::vector<c10::SymInt>> layout_of(int position) const;
  void set_wrapper(int position, const at::Tensor& wrapper, const std::vector<int>& parts);
  void begin() { interception_.emplace(&recorder_); }
  void end() { interception_.reset(); }
  void set_source(std::shared_ptr<const SourceLine> source) { recorder_.set_source(std::move(source)); }
  /// Nodes belong to this checkpoint from now on, or with zero to none. Gives the one before.
  int set_checkpoint(int number) { return std::exchange(memory_.origin.checkpoint, number); }
  void depend_on_offset(int input) override;
  void depend_on_offsets();
  void split_at(std::vector<std::string> ops) { recorder_.splitting_ops = std::move(ops); }

  at::Tensor capture(const at::Tensor& real) override;
  c10::Scalar element_of(const at::Tensor& tensor) { return recorder_.element_of(tensor); }
  c10::SymInt new_late_size(int64_t least, int64_t most) {
    return to_symint(assume().new_late_size({least, most}), traced_.assume);
  }

  std::vector<at::Tensor> cond(const at::Tensor& predicate, const Body& if_true, const Body& if_false,
                               const std::vector<at::Tensor>& operands);
  /// The loop carries the first `carried` operands, and only reads the others.
  std::vector<at::Tensor> while_loop(const Body& goes_on, const Body& body,
                                     const std::vector<at::Tensor>& operands, size_t carried);

  // For passes, once the trace itself has ended.
  MemoryModel& memory() { return memory_; }
  std::vector<at::Tensor> real_inputs() const;
  Value* value_of(const at::Tensor& tensor) { return memory_.read(recorder_.traced(tensor)); }
  Subgraph trace_aside(const std::vector<TensorType>& inputs, const Body& body);
  /// Adds what `body` does with the graph's inputs to it, and gives what it returns.
  std::vector<Value*> trace_into(Graph& graph, const Body& body);
  Subgraph expand(const Node& call);

  /// The overlaps among the arguments that the writes so far make matter.
  std::vector<Overlap> overlaps_found() const;
  void finish(std::span<const Traced> given);
  /// Valid at any point, so that a trace that fails still says which calls would fail alike.
  TracedGraph& result();

 protected:
  Assumptions& assume() const { return *traced_.assume; }
  virtual std::pair<std::vector<at::Tensor>, Wrapping> flatten(const at::Tensor& wrapper) = 0;
  virtual at::Tensor tangent_like(const at::Tensor& wrapper,
                                  const std::function<at::Tensor(const at::Tensor&)>& new_part) = 0;

 private:
  c10::Scalar read_input(int input) override;
  bool is_fixed(int input) override {
    return std::ranges::count(changing_, traced_.input_arguments[input]) == 0;
  }

  // In gradients.cpp.
  void track_gradient(int position);
  bool has_new_history(int position) const;
  static bool has_custom_history(const at::Tensor& tensor);
  void trace_backward();

  // In subclasses.cpp.
  std::vector<Traced> after_their_parts(std::span<const Traced> outputs);
  OutputRecipe wrapper_recipe(const at::Tensor& output, std::span<const Traced> outputs);
  at::Tensor new_tangent(const at::Tensor& output);
  void add_wrapped_gradient(const at::Tensor& gradient);

  // In control_flow.cpp.
  Subgraph trace_subgraph(const std::vector<TensorType>& inputs, const Body& body);
  std::vector<at::Tensor> append_control_flow(Node node, std::vector<TensorType> types);

  std::optional<int> argument_of(const at::Tensor& stand_in) const;
  Sizes strides_to_keep(const Layout& layout) const;
  at::Tensor add_input(int position, const Layout& layout);
  at::Tensor stand_in(int position);
  std::vector<int> mutated_arguments() const;
  OutputRecipe recipe_for(const at::Tensor& output, std::span<const Traced> outputs);
  void add_writes();

  std::vector<Argument> args_;
  size_t caller_count_;
  std::vector<int> changing_;
  TracedGraph traced_;
  MemoryModel memory_;
  Recorder recorder_;
  std::optional<Interception> interception_;
  std::vector<at::Tensor> stand_ins_;  // for each argument
  std::vector<at::Tensor> bases_;      // for each input of the graph
  std::unordered_map<const TraceStorage*, int> result_of_;
  std::vector<Subgraph> subgraphs_;                 // the recorder knows graphs and values by their addresses
  std::vector<std::pair<int, at::Tensor>> leaves_;  // that collect the gradients of arguments
  std::unordered_map<int, const void*> first_histories_;
  std::unordered_map<const c10::TensorImpl*, OutputRecipe> wrapped_;
  std::vector<std::pair<Differentiable, at::Tensor>> differentiable_;
};

}  // namespace firesteel

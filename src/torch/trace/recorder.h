// Records the ops that reach the Fake key as functional nodes.
#pragma once

#include <unordered_map>

#include <map>
#include "torch/trace/interception.h"
#include "torch/trace/memory_model.h"
#include "torch/trace/op_facts.h"

namespace firesteel {

/// One result of an op: an absent tensor, a tensor or an integer.
using Inferred = std::variant<std::monostate, TensorType, c10::SymInt>;

/// What a recorder asks of the trace around it.
class TraceContext {
 public:
  virtual ~TraceContext() = default;
  /// A real tensor that an op was given: it becomes an input of the graph.
  virtual at::Tensor capture(const at::Tensor& real) = 0;
  /// What a wrapped number stands for. PyTorch gives it a dummy value if that is symbolic.
  virtual std::optional<c10::IValue> symbolic_number(const at::Tensor& wrapped) = 0;
  /// For an op outside the table: each tensor or integer that it returns.
  virtual std::vector<Inferred> infer_elsewhere(const c10::OperatorHandle& op,
                                                c10::ArrayRef<c10::IValue> args) = 0;
  /// The value of a graph input's one element, under a guard.
  virtual c10::Scalar read_input(int input) = 0;
  /// Whether to compile for the value that the input has now.
  virtual bool is_fixed(int input) = 0;
  virtual void depend_on_offset(int input) = 0;
};

class Recorder final : public OpRecorder {
 public:
  Recorder(MemoryModel& memory, TraceContext& context)
      : memory_(memory), assume_(*memory.assumptions()), context_(context) {}

  void record(const c10::OperatorHandle& op, torch::jit::Stack& stack) override;
  void use_seed(const at::Tensor& seed) override;
  std::vector<Value*> seeds() const;
  void set_source(std::shared_ptr<const SourceLine> source);
  TraceTensor& traced(const at::Tensor& tensor);
  /// What `tensor.item()` gives.
  c10::Scalar element_of(const at::Tensor& tensor);

  /// Each is an overload's name, or stands for all overloads.
  std::vector<std::string> splitting_ops;

 private:
  using Values = std::vector<c10::IValue>;

  const OpFacts& facts_of(const c10::OperatorHandle& op);

  Node node_for(const c10::OperatorHandle& op, const Values& args);
  std::string device_of(const OpFacts& facts, const Node& node) const;
  /// The types by our own rules, or nothing, with the reason left in the node.
  std::optional<std::vector<TensorType>> infer(const OpFacts& facts, Node& node);

  Values run(const c10::OperatorHandle& op, const Values& args);
  std::optional<Values> run_special(const OpFacts& facts, const Values& args);
  Values run_view(const c10::OperatorHandle& op, const Values& args);
  Values run_through_functional(const c10::OperatorHandle& op, const Values& args);
  Values run_general(const c10::OperatorHandle& op, const Values& args);
  at::Tensor as_strided(const Values& args);
  at::Tensor literal(const at::Tensor& real);
  Value* seed_on(const std::string& device);
  Attribute attribute_for(const c10::IValue& leaf);
  std::optional<Values> with_masks_as_indices(const OpFacts& facts, const Values& args);
  void resize(TraceTensor& tensor, Value* contents);

  MemoryModel& memory_;
  Assumptions& assume_;
  TraceContext& context_;
  std::unordered_map<const c10::FunctionSchema*, OpFacts> facts_;
  std::map<std::pair<const Graph*, std::string>, Value*> seeds_;  // for each device
  std::unordered_map<const Value*, at::Tensor> nonzeros_;
  /// The line of the forward that each autograd node comes from, by the number of the first.
  std::map<uint64_t, std::shared_ptr<const SourceLine>> sources_;
  int64_t random_ops_ = 0;
};

}  // namespace firesteel

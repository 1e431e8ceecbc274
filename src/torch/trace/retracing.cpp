// Traces more for passes, which work below autograd and autocast.
#include <ATen/core/grad_mode.h>
#include <c10/util/ScopeExit.h>

#include "torch/conversions.h"
#include "torch/trace/trace.h"

namespace firesteel {
namespace {

struct Recording {
  explicit Recording(OpRecorder& recorder) : interception(&recorder) {}

  at::NoGradGuard no_gradients;
  Interception interception;
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

}  // namespace

std::vector<at::Tensor> Trace::real_inputs() const {
  std::vector<at::Tensor> inputs;
  for (const int position : traced_.input_arguments)
    inputs.push_back(std::get<at::Tensor>(args_[position]).detach());
  return inputs;
}

Subgraph Trace::trace_aside(const std::vector<TensorType>& inputs, const Body& body) {
  const Recording recording(recorder_);
  memory_.origin = {};
  return trace_subgraph(inputs, body);
}

std::vector<Value*> Trace::trace_into(Graph& graph, const Body& body) {
  const Recording recording(recorder_);
  Graph& outer = memory_.switch_to(graph);
  const auto leave = c10::make_scope_exit([&] { memory_.switch_to(outer); });
  std::vector<at::Tensor> inputs;
  for (Value* input : graph.inputs) inputs.push_back(memory_.new_tensor(input));
  std::vector<Value*> values;
  for (const at::Tensor& output : body(inputs)) values.push_back(value_of(output));
  for (const at::Tensor& input : inputs)
    ensure(TraceTensor::of(input)->memory->version == 0, "it writes to an input of the graph");
  return values;
}

Subgraph Trace::expand(const Node& call) {
  return trace_aside(types_of(call.operands()), [&](const std::vector<at::Tensor>& tensors) {
    const c10::OperatorHandle op = find_op(call.op);
    torch::jit::Stack stack;
    auto next = tensors.begin();
    for (const Attribute& arg : call.args)
      stack.push_back(
          to_ivalue(arg, op.schema().arguments()[stack.size()].type(), {}, [&] { return *next++; }));
    op.callBoxed(stack);
    return std::vector{stack[0].toTensor()};
  });
}

}  // namespace firesteel

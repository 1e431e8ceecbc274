"""Runs the nodes of a Dynamo graph on a trace's tensors."""

import functools
import operator
import os
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch._higher_order_ops.flex_attention import sdpa_dense
from torch.fx import GraphModule, Node, map_arg

from firesteel import _control_flow, _core
from firesteel._splitting import must_stay_whole

FRAME = re.compile(r'^ *File "(.*)", line (\d+), in .*\n(?: {4}(.*))?', re.MULTILINE)
TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


@functools.lru_cache(maxsize=4096)
def user_line(stack_trace: str) -> _core.SourceLine | None:
    """The innermost frame that is not PyTorch's own."""
    frames = FRAME.findall(stack_trace)
    frames = [frame for frame in frames if not frame[0].startswith(TORCH_FOLDER)] or frames
    if not frames:
        return None
    file, line, code = frames[-1]
    return _core.SourceLine(file, int(line), code.strip())


class Interpreter:
    def __init__(self, trace: _core.Trace, splitting_ops: Sequence[str] = ()) -> None:
        self.trace, self.splitting_ops = trace, splitting_ops
        trace.split_at(splitting_ops)
        self.node: Node | None = None
        self.checkpoints = 0
        self.values: dict[Node, Any] = {}

    def run(self, graph: GraphModule, inputs: Sequence[Any]) -> Any:
        values = self.values
        values.update(zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in graph.graph.nodes:
            if node.op == "placeholder":
                continue
            self.node = node
            args: Any = map_arg(node.args, values.__getitem__)
            if node.op == "output":
                break
            if source := user_line(node.meta.get("stack_trace") or ""):
                self.trace.set_source(source)
            values[node] = self.call(graph, node, args, map_arg(node.kwargs, values.__getitem__))
        self.node = None
        return args[0]

    def call(self, graph: GraphModule, node: Node, args: Any, kwargs: Any) -> Any:
        target = node.target
        if isinstance(target, torch._ops.HigherOrderOperator):
            return self.call_higher_order(target, args, kwargs)
        if target is operator.pow and isinstance(args[0], torch.SymFloat):
            return args[0].__float_pow__(
                torch.sym_float(args[1])
            )  # `**` would ask for its sign, and so fix it
        if self.splitting_ops and must_stay_whole(node, args, kwargs, self.splitting_ops):
            with torch._C._AutoDispatchBelowAutograd():
                return (getattr(torch.Tensor, target) if isinstance(target, str) else target)(*args, **kwargs)
        if not isinstance(target, str):
            return target(*args, **kwargs)
        if node.op == "call_method":
            if target == "item":
                return self.trace.item(args[0])
            if target == "storage_offset":
                self.trace.depend_on_offsets()
            return getattr(args[0], target)(*args[1:], **kwargs)
        attribute = operator.attrgetter(target)(graph)
        if node.op == "call_module":
            return attribute(*args, **kwargs)
        return self.trace.capture(attribute) if isinstance(attribute, torch.nn.Parameter) else attribute

    def call_higher_order(self, op: torch._ops.HigherOrderOperator, args: Any, kwargs: Any) -> Any:
        """These dispatch in Python, above the trace."""
        name = op.name()
        if name == "wrap":
            return self.run(args[0], args[1:])
        if name == "tag_activation_checkpoint":
            return self.run_checkpoint(args[0], args[1:])
        if name == "autograd_function_apply":
            return op(*args, **kwargs)
        if name == "invoke_subgraph":
            return self.run(args[0], args[2:])
        if name == "flex_attention":
            return sdpa_dense(*args, **kwargs)
        if name == "cond":
            return _control_flow.cond(self.trace, self.run, *args)
        if name == "while_loop":
            return _control_flow.while_loop(self.trace, self.run, *args)
        raise NotImplementedError("this higher-order op is not traced")

    def run_checkpoint(self, graph: GraphModule, inputs: Sequence[Any]) -> Any:
        self.checkpoints += 1
        outer = self.trace.set_checkpoint(self.checkpoints)
        self.trace.set_checkpoint(outer or self.checkpoints)
        results = self.run(graph, inputs)
        self.trace.set_checkpoint(outer)
        return results

    def describe(self, error: Exception) -> str:
        """The error, with the op and the user's line that led to it."""
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        if self.node is None:
            return reason
        target = getattr(self.node.target, "__name__", self.node.target)
        source = user_line(self.node.meta.get("stack_trace") or "")
        place = f" at {source.file}:{source.line} ({source.code})" if source else ""
        return f"{target}{place}: {reason}"

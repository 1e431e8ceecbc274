"""Mends graphs that some versions of Dynamo get wrong."""

from typing import Any

import torch
from torch.fx import GraphModule


def detach_repeated_outputs(root: GraphModule) -> None:
    """PyTorch 2.11 makes each value in the forward of an `autograd.Function` an output. After an in-place op
    the result is then there twice, and its gradient goes to the place that the backward ignores."""
    for module in (each for each in root.modules() if isinstance(each, GraphModule)):
        for call in module.graph.nodes:
            if (
                call.op != "call_function"
                or getattr(call.target, "__name__", "") != "autograd_function_apply"
            ):
                continue
            forward, backward = (getattr(module, each.target) for each in call.args[:2])
            (end,) = forward.graph.find_nodes(op="output")
            outputs: Any = end.args[0][0]
            if not isinstance(outputs, tuple | list):
                continue
            outputs, seen = list(outputs), set()
            gradients = backward.graph.find_nodes(op="placeholder")
            for place, (output, gradient) in enumerate(zip(outputs, gradients, strict=False)):
                value = getattr(output, "meta", {}).get("example_value")
                if (
                    isinstance(value, torch.Tensor)
                    and id(value) in seen
                    and gradient.name.startswith("unused")
                ):
                    with forward.graph.inserting_before(end):
                        outputs[place] = forward.graph.call_method("detach", (output,))
                    end.args = ((tuple(outputs), *end.args[0][1:]),)
                    forward.recompile()
                seen.add(id(value))

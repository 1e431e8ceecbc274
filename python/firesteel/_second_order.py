"""The backwards that were not traced: for `create_graph=True`, and for gradients of another subclass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule

from firesteel import _core
from firesteel._subclasses import Structure, is_wrapper, parts_of

MOST_KINDS = 16


def as_graph(function: Callable[..., Any], count: int) -> GraphModule:
    graph = Graph()
    graph.output(graph.call_function(function, tuple(graph.placeholder(f"x{k}") for k in range(count))))
    return GraphModule(torch.nn.Module(), graph)


class Rerun:
    """The forward and its backward, as one more function to compile. Its own backward is the next order."""

    def __init__(
        self,
        graph: GraphModule,
        args: Sequence[Any],
        training: _core.Training,
        compile_graph: Callable[[GraphModule], Callable[..., Any]],
    ) -> None:
        self.graph, self.training, self.compile_graph = graph, training, compile_graph
        self.count = len(args)
        self.objects = {
            k: x for k, x in enumerate(args) if not isinstance(x, Tensor | int | float) or type(x) is bool
        }
        self.compiled: list[tuple[object, Callable[..., Any]]] = []

    def __call__(
        self, args: list[Any], seeds: list[Tensor], tangents: list[Tensor | None]
    ) -> list[Tensor | None]:
        if self.training.reads_what_it_overwrites:
            raise RuntimeError(
                "create_graph=True, or a gradient of another tensor subclass than its output, needs the "
                "inputs of a compiled graph that has changed them in place"
            )
        flat = [*(self.objects.get(k, x) for k, x in enumerate(args[: self.count])), *seeds, *tangents]
        kinds = torch.is_grad_enabled(), [Structure(each) for each in tangents]
        compiled = next((each for known, each in self.compiled if known == kinds), None)
        if compiled is None:
            compiled = self.compile_graph(as_graph(self.gradients, len(flat)))
            self.compiled = [(kinds, compiled), *self.compiled[:MOST_KINDS]]
        return list(compiled(*flat))

    def gradients(self, *flat: Any) -> tuple[Tensor | None, ...]:
        creates_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            return torch.autograd.grad(*self.forward(*flat), create_graph=creates_graph, allow_unused=True)

    def forward(self, *flat: Any) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        training, args = self.training, list(flat[: self.count])
        first_tangent = len(flat) - len(training.differentiable)
        for seed in flat[self.count : first_tangent]:
            _core.use_seed(seed)
        # One argument may have been made from another, which an alias of each keeps apart.
        for position in training.gradient_arguments:
            args[position] = args[position].view_as(args[position])
        inputs = [args[position] for position in training.gradient_arguments]
        for position in training.written_arguments:
            args[position] = args[position].clone()
        results: list[Any] = [
            x for x in self.graph(*args) if isinstance(x, Tensor | torch.SymInt | torch.SymBool)
        ]

        results[:0] = [part for each in results if is_wrapper(each) for part in parts_of(each)]

        outputs, tangents = [], []
        for source, tangent in zip(training.differentiable, flat[first_tangent:], strict=True):
            if tangent is not None:
                output = args[source.position] if source.is_argument else results[source.position]
                outputs.append(output._base if source.is_base else output)
                tangents.append(tangent)
        return outputs, inputs, tangents

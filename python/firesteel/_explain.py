"""A readable account of how a function is compiled."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from firesteel._backend import backend
from firesteel._report import describe_graph
from firesteel._stats import Compilation, recording


@dataclass(frozen=True, repr=False)
class Explanation:
    """Print it, or read the steps and times of each graph."""

    graphs: list[Compilation]

    def text(self, loops: bool = False) -> str:
        """With `loops`, each kernel's loop IR is shown too."""
        lines = [line for k, graph in enumerate(self.graphs, 1) for line in describe_graph(k, graph, loops)]
        return "\n".join(lines) or "Dynamo captured no graph."

    def assembly(self) -> str:
        """The generated code of every kernel: assembly for the CPU, and C++ for CUDA."""
        return "\n".join(text for graph in self.graphs if graph.variant for text in graph.variant.listings())

    def __repr__(self) -> str:
        return self.text()


def settings_of(fn: Callable[..., Any]) -> dict[str, Any]:
    """The mode, the options and `dynamic` that `fn` was compiled with, if it was."""
    context = getattr(fn, "dynamo_ctx", None)
    if context is None and hasattr(fn, "_torchdynamo_orig_callable"):
        context = inspect.getclosurevars(fn).nonlocals.get("self")
    inner: Any = getattr(context, "callback", None)
    while hasattr(inner, "_torchdynamo_orig_backend"):
        inner = inner._torchdynamo_orig_backend
    return (
        {**inner.kwargs, "dynamic": inner.dynamic} if getattr(inner, "compiler_fn", None) is backend else {}
    )


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Compiles `fn` afresh, calls it once with these arguments, and reports what was built."""

    settings = settings_of(fn)
    dynamic = bool(settings.pop("dynamic", False))

    # To Dynamo a new function is a new backend, for which it has compiled nothing yet.
    def fresh_backend(graph: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        return backend(graph, example_inputs, **settings)

    fn = getattr(fn, "_orig_mod", None) or getattr(fn, "_torchdynamo_orig_callable", fn)
    # Where PyTorch allows it, this does not count towards the function's limit of recompilations.
    apart: dict[str, Any] = dict.fromkeys(
        {"isolate_recompiles"} & {*inspect.signature(torch.compile).parameters}, True
    )
    with recording() as graphs:
        torch.compile(fn, backend=fresh_backend, dynamic=dynamic, **apart)(*args, **kwargs)
    return Explanation(graphs)

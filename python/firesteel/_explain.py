"""A readable account of how a function is compiled."""

import inspect
import os
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from firesteel._backend import backend
from firesteel._stats import Compilation, Step, recording

HEADINGS = {
    "kernel": "Kernels",
    "contraction": "Matrix products, convolutions and attention, with what is fused into them",
    "library": "Library calls",
    "fallback": "Fallbacks",
}


def source_lines(step: Step) -> Iterator[str]:
    ops_by_line: dict[str, dict[str, None]] = {}
    for op, source in step.origins:
        line = (
            f"{os.path.basename(source.file)}:{source.line}  {source.code}" if source else "(no source line)"
        )
        ops_by_line.setdefault(line, {})[op.removeprefix("aten::")] = None
    return (f"{line}  [{', '.join(ops)}]" for line, ops in ops_by_line.items())


def describe_step(step: Step, loops: bool) -> tuple[str, str]:
    title = f"{step.name}: {step.detail}" if step.kind == "fallback" else step.name
    lines = [*source_lines(step), *(step.detail.splitlines() if loops and step.kind != "fallback" else ())]
    return "backward " * step.is_backward + title, textwrap.indent("\n".join(lines), " " * 6)


def describe_graph(number: int, graph: Compilation, loops: bool) -> Iterator[str]:
    if graph.untraced is not None:
        yield f"Graph {number} runs uncompiled: {graph.untraced}"
        return
    kinds = Counter(step.kind for step in graph.steps)
    yield f"Graph {number}: " + ", ".join(f"{kind} steps: {kinds[kind]}" for kind in HEADINGS)
    for kind in filter(kinds.get, HEADINGS):
        yield f"  {HEADINGS[kind]}"
        alike = Counter(describe_step(step, loops) for step in graph.steps if step.kind == kind)
        for (title, body), count in alike.items():
            yield f"    {title}" + (f"  ({count} times)" if count > 1 else "")
            yield from body.splitlines()
    for name, count in graph.matches.items():
        yield f"  The pass {name} made {count} rewrites"
    for name, misses in graph.near_misses.items():
        yield from (f"  The pass {name} nearly matched, but {why}" for why in misses)
    if graph.variant and graph.variant.guards():
        yield "  Assumes " + ", ".join(graph.variant.guards())
    yield f"  Compiled in {sum(graph.seconds.values()) * 1e3:.1f} ms"
    for stage, seconds in graph.seconds.items():
        yield f"    {stage:30}{seconds * 1e3:9.1f} ms"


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
    """The mode and options that `fn` was compiled with, if it was."""
    context = getattr(fn, "dynamo_ctx", None)
    if context is None and hasattr(fn, "_torchdynamo_orig_callable"):
        context = inspect.getclosurevars(fn).nonlocals.get("self")
    inner: Any = getattr(context, "callback", None)
    while hasattr(inner, "_torchdynamo_orig_backend"):
        inner = inner._torchdynamo_orig_backend
    return dict(inner.kwargs) if getattr(inner, "compiler_fn", None) is backend else {}


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Compiles `fn` afresh, calls it once with these arguments, and reports what was built."""

    settings = settings_of(fn)

    # To Dynamo a new function is a new backend, for which it has compiled nothing yet.
    def fresh_backend(graph: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        return backend(graph, example_inputs, **settings)

    fn = getattr(fn, "_orig_mod", None) or getattr(fn, "_torchdynamo_orig_callable", fn)
    with recording() as graphs:
        torch.compile(fn, backend=fresh_backend, dynamic=False)(*args, **kwargs)
    return Explanation(graphs)

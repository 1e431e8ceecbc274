"""A compilation in words."""

import os
import textwrap
from collections import Counter
from collections.abc import Iterator

from firesteel._stats import Compilation, Step

HEADINGS = {
    "kernel": "Kernels",
    "contraction": "Matrix products, convolutions and attention, with what is fused into them",
    "library": "Library calls",
    "fallback": "Fallbacks",
    "split": "Splitting ops",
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
    yield f"Graph {number}: " + ", ".join(
        f"{kind} steps: {kinds[kind]}" for kind in HEADINGS if kind != "split" or kinds[kind]
    )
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
    if graph.variant and graph.variant.program_count() > 1:
        yield f"  {graph.variant.program_count() - 1} of compile_sizes have programs of their own"
    yield f"  Compiled in {sum(graph.seconds.values()) * 1e3:.1f} ms"
    for stage, seconds in graph.seconds.items():
        yield f"    {stage:30}{seconds * 1e3:9.1f} ms"

"""The function that Dynamo calls with each graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from firesteel._options import parse_options
from firesteel._tracing import compile_graph


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """Compiles `graph` when it is first called, and again for a call that breaks an assumption."""
    return compile_graph(graph, parse_options(mode, options or {}))

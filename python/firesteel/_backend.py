"""The function that Dynamo calls with each graph."""

import pickle
from collections.abc import Mapping, Sequence
from typing import Any

from torch._dynamo.aot_compile_types import SerializableCallable
from torch.fx import GraphModule

from firesteel import _core
from firesteel._options import parse_options
from firesteel._repairs import detach_repeated_outputs
from firesteel._tracing import VariantBuilder
from firesteel._warm.graphs import save_graph
from firesteel._warm.pickling import pickled


@SerializableCallable.register
class CompiledGraph(_core.CompiledGraph):
    """What is serialised is Dynamo's graph. Its kernels come from the cache, for the machine at hand."""

    def __init__(self, graph: GraphModule, mode: str | None, options: Mapping[str, object]) -> None:
        super().__init__(VariantBuilder(graph, parse_options(mode, options)), graph)
        self.graph, self.mode, self.options = graph, mode, options

    @classmethod
    def serialize_compile_artifacts(cls, compiled: "CompiledGraph") -> bytes:
        return pickled((save_graph(compiled.graph), compiled.mode, compiled.options))

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "CompiledGraph":
        graph, mode, options = pickle.loads(data)
        return cls(graph.restored(), mode, options)


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
    name: str | None = None,
) -> CompiledGraph:
    """Compiles `graph` when it is first called, and again for a call that breaks an assumption."""
    detach_repeated_outputs(graph)
    return CompiledGraph(graph, mode, options or {})

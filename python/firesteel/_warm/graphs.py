"""Dynamo's graph as plain data."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.node import map_aggregate, map_arg

from firesteel._dynamism import DYNAMISM, dynamism_of
from firesteel._warm.pickling import NotPortable

# Others, such as a Triton kernel's, hold positions in tables of their process.
SELF_CONTAINED = {
    "autograd_function_apply",
    "cond",
    "flex_attention",
    "invoke_subgraph",
    "tag_activation_checkpoint",
    "while_loop",
    "wrap",
}


class Position(int):
    """Stands for the node at this position."""


@dataclass
class SavedGraph:
    nodes: list[tuple[str, Any, Any, Any, str, dict[str, Any]]]
    subgraphs: dict[str, "SavedGraph"]

    def functions(self) -> Iterator[Any]:
        yield from (target for op, target, *_ in self.nodes if op == "call_function")
        for each in self.subgraphs.values():
            yield from each.functions()

    def restored(self) -> GraphModule:
        graph = Graph()
        nodes: list[Node] = []
        for op, target, args, kwargs, name, meta in self.nodes:
            if args or kwargs:
                args, kwargs = map_aggregate((args, kwargs), lambda x: nodes[x] if type(x) is Position else x)
            nodes.append(graph.create_node(op, target, args, kwargs, name))
            nodes[-1].meta = meta
        return _LazyGraphModule({name: each.restored() for name, each in self.subgraphs.items()}, graph)


def save_graph(module: GraphModule) -> SavedGraph:
    saved = SavedGraph([], {})
    positions = {node: Position(place) for place, node in enumerate(module.graph.nodes)}
    metas: dict[str | None, dict[str, Any]] = {}
    for node in positions:
        target = node.target
        if isinstance(target, torch._ops.HigherOrderOperator) and target.name() not in SELF_CONTAINED:
            raise NotPortable(f"its graph holds the higher-order op {target.name()}")
        if node.op in ("get_attr", "call_module"):
            held = operator.attrgetter(str(target))(module)
            if not isinstance(held, GraphModule):
                raise NotPortable(f"its graph holds a {type(held).__name__}")
            saved.subgraphs[str(target)] = save_graph(held)
        stack = node.meta.get("stack_trace")
        meta = metas.setdefault(stack, {"stack_trace": stack})
        if node.op == "placeholder":
            meta = {DYNAMISM: dynamism_of(node)}
        args, kwargs = map_arg((node.args, node.kwargs), positions.__getitem__)
        saved.nodes.append((node.op, target, args, dict(kwargs), node.name, meta))
    return saved

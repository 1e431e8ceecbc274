"""Shows a graph of the core to a pass as a torch.fx.Graph of ATen ops, and takes the result back."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.node import has_side_effect

from firesteel import _core
from firesteel._fake import SizeBridge, find_op

MEMORY_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)
CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "Device": torch.device,
    "Layout": lambda _: torch.strided,
    "MemoryFormat": MEMORY_FORMATS.__getitem__,
}


@has_side_effect
def opaque(op: str, *operands: Tensor) -> Any:
    """Stands for a node that has no plain ATen form. A pass may give it other operands of the same types."""
    raise RuntimeError(f"{op} cannot be added or called by a pass, and its operands must keep their types")


@dataclass(frozen=True)
class Original:
    position: int
    call: Any
    returns_sequence: bool


def call_of(node: Node) -> Any:
    """What a node does, whatever its operands are."""
    return node.target, repr(map_arg((node.args, node.kwargs), lambda _: "an operand"))


def arguments_for(op: torch._ops.OpOverload, values: list[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """As PyTorch's own tracers write them: without trailing defaults, and with enums as objects."""
    args: list[Any] = []
    kwargs, needed = {}, 0
    for declared, value in zip(op._schema.arguments, values, strict=True):
        is_default = declared.has_default_value() and repr(value) == repr(declared.default_value)
        convert = CONVERSIONS.get(str(declared.real_type).removeprefix("Optional[").removesuffix("]"))
        value = convert(value) if convert and value is not None else value
        if not declared.kwarg_only:
            args.append(value)
            needed = needed if is_default else len(args)
        elif not is_default:
            kwargs[declared.name] = value
    return tuple(args[:needed]), kwargs


class Exporter:
    def __init__(self, sizes: SizeBridge, mode: FakeTensorMode) -> None:
        self.sizes, self.mode = sizes, mode
        self.graph = Graph()
        self.nodes: dict[int, Node] = {}

    def fake(self, described: Any) -> Tensor:
        shape, strides, dtype, device = described
        shape, strides = (list(map(self.sizes.export, part)) for part in (shape, strides))
        with self.mode:
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def argument(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self.argument, value))
        if isinstance(value, torch.SymInt):
            return self.sizes.export(value)
        return self.nodes[value[0]] if isinstance(value, tuple) else value

    def add(
        self, position: int, op: str, values: list[Any], results: list[Any], is_opaque: bool, source: Any
    ) -> None:
        values = self.argument(values)
        returns_sequence = len(results) != 1
        if is_opaque:
            node = self.graph.call_function(opaque, (op, *values))
        else:
            target = find_op(*op.partition(".")[::2])
            # FX warns of a symbolic size in the arguments of a new node.
            node = self.graph.call_function(target)
            node.args, node.kwargs = arguments_for(target, values)
            returns_sequence |= any(isinstance(each.type, torch.ListType) for each in target._schema.returns)
        fakes = [self.fake(described) for _, described in results]
        node.meta |= {"val": tuple(fakes) if returns_sequence else fakes[0]}
        node.meta["firesteel"] = Original(position, call_of(node), returns_sequence)
        if source is not None:
            node.meta["stack_trace"] = (
                f'  File "{source.file}", line {source.line}, in forward\n    {source.code}\n'
            )
        for k, (identity, _) in enumerate(results):
            self.nodes[identity] = (
                self.graph.call_function(operator.getitem, (node, k)) if returns_sequence else node
            )
            self.nodes[identity].meta["val"] = fakes[k]

    def export(self, staged: _core.StagedGraph) -> GraphModule:
        inputs, nodes, outputs = staged.describe()
        for identity, described in inputs:
            self.nodes[identity] = self.graph.placeholder(f"arg{len(self.nodes)}")
            self.nodes[identity].meta["val"] = self.fake(described)
        for position, node in enumerate(nodes):
            self.add(position, *node)
        self.graph.output(tuple(self.nodes[identity] for identity in outputs))
        for node in list(self.graph.find_nodes(op="call_function", target=operator.getitem)):
            if not node.users:
                self.graph.erase_node(node)
        return GraphModule(torch.nn.Module(), self.graph)


def operands_of(node: Node) -> Iterator[Node]:
    found: list[Node] = []
    map_arg((node.args, node.kwargs), found.append)
    return iter(found)


def replay(staged: _core.StagedGraph, graph: Graph, sizes: SizeBridge, inputs: list[Tensor]) -> list[Tensor]:
    """Nodes that are as they were are kept. The others are traced, which gives them their types."""
    placeholders = graph.find_nodes(op="placeholder")
    if len(placeholders) != len(inputs):
        raise ValueError(f"the graph has {len(placeholders)} inputs, and had {len(inputs)}")
    values: dict[Node, Any] = dict(zip(placeholders, inputs, strict=True))

    def value_of(arg: Any) -> Any:
        return (
            values[arg]
            if isinstance(arg, Node)
            else sizes.bring_back(arg)
            if isinstance(arg, torch.SymInt)
            else arg
        )

    def run(node: Node) -> Any:
        args, kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), value_of)
        if node.op == "call_method":
            return getattr(args[0], str(node.target))(*args[1:], **kwargs)
        if not callable(node.target):
            raise ValueError(f"a node of the kind {node.op} has no place in this graph")
        original = node.meta.get("firesteel")
        operands = [values[operand] for operand in operands_of(node)]
        if original and original.call == call_of(node) and all(isinstance(x, Tensor) for x in operands):
            kept = staged.keep(original.position, operands)
            if kept is not None:
                return kept if original.returns_sequence else kept[0]
        return node.target(*args, **kwargs)

    # A new node takes the source line of the first old node that uses it.
    origins: dict[Node, int | None] = {}
    for node in reversed(graph.nodes):
        inherited = (origins.get(user) for user in node.users)
        own = node.meta["firesteel"].position if "firesteel" in node.meta else None
        origins[node] = own if own is not None else min((x for x in inherited if x is not None), default=None)
    for node in graph.nodes:
        if node.op in ("placeholder", "output"):
            continue
        origin = origins[node]
        if origin is None:
            origin = max(
                (origins[x] or 0 for x in node.all_input_nodes if x.op != "placeholder"), default=None
            )
            origins[node] = origin
        if origin is not None:
            staged.take_origin(origin)
        try:
            values[node] = run(node)
        except Exception as error:
            raise ValueError(f"at the node {node.format_node()}: {error}") from error
    outputs = torch.utils._pytree.tree_leaves(map_arg(graph.output_node().args[0], values.__getitem__))
    if not all(isinstance(x, Tensor) for x in outputs):
        raise ValueError("an output is no longer a tensor")
    return outputs


def run_on_fx(staged: _core.StagedGraph, edit: Callable[[GraphModule], int]) -> int:
    from torch._inductor.virtualized import V

    sizes = SizeBridge()
    mode = FakeTensorMode(shape_env=sizes.shapes, allow_non_fake_inputs=True)
    module = Exporter(sizes, mode).export(staged)
    with V.set_fake_mode(mode), torch.no_grad():
        count = edit(module)
    module.graph.lint()
    sizes.bring_back_guards()
    staged.rebuild(lambda inputs: replay(staged, module.graph, sizes, inputs))
    return count

"""What Dynamo left symbolic in the inputs of its graph."""

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from firesteel._subclasses import Path, is_ragged, walk

Size = tuple[str, int, bool] | None
Dynamism = list[Size]
DYNAMISM = "firesteel_dynamism"


def describe(size: object) -> Size:
    """Its name, its least value, and whether it is unbacked."""
    if not isinstance(size, torch.SymInt) or is_ragged(size) or size.node.expr.is_number:
        return None
    known = size.node.shape_env and size.node.shape_env.var_to_range.get(size.node.expr)
    least = int(max(known.lower, -(2**62))) if known else -(2**62)
    return str(size.node.expr), least, bool(free_unbacked_symbols(size.node.expr))


def describe_all(example: object) -> Dynamism:
    """For each size and stride of a tensor, or for an integer."""
    if not isinstance(example, torch.Tensor):
        return [describe(example)]
    is_strided = example.layout == torch.strided and not example.is_nested
    return [describe(size) for size in (*example.shape, *example.stride())] if is_strided else []


def dynamism_of(placeholder: Node) -> dict[Path, Dynamism]:
    """Of an input and of the tensors that it wraps. A restored graph has only this left."""
    if DYNAMISM in placeholder.meta:
        return dict(placeholder.meta[DYNAMISM])
    return {path: describe_all(each) for path, each in walk(placeholder.meta.get("example_value"))}

"""Finds the attributes that decide `__tensor_flatten__`. Testing those is far faster than calling it."""

import builtins
import dis
import functools
import types
from typing import Any

import torch

from firesteel._warm.fingerprints import codes_in

ABSENT = object()
ATOMS = (type(None), bool, int, float, str, torch.dtype, torch.device)
# These give the same for a stand-in as for what it stands for, or else they raise.
HARMLESS = {"NotImplementedError", "dict", "getattr", "hasattr", "len", "list", "tuple"}


class Opaque:
    """Stands for an inner tensor, of which only the presence may matter."""

    def __bool__(self) -> bool:
        raise TypeError

    def __eq__(self, _: object) -> bool:
        raise TypeError

    __hash__ = None  # type: ignore[assignment]


@functools.cache
def uses_only_its_argument(function: Any) -> bool:
    if not isinstance(function, types.FunctionType) or function.__closure__:
        return False
    return all(
        step.opname not in ("LOAD_GLOBAL", "IMPORT_NAME")
        or (
            step.argval in HARMLESS and step.argval not in function.__globals__.keys() & vars(builtins).keys()
        )
        for code in codes_in(function.__code__)
        for step in dis.get_instructions(code)
    )


def is_plain(value: Any) -> bool:
    return type(value) in ATOMS or (type(value) in (list, tuple, torch.Size) and all(map(is_plain, value)))


def deciding_attributes(tensor: Any) -> dict[str, Any] | None:
    """Each attribute that flattening reads, or nothing if more than those might matter."""
    flatten = type(tensor).__tensor_flatten__
    if not uses_only_its_argument(flatten):
        return None
    read: dict[str, Any] = {}

    class Recorder:
        def __getattribute__(self, name: str) -> Any:
            value = read[name] = getattr(tensor, name, ABSENT)
            if value is ABSENT:
                raise AttributeError(name)
            return Opaque() if isinstance(value, torch.Tensor) else value

    try:
        names, metadata = flatten(Recorder())
        if (names, metadata) != tensor.__tensor_flatten__():
            return None
    except Exception:  # it looks into a tensor
        return None
    # Dynamo compares the members of the metadata by `==` too.
    members = metadata.values() if type(metadata) is dict else metadata if type(metadata) is tuple else ()
    comparable = {id(x) for x in (ABSENT, metadata, *members)}
    if all(id(x) in comparable or is_plain(x) or isinstance(x, torch.Tensor) for x in read.values()):
        return read
    return None

"""Pickles code and constants by value, and functions, classes, modules and ops by name."""

import importlib
import io
import marshal
import operator
import pickle
import types
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket


class NotPortable(Exception):
    """Something cannot be shown to mean the same in another process."""


def find(module: str, path: str) -> Any:
    return operator.attrgetter(path)(importlib.import_module(module))


def name_of(value: Any) -> tuple[str, str] | None:
    """What `find` takes to give this very object."""
    if isinstance(value, OpOverload | OpOverloadPacket):
        return "torch", f"ops.{value}"
    if isinstance(value, HigherOrderOperator):
        return "torch", f"ops.higher_order.{value.name()}"
    module = getattr(value, "__module__", None)
    for path in (getattr(value, "__qualname__", None), getattr(value, "__name__", None)):
        try:
            if isinstance(module, str) and isinstance(path, str) and find(module, path) is value:
                return module, path
        except (AttributeError, ImportError):
            continue
    return None


def code_from(marshalled: bytes, constants: tuple[Any, ...]) -> Any:
    return marshal.loads(marshalled).replace(co_consts=constants)


class Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            return importlib.import_module, (value.__name__,)
        if isinstance(value, types.CodeType):
            return code_from, (marshal.dumps(value.replace(co_consts=())), value.co_consts)
        if isinstance(value, torch.Tensor | torch.nn.Module):
            raise NotPortable(f"it holds a {type(value).__name__} as a constant")
        if value is not find and callable(value) and (name := name_of(value)):
            return find, name
        return NotImplemented


def pickled(value: Any) -> bytes:
    stream = io.BytesIO()
    try:
        Pickler(stream, pickle.HIGHEST_PROTOCOL).dump(value)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise NotPortable(str(error)) from error
    return stream.getvalue()

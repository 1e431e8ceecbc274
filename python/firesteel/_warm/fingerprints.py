"""Describes an object so that one with the same description, in any process, traces the same."""

import builtins
import contextvars
import enum
import functools
import hashlib
import inspect
import logging
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._pytree import SUPPORTED_NODES

from firesteel._warm.pickling import NotPortable, name_of

CONSTANTS = (type(None), bool, int, float, complex, str, bytes, types.EllipsisType, torch.dtype, torch.device)
HEAP_TYPE = 1 << 9


def digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(errors="backslashreplace"), digest_size=16).hexdigest()


def constant(value: Any) -> Any:
    """A constant's own value, and only the type of anything else, which Dynamo guards if it matters."""
    if type(value) in CONSTANTS:
        return value
    if isinstance(value, enum.Enum):
        return type(value).__name__, value.name, constant(value.value)
    if type(value) in (tuple, frozenset):
        items = list(map(constant, value))
        return items if type(value) is tuple else sorted(map(repr, items))
    return code_digest(value) if type(value) is types.CodeType else (type(value).__name__,)


def code_digest(code: types.CodeType) -> str:
    """Lines count, since errors name them. The file's path does not, since a program may be moved."""
    body = code.co_code, getattr(code, "co_exceptiontable", b""), constant(code.co_consts)
    names = code.co_name, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    return digest((body, names, signature, code.co_firstlineno, code.co_linetable))


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from codes_in(each)


def cells_of(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        if cell != types.CellType():
            yield cell.cell_contents


def is_torchs(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).partition(".")[0] == "torch"


def qualified(value: Any) -> str:
    return f"{getattr(value, '__module__', None)}.{value.__qualname__}"


def is_sentinel(value: Any) -> bool:
    """It has no state, so all that code can tell of it is whether it is some other object."""
    bases = type(value).__mro__[:-1]
    is_plain = all(base.__flags__ & HEAP_TYPE and not vars(base).get("__slots__") for base in bases)
    return is_plain and not getattr(value, "__dict__", None)


class Fingerprints:
    """`names` are the attributes that the traced code may have looked up."""

    def __init__(self, names: frozenset[str]) -> None:
        self.names = names
        self.codes_seen: set[types.CodeType] = set()
        self.classes: dict[type, str] = {}
        self.under_way: list[Any] = []

    def of(self, value: Any) -> str:
        return digest(self.describe(value))

    def describe(self, value: Any) -> Any:
        if isinstance(value, types.FunctionType):
            if getattr(value, "_dynamo_marked_constant", False):
                raise NotPortable(f"the result of {qualified(value)} is assumed to be constant")
            return self.function(value)
        if isinstance(value, type):
            return [self.class_body(base) for base in value.__mro__], value in SUPPORTED_NODES
        if isinstance(value, types.ModuleType | logging.Logger | contextvars.ContextVar):
            return type(value).__name__, getattr(value, "__name__", None) or value.name
        if isinstance(value, OpOverload | OpOverloadPacket | CustomOpDef):
            return self.op(value)
        if isinstance(value, types.MethodType):
            return self.describe(value.__func__), self.describe(value.__self__)
        if isinstance(value, types.CodeType):
            self.codes_seen.update(codes_in(value))
        if type(value) in CONSTANTS or isinstance(value, enum.Enum | types.CodeType):
            return constant(value)
        if isinstance(
            value,
            functools._lru_cache_wrapper | functools.cached_property | property | staticmethod | classmethod,
        ):
            return type(value).__name__, self.member(value)
        if inspect.isbuiltin(value) or hasattr(value, "__objclass__"):  # a function or a descriptor in C
            return qualified(value)
        if is_torchs(value) and (name := name_of(value)):
            return name
        if is_sentinel(value):
            return "an instance of", self.describe(type(value))
        raise NotPortable(f"it depends on which {type(value).__name__} object it has")

    def function(self, function: types.FunctionType, is_opaque: bool = False) -> Any:
        """Dynamo guards what a function reads if it traced the function, but not if it only ran it."""
        if function in self.under_way:
            return function.__qualname__
        self.under_way.append(function)
        codes = list(codes_in(function.__code__))
        self.codes_seen.update(codes)
        read = list(cells_of(function))
        if is_opaque and not is_torchs(function):
            read += [function.__globals__.get(name) for code in codes for name in code.co_names]
        read = [x._abstract_fn if isinstance(x, CustomOpDef) else x for x in read]
        parts = [
            self.function(x, is_opaque) if isinstance(x, types.FunctionType) else is_opaque and constant(x)
            for x in read
        ]
        defaults = function.__defaults__, tuple((function.__kwdefaults__ or {}).items())
        shadowed = [
            x for code in codes for x in code.co_names if x in function.__globals__ and x in vars(builtins)
        ]
        self.under_way.pop()
        return qualified(function), code_digest(function.__code__), constant(defaults), parts, shadowed

    def op(self, op: Any) -> Any:
        """Dynamo's graph depends on a custom op only through the types of its results."""
        if isinstance(op, CustomOpDef):
            return self.op(op._opoverload)
        if isinstance(op, OpOverloadPacket):
            is_builtin = str(op).startswith("aten.")
            return str(op) if is_builtin else [self.op(getattr(op, name)) for name in sorted(op.overloads())]
        fake = torch._library.simple_registry.singleton.find(op.name()).fake_impl.kernel
        kernel = getattr(fake, "func", None)
        if isinstance(kernel, types.FunctionType) and "_check_pystubs_once" in kernel.__qualname__:
            kernel = inspect.getclosurevars(kernel).nonlocals["func"]  # the wrapper notes its first call
        return str(op._schema), isinstance(kernel, types.FunctionType) and self.function(
            kernel, is_opaque=True
        )

    def class_body(self, kind: type) -> str:
        if not kind.__flags__ & HEAP_TYPE or kind in (torch.Tensor, torch.nn.Parameter):
            return qualified(kind)
        if kind not in self.classes:
            members = [
                (name, self.member(value))
                for name, value in vars(kind).items()
                if (callable(value) or hasattr(value, "__func__") if name[:2] == "__" else name in self.names)
            ]
            self.classes[kind] = digest((qualified(kind), members))
        return self.classes[kind]

    def member(self, value: Any) -> Any:
        if isinstance(value, property):
            return self.member(value.fget), self.member(value.fset)
        for holder in ("__func__", "func", "__wrapped__"):
            if not isinstance(value, types.FunctionType | type):
                value = getattr(value, holder, value)
        return self.describe(value) if isinstance(value, types.FunctionType) else constant(value)

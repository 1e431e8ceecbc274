"""Guards as steps that can be saved, and their running. src/torch/python/guard_step.h has the meanings."""

import collections
import enum
import functools
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo import guards as dynamo_guards
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from firesteel import _core
from firesteel._warm.fingerprints import Fingerprints
from firesteel._warm.pickling import NotPortable


class Op(enum.IntEnum):
    ATTRIBUTE = 0
    ITEM = 1
    ITEM_AT = 2
    KEY_AT = 3
    INSTANCE_DICT = 4
    TYPE = 5
    CALL = 6
    CONSTANT = 7
    IS = 8
    TYPE_IS = 9
    CODE_IS = 10
    EQUALS = 11
    LENGTH = 12
    KEYS = 13
    CONTAINS = 14
    HAS_ATTRIBUTE = 15
    SAME_AS = 16
    DISTINCT = 17
    TENSOR = 18


Step = tuple[int, int, int, Any]
"""The op, the step that gives its input, a number and an operand."""
LOCALS, GLOBALS, FIRST_STEP = 0, 1, 2
NEEDS_BINDING = {Op.CALL, Op.CONSTANT, Op.IS, Op.TYPE_IS, Op.CODE_IS, Op.TENSOR}


def scope_for(frame_globals: dict[str, Any], added: dict[str, Any]) -> dict[str, Any]:
    """What Dynamo's expressions may name."""
    return {
        **SYMPY_INTERP,
        **dynamo_guards._get_closure_vars(),
        "G": collections.ChainMap(added, frame_globals),
    }


@dataclass
class SavedGuards:
    steps: list[Step]
    names: frozenset[str]

    def bound(self, frame_globals: dict[str, Any], added: dict[str, Any]) -> _core.FrameGuard:
        """`added` are the globals that Dynamo added for the frame."""
        prints, scope = Fingerprints(self.names), scope_for(frame_globals, added)

        def fits(expected: str, value: Any) -> bool:
            try:
                return prints.of(value) == expected
            except NotPortable:
                return False

        @functools.cache
        def bind(op: int, operand: Any) -> Any:
            if op == Op.CALL:
                return eval(f"lambda L: {operand}", scope) if isinstance(operand, str) else operand
            if op == Op.CONSTANT:
                return added[operand]
            if op == Op.TENSOR:
                return _core.TensorFacts(*operand)
            return _core.Identity(functools.partial(fits, operand[1]))

        steps = [(*s[:3], bind(s[0], s[3])) if s[0] in NEEDS_BINDING else s for s in self.steps]
        return _core.FrameGuard(steps, frame_globals)

    def path_to(self, position: int) -> str:
        if position < FIRST_STEP:
            return "LG"[position]
        op, source, number, operand = self.steps[position - FIRST_STEP]
        forms: dict[int, Callable[[str], str]] = {
            Op.ATTRIBUTE: lambda x: f"{x}.{operand}",
            Op.ITEM: lambda x: f"{x}[{operand!r}]",
            Op.ITEM_AT: lambda x: f"{x}[{self.path_to(number)}]",
            Op.KEY_AT: lambda x: f"list({x})[{number}]",
            Op.INSTANCE_DICT: lambda x: f"vars({x})",
            Op.TYPE: lambda x: f"type({x})",
            Op.CALL: lambda x: (
                re.sub(r"\bL\b", lambda _: x, operand)
                if isinstance(operand, str)
                else f"{operand.__name__}({x})"
            ),
            Op.CONSTANT: lambda _: f"G[{operand!r}]",
            Op.TYPE_IS: lambda x: f"the class of {x}",
            Op.CODE_IS: lambda x: f"the code of {x}",
            Op.CONTAINS: lambda x: f"whether {x} holds {operand!r}",
            Op.HAS_ATTRIBUTE: lambda x: f"whether {x} has {operand!r}",
        }
        return forms.get(op, str)(self.path_to(source))

    def why_not(self, guard: _core.FrameGuard, frame_locals: Mapping[str, Any]) -> str | None:
        failed = guard.first_failure(frame_locals)
        if failed >= FIRST_STEP + len(self.steps):
            return "two of its inputs are now one object"
        return f"{self.path_to(failed)} has changed" if failed else None


# What follows is called by CALL steps, so its names are part of what is saved.

MARKINGS = (
    "dynamic_indices",
    "weak_dynamic_indices",
    "unbacked_indices",
    "strict_unbacked_indices",
    "static_indices",
)


def thread_state(_: object) -> tuple[object, ...]:
    """What Dynamo guards beside its GlobalStateGuard."""
    return (
        torch._C._len_torch_function_stack(),
        torch.utils._device.CURRENT_DEVICE,
        torch._C._functorch.peek_interpreter_stack() is None,
        torch.autograd.forward_ad._current_level,
    )


def function_mode_types(_: object) -> list[type]:
    return list(map(type, torch.overrides._get_current_function_mode_stack()))


@dataclass(frozen=True)
class HasNoNewMarkings:
    """`mark_dynamic` and its like ask for another graph, unless this one was traced with those marks."""

    allowed: tuple[tuple[str, frozenset[int]], ...]
    __name__ = "markings"

    def __call__(self, tensor: torch.Tensor) -> bool:
        attributes = tensor.__dict__
        return not attributes or all(dims.issuperset(attributes.get(name, ())) for name, dims in self.allowed)


@dataclass(frozen=True)
class Named:
    module: str
    path: str

    @property
    def __name__(self) -> str:
        return f"{self.module}.{self.path}"

    def __call__(self, _: object) -> Any:
        found = functools.reduce(
            lambda x, name: getattr(x, name, None), self.path.split("."), sys.modules.get(self.module)
        )
        return getattr(found, "__func__", found)


def loaded_modules(_: object) -> dict[str, Any]:
    return sys.modules


def flattened(tensor: Any) -> Any:
    return tensor.__tensor_flatten__()


def is_not_none(value: Any) -> bool:
    return value is not None


def ordered_keys(mapping: Any) -> list[Any]:
    return list(mapping.keys())

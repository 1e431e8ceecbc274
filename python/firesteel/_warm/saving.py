"""Gathers all that Dynamo made of one frame."""

import contextlib
import functools
import inspect
import os
import sysconfig
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from firesteel._backend import CompiledGraph
from firesteel._warm.dynamo_run import Traced
from firesteel._warm.fingerprints import Fingerprints, codes_in, is_torchs
from firesteel._warm.graphs import SavedGraph, save_graph
from firesteel._warm.guard_steps import Named, SavedGuards
from firesteel._warm.guard_writer import GuardWriter
from firesteel._warm.pickling import NotPortable, pickled


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    modes = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            torch.overrides._push_mode(mode)


TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
STANDARD_FOLDER = sysconfig.get_path("stdlib")
# Dynamo's wrappers of a graph that has applied __torch_function__ already, each with the context it enters.
WRAPPERS: dict[str, Callable[[], Any]] = {
    "_clear_modes_wrapper": without_modes,
    "_tf_subclass_disabled_wrapper": torch._C.DisableTorchFunctionSubclass,
}


@dataclass
class Resumption:
    """The rest of a function after a graph break, in the form that Dynamo's code expects."""

    code: types.CodeType
    form: str  # "code", "function", or "maker" for a function of a closure


@dataclass
class Call:
    graph: SavedGraph
    wrappers: list[str]  # outermost first


@dataclass
class SavedFrame:
    guards: SavedGuards
    global_state: str
    dependencies: list[tuple[Any, str]]
    """The functions and ops that the graph calls, each with its fingerprint."""
    added: dict[str, Any]
    """The globals that Dynamo added, by name: a module, a class, or None for the builtins."""
    body: bytes
    """The transformed code, and the globals that only it uses. It is unpickled once the guards hold."""


def fingerprint_of(prints: Fingerprints, value: Any) -> str:
    return repr(prints.function(value, True)) if isinstance(value, types.FunctionType) else prints.of(value)


def call_in(function: Any) -> Call:
    inner, wrappers = getattr(function, "_torchdynamo_orig_callable", None), []
    while getattr(inner, "__name__", "") in WRAPPERS:
        wrapper: Any = inner
        wrappers.append(wrapper.__name__)
        (inner,) = inspect.getclosurevars(wrapper).nonlocals.values()
    if not isinstance(inner, CompiledGraph):
        raise NotPortable("something other than Firesteel runs its graph")
    return Call(save_graph(inner.graph), wrappers)


def resumption_in(value: Any, frame_globals: dict[str, Any]) -> Resumption:
    if isinstance(value, types.CodeType):
        return Resumption(value, "code")
    held = inspect.getclosurevars(value).nonlocals if value.__name__ == "_make_fn" else {}
    if held.get("f_globals", value.__globals__) is not frame_globals:
        raise NotPortable("it resumes in another module")
    return Resumption(held["code"], "maker") if held else Resumption(value.__code__, "function")


class FrameSaver:
    def __init__(self, frame: Any, traced: Traced) -> None:
        self.frame, self.traced = frame, traced
        codes = [each for code in traced.codes for each in codes_in(code)]
        strings = [x for code in codes for x in code.co_consts if isinstance(x, str) and x.isidentifier()]
        names = [name for code in codes for name in code.co_names]
        self.prints = Fingerprints(frozenset([*names, *strings, "forward", "backward", "setup_context"]))
        self.added: dict[str, Any] = {}
        self.own: dict[str, Call | Resumption] = {}

    def add_global(self, name: str) -> bool:
        """Gives whether Dynamo added it."""
        if name in self.added or name in self.own:
            return True
        value = self.frame.f_globals.get(name)
        is_alias = isinstance(value, types.ModuleType) and name.startswith(("__import_", "___module_"))
        if not is_alias and name not in self.traced.added_globals:
            return False
        if name.startswith("__compiled_fn"):
            self.own[name] = call_in(value)
        elif name.startswith("__resume_at_"):
            self.own[name] = resumption = resumption_in(value, self.frame.f_globals)
            if not all(x.startswith("__import_") for x in self.add_globals_of(resumption.code)):
                raise NotPortable("the code after its graph break uses what Dynamo added")
        elif value is self.frame.f_builtins or isinstance(value, types.ModuleType | type):
            self.added[name] = None if value is self.frame.f_builtins else value
        else:
            raise NotPortable(f"its code holds a {type(value).__name__}")
        return True

    def add_globals_of(self, code: types.CodeType) -> list[str]:
        return [name for each in codes_in(code) for name in each.co_names if self.add_global(name)]

    def dependencies(self) -> list[tuple[Any, str]]:
        graphs = [each.graph for each in self.own.values() if isinstance(each, Call)]
        opaque = [
            target
            for target in dict.fromkeys(target for graph in graphs for target in graph.functions())
            if (
                isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
                and not str(target).startswith("aten.")
            )
            or (isinstance(target, types.FunctionType) and not is_torchs(target))
        ]
        return [(target, fingerprint_of(self.prints, target)) for target in opaque]

    def guard_the_rest(self, writer: GuardWriter) -> None:
        """Dynamo traces some functions that none of its guards reach."""
        self.prints.codes_seen.update(codes_in(self.frame.f_code))
        # A class's fingerprint covers its methods, but is taken only once.
        held = [getattr(value, "__code__", value) for value, _ in writer.identities.values()]
        guarded = {
            x
            for code in (self.frame.f_code, *held)
            if isinstance(code, types.CodeType)
            for x in codes_in(code)
        }
        for code in dict.fromkeys(self.traced.codes):
            if (
                code in guarded
                or code.co_filename.startswith((TORCH_FOLDER, "<frozen"))
                or is_standard(code.co_filename)
            ):
                continue
            place = place_of(code)
            if code not in self.prints.codes_seen or isinstance(place(None), types.FunctionType | property):
                writer.add_named(place)
            if code not in self.prints.codes_seen:
                raise NotPortable(f"nothing would show a change of {code.co_name} in {code.co_filename}")

    def save(self, code: types.CodeType) -> bytes:
        self.add_globals_of(code)
        writer = GuardWriter(self.traced, self.prints, self.add_global)
        guards, dependencies = SavedGuards(writer.write(), self.prints.names), self.dependencies()
        self.guard_the_rest(writer)
        state = torch._C._dynamo.guards.GlobalStateGuard().__getstate__()
        return pickled(SavedFrame(guards, str(state), dependencies, self.added, pickled((code, self.own))))


@functools.cache
def is_standard(file: str) -> bool:
    return file.startswith(STANDARD_FOLDER) and "-packages" not in file


def place_of(code: types.CodeType) -> Named:
    """The function of a module or a class that this code is, or is part of."""
    module = inspect.getmodule(code)
    path = getattr(code, "co_qualname", code.co_name).partition(".<locals>")[0]
    return Named(module.__name__ if module else "builtins", path)

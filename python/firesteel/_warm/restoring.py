"""Makes a saved frame into what Dynamo's own compiler would have returned."""

import functools
import itertools
import pickle
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import convert_frame
from torch._dynamo.guards import GuardManagerWrapper
from torch._dynamo.types import GuardedCode, wrap_guarded_code
from torch._dynamo.utils import orig_code_map
from torch.fx import GraphModule

from firesteel._warm.fingerprints import Fingerprints, code_digest
from firesteel._warm.saving import WRAPPERS, Call, Resumption, SavedFrame, fingerprint_of

Backend = Callable[[GraphModule, list[Any]], Callable[..., Any]]

_serials = itertools.count()
# Dynamo keeps what it learns of a resumption on its code object, so equal ones must be one object.
_resumptions: weakref.WeakValueDictionary[tuple[str, str], types.CodeType] = weakref.WeakValueDictionary()


class Mismatch(Exception):
    """The saved frame is not for this call."""


def shared(code: types.CodeType) -> types.CodeType:
    return _resumptions.setdefault((code.co_filename, code_digest(code)), code)


def renamed(code: types.CodeType, names: dict[str, str]) -> types.CodeType:
    return code.replace(
        co_names=tuple(names.get(name, name) for name in code.co_names),
        co_consts=tuple(renamed(x, names) if isinstance(x, types.CodeType) else x for x in code.co_consts),
    )


def call_within(context: Callable[[], Any], function: Callable[..., Any], *args: Any) -> Any:
    with context():
        return function(*args)


def make_function(code: types.CodeType, scope: dict[str, Any], closure: Any = None) -> types.FunctionType:
    return types.FunctionType(code, scope, closure=closure)


def restore_global(saved: Call | Resumption, scope: dict[str, Any], backend: Backend) -> Any:
    if isinstance(saved, Call):
        compiled = backend(saved.graph.restored(), [])
        for wrapper in reversed(saved.wrappers):
            compiled = functools.partial(call_within, WRAPPERS[wrapper], compiled)
        return torch._dynamo.disable(compiled)
    code = shared(saved.code)
    maker = functools.partial(make_function, code, scope)
    return code if saved.form == "code" else maker if saved.form == "maker" else maker()


def restore_guards(saved: SavedFrame, frame: Any, added: dict[str, Any]) -> Any:
    state = torch._C._dynamo.guards.GlobalStateGuard()
    if state.__getstate__() != saved.global_state:
        raise Mismatch("the grad mode, autocast, the number of threads or another global setting has changed")
    guard = saved.guards.bound(frame.f_globals, added)
    why_not = functools.partial(saved.guards.why_not, guard)
    if reason := why_not(frame.f_locals):
        raise Mismatch(reason)
    prints = Fingerprints(saved.guards.names)
    for value, expected in saved.dependencies:
        if fingerprint_of(prints, value) != expected:
            raise Mismatch(f"{getattr(value, '__qualname__', value)} has changed")

    manager: Any = GuardManagerWrapper()
    # Dynamo evaluates these texts to say why it recompiles.
    manager.root.add_global_state_guard(state, ["'a global setting has changed'"], None)
    manager.root.add_lambda_guard(guard, ["why_not(L)"], None)
    manager.global_scope, manager.closure_vars = {"G": frame.f_globals}, {"why_not": why_not}
    manager.finalize()
    return manager


def restore(
    saved: SavedFrame, frame: Any, frame_state: dict[str, Any], backend: Backend, compile_id: Any = None
) -> Any:
    """Raises Mismatch, having changed nothing, unless the guards hold."""
    scope = frame.f_globals
    added = {name: frame.f_builtins if value is None else value for name, value in saved.added.items()}
    manager = restore_guards(saved, frame, added)
    code, own = pickle.loads(saved.body)
    added |= {name: restore_global(each, scope, backend) for name, each in own.items()}
    # Dynamo numbers its names anew in each process. An import's name always means the same module.
    names = {name: f"{name}_restored_{next(_serials)}" for name in added if not name.startswith("__import_")}
    code = renamed(code, names)
    scope.update({names.get(name, name): value for name, value in added.items()})
    for name in names.values():
        weakref.finalize(code, scope.pop, name, None)

    convert_frame.output_codes.add(code)
    orig_code_map[code] = frame.f_code
    compile_id = compile_id or convert_frame.get_compile_id(frame_state)
    return wrap_guarded_code(GuardedCode(code, manager, compile_id, f"Torch-Compiled Region: {compile_id}"))

"""The kinds of pass that users may give, and the stages at which they run."""

import os
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from firesteel import _core
from firesteel._names import require_known
from firesteel._replace import Replace

STAGES = ("pre_grad", "joint", "pre_forward", "post_forward", "pre_backward", "post_backward")
INDUCTOR_HOOKS = {
    "pre_grad_custom_pass": ("pre_grad",),
    "joint_custom_pre_pass": ("joint",),
    "joint_custom_post_pass": ("joint",),
    "post_grad_custom_pre_pass": ("pre_forward", "pre_backward"),
    "post_grad_custom_post_pass": ("post_forward", "post_backward"),
}


@dataclass(frozen=True)
class NativePass:
    """One of ours, or one in a shared library. The core knows it by `key`."""

    name: str
    key: str
    was_asked_for: bool = True


@dataclass(frozen=True)
class FxPass:
    name: str
    function: Any

    def edit(self, module: GraphModule) -> int:
        """Gives the number of rewrites that the pass reports, or else whether it changed anything."""
        before = str(module.graph)
        takes_module = any(kind.__name__ == "CustomGraphModulePass" for kind in type(self.function).__mro__)
        count = (self.function if callable(self.function) else self.function.apply)(
            module if takes_module else module.graph
        )
        return count if type(count) is int else int(str(module.graph) != before)


Pass = NativePass | FxPass | Replace


def name_of(each: Pass) -> str:
    return each.__name__ if isinstance(each, Replace) else each.name


def imported(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"Firesteel cannot import {path!r}: {error}") from error


def as_pass(given: Any) -> Pass:
    if isinstance(given, os.PathLike) or (isinstance(given, str) and given.endswith(".so")):
        path = os.path.abspath(given)
        return NativePass(_core.plugin_name(path), path)
    if isinstance(given, str):
        if "." in given or ":" in given:
            return as_pass(imported(given))
        require_known("built-in pass", given, _core.REWRITES)
        return NativePass(given, given)
    if isinstance(given, Pass):
        return given
    if isinstance(given, type):
        return as_pass(given())
    if not callable(given) and not hasattr(given, "apply"):
        raise ValueError(f"{given!r} is not a pass.")
    named: Callable[..., Any] = getattr(given, "func", given)
    name = getattr(named, "__name__", None) or getattr(given, "pass_name", None) or type(given).__name__
    return FxPass(name, given)


def parse_passes(given: object) -> dict[str, tuple[Pass, ...]]:
    if not isinstance(given, Mapping):
        raise ValueError(f"Firesteel's option 'passes' maps stages to lists of passes, and is not {given!r}.")
    for stage, passes in given.items():
        require_known("stage", stage, STAGES)
        if isinstance(passes, str) or not isinstance(passes, Sequence):
            raise ValueError(f"The passes of the stage {stage!r} must be a list, not {passes!r}.")
    return {stage: tuple(map(as_pass, passes)) for stage, passes in given.items()}


def with_inductor_hooks(passes: Mapping[str, tuple[Pass, ...]]) -> dict[str, tuple[Pass, ...]]:
    from torch._inductor import config

    merged = dict(passes)
    for setting, stages in INDUCTOR_HOOKS.items():
        hooks = getattr(config, setting) or ()
        for stage in stages:
            merged[stage] = (
                *merged.get(stage, ()),
                *map(as_pass, hooks if isinstance(hooks, list | tuple) else [hooks]),
            )
    return merged

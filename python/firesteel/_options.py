"""Checks the `mode` and `options` that torch.compile passes on."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from firesteel import _core
from firesteel._names import require_known
from firesteel._passes import Pass, name_of, parse_passes, with_inductor_hooks

MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


@dataclass(frozen=True)
class Options:
    passes: Mapping[str, tuple[Pass, ...]] = field(default_factory=dict)
    disabled_passes: tuple[str, ...] = ()
    check_passes: bool = False
    cuda_graphs: bool = True
    dump_dir: str | None = None


def parse_disabled(given: object, passes: Mapping[str, tuple[Pass, ...]]) -> tuple[str, ...]:
    if not isinstance(given, list | tuple | set):
        raise ValueError(f"Firesteel's option 'disabled_passes' is a list of names, not {given!r}.")
    optional = [name for name, is_required in _core.LOWERING_PASSES.items() if not is_required]
    known = [*_core.REWRITES, *optional, *(name_of(each) for stage in passes.values() for each in stage)]
    for name in given:
        require_known("pass that can be switched off", name, known)
    return tuple(given)


def parse_options(mode: str | None, given: Mapping[str, object]) -> Options:
    require_known("mode", mode or "default", MODES)
    defaults = {each.name: each.default for each in fields(Options)}
    for name, value in given.items():
        require_known("option", name, defaults)
        if isinstance(defaults[name], bool) and not isinstance(value, bool):
            raise ValueError(f"Firesteel's option {name!r} is True or False, not {value!r}.")
    values: dict[str, Any] = {"cuda_graphs": mode != "max-autotune-no-cudagraphs", **given}
    values["passes"] = with_inductor_hooks(parse_passes(given.get("passes", {})))
    values["disabled_passes"] = parse_disabled(given.get("disabled_passes", ()), values["passes"])
    folder: Any = given.get("dump_dir") or os.environ.get("FIRESTEEL_DUMP_DIR")
    if folder and not isinstance(folder, str | os.PathLike):
        raise ValueError(f"Firesteel's option 'dump_dir' is a path, not {folder!r}.")
    values["dump_dir"] = os.fspath(folder) if folder else None
    return Options(**values)

"""Checks the `mode` and `options` that torch.compile passes on."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from firesteel import _core
from firesteel._names import require_known
from firesteel._passes import Pass, name_of, parse_passes, with_inductor_hooks
from firesteel._splitting import op_name

MOST_ITEMS = 1024
MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


@dataclass(frozen=True)
class Options:
    passes: Mapping[str, tuple[Pass, ...]] = field(default_factory=dict)
    disabled_passes: tuple[str, ...] = ()
    check_passes: bool = False
    cuda_graphs: bool = True
    freeze: bool = False
    dump_dir: str | None = None
    cache: bool = True
    cache_dir: str | None = None
    compile_sizes: tuple[tuple[int, ...], ...] = ()
    splitting_ops: tuple[str, ...] = ()


def listed(given: Mapping[str, object], name: str, of: str) -> list[Any]:
    value = given.get(name)
    if value is not None and not isinstance(value, list | tuple | set | range):
        raise ValueError(f"Firesteel's option {name!r} is a list of {of}, not {value!r}.")
    if len(value or ()) > MOST_ITEMS:
        raise ValueError(f"Firesteel's option {name!r} takes at most {MOST_ITEMS} {of}.")
    return list(value or ())


def parse_path(value: object, name: str) -> str | None:
    if value is not None and not isinstance(value, str | os.PathLike):
        raise ValueError(f"Firesteel's option {name!r} is a path, not {value!r}.")
    return os.path.expanduser(value) if value else None


def parse_size(given: object) -> tuple[int, ...]:
    values = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not values or not all(type(x) is int and 0 <= x < 2**48 for x in values):
        raise ValueError(f"{given!r}, in compile_sizes, is neither a size nor a tuple of sizes.")
    return values


def parse_disabled(given: list[Any], passes: Mapping[str, tuple[Pass, ...]]) -> tuple[str, ...]:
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
    values["disabled_passes"] = parse_disabled(listed(given, "disabled_passes", "names"), values["passes"])
    values["dump_dir"] = parse_path(given.get("dump_dir") or os.environ.get("FIRESTEEL_DUMP_DIR"), "dump_dir")
    values["cache_dir"] = parse_path(given.get("cache_dir"), "cache_dir")
    if os.environ.get("FIRESTEEL_DISABLE_CACHE", "").lower() not in ("", "0", "false", "no"):
        values["cache"] = False
    values["compile_sizes"] = tuple(dict.fromkeys(map(parse_size, listed(given, "compile_sizes", "sizes"))))
    values["splitting_ops"] = tuple(map(op_name, listed(given, "splitting_ops", "ops")))
    return Options(**values)

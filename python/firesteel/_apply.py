"""Compiles the submodules that a configuration names."""

import fnmatch
import functools
import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from firesteel._compile import compile
from firesteel._names import require_known
from firesteel._options import parse_options
from firesteel._passes import as_pass, imported

DYNAMO_OPTIONS = ("dynamic", "fullgraph", "disable")


def mapping(value: Any, place: str, known: Sequence[str] = ()) -> dict[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise ValueError(f"{place} must be a mapping, not a {type(value).__name__}.")
    for key in (value or ()) if known else ():
        require_known(f"key, in {place},", key, known)
    return dict(value or {})


def as_items(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def pass_from(entry: Any) -> Any:
    """A name or a path, `{name: path, args: {...}}`, or `{path: {...}}`."""
    if not isinstance(entry, Mapping):
        return as_pass(entry)
    if "name" not in entry and len(entry) == 1:
        entry = dict(zip(("name", "args"), *entry.items(), strict=True))
    entry = mapping(entry, "a pass", ("name", "args"))
    name, args = entry.get("name"), mapping(entry.get("args"), "the args of a pass")
    if not args:
        return as_pass(name)
    if not isinstance(name, str) or not ("." in name or ":" in name):
        raise ValueError(f"The pass {name!r} takes no arguments.")
    maker = imported(name)
    try:
        bound = inspect.signature(maker).bind_partial(**args)
        first = next(iter(bound.signature.parameters.values()))
        takes_graph = not isinstance(maker, type) and first.name not in args and first.default is first.empty
        return as_pass(functools.partial(maker, **args) if takes_graph else maker(**args))
    except TypeError as error:
        raise ValueError(f"The arguments of the pass {name!r} do not fit: {error}") from error


def modules_of(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module, bool]]:
    """Each with every name that it has, and with whether it is compiled already."""
    wrapped = (
        getattr(module, "_orig_mod", None) if isinstance(module, torch._dynamo.OptimizedModule) else None
    )
    yield name, wrapped or module, wrapped is not None or module._compiled_call_impl is not None
    for key, child in (wrapped or module)._modules.items():
        for inner, each, is_compiled in (
            modules_of(child, f"{name}.{key}".lstrip(".")) if child is not None else ()
        ):
            yield inner, each, is_compiled or wrapped is not None


def class_named(given: Any) -> type:
    kind = imported(given) if isinstance(given, str) else given
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise ValueError(f"{given!r}, in by_type, is not a class of modules.")
    return kind


def choose(model: nn.Module, targets: Mapping[str, Any]) -> dict[str, nn.Module]:
    modules = list(modules_of(model))
    tests: list[tuple[Any, Any]] = []
    for glob in as_items(targets.get("by_name")):
        if type(glob) not in (str, int):
            raise ValueError(f"{glob!r}, in by_name, is not a name. Put it in quotes.")
        tests.append((glob, lambda name, _, glob=str(glob): fnmatch.fnmatchcase(name, glob)))
    for given in as_items(targets.get("by_type")):
        tests.append((given, lambda _, module, kind=class_named(given): isinstance(module, kind)))  # noqa: B008
    for given, test in tests:
        if not any(test(name, module) for name, module, _ in modules):
            raise ValueError(f"The target {given!r} matches no module of {type(model).__name__}.")
    chosen: dict[nn.Module, str] = {}
    for name, module, is_compiled in modules if tests else modules[:1]:
        if not is_compiled and (not tests or any(test(name, module) for _, test in tests)):
            chosen.setdefault(module, name)
    return {name: module for module, name in chosen.items()}


def apply(model: nn.Module, config: Mapping[str, Any] | str | os.PathLike[str]) -> list[str]:
    """Compiles, in place, the modules that `config` chooses, and gives their names. The root's is ""."""
    from firesteel._yaml import read_yaml  # PyYAML would add to the start of every compilation

    given = config if isinstance(config, Mapping) else read_yaml(Path(config))
    parts = mapping(given, "the configuration", ("targets", "options", "passes"))
    options = mapping(parts.get("options"), "options")
    mode = options.pop("mode", None)
    settings = {name: options.pop(name) for name in DYNAMO_OPTIONS if name in options}
    for name, value in settings.items():
        if not isinstance(value, bool) and (name != "dynamic" or value is not None):
            raise ValueError(f"The option {name!r} is true or false, not {value!r}.")
    if "passes" in options:
        raise ValueError("'passes' belongs beside 'options', not in it.")
    options["passes"] = {
        stage: list(map(pass_from, as_items(entries)))
        for stage, entries in mapping(parts.get("passes"), "passes").items()
    }
    options["cuda_graphs"] = parse_options(mode, options).cuda_graphs
    chosen = choose(model, mapping(parts.get("targets"), "targets", ("by_name", "by_type")))
    if settings.pop("disable", False):
        return []
    for module in chosen.values():
        # Dynamo starts no compilation in a frame of torch.nn's own.
        is_builtin = module.forward.__module__.startswith("torch.nn.")
        call = (
            torch._dynamo.external_utils.wrap_inline(module._call_impl) if is_builtin else module._call_impl
        )
        module._compiled_call_impl = compile(call, options=options, **settings)
    return list(chosen)

"""Checks the `mode` and `options` that torch.compile passes on."""

import difflib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any

MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


@dataclass(frozen=True)
class Options:
    cuda_graphs: bool = True


def require_known(kind: str, name: object, known: Collection[str]) -> None:
    if name in known:
        return
    nearest = difflib.get_close_matches(str(name), known, n=1, cutoff=0)
    advice = f"The nearest is {nearest[0]!r}, of: {', '.join(known)}." if nearest else "It has none."
    raise ValueError(f"Firesteel has no {kind} {name!r}. {advice}")


def parse_options(mode: str | None, given: Mapping[str, object]) -> Options:
    require_known("mode", mode or "default", MODES)
    defaults = {field.name: field.default for field in fields(Options)}
    for name, value in given.items():
        require_known("option", name, defaults)
        if isinstance(defaults[name], bool) and not isinstance(value, bool):
            raise ValueError(f"Firesteel's option {name!r} is True or False, not {value!r}.")
    implied: dict[str, Any] = {"cuda_graphs": mode != "max-autotune-no-cudagraphs"}
    return Options(**implied | dict(given))

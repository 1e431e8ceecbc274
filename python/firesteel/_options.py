"""Checks the `mode` and `options` that torch.compile passes on."""

import difflib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields

MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


@dataclass(frozen=True)
class Options:
    pass


def require_known(kind: str, name: object, known: Collection[str]) -> None:
    if name in known:
        return
    nearest = difflib.get_close_matches(str(name), known, n=1, cutoff=0)
    advice = f"The nearest is {nearest[0]!r}, of: {', '.join(known)}." if nearest else "It has none."
    raise ValueError(f"Firesteel has no {kind} {name!r}. {advice}")


def parse_options(mode: str | None, given: Mapping[str, object]) -> Options:
    require_known("mode", mode or "default", MODES)
    for name in given:
        require_known("option", name, [field.name for field in fields(Options)])
    return Options()

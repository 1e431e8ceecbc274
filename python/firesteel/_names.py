import difflib
from collections.abc import Collection


def require_known(kind: str, name: object, known: Collection[str]) -> None:
    if isinstance(name, str) and name in known:
        return
    (nearest,) = difflib.get_close_matches(str(name), known, n=1, cutoff=0)
    raise ValueError(f"Firesteel has no {kind} {name!r}. The nearest is {nearest!r}, of: {', '.join(known)}.")

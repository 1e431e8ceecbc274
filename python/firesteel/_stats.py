"""Totals for this process, and a record of each compilation for whoever listens."""

import contextlib
import copy
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypedDict

from firesteel import _core


class Stats(TypedDict):
    graphs: int
    kernels_compiled: int
    kernels_loaded: int
    frames_restored: int
    compile_seconds: float
    fallbacks: dict[str, int]
    untraced_graphs: int
    matches: dict[str, int]


@dataclass(frozen=True)
class Step:
    kind: str
    """One of "kernel", "contraction", "library", "fallback" and "split"."""
    name: str
    detail: str
    """The loops of generated code, or why an op is a fallback."""
    origins: list[tuple[str, _core.SourceLine | None]]
    is_backward: bool = False


@dataclass(frozen=True)
class Compilation:
    seconds: dict[str, float]
    steps: list[Step] = field(default_factory=list)
    variant: _core.Variant | None = None
    untraced: str | None = None
    """Why the graph runs uncompiled, if it does."""
    matches: dict[str, int] = field(default_factory=dict)
    near_misses: dict[str, list[str]] = field(default_factory=dict)
    why_fixed: str | None = None
    """Why the program serves only the sizes of one call, although Dynamo left them open."""
    kernels_compiled: int = 0
    kernels_loaded: int = 0


_lock = threading.Lock()
_totals = Stats(
    graphs=0,
    kernels_compiled=0,
    kernels_loaded=0,
    frames_restored=0,
    compile_seconds=0.0,
    fallbacks={},
    untraced_graphs=0,
    matches={},
)
_listener: ContextVar[list[Compilation] | None] = ContextVar("listener", default=None)


def stats() -> Stats:
    """What Firesteel has compiled in this process so far."""
    with _lock:
        return copy.deepcopy(_totals)


@contextlib.contextmanager
def recording() -> Iterator[list[Compilation]]:
    """Collects the compilations that this thread makes."""
    compilations: list[Compilation] = []
    token = _listener.set(compilations)
    try:
        yield compilations
    finally:
        _listener.reset(token)


def steps_of(variant: _core.Variant) -> list[Step]:
    backward = [Step(*step, is_backward=True) for step in variant.backward_steps()]
    return [*(Step(*step) for step in variant.steps()), *backward]


def record_restored_frame() -> None:
    with _lock:
        _totals["frames_restored"] += 1


def record(compilation: Compilation) -> None:
    with _lock:
        _totals["compile_seconds"] += sum(compilation.seconds.values())
        _totals["kernels_compiled"] += compilation.kernels_compiled
        _totals["kernels_loaded"] += compilation.kernels_loaded
        if compilation.variant is None:
            _totals["untraced_graphs"] += 1
        else:
            _totals["graphs"] += compilation.variant.program_count()
        for name, count in compilation.matches.items():
            _totals["matches"][name] = _totals["matches"].get(name, 0) + count
        for step in compilation.steps:
            if step.kind == "fallback":
                _totals["fallbacks"][step.name] = _totals["fallbacks"].get(step.name, 0) + 1
    if (listener := _listener.get()) is not None:
        listener.append(compilation)

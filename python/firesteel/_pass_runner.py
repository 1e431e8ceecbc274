"""Runs the passes of one compilation: times, dumps and checks each, and names the one at fault."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel import _core
from firesteel._dump import Dump
from firesteel._fx_interchange import run_on_fx
from firesteel._options import Options
from firesteel._passes import FxPass, NativePass, Pass, name_of

TIDYING = [NativePass(name, name) for name in ("merge_common_subexpressions", "remove_dead_code")]
BUILT_IN = [NativePass(name, name, was_asked_for=False) for name in _core.REWRITES]
# Relative to the size of a whole result, since a pass may reorder sums.
TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}


def require_same_numbers(before: Sequence[Any], after: Sequence[Any]) -> None:
    for position, (old, new) in enumerate(zip(before, after, strict=True)):
        if not isinstance(old, Tensor) or old.numel() == 0:
            continue
        relative = TOLERANCE.get(old.dtype, 0)
        scale = float(old.nan_to_num(0, 0, 0).double().square().mean().sqrt()) if relative else 0
        if not torch.allclose(new, old, rtol=relative, atol=relative * scale, equal_nan=True):
            worst = float((new.double() - old.double()).abs().max())
            raise ValueError(f"it changes the numbers of output {position}, by up to {worst:.3g}")


def made_up(described: Any) -> Tensor:
    shape, strides, dtype, device = described
    shape, strides = (
        [x if isinstance(x, int) else x.node.traced_value() for x in part] for part in (shape, strides)
    )
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True) if size)
    values = torch.rand(span) + 0.5 if dtype.is_floating_point else torch.zeros(span)
    return values.to(device, dtype).as_strided(shape, strides)


class PassRunner:
    def __init__(self, options: Options, folder: Dump | None) -> None:
        self.options = options
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.matches: Counter[str] = Counter()
        self.near_misses: dict[str, list[str]] = {}
        self.real_inputs: list[Tensor] = []
        self.folder, self.wants_text = folder, folder is not None
        self.stage = "pre_grad"
        self.blames_user = False

    def passes_at(self, stage: str) -> list[Pass]:
        return list(self.options.passes.get(stage, ()))

    def dump(self, name: str, text: str) -> None:
        if self.folder is not None:
            self.folder.add(self.stage, name, text)

    @contextlib.contextmanager
    def running(self, each: Pass, evaluate: Callable[[], Sequence[Any]]) -> Iterator[None]:
        """`evaluate` runs the graph as it then is."""

        def numbers() -> Sequence[Any]:
            with torch.random.fork_rng(
                range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
            ):
                return evaluate()

        checks = self.options.check_passes and each not in TIDYING
        before = numbers() if checks else ()
        began = time.perf_counter()
        try:
            yield
            self.seconds[name_of(each)] += time.perf_counter() - began
            require_same_numbers(before, numbers() if checks else ())
        except Exception as error:
            self.blames_user = each not in (*TIDYING, *BUILT_IN)
            raise _core.CompileError(
                f"The pass {name_of(each)!r} failed in the stage {self.stage}: {error}"
            ) from error
        if misses := getattr(each, "near_misses", None):
            self.near_misses[name_of(each)] = misses

    def enabled(self, passes: Sequence[Pass]) -> list[Pass]:
        return [each for each in passes if name_of(each) not in self.options.disabled_passes]

    def run_stage(self, kind: str, graph: _core.StagedGraph) -> None:
        """The core calls this with "joint", "forward" and "backward"."""
        if kind == "joint":
            # A native pass needs ATen ops, which these are the first of.
            early = [each for each in self.passes_at("pre_grad") if isinstance(each, NativePass)]
            stages = {kind: [*TIDYING, *early, *self.passes_at(kind)]}
        else:
            stages = {
                f"pre_{kind}": self.passes_at(f"pre_{kind}"),
                kind: [*BUILT_IN],
                f"post_{kind}": self.passes_at(f"post_{kind}"),
            }
        inputs = self.inputs_for(graph, kind) if self.options.check_passes else []
        self.stage = kind
        if self.wants_text:
            self.dump("start", graph.text())
        for self.stage, passes in stages.items():
            for each in self.enabled(passes):
                with self.running(each, lambda: graph.evaluate(inputs)):
                    self.matches[name_of(each)] += run_pass(each, graph)
                if self.wants_text:
                    self.dump(name_of(each), graph.text())
        self.stage = kind

    def inputs_for(self, graph: _core.StagedGraph, kind: str) -> list[Tensor]:
        """The call's own tensors. Gradients and saved values do not exist yet, and are made up."""
        real = iter(self.real_inputs if kind != "backward" else ())
        with torch.random.fork_rng(()):
            return [
                made_up(described) if (x := next(real, None)) is None else x
                for _, described in graph.describe()[0]
            ]


def run_pass(each: Pass, graph: _core.StagedGraph) -> int:
    if isinstance(each, NativePass):
        return graph.run(each.key, each.was_asked_for)
    if isinstance(each, FxPass):
        return run_on_fx(graph, each.edit)
    return int(each.find(graph, applies=True))

"""Firesteel's own compile time and memory at ten times the size, and its memory over many calls.

python benchmarks/scaling.py
"""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from resource import RUSAGE_SELF, getrusage
from typing import Any

import torch
from torch import Tensor, nn

import firesteel
from processes import empty_caches
from workloads import Decoder, next_token

Case = tuple[Callable[..., Any], list[Tensor]]


def without_dynamo(function: Callable[..., Any], inputs: list[Tensor]) -> Case:
    graph = torch.fx.Graph()
    graph.output(graph.call_function(function, tuple(graph.placeholder(f"x{k}") for k in range(len(inputs)))))
    return firesteel.backend(torch.fx.GraphModule(nn.Module(), graph), []), inputs


def layers(count: int) -> Case:
    return torch.compile(Decoder(count, 256, 4, 2, 512, 1000), backend="firesteel"), list(next_token())


def chain(count: int) -> Case:
    def function(x: Tensor) -> tuple[Tensor]:
        for k in range(count // 2):
            x = (x + k).abs()
        return (x,)

    return without_dynamo(function, [torch.randn(1000)])


def cat(count: int) -> Case:
    inputs = [torch.randn(8, 1 + k % 37) for k in range(count)]
    return without_dynamo(lambda *parts: (torch.cat(parts, 1).sin(),), inputs)


CASES = {"layers": (layers, 12), "chain": (chain, 10_000), "cat": (cat, 200)}


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def measure(name: str, count: int) -> str:
    torch.compile(lambda x: x.sin(), backend="firesteel")(torch.ones(2))  # loads what a process loads once
    function, inputs = CASES[name][0](count)
    memory, seconds, began = resident_mib(), firesteel.stats()["compile_seconds"], time.perf_counter()
    with torch.no_grad():
        function(*inputs)
    own = firesteel.stats()["compile_seconds"] - seconds
    peak = getrusage(RUSAGE_SELF).ru_maxrss / 1024 - memory
    return f"{name:8}{count:8}{own:9.2f} s of {time.perf_counter() - began:6.2f}{peak:8.0f} MiB"


def many_calls() -> str:
    model, marks = firesteel.compile(nn.Sequential(nn.Linear(8, 8), nn.Tanh()), dynamic=True), []
    for call in range(101_001):
        model(torch.randn(2 + call % 50, 8)).sum().backward()
        if call % 100_000 == 1000:
            marks.append(resident_mib())
    return f"100,000 training steps change the resident memory by {marks[1] - marks[0]:.1f} MiB"


if __name__ == "__main__":
    if sys.argv[1:]:
        print(measure(sys.argv[1], int(sys.argv[2])))
    else:
        for name, (_, usual) in CASES.items():
            for count in (usual, 10 * usual):
                with empty_caches() as run:
                    run(__file__, name, count)
        print(many_calls())

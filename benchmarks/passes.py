"""How long 50 patterns take over large graphs, and how much sooner a model starts block by block."""

import subprocess
import sys
import time
from collections.abc import Callable
from itertools import product

import torch
import torch._dynamo
from torch import Tensor
from torch.fx import Graph, GraphModule

import firesteel
from firesteel._stats import recording
from workloads import WORKLOADS

OPS = [torch.sin, torch.cos, torch.tanh, torch.exp, torch.abs, torch.neg, torch.relu, torch.erf]
PAIRS = list(product(OPS, repeat=2))[:50]


def pattern(first: Callable[[Tensor], Tensor], second: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda x: second(first(x)).sigmoid()


def time_patterns(nodes: int) -> None:
    """Each pattern's last op stands at every tenth node, so every pattern has to look there."""
    graph, generator = Graph(), torch.Generator().manual_seed(0)
    value = graph.placeholder("x")
    for k, choice in enumerate(torch.randint(len(OPS), (nodes,), generator=generator).tolist()):
        value = graph.call_function(torch.sigmoid if k % 10 == 9 else OPS[choice], (value,))
    graph.output((value,))
    x = torch.ones(4)
    rules = [firesteel.replace(pattern(*pair), torch.floor, [x], name="pattern") for pair in PAIRS]
    with recording() as graphs:
        firesteel.backend(
            GraphModule(torch.nn.Module(), graph), [x], options={"passes": {"pre_forward": rules}}
        )(x)
    rewrites, seconds = graphs[0].matches["pattern"], graphs[0].seconds["pattern"]
    print(f"{nodes} nodes: {rewrites} rewrites in {seconds * 1e3:.1f} ms")


def time_start(targets: str, process: str) -> None:
    """The first compilation of a process also waits for Dynamo's own imports."""
    if process == "used":
        torch.compile(lambda x: torch.nn.functional.layer_norm(x, (2,)) @ x, backend="eager")(
            torch.ones(2, 2)
        )
    work = WORKLOADS["diffusion"](False)
    args = work.draw()
    work.module(*args)
    began = time.perf_counter()
    firesteel.apply(
        work.module, {"targets": {"by_type": "workloads.DiffusionBlock"}} if targets == "blocks" else {}
    )
    work.module(*args)
    print(f"diffusion, {targets}, in a {process} process: starts in {time.perf_counter() - began:.2f} s")


if __name__ == "__main__":
    with torch.no_grad():
        if len(sys.argv) > 1:
            time_start(*sys.argv[1:])
        else:
            for size in (100, 10_000, 100_000):
                time_patterns(size)
            for choice in product(("whole", "blocks"), ("new", "used")):
                subprocess.run([sys.executable, __file__, *choice], check=True)

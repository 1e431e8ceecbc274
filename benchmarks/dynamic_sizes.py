"""One program for every batch size and length, beside one program for each, and beside Inductor's.

python benchmarks/dynamic_sizes.py [--device cuda] [bert gpt2]
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import torch._dynamo

from processes import empty_caches
from workloads import WORKLOADS

SHAPES = [(2, 48), (3, 19), (2, 77), (2, 128), (4, 100), (2, 301)]
CONTENDERS = {
    "dynamo": ("eager", True),
    "inductor": ("inductor", True),
    "dynamic": ("firesteel", True),
    "static": ("firesteel", False),
}


def seconds_of(model: Callable[..., torch.Tensor], tokens: torch.Tensor) -> float:
    began = time.perf_counter()
    if model(tokens).is_cuda:
        torch.cuda.synchronize()
    return time.perf_counter() - began


def measure(name: str, contender: str, device: str) -> list[float]:
    """The start in seconds, then the step in milliseconds at each shape."""
    backend, dynamic = CONTENDERS[contender]
    torch.set_default_dtype(torch.bfloat16 if device == "cuda" else torch.float32)
    with torch.device(device):
        model = WORKLOADS[name](device == "cuda").module.eval()
        batches = [torch.randint(1000, shape) for shape in SHAPES]
    torch.set_default_dtype(torch.float32)
    seconds_of(model, batches[0])
    compiled = torch.compile(model, backend=backend, dynamic=dynamic, fullgraph=True)
    figures = [seconds_of(compiled, batches[0])]
    for tokens in batches if contender != "dynamo" else ():
        times = [seconds_of(compiled, tokens) for _ in range(40 if device == "cuda" else 7)]
        figures.append(statistics.median(times[2:]) * 1e3)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["bert", "gpt2"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--contender", choices=CONTENDERS, help="measure just this one, in this process")
    options = parser.parse_args()
    if options.contender:
        with torch.no_grad():
            figures = measure(options.workloads[0], options.contender, options.device)
        print(f"{options.workloads[0]:8}{options.contender:10}" + "".join(f"{x:10.2f}" for x in figures))
        return
    print(
        f"{'':18}{'start s':>10}" + "".join(f"{f'{batch}x{length} ms':>10}" for batch, length in SHAPES),
        flush=True,
    )
    for name in options.workloads:
        for contender in CONTENDERS:
            with empty_caches() as run:
                run(__file__, name, "--device", options.device, "--contender", contender)


if __name__ == "__main__":
    main()

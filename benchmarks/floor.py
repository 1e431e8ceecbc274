"""The least time for each workload on the CPU: its products at the peak rate, or one pass over its data.

python benchmarks/floor.py bert gpt2
"""

import sys
import timeit
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from compare import step
from workloads import WORKLOADS


def best_seconds(function: Callable[[Tensor], Tensor], x: Tensor) -> float:
    compiled = torch.compile(function, backend="firesteel", dynamic=False)
    return min(min(timeit.repeat(lambda f=f: f(x), number=1, repeat=20)) for f in (function, compiled))


if __name__ == "__main__":
    rate = 2 * 1536**3 / best_seconds(lambda x: x @ x, torch.randn(1536, 1536))
    bandwidth = 2**29 / best_seconds(lambda x: x @ x[0], torch.randn(2**15, 2**12))
    print(f"{rate / 1e9:.0f} GFLOP/s and {bandwidth / 1e9:.0f} GB/s")
    for name in sys.argv[1:]:
        work = WORKLOADS[name](False)
        args = work.draw()
        with FlopCounterMode(display=False) as counter:
            result = step(work, work.module.train(work.train), args)
        tables = [each.weight for each in work.module.modules() if isinstance(each, torch.nn.Embedding)]
        moved = sum(x.nbytes for x in (*work.module.state_dict().values(), *args, result)) - sum(
            x.nbytes for x in tables
        )
        print(f"{name:16}{max(counter.get_total_flops() / rate, moved / bandwidth) * 1e3:9.3f} ms")

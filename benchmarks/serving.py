"""How soon a server is ready: Llama 3 8B's shape, any number of tokens, its own attention op and 35 sizes.

python benchmarks/serving.py [--device cuda] [--layers 32 80]
"""

import argparse
import time

import torch
import torch._dynamo
import torch.nn.functional as F
from torch import Tensor, nn

import firesteel
from processes import empty_caches
from workloads import rotate

SIZES = [1, 2, 4, *range(8, 257, 8)]
WIDTH, HEADS, KV_HEADS, HEAD, HIDDEN, VOCABULARY, SPAN = 4096, 32, 8, 128, 14336, 128256, 256


@torch.library.custom_op("server::attention", mutates_args=["cache", "out"])
def attention(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, cache: Tensor, out: Tensor) -> None:
    cache.index_copy_(2, positions, torch.stack([k, v]).transpose(1, 2))
    mask = torch.arange(SPAN, device=q.device) <= positions[:, None]
    attended = F.scaled_dot_product_attention(
        q.transpose(0, 1)[None], cache[:1], cache[1:], mask, enable_gqa=True
    )
    out.copy_(attended[0].transpose(0, 1))


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(WIDTH, eps=1e-5), nn.RMSNorm(WIDTH, eps=1e-5)
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.gate_up, self.down = (
            nn.Linear(WIDTH, 2 * HIDDEN, bias=False),
            nn.Linear(HIDDEN, WIDTH, bias=False),
        )
        self.register_buffer("cache", torch.zeros(2, KV_HEADS, SPAN, HEAD))

    def forward(self, x: Tensor, positions: Tensor, angle: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(1, (-1, HEAD)).split([HEADS, KV_HEADS, KV_HEADS], 1)
        q = rotate(q, angle)
        attended = torch.empty_like(q)
        attention(q, rotate(k, angle), v, positions, self.cache, attended)
        x = x + self.out(attended.flatten(1))
        gate, up = self.gate_up(self.norm2(x)).chunk(2, dim=1)
        return x + self.down(F.silu(gate) * up)


class Model(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.embed, self.norm = nn.Embedding(VOCABULARY, WIDTH), nn.RMSNorm(WIDTH, eps=1e-5)
        self.layers = nn.ModuleList(Layer() for _ in range(layers))

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        steps = torch.arange(HEAD // 2, device=tokens.device, dtype=torch.float32)
        angle = positions[:, None, None] * 500000.0 ** (-2 * steps / HEAD)
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x, positions, angle)
        return self.norm(x)


def seconds_of(model: nn.Module, count: int, device: str) -> float:
    inputs = torch.randint(1000, (count,), device=device), torch.arange(count, device=device)
    for each in inputs:
        torch._dynamo.decorators.mark_unbacked(each, 0)  # so that the graph serves one token too
    began = time.perf_counter()
    if model(*inputs).is_cuda:
        torch.cuda.synchronize()
    return time.perf_counter() - began


def measure(contender: str, layers: int, device: str) -> str:
    with torch.device("meta"):
        model = Model(layers).bfloat16()
    model.to_empty(device=device)  # values have no bearing on the time, and untouched pages take no memory
    seconds_of(model, 3, device)
    options = {"compile_sizes": SIZES, "splitting_ops": [attention] if contender == "split" else []}
    began = time.perf_counter()
    if contender == "dynamo":
        compiled = torch.compile(model, backend="eager", fullgraph=True)
    else:
        compiled = firesteel.compile(model, fullgraph=True, options=options)
    start = time.perf_counter() - began + seconds_of(compiled, 3, device)
    start -= seconds_of(compiled, 3, device)
    kernels = firesteel.stats()["kernels_compiled"]
    line = f"{layers:6} {contender:8}{start:9.2f}{start / layers * 1e3:14.1f}{kernels:9}"
    if device == "cpu" or contender == "dynamo":
        return line
    calls = [[seconds_of(compiled, count, device) for _ in range(4)] for count in SIZES]
    return f"{line}{sum(sum(times) - len(times) * times[-1] for times in calls):11.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--layers", type=int, nargs="+", default=[32, 80])
    parser.add_argument("--contender", help="measure just this one, in this process")
    options = parser.parse_args()
    if options.contender:
        with torch.no_grad():
            print(measure(options.contender, options.layers[0], options.device))
        return
    print("A contender's first line is cold, and its second warm. Ready leaves out the time of one step.")
    print(f"{'layers':15}{'ready s':>9}{'ms per layer':>14}{'kernels':>9}{'capture s':>11}", flush=True)
    for layers in options.layers:
        for contender in ("dynamo", "whole", "split"):
            with empty_caches() as run:
                for _ in range(1 if contender == "dynamo" else 2):
                    run(__file__, "--device", options.device, "--layers", layers, "--contender", contender)


if __name__ == "__main__":
    main()

"""Small programs of many kinds, at odd sizes, beside eager. It looks for where Firesteel is slow.

python benchmarks/width.py [--device cuda] [--with inductor] [--dtype bfloat16] [--train] [names...]
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def positions(x: Tensor, count: int) -> Tensor:
    return (x * 1e4).long() % count


def attention(causal: bool) -> Callable[..., Tensor]:
    return functools.partial(F.scaled_dot_product_attention, is_causal=causal)


def convolution(**settings: int) -> Callable[..., Tensor]:
    return lambda x, w: getattr(F, f"conv{x.dim() - 2}d")(x, w, **settings).relu()


def channels_last(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, *others: function(x.permute(0, 3, 1, 2), *others)


# For each: a function, and the shapes of its arguments.
CASES: dict[str, tuple[Any, ...]] = {
    "pointwise": (lambda x, y: F.silu(x) * y + 1, (1031, 2053), (2053,)),
    "pointwise_tiny": (lambda x, y: F.silu(x) * y + 1, (7, 13), (13,)),
    "special": (lambda x: x.abs().pow(1.7).log1p().sin().atan(), (1031, 1031)),
    "transposed_add": (lambda x, y: x + y.T, (1531, 2053), (2053, 1531)),
    "permute": (lambda x: x.permute(0, 2, 3, 1).contiguous(), (5, 67, 57, 59)),
    "row_sum": (lambda x: x.sum(1), (3001, 1021)),
    "column_sum": (lambda x: x.sum(0), (3001, 1021)),
    "narrow_column_sum": (lambda x: x.sum(0), (300007, 3)),
    "short_rows": (lambda x: x.softmax(1), (100003, 5)),
    "total": (lambda x: x.square().mean(), (3000017,)),
    "column_softmax": (lambda x: x.softmax(0), (1021, 2003)),
    "variance": (lambda x: x.var((0, 2)), (61, 101, 499)),
    "argmax": (lambda x: x.argmax(1), (37, 50257)),
    "cumsum_rows": (lambda x: x.cumsum(1), (1021, 1031)),
    "cumsum_columns": (lambda x: x.cumsum(0), (1021, 1031)),
    "top_k": (lambda x: x.softmax(1).topk(2).values, (4099, 64)),
    "layer_norm": (lambda x, w: F.layer_norm(x, w.shape, w, w), (2003, 769), (769,)),
    "group_norm": (lambda x: F.silu(F.group_norm(x, 8)), (3, 64, 61, 67)),
    "batch_norm": (lambda x: F.batch_norm(x, None, None, training=True).relu(), (17, 67, 29, 31)),
    "cross_entropy": (lambda x: F.cross_entropy(x, positions(x[:, 0], 5003)), (499, 5003)),
    "embedding": (lambda w, x: F.embedding(positions(x, 30011), w), (30011, 257), (4099,)),
    "gather": (lambda x: x.gather(1, positions(x, 1021)), (1031, 1021)),
    "index_add": (lambda x, y: x.index_add(0, positions(y[:, 0], 1021), y), (1021, 131), (10007, 131)),
    "cat": (lambda x, y: torch.cat([x, y, x * 2], 1), (4099, 131), (4099, 7)),
    "reflect_pad": (lambda x: F.pad(x, (3, 3, 3, 3), "reflect"), (3, 67, 113, 127)),
    "max_pool": (lambda x: F.max_pool2d(x, 3, 2, 1), (3, 67, 113, 127)),
    "max_pool_last": (channels_last(lambda x: F.max_pool2d(x, 3, 2, 1)), (3, 113, 127, 64)),
    "average_pool": (lambda x: F.avg_pool2d(x, 2), (3, 67, 114, 126)),
    "bilinear": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), (3, 67, 57, 61)),
    "nearest": (lambda x: F.interpolate(x, scale_factor=2), (3, 67, 57, 61)),
    "dropout": (lambda x: F.dropout(x, 0.1), (1031, 1021)),
    "rotary": (
        lambda x, c: x * c + torch.cat([-x[..., 32:], x[..., :32]], -1) * c,
        (2, 12, 301, 64),
        (301, 64),
    ),
    "sinusoids": (lambda x: torch.cat([x.sin(), x.cos()], -1), (1031, 512)),
    "remainder": (lambda x: x % 0.37, (1031, 1021)),
    "logistic_loss": (F.binary_cross_entropy_with_logits, (301, 3001), (301, 3001)),
    "short_products": (lambda x: x.cumprod(-1), (30001, 9)),
    "circular_pad": (lambda x: F.pad(x, (2, 2, 2, 2), "circular"), (2, 64, 61, 67)),
    "group_norm_last": (channels_last(lambda x: F.silu(F.group_norm(x, 32))), (2, 61, 67, 320)),
    "bilinear_last": (
        channels_last(lambda x: F.interpolate(x, scale_factor=2, mode="bilinear")),
        (2, 57, 61, 64),
    ),
    "linear": (F.linear, (211, 769), (1543, 769)),
    "linear_few_rows": (F.linear, (7, 2053), (4099, 2053)),
    "linear_few_columns": (F.linear, (20011, 257), (5, 257)),
    "matrix_vector": (torch.matmul, (2053,), (2053, 4099)),
    "both_transposed": (lambda a, b: a.T @ b.T, (769, 499), (1021, 769)),
    "deep_product": (lambda a, b: a.T @ b, (20011, 67), (20011, 61)),
    "many_small_products": (torch.bmm, (1021, 13, 17), (1021, 17, 11)),
    "attention": (attention(False), *[(2, 6, 197, 64)] * 3),
    "long_attention": (attention(True), *[(1, 4, 3001, 80)] * 3),
    "one_query": (attention(False), (2, 16, 1, 128), *[(2, 16, 4099, 128)] * 2),
    "convolution": (convolution(padding=1), (2, 67, 57, 59), (131, 67, 3, 3)),
    "convolution_last": (channels_last(convolution(padding=1)), (2, 57, 59, 64), (128, 64, 3, 3)),
    "small_images": (convolution(padding=1), (31, 256, 7, 7), (256, 256, 3, 3)),
    "stem": (convolution(stride=2, padding=3), (2, 3, 225, 227), (64, 3, 7, 7)),
    "patches": (convolution(stride=16), (2, 3, 224, 224), (384, 3, 16, 16)),
    "depthwise": (convolution(padding=1, groups=144), (3, 144, 57, 59), (144, 1, 3, 3)),
    "depthwise_wide": (convolution(padding=3, groups=384), (3, 384, 14, 14), (384, 1, 7, 7)),
    "depthwise_last": (channels_last(convolution(padding=1, groups=144)), (3, 57, 59, 144), (144, 1, 3, 3)),
    "grouped": (convolution(padding=1, groups=32), (3, 256, 29, 29), (256, 8, 3, 3)),
    "convolution_1d": (convolution(padding=2), (2, 131, 3001), (131, 131, 5)),
    "convolution_3d": (convolution(padding=1), (1, 33, 9, 29, 31), (33, 33, 3, 3, 3)),
    "transposed_convolution": (
        lambda x, w: F.conv_transpose2d(x, w, stride=2),
        (2, 128, 29, 31),
        (128, 64, 4, 4),
    ),
}


def milliseconds(function: Callable[..., Tensor], args: list[Tensor]) -> float:
    times: list[float] = []
    seed = torch.ones_like(function(*args))
    # The first touch of a page can be slow in a virtual machine, so the first half is left out.
    deadline = time.perf_counter() + 0.25
    while len(times) < 16 or time.perf_counter() < deadline:
        began = time.perf_counter()
        result = function(*args)
        if result.requires_grad:
            result.backward(seed)
            for each in args:
                each.grad = None
        if result.is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[len(times) // 2 :]) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--with", dest="peers", action="append", default=[])
    parser.add_argument("--train", action="store_true")
    parser.add_argument("--dynamic", action="store_true")
    options = parser.parse_args()
    backends, gains = [*options.peers, "firesteel"], []
    print(f"{'ms':24}" + "".join(f"{name:>11}" for name in ("eager", *backends)) + "   gain on the best")
    for name in options.names:
        function, *shapes = CASES[name]
        kind = {
            "dtype": getattr(torch, options.dtype),
            "device": options.device,
            "requires_grad": options.train,
        }
        args = [torch.randn(shape, **kind) for shape in shapes]
        torch.compiler.reset()
        compiled = [torch.compile(function, backend=backend, dynamic=options.dynamic) for backend in backends]
        *others, ours = times = [milliseconds(each, args) for each in (function, *compiled)]
        gains.append(min(others) / ours)
        print(f"{name:24}" + "".join(f"{each:11.3f}" for each in times) + f"{gains[-1]:8.2f}", flush=True)
    print(
        f"geometric mean {statistics.geometric_mean(gains):.2f}, and {sum(x < 0.9 for x in gains)} below 0.9"
    )


if __name__ == "__main__":
    main()

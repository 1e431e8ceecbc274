"""Convolutions, pooling and padding of random geometry, with their gradients."""

import os
import random

import pytest
import torch
import torch.nn.functional as F

SEEDS = range(int(os.environ.get("FIRESTEEL_TEST_SEEDS", "24")))


@pytest.fixture(autouse=True)
def with_gradients(fresh_start):
    with torch.enable_grad():
        yield


def image(draw, channels, rank):
    longest = {1: 300, 2: 45, 3: 11}[rank]
    x = torch.randn(draw.randint(1, 3), channels, *(draw.randint(longest // 5, longest) for _ in range(rank)))
    return (x.movedim(1, -1).contiguous().movedim(-1, 1) if draw.random() < 0.25 else x).requires_grad_()


@pytest.mark.parametrize("seed", SEEDS)
def test_convolution(checked, seed):
    draw = random.Random(seed)
    rank, is_transposed = draw.choice([1, 2, 2, 2, 3]), draw.random() < 0.25
    groups, inputs, outputs = draw.choice(
        [(draw.randint(2, 20), 1, 1), *((n, draw.randint(1, 50), draw.randint(1, 70)) for n in (1, 1, 3))]
    )
    x = image(draw, groups * inputs, rank)

    def each(*choices):
        return [draw.choice(choices) for _ in range(rank)]

    window, stride, dilation = draw.choice(
        [
            (each(3), each(1), each(1)),
            (each(1), each(1), each(1)),
            (each(3, 5), each(1, 2), each(1)),
            (each(1, 2, 3, 4, 7), each(1, 1, 2, 3), each(1, 1, 2)),
        ]
    )
    padding = [
        max(draw.randint(0, k * d // 2), (k * d - size + 1) // 2)
        if not is_transposed
        else draw.randint(0, k // 2)
        for k, d, size in zip(window, dilation, x.shape[2:], strict=True)
    ]
    shape = (groups * inputs, outputs) if is_transposed else (groups * outputs, inputs)
    weight = torch.randn(*shape, *window) / (inputs * torch.Size(window).numel()) ** 0.5
    extra = [draw.randrange(step) if is_transposed else 0 for step in stride]

    def fn(x, weight, bias):
        return (
            torch.convolution(x, weight, bias, stride, padding, dilation, is_transposed, extra, groups) / 30
        )

    checked(fn, dynamic_dims=[0, -1] if seed % 3 == 0 else [], dynamic=None)(
        x, weight.requires_grad_(), torch.randn(groups * outputs, requires_grad=True)
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_pooling_padding_and_upsampling(checked, seed):
    draw = random.Random(seed)
    rank = draw.choice([1, 2, 2, 3])
    x = image(draw, draw.randint(1, 20), rank)
    window = [draw.randint(1, min(size, 5)) for size in x.shape[2:]]
    stride, padding = [draw.randint(1, 4) for _ in window], [draw.randint(0, k // 2) for k in window]
    amounts = [draw.randint(-(size // 3), size - 1) for size in reversed(x.shape[2:]) for _ in range(2)]
    times, rounds_up = [float(draw.choice([1, 2, 4])) for _ in window], draw.random() < 0.5
    fn = [
        lambda x: getattr(F, f"avg_pool{rank}d")(x, window, stride, padding, rounds_up),
        lambda x: F.pad(x, amounts, "reflect"),
        lambda x: F.interpolate(x, scale_factor=times),
        lambda x: getattr(F, f"adaptive_avg_pool{rank}d")(x, window) + x.roll(3, -1).sum(),
    ][seed % 4]
    checked(fn, dynamic_dims=[0, -1] if seed % 3 == 0 else [], dynamic=None)(x)

"""Small programs whose obvious compilation gives a wrong answer in silence."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from oracle import assert_same


def test_results_take_eagers_layout(check):
    plain = torch.randn(2, 5, 4, 3)
    last = torch.randn(2, 5, 4, 3).contiguous(memory_format=torch.channels_last)
    check(
        lambda a, b: (a * b, b * a, F.pad(b, (2, 0, 1, 1)), torch.cat([b, b]), torch.cat([a, b])), plain, last
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_floor_division_of_floats_agrees_with_the_remainder(check, dtype):
    tenths = torch.arange(-40, 41, dtype=dtype) / 10
    check(lambda a, b: (a // b, a % b, a // -b), tenths, torch.full_like(tenths, 0.1))


def test_cat_skips_a_flat_empty_tensor(checked):
    run, past = checked(lambda past, new: torch.cat([past, new], dim=-2)), torch.empty(0)
    for _ in range(3):
        run(past, new := torch.randn(2, 1, 4))
        past = torch.cat([past, new], dim=-2)


def test_a_tensor_without_dimensions_takes_a_dim(check):
    check(
        lambda x: (x.sum(0), x.amax(-1), x.softmax(0), x.cumsum(-1), x.argmin(0), x.squeeze(0) + 1),
        torch.tensor(1.5),
    )


def test_indices_that_count_down_at_any_size(checked):
    def fn(x):
        back = torch.arange(len(x) - 1, -1, -1, device=x.device)
        return x[back // 3], x[(-back - 1) % len(x)], x.flip(0)[1::2] * 2

    run = checked(fn, dynamic=True)
    for length in (7, 8, 9, 34):
        run(torch.randn(length))


def test_a_split_by_sizes_from_data():
    def fn(x, sizes):
        return [part.sum(0) for part in x.split(sizes.tolist())]

    compiled, x = torch.compile(fn, backend="firesteel", fullgraph=True), torch.randn(6, 3)
    for sizes in map(torch.tensor, ([1, 2, 3], [0, 6, 0], [4, 0, 2])):
        assert_same(compiled(x, sizes), fn(x, sizes))
    with pytest.raises(RuntimeError):
        compiled(x, torch.tensor([1, 2, 2]))


def test_a_norm_that_is_used_twice_counts_both_batches(check):
    with torch.enable_grad():
        check(lambda norm, x: norm(norm(x).square()), nn.BatchNorm1d(4), torch.randn(9, 4))


def test_a_graph_is_retained_only_after_some_steps(device):
    def fn(x):
        return (x @ x).tanh().square().sum()

    compiled, x = torch.compile(fn, backend="firesteel"), torch.randn(5, 5, device=device, requires_grad=True)
    with torch.enable_grad():
        expected = torch.autograd.grad(fn(x), x)
        for passes in (1, 1, 3):
            loss = compiled(x)
            for left in reversed(range(passes)):
                assert_same(torch.autograd.grad(loss, x, retain_graph=left > 0), expected)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.avg_pool3d(x, 2),
        lambda x: F.adaptive_max_pool3d(x, 2),
        lambda x: F.pad(x[:, :, 0], (1,) * 6, "reflect"),
        lambda x: F.channel_shuffle(x, 2),
        lambda x: F.max_pool1d(x[:, :, 0, 0], 2),
        lambda x: torch.rsub(x, x.contiguous()),
    ],
)
def test_results_of_channels_last_operands_have_eagers_strides(check, fn):
    check(fn, torch.randn(3, 4, 5, 6, 4).movedim(-1, 1))

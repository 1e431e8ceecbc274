import pytest
import torch
import torch.nn.functional as F
from torch import nn

SHAPES = [(3, 5, 7), (2, 40, 130), (33, 1, 64), (1, 600, 3)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dims", [0, 1, 2, (0, 2), (0, 1, 2)])
def test_reductions_over_any_dimensions(check, shape, dims):
    def fn(x):
        positive = x > 0
        return (
            x.mean(dims),
            x.amax(dims),
            x.var(dims, correction=0),
            x.logsumexp(dims),
            positive.sum(dims),
            positive.all(dims),
        )

    check(fn, torch.randn(shape))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16, torch.int32, torch.uint8])
def test_dtypes(check, dtype):
    x = (torch.rand(19, 70) * 9).to(dtype)
    check(lambda x: (x.sum(0), x.sum(1), x.amin(1), x.max(), x.cumsum(1), x[:, :3].prod(1)), x)


def test_the_first_tie_and_the_first_nan_win(check):
    x = torch.randint(3, (19, 150)).float()
    x[4, 37] = x[4, 130] = x[9, 37] = float("nan")
    x[11] = -float("inf")
    check(lambda x: (x.argmax(1), x.argmin(0), x.argmax(), tuple(x.min(1)), x.t().argmin()), x)


def test_long_sums_do_not_drift(check):
    x = torch.full((3_000_017,), 0.7)
    check(lambda x: (x.sum(), x[1:].view(-1, 2).mean(0), x[17:].view(100, -1).sum(1), x.max()), x)


def test_variance_under_a_large_mean(check):
    check(lambda x: (x.var(1), x.std(0)), torch.randn(40, 3000) + 1e3, tolerance=1e-4)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_softmax_and_scans(check, shape, dim):
    check(lambda x: (x.softmax(dim), (x * 50).log_softmax(dim), x.abs().cumsum(dim)), torch.randn(shape))


def test_softmax_of_a_masked_row_is_nan(check):
    x = torch.randn(4, 20)
    x[1], x[2, :10] = -float("inf"), -float("inf")
    check(lambda x: x.softmax(1), x)


def test_chained_reductions_over_a_row_are_one_kernel(check):
    def fn(x, residual, weight):
        return F.gelu(F.layer_norm(x + residual, weight.shape, weight)).softmax(-1)

    assert len(check(fn, torch.randn(4, 100, 300), torch.randn(4, 100, 300), torch.randn(300)).steps()) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "norm",
    [
        nn.LayerNorm(9),
        nn.LayerNorm((5, 9)),
        nn.GroupNorm(3, 12),
        nn.BatchNorm2d(12).eval(),
        nn.BatchNorm2d(12),
        nn.InstanceNorm2d(12),
    ],
)
def test_normalization(check, norm, layout, dtype):
    for parameter in norm.parameters():
        parameter.normal_()
    x = torch.randn(3, 12, 5, 9).to(dtype, memory_format=layout)
    check(lambda norm, x: norm(x), norm.to(dtype), x)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_pooling(check, layout):
    def fn(x):
        return (
            F.max_pool2d(x, 3, 2, 1),
            F.max_pool2d(x, (2, 3), dilation=2, ceil_mode=True, return_indices=True),
            F.avg_pool2d(x, 3, 1, 1),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            F.adaptive_avg_pool2d(x, (4, 7)),
            F.adaptive_max_pool2d(x, 5),
            F.max_pool1d(x[0], 4),
        )

    check(fn, torch.randn(2, 5, 23, 38).contiguous(memory_format=layout))


def test_losses(check):
    def fn(scores, labels, weight):
        return (
            F.cross_entropy(scores, labels),
            F.cross_entropy(scores, labels, weight, reduction="none"),
            F.mse_loss(scores, -scores),
        )

    check(fn, torch.randn(6, 50), torch.tensor([3, -100, 49, 0, 7, 7]), torch.rand(50))

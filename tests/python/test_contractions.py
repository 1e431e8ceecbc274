import pytest
import torch
import torch.nn.functional as F

from oracle import Checked

SIZES = [
    (1, 200, 77),
    (3, 33, 500),
    (5, 64, 64),
    (17, 131, 49),
    (130, 70, 1),
    (200, 1700, 210),
    (700, 48, 40),
    (9, 2, 9),
]


def matrix(rows, columns, transposed, dtype=torch.float32):
    values = torch.randn(columns, rows).t() if transposed else torch.randn(rows, columns)
    return (values / columns**0.25).to(dtype)


@pytest.mark.parametrize(("m", "k", "n"), SIZES)
@pytest.mark.parametrize("transposed", [(False, False), (False, True), (True, False), (True, True)])
def test_matrix_products(check, m, k, n, transposed):
    check(lambda a, b: a @ b, matrix(m, k, transposed[0]), matrix(k, n, transposed[1]))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [1, 4, 50])
def test_linear_in_other_dtypes(check, dtype, rows):
    x, weight = matrix(rows, 101, False, dtype), matrix(67, 101, False, dtype)
    check(lambda x, w, b: (F.linear(x, w, b).relu(), x[:, :67] @ w), x, weight, torch.randn(67, dtype=dtype))


def test_batched_broadcast_and_vector_products(check):
    def fn(a, b, v):
        return (
            a @ b,
            a.transpose(0, 1) @ b[0, 0],
            a[0, 0] @ v,
            v @ v,
            torch.baddbmm(v[:20], a[0], b[0], beta=0.5, alpha=2),
        )

    check(fn, torch.randn(2, 3, 19, 40), torch.randn(1, 3, 40, 20), torch.randn(40))


def test_bias_activation_and_residual_fuse_into_the_product():
    def fn(x, weight, bias, residual):
        return F.gelu(F.linear(x, weight, bias)) + residual

    run = Checked(fn, "cpu")(
        torch.randn(2, 50, 64), matrix(96, 64, False), torch.randn(96), torch.randn(2, 50, 96)
    )
    assert [step.kind for step in run.steps()] == ["contraction"]


def test_a_product_can_be_stored_transposed(check):
    check(lambda a, b: ((a @ b).t() + 1).contiguous(), matrix(40, 30, False), matrix(30, 70, False))


@pytest.mark.parametrize(
    ("shape", "weight", "settings"),
    [
        ((1, 16, 14, 14), (32, 16, 3, 3), {"padding": 1}),
        ((2, 3, 37, 41), (20, 3, 7, 7), {"stride": 2, "padding": 3}),
        ((3, 24, 7, 7), (50, 24, 1, 1), {}),
        ((1, 8, 15, 16), (12, 8, 1, 1), {"stride": 2}),
        ((1, 3, 32, 48), (40, 3, 8, 8), {"stride": 8}),
        ((2, 12, 11, 19), (18, 4, 3, 2), {"groups": 3, "dilation": 2, "padding": (1, 4)}),
        ((1, 200, 6, 5), (70, 200, 3, 3), {"padding": 1}),
        ((2, 64, 30, 29), (64, 64, 3, 3), {"padding": 1}),
        ((2, 10, 17, 35), (10, 1, 3, 3), {"groups": 10, "padding": 1}),
        ((1, 40, 14, 14), (40, 1, 7, 7), {"groups": 40, "padding": 3}),
        ((1, 6, 17, 35), (12, 1, 5, 5), {"groups": 6, "stride": 2, "padding": 2}),
        ((2, 9, 100), (14, 9, 5), {"stride": 3, "padding": 2}),
        ((1, 4, 5, 9, 10), (7, 4, 3, 3, 3), {"padding": 1, "stride": (1, 2, 1)}),
        ((7, 37, 7, 9), (53, 37, 3, 3), {"padding": 1}),
        ((1, 32, 15, 70), (33, 32, 3, 3), {"padding": (0, 2)}),
        ((1, 1700, 7, 7), (50, 1700, 1, 1), {}),
        ((2, 5, 301, 130), (5, 1, 3, 5), {"groups": 5, "stride": 2, "padding": (4, 17), "dilation": (2, 3)}),
        ((2, 5, 5000), (5, 1, 4), {"groups": 5, "stride": 3, "padding": 3}),
        ((1, 3, 5, 9, 16), (3, 1, 3, 2, 3), {"groups": 3, "padding": (1, 0, 0), "stride": (2, 1, 1)}),
        ((1, 70, 7, 7), (200, 70, 3, 3), {"padding": 1}),
        ((3, 72, 13, 10), (96, 24, 3, 3), {"groups": 3, "padding": (2, 1)}),
        ((1, 24, 3, 301), (24, 24, 3, 3), {"padding": (1, 5)}),
        ((1, 700, 30, 30), (400, 700, 3, 3), {}),
        ((2, 7, 23, 50), (7, 1, 5, 3), {"groups": 7, "stride": 2, "padding": (2, 0)}),
        ((2, 7, 23, 50), (7, 1, 7, 7), {"groups": 7, "stride": (1, 3), "padding": 8}),
        ((2, 5, 35, 23), (9, 5, 4, 3), {"stride": (4, 3)}),
    ],
)
@pytest.mark.parametrize("channels_last", [False, True])
def test_convolution(check, shape, weight, settings, channels_last):
    convolve = getattr(F, f"conv{len(shape) - 2}d")
    x = torch.randn(shape).movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else torch.randn(shape)
    weight = torch.randn(weight) / torch.Size(weight[1:]).numel() ** 0.5
    check(lambda x, w, b: convolve(x, w, b, **settings).relu(), x, weight, torch.randn(len(weight)))


@pytest.mark.parametrize("value", [float("inf"), float("nan"), 2e38])
@pytest.mark.parametrize("groups", [1, 2])
def test_extreme_values_in_a_three_by_three_convolution(value, groups):
    x, weight = torch.randn(2, 32 * groups, 15, 23), torch.rand(64, 32, 3, 3) / 4 + 0.1
    x[0, 3, 5, 6:8] = x[1, -1, 14, 22] = value
    Checked(lambda x, w: F.conv2d(x, w, padding=1, groups=groups), "cpu")(x, weight)


TRANSPOSED = [
    ((2, 24, 15, 19), (24, 40, 3, 3), {"padding": 1}, True),
    ((2, 12, 9, 7), (12, 5, 2, 3), {"padding": (3, 0), "dilation": (2, 1), "groups": 3}, True),
    ((2, 6, 31), (6, 1, 5), {"stride": 2, "padding": 2, "output_padding": 1, "groups": 6}, True),
    ((2, 6, 5, 8), (6, 7, 1, 1), {"padding": 1}, True),
    ((2, 4, 5, 6), (4, 3, 3, 3), {"stride": 2, "output_padding": 1}, False),
]


@pytest.mark.parametrize(("shape", "weight", "settings", "is_ours"), TRANSPOSED)
def test_transposed_convolution(check, generates_cuda, shape, weight, settings, is_ours):
    convolve = getattr(F, f"conv_transpose{len(shape) - 2}d")
    bias = torch.randn(weight[1] * settings.get("groups", 1))
    run = check(
        lambda x, w, b: convolve(x, w, b, **settings), torch.randn(shape), torch.randn(weight) / 9, bias
    )
    expected = [] if is_ours and not generates_cuda else ["aten::convolution"]
    assert [step.name for step in run.steps("library")] == expected


def test_batch_norm_and_residual_fuse_into_the_convolution():
    def fn(x, weight, mean, variance):
        return (F.batch_norm(F.conv2d(x, weight, padding=1), mean, variance) + x).relu()

    run = Checked(fn, "cpu")(
        torch.randn(2, 8, 20, 20), torch.randn(8, 8, 3, 3) / 8, torch.randn(8), torch.rand(8) + 1
    )
    assert {"aten::native_batch_norm", "aten::relu"} <= {op for op, _ in run.steps("contraction")[0].origins}


@pytest.mark.parametrize(
    ("queries", "keys", "features"), [(1, 300, 64), (3, 17, 8), (20, 20, 24), (150, 211, 64), (70, 9, 40)]
)
@pytest.mark.parametrize("kind", ["plain", "causal", "mask", "bias", "grouped"])
def test_attention(check, queries, keys, features, kind):
    q = torch.randn(2, queries, 4, features).transpose(1, 2)
    k, v = (torch.randn(2, 2 if kind == "grouped" else 4, keys, features) for _ in range(2))
    mask = {"mask": torch.rand(2, 1, 1, keys) > 0.4, "bias": torch.randn(4, queries, keys)[None]}.get(kind)
    settings = {"is_causal": kind == "causal", "enable_gqa": kind == "grouped"}
    check(lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask, **settings), q, k, v, mask)


@pytest.mark.parametrize("queries", [2, 40])
def test_attention_gives_zeros_for_a_row_that_sees_nothing(check, queries):
    mask = torch.ones(queries, 120, dtype=torch.bool)
    mask[0], mask[1, :100] = False, False
    k = torch.randn(1, 2, 120, 16)
    check(F.scaled_dot_product_attention, torch.randn(1, 2, queries, 16), k, -k, mask)

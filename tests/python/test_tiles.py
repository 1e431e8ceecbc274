"""Half-precision products, convolutions and attention in our own CUDA kernels."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

HALVES = [torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def on_hopper(device, generates_cuda):
    if not generates_cuda or (device == "cuda" and torch.cuda.get_device_capability() != (9, 0)):
        pytest.skip("tile kernels need compute capability 9.0")


def draw(*shape, dtype=torch.bfloat16, scale=1.0):
    return (torch.randn(shape) * scale).to(dtype)


def kinds(checked):
    return [step.name.split()[0] for step in checked.steps()]


def turned(x, is_turned):
    return x.mT.contiguous().mT if is_turned else x


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("left", "right"), [(False, False), (False, True), (True, False), (True, True)])
def test_each_layout_of_a_product(check, dtype, left, right):
    a, b = draw(200, 328, dtype=dtype, scale=0.1), draw(328, 136, dtype=dtype)
    assert kinds(check(torch.mm, turned(a, left), turned(b, right))) == ["matmul"]


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [
        (5, 256, 264),
        (67, 8, 520),
        (128, 640, 192),
        (128, 64, 512),
        (64, 1096, 96),
        (4300, 24, 72),
        (256, 720, 256),
    ],
)
def test_sizes_that_leave_partial_tiles(check, rows, depth, columns):
    args = draw(rows, depth), draw(columns, depth, scale=depth**-0.5), draw(columns)
    assert kinds(check(F.linear, *args)) == ["matmul"]


@pytest.mark.parametrize("columns", [61, 131, 254])
def test_rows_of_an_odd_length_are_stored_in_place(check, columns):
    assert kinds(check(F.linear, draw(136, 72), draw(columns, 72, scale=0.1), draw(columns))) == ["matmul"]


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(4090, 760, 3064), (2040, 248, 9001), (50000, 64, 264), (2050, 1544, 776)]
)
def test_more_tiles_than_a_gpu_runs_at_once(check, device, rows, depth, columns):
    if device == "cpu":
        pytest.skip("the emulator has two multiprocessors, and so gets there with the sizes above")

    def fn(x, weight, gate):
        return F.linear(x, weight).relu() * gate

    args = draw(rows, depth), draw(columns, depth, scale=depth**-0.5), draw(rows, columns)
    assert kinds(check(fn, *args)) == ["matmul"]


def test_batches(check):
    def fn(c, a, b):
        return torch.baddbmm(c, a, b.mT, beta=0.5, alpha=0.1)

    assert kinds(check(fn, draw(3, 1, 80), draw(3, 70, 72), draw(3, 80, 72))) == ["matmul"]


def test_operands_that_are_slices(check):
    def fn(x, w):
        return x[:, 8:72] @ w[:, :64].T, x[:, 3:67] @ w[1:, 5:69].T[:, :80]

    assert kinds(check(fn, draw(96, 80), draw(88, 72, scale=0.1))).count("matmul") == 2


def test_an_input_at_an_odd_address_is_copied(check):
    x = draw(96 * 64 + 1)[1:].view(96, 64)
    assert kinds(check(F.linear, x, draw(88, 64, scale=0.1))) == ["kernel", "matmul"]


def test_pointwise_work_joins_the_product(check):
    def fn(x, gate, up, bias, residual):
        hidden = F.linear(x, up, bias)
        return hidden, F.silu(F.linear(x * 2, gate)) * hidden + residual

    args = draw(2, 50, 64), draw(136, 64, scale=0.05), draw(136, 64, scale=0.1), draw(136), draw(2, 50, 136)
    assert kinds(check(fn, *args, tolerance=3e-2)).count("kernel") == 1


def test_an_epilogue_gathers_and_changes_layout(check):
    def fn(x, weight, table, index):
        heads = (F.linear(x, weight) + table[index]).unflatten(-1, (4, 32))
        return heads.transpose(1, 2).contiguous()

    args = draw(2, 40, 64), draw(128, 64, scale=0.1), draw(9, 128), torch.randint(9, (2, 40))
    assert kinds(check(fn, *args)) == ["kernel", "matmul"]  # the first checks the indices


def test_an_update_in_place(check):
    def fn(x, weight, total):
        total += x @ weight
        x.copy_((x @ weight).relu())

    assert kinds(check(fn, draw(136, 128), draw(128, 128, scale=0.1), draw(136, 128))).count("matmul") == 1


def test_projections_of_one_input_share_a_launch(check):
    def fn(x, query, key, value, bias):
        return F.linear(x, query, bias), F.linear(x, key), F.linear(x, value).tanh()

    weights = [draw(columns, 264, scale=0.06) for columns in (200, 64, 72)]
    assert kinds(check(fn, draw(100, 264), *weights, draw(200))) == ["matmul"]


def test_training(check):
    model = nn.Sequential(nn.Linear(64, 136), nn.GELU(), nn.Linear(136, 72)).bfloat16()
    with torch.enable_grad():
        checked = check(lambda m, x: m(x), model, draw(96, 64).requires_grad_(), tolerance=4e-2)
    assert kinds(checked).count("matmul") == 6


@pytest.mark.parametrize(
    ("channels", "taps", "settings"),
    [
        (64, (3, 3), {"padding": 1}),
        (96, (2, 2), {"stride": (2, 1), "padding": (0, 2), "dilation": (1, 3)}),
        (16, (1, 1), {"stride": 2}),
        (8, (1, 1), {"padding": 1}),
        (24, (3, 2), {"stride": 3, "padding": (4, 1), "dilation": (2, 1)}),
        (3, (7, 7), {"stride": 2, "padding": 3}),
        (5, (3, 2), {"padding": 1, "dilation": 2}),
    ],
)
def test_convolutions(check, channels, taps, settings):
    def fn(x, weight, bias):
        return F.conv2d(x, weight, bias, **settings).relu()

    weight = draw(40, channels, *taps, scale=(channels * taps[0] * taps[1]) ** -0.5)
    assert "pixel_convolution" in kinds(check(fn, draw(3, channels, 13, 11), weight, draw(40)))


@pytest.mark.parametrize("dtype", HALVES)
def test_convolution_along_one_dimension(check, dtype):
    def fn(x, weight):
        return F.conv1d(x, weight, stride=2, padding=1)

    args = draw(2, 80, 151, dtype=dtype), draw(48, 80, 3, dtype=dtype, scale=0.06)
    assert "pixel_convolution" in kinds(check(fn, *args))


def test_a_residual_block_is_its_convolutions(check):
    def layer(taps):
        norm = nn.BatchNorm2d(32)
        norm.running_mean.normal_(0, 0.3)
        norm.running_var.uniform_(0.5, 2)
        return nn.Conv2d(32, 32, taps, padding=taps // 2, bias=False), norm

    block = (
        nn.Sequential(*layer(3), nn.ReLU(), *layer(1))
        .eval()
        .to(torch.bfloat16, memory_format=torch.channels_last)
    )
    x = draw(2, 32, 9, 9).contiguous(memory_format=torch.channels_last)
    checked = check(lambda m, x: (m(x) + x).relu(), block, x)
    assert kinds(checked) == ["kernel", "pixel_convolution", "matmul"]  # the first finds the norms' scales


def heads(count, length, width, dtype=torch.bfloat16):
    return draw(2, length, count, width, dtype=dtype).transpose(1, 2)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("queries", "keys", "width", "causal"),
    [
        (64, 128, 64, False),
        (70, 333, 40, False),
        (150, 150, 64, True),
        (77, 77, 128, True),
        (9, 200, 72, False),
    ],
)
def test_attention(check, dtype, queries, keys, width, causal):
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)

    args = heads(2, queries, width, dtype), heads(1, keys, width, dtype), heads(1, keys, width, dtype)
    assert kinds(check(fn, *args)) == ["attention"]


@pytest.mark.parametrize("shape", [(2, 3, 70, 136), (2, 1, 1, 136), (1, 1, 70, 136), (1, 3, 70, 77)])
@pytest.mark.parametrize("is_mask", [False, True])
def test_attention_with_a_bias(check, shape, is_mask):
    bias = torch.rand(shape) < 0.6 if is_mask else draw(*shape)
    bias[..., :70] = False if is_mask else torch.finfo(torch.bfloat16).min
    bias[..., -1] = 1
    args = heads(3, 70, 64), heads(3, shape[-1], 64), heads(3, shape[-1], 64), bias
    assert "attention" in kinds(check(F.scaled_dot_product_attention, *args))


@pytest.fixture(params=["CUDNN_ATTENTION", "EFFICIENT_ATTENTION", "FLASH_ATTENTION"])
def attend(request, device):
    """Attention by one of PyTorch's kernels, each of which has its own ops."""
    takes_masks = device == "cpu" or request.param != "FLASH_ATTENTION"
    if device == "cpu" and request.param != "FLASH_ATTENTION":
        pytest.skip("the CPU has no such kernel")
    if not takes_masks and request.node.callspec.params.get("mask") is not None:
        pytest.skip("this kernel takes no mask")
    with torch.enable_grad(), sdpa_kernel(getattr(SDPBackend, request.param)):
        yield F.scaled_dot_product_attention


@pytest.mark.parametrize(
    ("queries", "keys", "width", "mask", "causal", "dtype"),
    [
        (128, 320, 64, None, False, torch.bfloat16),
        (277, 70, 40, None, False, torch.float16),
        (150, 150, 64, None, True, torch.bfloat16),
        (96, 136, 64, (2, 1, 96, 136), False, torch.bfloat16),
        (70, 136, 32, (2, 1, 1, 136), False, torch.float16),
    ],
)
def test_gradients_of_attention(check, attend, queries, keys, width, mask, causal, dtype):
    def fn(q, k, v, mask):
        return attend(q, k, v, mask, is_causal=causal)

    args = [heads(2, length, width, dtype).requires_grad_() for length in (queries, keys, keys)]
    tolerance = 3e-2 if dtype == torch.bfloat16 else 4e-3
    checked = check(fn, *args, mask and torch.rand(mask) < 0.5, tolerance=tolerance)
    assert kinds(checked).count("attention_gradient") == 2


@pytest.mark.parametrize("mask", [None, (2, 1, 96, 96)])
def test_pytorchs_backward_follows_our_attention(check, attend, mask):
    """Eager goes first, and gives cuDNN a gradient in another layout than ours."""

    def fn(q, k, v, mask):
        return attend(q, k, v, mask, is_causal=mask is None)

    args = [heads(2, 96, 128).requires_grad_() for _ in range(3)]
    found = kinds(check(fn, *args, mask and torch.rand(mask) < 0.5, tolerance=3e-2))
    assert "attention" in found
    assert "attention_gradient" not in found


@pytest.mark.parametrize("mask", [-torch.inf, torch.finfo(torch.bfloat16).min])
def test_a_query_that_sees_no_key(check, attend, device, mask):
    if device == "cpu" and mask != -torch.inf:
        pytest.skip("only on CUDA does eager's score overflow")
    bias = torch.zeros(2, 1, 64, 128, dtype=torch.bfloat16)
    bias[:, :, 5] = mask
    args = heads(2, 64, 64), heads(2, 128, 64), heads(2, 128, 64), bias
    assert "attention" in kinds(check(attend, *args))

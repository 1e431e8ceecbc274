"""Shapes that are large or odd enough to reach each way of dealing a kernel's loops to threads."""

import pytest
import torch
import torch.nn.functional as F

DTYPES = [torch.float32, torch.bfloat16]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(3, 24), (37, 768), (5, 1001), (300, 4096), (2, 16001), (260, 20011)])
def test_rows_of_any_length(check, dtype, shape):
    def fn(x, residual, weight):
        total = x + residual
        return total, (F.layer_norm(total, weight.shape, weight)).softmax(-1), x.argmax(-1)

    x, residual = torch.randn(2, *shape, dtype=dtype)
    check(fn, x, residual, torch.randn(shape[1], dtype=dtype))


def test_a_norm_waits_for_its_modulation(check, generates_cuda):
    def fn(x, residual, time, weight):
        total = x + residual
        scale = F.linear(time, weight)[:, None]
        return total, F.layer_norm(total, (96,)) * scale

    checked = check(fn, *torch.randn(2, 2, 200, 96), torch.randn(2, 80), torch.randn(96, 80))
    assert not generates_cuda or len(checked.steps()) == 2


@pytest.mark.parametrize("shape", [(5000, 96), (2051, 77), (70, 9001), (300_007, 1), (1 << 18, 2)])
def test_column_and_split_reductions(check, shape):
    check(lambda x: (x.mean(0), x.amax(0), x.argmin(0), (x > 0).sum(), x.softmax(0)), torch.randn(shape))


@pytest.mark.parametrize("dtype", [*DTYPES, torch.uint8, torch.float64])
@pytest.mark.parametrize("shape", [(2, 64, 33, 35), (96, 80, 3, 3), (2, 3, 100, 101), (1, 257, 1, 130)])
def test_transposes(check, dtype, shape):
    def fn(x):
        last = x.contiguous(memory_format=torch.channels_last)
        return last, x.permute(0, 3, 1, 2).contiguous() + 1

    check(fn, (torch.rand(shape) * 99).to(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_slices_and_inputs_that_are_not_aligned(checked, dtype):
    run = checked(lambda x: (x[:, 3:-1] * 2, x + 1, torch.cat([x[:, 256:], -x[:, :256]], -1)))
    memory = torch.randn(90 * 512 + 8, dtype=dtype)
    for start in (0, 1, 8):
        run(memory[start : start + 90 * 512].view(90, 512))


def decoder_layer(x, position, keys, values, norm, q, k, v, out, gate, up, down):
    def heads(y):
        return y.unflatten(-1, (-1, 64)).transpose(1, 2)

    h = F.rms_norm(x, norm.shape, norm)
    query, key, value = (heads(F.linear(h, weight)) for weight in (q, k, v))
    keys.index_copy_(2, position, key)
    values.index_copy_(2, position, value)
    mask = torch.arange(keys.shape[2], device=x.device) <= position[:, None]
    attended = F.scaled_dot_product_attention(query, keys, values, mask, enable_gqa=True)
    x = x + F.linear(attended.transpose(1, 2).flatten(2), out)
    h = F.rms_norm(x, norm.shape, norm)
    return x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("span", [200, 3000])
def test_a_decoding_step_takes_few_kernels(check, generates_cuda, dtype, span):
    shapes = [(768, 768), (256, 768), (256, 768), (768, 768), (1000, 768), (1000, 768), (768, 1000)]
    weights = [(torch.randn(shape) / 30).to(dtype) for shape in shapes]
    cache = [torch.randn(1, 4, span, 64, dtype=dtype) for _ in range(2)]
    x, norm = torch.randn(1, 1, 768, dtype=dtype), torch.rand(768, dtype=dtype)
    run = check(decoder_layer, x, torch.tensor([150]), *cache, norm, *weights)
    if generates_cuda and span == 200 and dtype == torch.bfloat16:
        assert [step.kind for step in run.steps()] == ["kernel"] * 7  # one makes the mask
        assert sum("prelude" in step.detail for step in run.steps()) == 2


def test_products_with_unaligned_sizes(check):
    x, weight, bias = (torch.randn(shape).half() / 4 for shape in [(261, 301), (259, 301), (259,)])
    check(lambda x, w, b: (F.linear(x + 1, w, b), x.t() @ x, w.t() @ w), x, weight, bias)
    check(lambda x, w: F.linear(x, w), x[:, :264].contiguous(), weight[:, :264].contiguous())


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float16, torch.int64, torch.int8])
def test_updates_that_meet(check, dtype):
    def fn(base, index, x):
        return base.index_add(0, index, x), base.scatter_reduce(0, index[:, None].expand_as(x), x, "amax")

    x = torch.randint(-2, 3, (200, 33)).to(dtype)
    check(fn, x[:7].clone(), torch.randint(7, (200,)), x)


def test_deterministic_mode_uses_no_atomics(check):
    torch.use_deterministic_algorithms(True)
    try:
        run = check(
            lambda base, index, x: base.index_add(0, index, x),
            *(torch.randn(7, 33), torch.randint(7, (200,)), torch.randn(200, 33)),
        )
    finally:
        torch.use_deterministic_algorithms(False)
    assert not any("atomic" in step.detail for step in run.steps())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.int16, torch.int32])
@pytest.mark.parametrize("length", [65, 2049])
def test_a_tail_of_one_element_writes_only_that(check, dtype, length):
    def function(x, wide):
        x[0] = wide
        x[2].neg_()

    check(function, torch.full((4, length), 7, dtype=dtype), torch.arange(length) % 5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
@pytest.mark.parametrize(("rows", "width"), [(1, 2048), (2, 1152), (1, 4112), (1, 1003)])
def test_vectors_against_large_weights(check, dtype, rows, width):
    weight = torch.randint(-128, 128, (1031, width)).to(dtype)
    x = torch.randn(rows, width).bfloat16() / width
    check(
        lambda x, w: F.linear(F.rms_norm(x, [width]) / width, w.bfloat16()) + F.linear(x, w.bfloat16()),
        x,
        weight,
    )


@pytest.mark.parametrize(
    ("shape", "patch"), [((2, 3, 35, 48), (8, 4)), ((2, 1, 50), (16,)), ((1, 3, 4, 8, 9), (2, 2, 4))]
)
def test_patches_are_a_matrix_product(check, generates_cuda, shape, patch):
    convolve = getattr(F, f"conv{len(patch)}d")
    x, weight, bias = (torch.randn(each).half() / 4 for each in (shape, (20, shape[1], *patch), (20,)))
    run = check(lambda x, w, b: convolve(x, w, b, stride=patch), x, weight, bias)
    assert not generates_cuda or [step.name for step in run.steps("library")] == ["aten::mm.out"]


def test_a_scan_down_a_few_long_columns(check):
    check(lambda x: (x.cumsum(0), x.cummax(0).values), torch.randint(-9, 9, (301, 37)), fallbacks=None)


def test_parts_share_a_launch_only_if_they_lie_apart(check, generates_cuda):
    def overwrite(x, a, b):
        x = x.clone()
        x[:, :700], x[:, 300:1000] = a, b
        return x

    parts = [torch.randn(9, 700) for _ in range(3)]
    check(overwrite, torch.randn(9, 1100), *parts[:2])
    run = check(lambda *parts: torch.cat(parts, 1), *parts)
    assert not generates_cuda or len(run.steps()) == 1


def test_an_empty_row_of_several_stages(check):
    def fn(x, like):
        y = x.expand_as(like).neg()
        return torch.where(y > x, y, -x)

    with torch.enable_grad():
        check(fn, torch.ones(1, 1, requires_grad=True), torch.ones(1, 0))

import pytest
import torch
import torch.nn.functional as F

from oracle import Checked

INF, NAN = float("inf"), float("nan")
FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
EDGES = [0.0, -0.0, INF, -INF, NAN, 1.0, -1.0, 1e-30, -1e-30, 88.5, -88.5, 90.0, -110.0, 3e4, -3e4]
FUNCTIONS = (
    "abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor frac log log10 log1p "
    "log2 neg reciprocal relu round rsqrt sigmoid sign sin sinh sqrt tan tanh trunc isnan isinf signbit"
)


@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_on_ordinary_and_extreme_values(check, dtype):
    functions = [getattr(torch, name) for name in FUNCTIONS.split()]
    x = torch.cat([torch.tensor(EDGES), torch.randn(50) * 3]).to(dtype)
    check(lambda x: [function(x) for function in functions], x)


@pytest.mark.parametrize("function", [torch.exp, torch.tanh, torch.erf, torch.sigmoid, torch.sin, torch.cos])
def test_inlined_functions_are_accurate_to_a_few_last_places(function):
    x = torch.cat(
        [torch.linspace(-85, 85, 200_001), torch.linspace(-5, 5, 200_001), torch.logspace(-30, 0, 999)]
    )
    exact = function(x.double())
    error = (Checked(function, "cpu")(x).compiled(x) - exact) / exact.abs().clamp(min=1e-300)
    assert error.abs().max() < 5e-7


@pytest.mark.parametrize("function", [torch.log, torch.log1p, torch.sin, torch.cos])
def test_inlined_functions_are_accurate_at_every_magnitude(function):
    x = torch.randint(0, 0x7F800000, (400_000,), dtype=torch.int32).view(torch.float32).sort().values
    x = torch.cat([x, 1 + torch.linspace(-0.5, 0.5, 99_999), torch.arange(1, 80_000) * (torch.pi / 2)])
    x = x if function is torch.log else torch.cat([x, -x[x < 1]])
    exact = function(x.double())
    error = (Checked(function, "cpu")(x).compiled(x) - exact) / exact.abs().clamp(min=1e-300)
    assert error.abs().max() < 3e-7


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_remainders_are_exact(checked, dtype):
    y = torch.randn(4000, dtype=dtype) * 10.0 ** torch.randint(-9, 9, (4000,))
    near_multiples = y * torch.randint(-(10**6), 10**6, (4000,))
    run = checked(lambda x, y: (x.fmod(y), x % y, x.fmod(y).signbit()), tolerance=0)
    for x in (near_multiples, near_multiples.nextafter(y), torch.randn_like(y) * y * 9, y.flip(0) + 1):
        run(x, y)
    edges = torch.tensor(EDGES[:7], dtype=dtype)
    checked(torch.fmod, tolerance=0)(edges[:, None], edges)


@pytest.mark.parametrize("dtype", FLOATS)
def test_activations(check, dtype):
    functions = [
        F.gelu,
        F.silu,
        F.mish,
        F.elu,
        F.softplus,
        F.hardswish,
        F.hardtanh,
        F.leaky_relu,
        F.logsigmoid,
        F.glu,
    ]
    x = (torch.randn(7, 38) * 4).to(dtype)
    check(lambda x: [F.gelu(x, approximate="tanh"), *(function(x) for function in functions)], x)


@pytest.mark.parametrize("length", [1, 2, 7, 15, 16, 17, 33, 64, 100, 4099])
def test_every_length_of_tail(check, length):
    check(lambda a, b: ((a * b + 1).sin(), a > b), torch.randn(3, length), torch.randn(length))


@pytest.mark.parametrize("source", [*FLOATS, *INTEGERS, torch.bool])
def test_casts(check, source):
    x = (torch.rand(37) * 100).to(source)
    check(lambda x: [x.to(dtype) for dtype in (*FLOATS, *INTEGERS, torch.bool)], x, tolerance=0)


def test_an_explicit_cast_rounds(check):
    x = torch.cat([torch.randn(99) * 100, torch.tensor([*EDGES, 1.00390625, 1.01171875, 7e4])])
    check(lambda x: (x - x.bfloat16().float(), x - x.half().float()), x, tolerance=0)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_arithmetic_wraps(check, dtype):
    def fn(a, b):
        return a * b + a, a - b, a // b, a % b, a.fmod(b), a & b, ~a, a << 3, a >> 2, a.abs(), a**3, a / b

    limits = torch.iinfo(dtype)
    a = torch.randint(limits.min + 1, limits.max, (45,), dtype=dtype)
    check(fn, a, torch.randint(max(limits.min, -9), 9, (45,), dtype=dtype) | 1)


def test_division_by_zero_raises_and_the_function_still_works():
    divide = Checked(lambda a, b: a // b, "cpu")(torch.arange(40), torch.full((40,), 3))
    with pytest.raises(RuntimeError, match=r"ZeroDivisionError.*floor_divide.*test_pointwise\.py"):
        divide.compiled(torch.arange(40), torch.arange(40) - 21)
    divide(torch.arange(40), torch.full((40,), -7))


def test_promotion(check):
    def fn(byte, half, scalar, flags):
        return (
            byte + 1.5,
            byte * half,
            half * scalar,
            byte + scalar,
            flags + flags,
            flags * 2,
            byte == half,
            half == 0.1,
        )

    half = torch.tensor([0.1, 2, 3], dtype=torch.float16)
    check(
        fn,
        torch.tensor([1, 2, 200], dtype=torch.uint8),
        half,
        torch.tensor(2.5).double(),
        torch.tensor([True, False]),
    )


def test_no_simplification_changes_nan_or_the_sign_of_zero(check):
    check(
        lambda x: (x * 0, x - x, x / x, 1 / (x + 0), 1 / (0 - x), 1 / (x * 1), (x + 1e8) - 1e8),
        torch.tensor(EDGES),
    )


def test_extremes_propagate_nan(check):
    a = torch.tensor(EDGES)
    check(lambda a, b: (a.maximum(b), a.minimum(b), a.fmax(b), a.clamp(-1, 1), a.clamp(min=b)), a[:, None], a)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.bool])
@pytest.mark.parametrize("shape", [(5, 3), (64, 64), (70, 133)])
def test_transposed_operands(check, dtype, shape):
    a, b = (torch.randn(2, *shape) > 0).to(dtype), torch.randn(2, *shape[::-1]).clamp(min=0).to(dtype)
    check(lambda a, b: (a + b.mT, b.mT + a, a.mT.contiguous()), a, b)


@pytest.mark.parametrize("step", [2, 3, 4, 7])
def test_strided_and_reversed_operands(check, step):
    check(lambda x: (x[:, ::step] + 1, x.flip(1) * x, x.repeat_interleave(step, 1)), torch.randn(5, 101))


def test_empty_and_scalar_tensors(check):
    check(
        lambda e, s: (e + s, s.exp(), e.sum(0), e.sum(1), torch.cat([e, e])),
        torch.empty(0, 3),
        torch.tensor(2.0),
    )


def test_factories(check):
    def fn(x):
        where = {"device": x.device}
        return (
            torch.arange(3, 40, 4, **where),
            torch.arange(0.5, -2, -0.25, **where),
            torch.linspace(-1, 2, 19, **where),
            torch.eye(3, 5, **where),
            x.new_full((2, 3), 7),
            torch.zeros_like(x.t()),
            x + torch.tensor([1.0, 2.0, 3.0], **where),
            x.triu(1) - x.tril(),
        )

    check(fn, torch.randn(4, 3))

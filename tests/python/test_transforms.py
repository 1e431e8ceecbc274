"""Programs beyond dense real tensors and plain ops. Some run untraced, and all give eager's result."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from oracle import assert_same, assert_same_gradients

may_be_untraced = pytest.mark.filterwarnings("ignore::firesteel.UntracedGraphWarning")


def loss(x):
    return (x.sin() @ x.cos()).tanh()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("masked", [False, True])
def test_flex_attention(check, device, masked):
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 48, 48, device) if masked else None

    def attend(q, k, v, slopes):
        return flex_attention(
            q, k, v, lambda score, b, h, q, k: score + slopes[h] * (k - q), mask, enable_gqa=True
        )

    check(attend, torch.randn(2, 4, 48, 16), *torch.randn(2, 2, 2, 48, 16), torch.rand(4))


@pytest.mark.parametrize(
    "function",
    [
        func.vmap(loss),
        func.vmap(func.grad(loss)),
        lambda x: func.jacrev(torch.sin)(x[0]),
        lambda x: func.vjp(loss, x[0])[1](x[0, 0]),
    ],
    ids=["vmap", "per-sample gradients", "jacrev", "vjp"],
)
def test_transforms_inside_are_compiled(check, function):
    check(lambda x: function(x), torch.randn(3, 5), fallbacks=None)


@may_be_untraced
@pytest.mark.parametrize(
    "function",
    [
        lambda x: func.jvp(loss, (x[0],), (x[1],)),
        lambda x: func.hessian(loss)(x[0]),
        func.vmap(func.grad(lambda x: x.cfloat().conj().abs().sum())),
    ],
    ids=["jvp", "hessian", "failing halfway"],
)
def test_other_transforms_inside(function):
    x = torch.randn(3, 5)
    assert_same(torch.compile(lambda x: function(x), backend="firesteel")(x), function(x))
    assert torch._C._functorch.peek_interpreter_stack() is None
    assert torch._C._autograd._saved_tensors_hooks_is_enabled()


def test_forward_mode_outside_keeps_its_tangent():
    compiled, x = torch.compile(loss, backend="firesteel"), torch.randn(5)
    compiled(x)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x.cos())
        assert_same(*(tuple(forward_ad.unpack_dual(each(dual))) for each in (compiled, loss)))


@may_be_untraced
@pytest.mark.parametrize(
    "function",
    [
        lambda z: torch.fft.ifft(torch.fft.fft(z) * z.abs()).real,
        lambda z: (z @ z.mH).angle() + z.imag.sum(),
        lambda z: torch.polar(z.real, z.imag).exp(),
    ],
)
def test_complex_tensors(function):
    z = torch.randn(4, 6, dtype=torch.complex128, requires_grad=True)
    with torch.enable_grad():
        actual, expected = torch.compile(function, backend="firesteel")(z), function(z)
        assert_same(actual, expected)
        assert_same_gradients(actual, z, expected, z)


@may_be_untraced
@pytest.mark.parametrize("convert", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_sparse_tensors(convert):
    def function(sparse, x):
        return (sparse @ x.sin()).relu() + (convert(x.relu()) @ x)

    sparse, x = convert(torch.randn(5, 5).relu()), torch.randn(5, 5)
    assert_same(torch.compile(function, backend="firesteel")(sparse, x), function(sparse, x))


@may_be_untraced
def test_a_sparse_gradient():
    table, tokens = torch.nn.Embedding(9, 4, sparse=True), torch.tensor([1, 1, 7])
    with torch.enable_grad():
        ours, theirs = (
            torch.autograd.grad(f(tokens).sin().sum(), table.weight)[0]
            for f in (torch.compile(table, backend="firesteel"), table)
        )
    assert ours.is_sparse
    assert_same(ours.to_dense(), theirs.to_dense())


@may_be_untraced
@pytest.mark.skipif(not torch.cuda.is_available(), reason="Triton needs a GPU")
def test_a_triton_kernel():
    import triton
    import triton.language as tl

    @triton.jit
    def double(source, target, count: tl.constexpr):
        places = tl.arange(0, count)
        tl.store(target + places, tl.load(source + places) * 2)

    def function(x):
        double[(1,)](x.sin(), result := torch.empty_like(x), 64)
        return result + 1

    x = torch.randn(64, device="cuda")
    assert_same(torch.compile(function, backend="firesteel", fullgraph=True)(x), function(x))

import pytest
import torch
import torch.nn.functional as F

import firesteel
from oracle import assert_same
from wrappers import Compared, Pair, Scaled, Wrapper, opened

KINDS = {
    "scaled": lambda new: Scaled(new(), 3),
    "pair": lambda new: Pair(new(), new()),
    "nested": lambda new: Pair(Scaled(new(), 2), Scaled(new(), 5)),
}


@pytest.fixture(params=KINDS)
def wrapped(request, device):
    return lambda *shape: KINDS[request.param](lambda: torch.randn(shape, device=device))


def in_place(x, w):
    x[1:].mul_(2)
    return x.add_(1).tanh()


def in_place_with_gradient(x, w):
    y = x * 2
    torch._dynamo.graph_break()
    y.mul_(w[:, 0]).tanh_()
    torch._dynamo.graph_break()
    return y * y


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: F.gelu(x @ w).tanh().softmax(-1),
        lambda x, w: (*x.max(1), *x.tanh().split(2), F.layer_norm(x, (5,))),
        lambda x, w: (x.t()[1:], x, w * 2),
        lambda x, w: ((y := x.tanh()), y, y.view(-1)),
        lambda x, w: (x * 2).tanh_() + w[:, 0],
    ],
    ids=["dense", "several outputs", "views of inputs", "views of outputs", "in place"],
)
@pytest.mark.parametrize("trains", [False, True])
def test_functions_of_wrappers(wrapped, device, function, trains):
    Compared(function)(
        lambda: (
            wrapped(4, 5).requires_grad_(trains),
            torch.randn(5, 3, device=device).requires_grad_(trains),
        )
    )


def test_dispatch_never_runs_on_a_call(wrapped):
    compiled = torch.compile(lambda x, w: (x @ w).tanh(), backend="firesteel")
    x, w, seed = wrapped(4, 5).requires_grad_(), wrapped(5, 3), wrapped(4, 3)
    with torch.enable_grad():
        torch.autograd.grad(compiled(x, w), x, seed)
        before = Wrapper.dispatches
        torch.autograd.grad(compiled(x, w), x, seed)
    assert Wrapper.dispatches == before


def test_writes_reach_the_parts_and_the_version(wrapped):
    compared = Compared(in_place)(lambda: (wrapped(4, 5), None))
    x = wrapped(4, 5)
    compared.compiled(x, None)
    assert x._version > 0


def test_a_write_to_an_input_has_a_gradient(wrapped, device):
    Compared(in_place_with_gradient, fullgraph=False)(
        lambda: (wrapped(4, 5).requires_grad_(), torch.randn(5, 3, device=device, requires_grad=True))
    )


def test_wrappers_that_share_storage(device):
    def function(a, b):
        before = b.tanh()
        a.neg_()
        return before + b

    def shared(first):
        data = torch.randn(12, device=device)
        return Scaled(data[first : first + 6]), Scaled(data[6:].view(2, 3))

    compared = Compared(function)
    for first in (0, 3, 6):
        compared(lambda first=first: shared(first))


def test_parts_that_are_one_object_only_sometimes():
    compared = Compared(lambda x: x.add_(1) * 2)
    compared(lambda: [Pair(*[torch.randn(3)] * 2)])(lambda: [Pair(torch.randn(3), torch.randn(3))])


def test_metadata_and_types_change_between_calls():
    compared = Compared(lambda x: (x - 1).tanh())
    for wrap in (lambda x: Scaled(x, 2), lambda x: Scaled(x, 7), lambda x: x, lambda x: Pair(x, x + 1)):
        compared(lambda wrap=wrap: [wrap(torch.randn(6))])


def test_one_program_serves_all_sizes(wrapped):
    compared = Compared(lambda x: x.tanh().flatten()[1:] * x.shape[0], dynamic=True)
    for shape in ((4, 5), (7, 3), (2, 9)):
        compared(lambda shape=shape: [wrapped(*shape).requires_grad_()])
    assert len(compared.graphs) == 1


def test_a_wrapper_built_in_the_graph():
    class Wrap(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return Scaled(x * 1, 4)

        @staticmethod
        def backward(ctx, gradient):
            return gradient.wrapped

    Compared(lambda x: Scaled(x + 1, 3).tanh())(lambda: [torch.randn(5)])
    Compared(lambda x: Wrap.apply(x).tanh())(lambda: [torch.randn(5, requires_grad=True)])


@pytest.mark.parametrize("output", [lambda x: x, lambda x: Scaled(x, 3)], ids=["plain", "wrapped"])
def test_gradients_of_another_type_than_the_output(output):
    compared = Compared(lambda x: x.tanh() * 2)
    for wrap in (lambda x: x, lambda x: Scaled(x, 3), lambda x: Scaled(x, 5), lambda x: Pair(x, -x)):
        compared(
            lambda: [output(torch.randn(6)).requires_grad_()],
            lambda y, xs, wrap=wrap: torch.autograd.grad(y, xs, wrap(torch.randn(6))),
        )


def test_second_derivatives_and_unused_outputs():
    def twice(ys, xs):
        (first,) = torch.autograd.grad(ys[0].sum(), xs, create_graph=True)
        return torch.autograd.grad(first.sum(), xs)

    compared = Compared(lambda x: (x.sin() * x, x.log()))
    for backward in (twice, lambda ys, xs: torch.autograd.grad(ys[0].sum(), xs)):
        compared(lambda: [Pair(torch.randn(4), torch.zeros(4)).requires_grad_()], backward)


@pytest.mark.parametrize("changed", ["input", "output"])
def test_changing_a_saved_wrapper_raises(changed):
    x = Scaled(torch.randn(4)).requires_grad_()
    with torch.enable_grad():
        y = torch.compile(lambda x: x.sin().exp(), backend="firesteel")(x)
        loss = y.sum()
    (x if changed == "input" else y).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_torch_function_comes_first():
    class Doubling(Scaled):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                return (
                    args[1].wrapped @ args[0] * 2
                    if function is F.linear
                    else function(*args, **(kwargs or {}))
                )

        @staticmethod
        def __tensor_unflatten__(parts, factor, sizes, strides):
            return Doubling(parts["wrapped"], factor)

    Compared(lambda x, w: F.linear(x, w).relu())(lambda: (torch.randn(5), Doubling(torch.randn(3, 5))))


def test_a_missing_op_raises_the_subclass_s_own_error():
    with pytest.raises(Exception, match="Scaled has no cumsum"):
        torch.compile(lambda x: x.cumsum(0), backend="firesteel")(Scaled(torch.randn(3)))


def test_a_subclass_without_the_protocol_runs_untraced():
    class Closed(Wrapper):
        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            return op(args[0].hidden)

    compiled = firesteel.backend(torch.fx.symbolic_trace(lambda x: (x.sin(),)), [])
    x = Closed.like(torch.ones(3))
    with pytest.warns(firesteel.UntracedGraphWarning, match="Closed has no __tensor_flatten__"):
        results = [compiled(x)[0] for x.hidden in torch.eye(3)]
    assert_same(results, list(torch.eye(3).sin()))


def test_explain_shows_the_flattened_graph():
    text = str(firesteel.explain(lambda x: x.tanh(), Scaled(torch.randn(8), 3)))
    assert "tanh" in text
    assert "mul" in text


def test_a_warm_start_takes_wrappers(cache_folder):
    for factor, restored in ((2, 0), (2, 1), (3, 0)):
        torch.compiler.reset()
        x, before = Scaled(torch.randn(6), factor), firesteel.stats()["frames_restored"]
        assert_same(opened(firesteel.compile(in_place)(x.clone(), None)), opened(in_place(x, None)))
        assert firesteel.stats()["frames_restored"] - before == restored


def jagged(lengths, device, *inner):
    rows = [torch.randn(length, *inner, device=device) for length in lengths]
    return torch.nested.nested_tensor(rows, layout=torch.jagged)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: F.layer_norm(F.gelu(F.linear(x, w)) + x, (8,)),
        lambda x, w: (x * w[0]).softmax(-1).values(),
        lambda x, w: (
            x.unflatten(-1, (2, 4)).transpose(1, 2).sin(),
            x.to_padded_tensor(0.0, (x.shape[0], 9, 8)),
        ),
    ],
    ids=["rows", "values", "ragged"],
)
def test_jagged_tensors(device, function, trains):
    compared = Compared(function)
    for lengths in ((3, 5, 2), (4, 2, 6), (7, 2, 3, 9), (2, 6, 6, 3, 5), (5, 4, 2, 2, 8, 3)):
        compared(
            lambda n=lengths: (
                jagged(n, device, 8).requires_grad_(trains),
                torch.randn(8, 8, device=device).requires_grad_(trains),
            )
        )
    assert len(compared.graphs) <= 3


def test_a_jagged_tensor_made_in_the_graph():
    def function(values, offsets):
        return torch.nested.nested_tensor_from_jagged(values * 2, offsets).sin()

    Compared(function)(lambda: (torch.randn(9, 4, requires_grad=True), torch.tensor([0, 2, 9])))

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint

from firesteel._stats import recording
from oracle import assert_same
from test_data_dependent import FAVOURS, Experts


@pytest.fixture(autouse=True)
def with_gradients(fresh_start):
    with torch.enable_grad():
        yield


def leaf(*shape, dtype=torch.float32, device="cpu"):
    return torch.randn(shape, dtype=dtype, device=device, requires_grad=True)


def compiled(fn):
    return torch.compile(fn, backend="firesteel", fullgraph=True, dynamic=False)


def saved_bytes(fn, *args):
    storages = {}

    def pack(x):
        storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        result = fn(*args)
    for x in args:
        storages.pop(x.untyped_storage().data_ptr(), None)
    return sum(storages.values()), result


SMALL = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 99,
}
NO_DROPOUT = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
MODELS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SMALL, **NO_DROPOUT, use_cache=False)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, num_key_value_heads=2, use_cache=False)),
}


@pytest.mark.parametrize("name", MODELS)
def test_language_models(checked, name):
    run = checked(lambda model, tokens: model(tokens, labels=tokens).loss, dynamic=None)
    model = MODELS[name]()
    model.loss_type = "ForCausalLM"
    for shape in [(2, 21), (3, 9), (5, 12)]:
        run(model, torch.randint(99, shape))
    assert len(run.graphs) == 2, run.guards()


def test_a_convolutional_model_updates_its_statistics(check):
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(
            nn.Conv2d(8, 8, 3, groups=4),
            nn.GroupNorm(2, 8),
            nn.SiLU(),
            nn.Upsample(scale_factor=2),
            nn.AvgPool2d(3),
        ),
    )
    check(lambda model, x: model(x), model, torch.randn(4, 3, 20, 20), tolerance=2e-4)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: [
            f(x) for f in (F.gelu, F.elu, F.mish, F.softplus, F.hardtanh, F.leaky_relu, F.glu, torch.tanh)
        ],
        lambda x: (x[1:, ::2].exp(), x[0].sum(), x.diagonal() * 2, x.flip(0).cumsum(1), x.amax(0)),
        lambda x: (
            F.interpolate(x[None, None], scale_factor=1.5, mode="bilinear"),
            F.pad(x, (2, 1), "reflect"),
        ),
        lambda x: (
            F.rms_norm(x, (8,), x[0]),
            F.layer_norm(x, (8,), x[1], x[2]),
            x.softmax(0),
            x.log_softmax(1),
        ),
        lambda x: F.cross_entropy(x, x.argmin(1), x[0].detach().abs(), ignore_index=1, label_smoothing=0.1),
        lambda x: F.cross_entropy(x, (x.argmin(1) - 2).clamp(min=-1), ignore_index=-1, reduction="none"),
        lambda x: (x[x > 0].sin(), F.embedding(x.argmax(1) % 6, x, padding_idx=2)),
        lambda x: torch.cond(x.sum() > 0, lambda: x.sin() @ x.t(), lambda: (x @ x.t()).exp()),
    ],
)
def test_gradients_of_ops(check, fn):
    check(fn, leaf(6, 8))


def test_a_mixture_of_experts(checked):
    run, model = checked(lambda model, x, favour: model(x, favour)), Experts()
    for favour in FAVOURS:
        run(model, leaf(50, 32), torch.tensor(favour))
    assert len(run.graphs) == 1, run.guards()


def test_outputs_that_are_views_or_detached(check):
    def fn(x):
        y = x.exp()
        with torch.no_grad():
            z = y * 2
        return y, y[1:], y.t(), y.detach(), x.t(), z * x, z

    check(fn, leaf(3, 4))


def test_an_input_with_a_history_may_be_written(device):
    def run(step):
        torch.manual_seed(0)
        w, x = leaf(4, device=device), leaf(4, device=device)
        h = x * 2
        (step(h, w).sum() + (h * h).sum()).backward()
        return h, w.grad, x.grad

    def step(h, w):
        return h.mul_(w).sin()

    assert_same(run(compiled(step)), run(step))


def test_autocast(check, device):
    def fn(model, x):
        with torch.autocast(device, torch.bfloat16):
            return model(x).float().square().mean()

    check(
        fn,
        nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 8)),
        leaf(9, 16),
        tolerance=2e-2,
    )


@pytest.mark.parametrize("checkpoints", [False, True])
def test_dropout_has_the_same_mask_in_backward(device, checkpoints):
    def drop(x):
        return F.dropout(x * x, 0.5)

    x = leaf(5000, device=device)
    y = compiled(lambda x: checkpoint(drop, x, use_reentrant=False) if checkpoints else drop(x))(x)
    y.sum().backward()
    assert_same(x.grad, 4 * x.detach() * (y != 0))
    assert 0.45 < (y == 0).float().mean() < 0.55


def test_cheap_values_and_checkpoints_are_recomputed(device):
    def block(x, w):
        return ((x @ w).tanh() @ w).sin().cos().exp()

    def checkpointed(x, w):
        return checkpoint(block, x, w, use_reentrant=False).sum()

    x, w = leaf(64, 64, device=device), (leaf(64, 64, device=device) / 8).detach().requires_grad_()
    expected = torch.autograd.grad(block(x, w).sum(), (x, w))
    for fn, tensors in [(lambda x, w: block(x, w).sum(), 2), (checkpointed, 0)]:
        size, loss = saved_bytes(compiled(fn), x, w)
        assert size == tensors * x.nbytes
        assert_same(torch.autograd.grad(loss, (x, w)), expected)


def test_cross_entropy_saves_only_its_logits(device):
    x, w = (leaf(n, 16, dtype=torch.bfloat16, device=device) for n in (64, 3000))
    labels = torch.randint(3000, (64,), device=device)
    size, _ = saved_bytes(
        compiled(lambda x, w, labels: F.cross_entropy((x @ w.t()).float(), labels)), x, w, labels
    )
    assert size < 64 * 3000 * 2 * 1.02


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@torch.library.custom_op("firesteel_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, gradient: gradient * 7 * ctx.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def test_custom_gradients(check, device):
    check(lambda x: (Reversed.apply(x.sin()) * 2, cube(x + 1)), leaf(5), fallbacks={"firesteel_tests::cube"})
    x = leaf(3, device=device)
    compiled(lambda x: Reversed.apply(x))(x).sum().backward()
    assert x.grad.eq(-1).all()


class Floored(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x * 3).floor_()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 5


def test_a_custom_function_whose_forward_works_in_place(check):
    check(lambda x: Floored.apply(x) + x, leaf(5))


def test_an_unused_output_adds_nothing(device):
    x, y = torch.zeros(3, device=device, requires_grad=True), leaf(3, device=device)
    first, _, _ = compiled(lambda x, y: (x * 2, x.sqrt(), y.exp()))(x, y)
    first.sum().backward()
    assert x.grad.eq(2).all()
    assert y.grad is None


def test_gradients_of_any_layout_hooks_and_accumulation(device):
    def run(fn):
        torch.manual_seed(0)
        x, w, seen = leaf(4, 5, device=device), leaf(5, 5, device=device), []
        w.register_hook(lambda gradient: seen.append(gradient.clone()))
        first, second = fn(x, w), fn(x * 2, w)
        for gradient in (x.new_ones(()).expand(4, 5), torch.randn(5, 4, device=device).t()):
            first.backward(gradient, retain_graph=True)
        (first + second).sum().backward()
        with pytest.raises(RuntimeError, match="backward through the graph a second time"):
            first.sum().backward()
        return [x.grad, w.grad, *(gradient.contiguous() for gradient in seen)]

    def fn(x, w):
        return (x @ w).tanh() @ w

    assert_same(run(compiled(fn)), run(fn))


def test_changing_a_tensor_before_backward_acts_as_in_eager(device):
    w, x = leaf(4, device=device), torch.randn(4, device=device)
    for changes_output in (False, True):
        y = compiled(lambda x, w: (x * w).exp())(x, w)
        (y.detach() if changes_output else x).add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()
    expected = x + 1
    y = compiled(lambda x, w: (x + 1) * w)(x, w)
    x.zero_()
    y.mul_(2).sum().backward()
    assert_same(w.grad, expected * 2)


def test_saved_values_are_freed_by_backward(device):
    packed = []

    def pack(x):
        packed.append(weakref.ref(holder := nn.Module()))
        holder.tensor = x
        return holder

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda holder: holder.tensor.clone()):
        loss = compiled(lambda x: (x @ x).sin().sum())(leaf(8, 8, device=device))
    loss.backward()
    gc.collect()
    assert packed
    assert not any(holder() for holder in packed)


def test_higher_derivatives(device):
    def orders(fn):
        torch.manual_seed(0)
        x, w = leaf(3, 4, device=device), leaf(4, 4, device=device)
        result = fn(x, w)
        for _ in range(3):
            (result,) = torch.autograd.grad(result.square().sum(), x, create_graph=True)
            yield result.detach()

    def fn(x, w):
        return (x @ w).softmax(1).sin()

    assert_same(list(orders(compiled(fn))), list(orders(fn)), tolerance=1e-3)
    x = leaf(100, device=device)
    y = compiled(lambda x: F.dropout(x**3, 0.5))(x)
    torch.autograd.grad(y.sum(), x, create_graph=True)[0].sum().backward()
    assert_same(x.grad, 12 * x.detach() * (y != 0))


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("make", [lambda p, **k: torch.optim.SGD(p, momentum=0.9, **k), torch.optim.AdamW])
def test_optimizers_with_a_changing_rate(device, make, foreach):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))).to(device)
    models = [model, copy.deepcopy(model)]
    optimizers = [
        make(each.parameters(), lr=0.1 if foreach else torch.tensor(0.1), foreach=foreach) for each in models
    ]
    schedules = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7) for optimizer in optimizers]
    steps, counts = [optimizers[0].step, torch.compile(optimizers[1].step, backend="firesteel")], []
    with recording() as graphs:
        for _ in range(6):
            x = torch.randn(4, 8, device=device)
            for each, step, schedule in zip(models, steps, schedules, strict=True):
                each.zero_grad()
                each(x).square().sum().backward()
                step()
                schedule.step()
            counts.append(len(graphs))
    assert_same(*(list(each.parameters()) for each in reversed(models)), tolerance=1e-4)
    assert counts[2] > 0
    assert foreach or counts[2] == counts[-1]  # Dynamo itself recompiles for each rate that is not a tensor
    assert not [step.name for graph in graphs for step in graph.steps if step.kind == "fallback"]

import functools
import math

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

from firesteel._stats import recording
from oracle import assert_same


def test_one_program_serves_many_sizes(checked):
    def fn(x, weight):
        h = F.layer_norm(x, x.shape[-1:]) @ weight
        heads = h.unflatten(-1, (4, -1)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).transpose(1, 2).flatten(2)
        return torch.cat([mixed[:, 1:], h[:, :1]], 1).softmax(1) / x.shape[1], x.shape[0] * x.shape[1]

    run = checked(fn, dynamic=None)
    weight = torch.randn(24, 32) / 5
    for batch, length in [(2, 9), (3, 20), (5, 33), (2, 100), (7, 8)]:
        run(torch.randn(batch, length, 24), weight)
    assert len(run.graphs) == 2, run.guards()


def compiled_by_dynamo():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def test_images_of_any_size(checked):
    before = compiled_by_dynamo()
    run = checked(lambda x, w: F.max_pool2d(F.conv2d(x, w, padding=1).relu(), 2).mean((2, 3)), dynamic=True)
    for shape in [(2, 3, 16, 18), (4, 3, 9, 33), (2, 3, 40, 7)]:
        run(torch.randn(shape), torch.randn(8, 3, 3, 3))
    # In some versions Dynamo itself fixes the sizes of a convolution.
    assert len(run.graphs) == compiled_by_dynamo() - before, run.guards()


def test_integer_arguments(checked):
    run = checked(lambda x, n: (x[:n] * n, torch.arange(n, device=x.device) // 3), dynamic=True)
    for n in (2, 5, 9, 3):
        run(torch.randn(12), n)
    assert len(run.graphs) == 1, run.guards()


def test_a_size_on_the_other_side_of_a_branch_gets_a_variant(checked):
    run = checked(lambda x: x[:10] + 1, dynamic=True)
    for n in (20, 30, 5, 6, 25):
        run(torch.randn(n))
    assert len(run.graphs) <= 2


def test_a_float_argument_is_read_on_every_call(checked):
    run = checked(lambda x, knob: F.layer_norm(x * knob, (6,), eps=knob), dynamic=None)
    for knob in (0.1, 0.6, 2.5, 0.6):
        run(torch.randn(3, 6), knob)


def test_floats_that_keep_changing_get_one_program(checked):
    run = checked(lambda x, rate: (x * (1 - rate**2) - rate, x.long() / rate), dynamic=True)
    for rate in (0.1, 0.2, 0.3, 0.4, 0.5):
        run(torch.rand(3, 6), rate)
    assert len(run.graphs) == 2, run.guards()


@pytest.mark.parametrize(
    ("fn", "fallbacks"),
    [
        (lambda x: F.interpolate(x, scale_factor=2), ()),
        (lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"), ()),
        (lambda x: F.interpolate(x, size=(x.shape[3], 5), mode="bicubic"), ()),
        (lambda x: F.max_pool1d(x[0].transpose(0, 2), 2), ()),
        (lambda x: F.one_hot(x.argmax(1), 3), ()),
        (lambda x: x @ x.transpose(2, 3) / math.sqrt(x.shape[3]), ()),
        (lambda x: x.new_ones(math.ceil(x.shape[3] / 4), int(x.shape[2] / 2)), ()),
        (lambda x: F.group_norm(x, 1) + F.adaptive_avg_pool2d(x, 1), ()),
        (lambda x: F.pad(x, (1, 2)).flatten(1).roll(3, 1), ()),
        (lambda x: x.cummax(2).values + 1, {"aten::cummax"}),
    ],
)
def test_ops_leave_sizes_open(checked, fn, fallbacks):
    run = checked(fn, fallbacks=fallbacks, dynamic=None, dynamic_dims=(0, 2, 3))
    for shape in [(2, 3, 8, 10), (4, 3, 9, 31), (5, 3, 20, 7)]:
        run(torch.randn(shape))
    assert len(run.graphs) == 1, run.guards()


def test_mark_unbacked(device):
    def fn(x):
        return (x * 2).softmax(1).sum(0)

    compiled = torch.compile(fn, backend="firesteel", fullgraph=True)
    with recording() as graphs:
        for rows in (5, 9, 1, 0, 70):
            x = torch.randn(rows, 4, device=device)
            torch._dynamo.decorators.mark_unbacked(x, 0)
            assert_same(compiled(x), fn(x))
    assert len(graphs) == 1


@pytest.mark.parametrize("cache", ["static", "dynamic"])
def test_generate_stops_compiling(device, cache):
    config = hf.LlamaConfig(
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=99,
    )
    model, prompt = hf.LlamaForCausalLM(config).eval().to(device), torch.randint(3, 99, (2, 7), device=device)
    settings = {
        "do_sample": False,
        "cache_implementation": cache,
        "min_new_tokens": 20,
        "max_new_tokens": 20,
        "disable_compile": True,
    }
    expected = model.generate(prompt, **settings)
    compiled, counts = torch.compile(model.forward, backend="firesteel", fullgraph=True), []

    @functools.wraps(model.forward)
    def forward(*args, **kwargs):
        counts.append(len(graphs))
        return compiled(*args, **kwargs)

    model.forward = forward
    with recording() as graphs:
        assert model.generate(prompt, **settings).equal(expected)
    assert 0 < counts[4] == len(graphs)
    assert not [step.name for graph in graphs for step in graph.steps if step.kind == "fallback"]

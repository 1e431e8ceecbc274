"""A reset and a fresh import stand for a new process here. test_cache.py starts real ones."""

import gc
import importlib
import logging
import sys
import weakref
from typing import ClassVar

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import firesteel
from oracle import assert_same, assert_same_gradients
from wrappers import Scaled

SOURCE = """
import enum, torch, torch.nn.functional as F
SCALE, BREAKS, UNSET, OTHER = 2.0, False, object(), object()

class Kind(enum.Enum):
    A = 1
    B = 2

def helper(x, shift=0.25):
    return x + 1.0 + shift

class Base(torch.nn.Module):
    def forward(self, x):
        return x * 0.5

class Inner(Base):
    @property
    def gain(self):
        return 1.25

    def forward(self, x):
        return super().forward(x) * self.gain

class Net(torch.nn.Module):
    K = 1.5

    def __init__(self):
        super().__init__()
        self.linear, self.sub = torch.nn.Linear(4, 4), torch.nn.Tanh()
        self.inner, self.drop = Inner(), torch.nn.Dropout(0.0)
        self.steps = torch.nn.ModuleDict({"a": torch.nn.Softplus(), "b": torch.nn.SiLU()})
        self.act, self.flag, self.kind, self.mark, self.factors = F.relu, True, Kind.A, UNSET, [1.0, 3.0]

    def forward(self, x):
        x = helper(self.sub(self.act(self.drop(self.linear(x))))) * SCALE * self.K
        if BREAKS:
            torch._dynamo.graph_break()
        for step in self.steps.values():
            x = step(x)
        x = self.inner(x) * sum(self.factors) + self.kind.value
        x = x + (self.mark is UNSET) + hasattr(self, "extra")
        if BREAKS:
            torch._dynamo.graph_break()
        return x + 5 if self.flag else x
"""
EDITS = {
    "forward": ("x + 5", "x + 6"),
    "helper": ("x + 1.0", "x + 3.0"),
    "default": ("shift=0.25", "shift=0.75"),
    "global": ("= 2.0,", "= 3.0,"),
    "base class": ("x * 0.5", "x * 0.7"),
    "property": ("1.25", "1.75"),
    "enum": ("A = 1", "A = 7"),
}
CHANGES = {
    "dropout": lambda net, toy: setattr(net.drop, "p", 1.0),
    "flag": lambda net, toy: setattr(net, "flag", False),
    "dtype": lambda net, toy: net.double(),
    "function": lambda net, toy: setattr(net, "act", F.silu),
    "builtin": lambda net, toy: setattr(net, "act", torch.sin),
    "submodule": lambda net, toy: setattr(net, "sub", nn.Sigmoid()),
    "hook": lambda net, toy: net.linear.register_forward_hook(lambda module, args, out: out * 3),
    "pre-hook": lambda net, toy: net.inner.register_forward_pre_hook(lambda module, args: (args[0] * 3,)),
    "patched helper": lambda net, toy: setattr(toy, "helper", lambda x: x - 1),
    "patched class": lambda net, toy: setattr(toy.Inner, "forward", lambda self, x: -x),
    "patched instance": lambda net, toy: setattr(net.inner, "forward", lambda x: -x),
    "class attribute": lambda net, toy: setattr(toy.Net, "K", 4.0),
    "global": lambda net, toy: setattr(toy, "SCALE", 7.0),
    "enum": lambda net, toy: setattr(net, "kind", toy.Kind.B),
    "sentinel": lambda net, toy: setattr(net, "mark", toy.OTHER),
    "list": lambda net, toy: net.factors.append(2.0),
    "new attribute": lambda net, toy: setattr(net, "extra", 1),
    "order": lambda net, toy: net.steps.update({"a": net.steps.pop("a")}),
    "shadowed builtin": lambda net, toy: setattr(toy, "sum", max),
}


@pytest.fixture
def process(tmp_path, monkeypatch, cache_folder):
    """Gives a new import of the source, in which nothing is compiled yet."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def start(source=SOURCE):
        torch.compiler.reset()
        torch.manual_seed(0)
        (tmp_path / "toy.py").write_text(source)
        sys.modules.pop("toy", None)
        importlib.invalidate_caches()
        return importlib.import_module("toy")

    return start


def dynamo_runs(function, *args, **kwargs):
    """Calls it, and gives how many frames Dynamo set out to trace."""
    before = (
        torch._dynamo.utils.counters["frames"]["total"]
        + torch._dynamo.utils.counters["stats"]["unique_graphs"]
    )
    assert_same(
        function(*args, **kwargs),
        getattr(function, "_orig_mod", getattr(function, "__wrapped__", None))(*args, **kwargs),
    )
    return (
        torch._dynamo.utils.counters["frames"]["total"]
        + torch._dynamo.utils.counters["stats"]["unique_graphs"]
        - before
    )


def run(net, rows=3, **settings):
    return dynamo_runs(
        firesteel.compile(net, **settings), torch.randn(rows, 4, dtype=net.linear.weight.dtype)
    )


@pytest.fixture(params=[False, True], ids=["whole", "broken"])
def source(request):
    return SOURCE.replace("2.0, False", f"2.0, {request.param}")


def test_a_second_start_skips_dynamo(process, source):
    assert run(process(source).Net())
    restored = firesteel.stats()["frames_restored"]
    assert not run(process(source).Net())
    assert firesteel.stats()["frames_restored"] == restored + (3 if "2.0, True" in source else 1)


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_noticed(process, source, edit):
    run(process(source).Net())
    assert run(process(source.replace(*EDITS[edit])).Net())


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed_between_processes_and_between_calls(process, source, change):
    for is_made_before_the_first_call in (False, True, False):
        toy = process(source)
        compiled = firesteel.compile(net := toy.Net(), options={"cache": True})
        for _ in range(0 if is_made_before_the_first_call else 4):  # by then the guard only compares versions
            dynamo_runs(compiled, torch.randn(3, 4))
        CHANGES[change](net, toy)
        dynamo_runs(compiled, torch.randn(3, 4, dtype=net.linear.weight.dtype))


def test_a_change_is_noticed_among_harmless_ones(process):
    compiled = firesteel.compile(net := process().Net())
    dynamo_runs(compiled, torch.randn(3, 4))
    for call in range(12):
        net.calls, net.linear, net.drop = call, nn.Linear(4, 4), nn.Dropout(0.0)
        assert not dynamo_runs(compiled, torch.randn(3, 4))
    net.drop = nn.Dropout(1.0)
    assert dynamo_runs(compiled, torch.randn(3, 4))


def test_the_guard_keeps_no_weight_alive(process):
    compiled = firesteel.compile(net := process().Net())
    for _ in range(2):
        net.linear = nn.Linear(4, 4)
        for _ in range(4):
            compiled(torch.randn(3, 4))
    weight = weakref.ref(net.linear.weight)
    net.linear = nn.Linear(4, 4)
    gc.collect()
    assert weight() is None


class Indirect(Scaled):
    """What its flattening gives is in none of its own attributes."""

    factors: ClassVar = {"now": 1}

    def __init__(self, data, factor=1):
        self.wrapped = data

    factor = property(lambda _: Indirect.factors["now"], lambda _, x: Indirect.factors.update(now=x))

    def __tensor_flatten__(self):
        return ["wrapped"], Indirect.factors["now"]


@pytest.mark.parametrize("kind", [Scaled, Indirect])
def test_the_metadata_of_a_subclass_is_guarded(process, kind, caplog):
    x, compiled = kind(torch.randn(5)), firesteel.compile(process("def f(x):\n    return x.tanh()").f)
    with caplog.at_level(logging.INFO, "firesteel"):
        for x.factor in (2, 2, 2, 3, 2):
            assert_same(compiled(x).wrapped, x.wrapped.tanh() * x.factor)
    assert "in each process" not in caplog.text


def test_a_float_is_fixed_until_it_changes(process):
    compiled = firesteel.compile(process("def f(x, y):\n    return x * y").f, dynamic=True)
    runs = [bool(dynamo_runs(compiled, torch.randn(5), y)) for y in (0.5, 0.5, 0.7, 0.9, 1.1)]
    assert runs == [True, False, True, False, False]


def test_the_log_says_what_changed(process, caplog):
    run(process().Net())
    net = process().Net()
    net.flag = False
    with caplog.at_level(logging.INFO, "firesteel"):
        run(net)
    assert "miss for the frame toy.Net.forward: L['self'].flag has changed" in caplog.text


def test_dynamic_sizes_are_restored_with_their_guards(process):
    source = "def f(x, n):\n    return x.sum(0) * n if x.shape[0] > 4 else x.amax(0) - n"
    assert dynamo_runs(firesteel.compile(process(source).f, dynamic=True), torch.randn(9, 7), 3)
    compiled = firesteel.compile(process(source).f, dynamic=True)
    assert [bool(dynamo_runs(compiled, torch.randn(rows, 6), rows + 20)) for rows in (5, 40, 3, 2)] == [
        False,
        False,
        True,
        False,
    ]


def test_a_restored_frame_can_be_compiled_again_past_its_graph_breaks(process):
    source = SOURCE.replace("2.0, False", "2.0, True")
    run(process(source).Net())
    compiled = firesteel.compile(process(source).Net())
    assert [bool(dynamo_runs(compiled, torch.randn(rows, 4))) for rows in (3, 5, 6, 7)][::3] == [False, False]


def test_a_new_mark_asks_for_a_new_graph(process):
    run(process().Net())
    torch._dynamo.mark_dynamic(x := torch.randn(3, 4), 0)
    compiled = firesteel.compile(process().Net())
    assert dynamo_runs(compiled, x)
    assert not dynamo_runs(compiled, torch.randn(8, 4))


def test_inputs_that_become_one_object(process):
    source = "def f(x, y):\n    return x + 1 if x is y else x - y"
    x = torch.randn(3)
    for first, second in ((x, x + 1), (x, x), (x, x + 1)):
        dynamo_runs(firesteel.compile(process(source).f), first, second)


def test_closures_and_keyword_arguments(process):
    source = """
import torch
def make(k):
    def f(x, **named):
        y = x * k
        torch._dynamo.graph_break()
        return y + k + named['b']
    return f
"""
    x = torch.randn(3)
    assert [bool(dynamo_runs(firesteel.compile(process(source).make(k)), x, b=x * 2)) for k in (2, 2, 3)] == [
        True,
        False,
        True,
    ]


def test_training_is_restored(process, source, device):
    for is_cold in (True, False):
        net, x = process(source).Net().to(device), torch.randn(3, 4, device=device)
        with torch.enable_grad():
            compiled = firesteel.compile(net)
            assert bool(dynamo_runs(compiled, x)) == is_cold
            assert_same_gradients(compiled(x), net, net(x), net)


@pytest.mark.parametrize(
    "context", [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("cpu")]
)
def test_modes_have_entries_of_their_own(process, context):
    run(process().Net())
    for is_cold in (True, False):
        net = process().Net()
        with context():
            assert bool(run(net)) == is_cold


CUSTOM_OP = """
import torch
@torch.library.custom_op("warm::op", mutates_args=())
def op(x: torch.Tensor) -> torch.Tensor:
    return x[:2] * 2
op.register_fake(lambda x: x.new_empty(len(x[:2])))
op.register_autograd(lambda ctx, g: torch.nn.functional.pad(g * 2, (0, 5 - len(g))))
def f(x):
    y = op(x)
    return y / len(y)
"""


def test_an_edited_custom_op_is_noticed(process):
    for source, is_cold in (
        (CUSTOM_OP, True),
        (CUSTOM_OP.replace("g * 2", "g * 9"), False),
        (CUSTOM_OP.replace(":2]", ":3]"), True),
    ):
        f, x = process(source).f, torch.randn(5, requires_grad=True)
        with torch.enable_grad():
            compiled = firesteel.compile(f)
            assert bool(dynamo_runs(compiled, x)) == is_cold
            assert_same_gradients(compiled(x), x, f(x), x)


@pytest.mark.parametrize("stage", ["pre_grad", "post_forward"])
def test_an_edited_pass_is_applied(process, stage):
    x = torch.randn(4)
    for replacement in (torch.cos, torch.tanh):
        rule = firesteel.replace(lambda x: x.sin(), lambda x, f=replacement: f(x), [x])
        compiled = firesteel.compile(
            process("def f(x):\n    return x.sin()").f, options={"passes": {stage: [rule]}}
        )
        assert_same(compiled(x), replacement(x))


def test_what_cannot_be_saved_runs_dynamo_and_says_why(process, caplog):
    source = """
import torch
K = {}
@torch._dynamo.assume_constant_result
def k():
    return K
def f(x):
    return x * k()
"""
    for k in (2, 3):
        with caplog.at_level(logging.INFO, "firesteel"):
            assert dynamo_runs(firesteel.compile(process(source.format(k)).f), torch.randn(3))
    assert "Dynamo will run on toy.f in each process, since" in caplog.text


def test_a_frame_that_dynamo_gave_up_on_is_retried_after_an_edit(process):
    source = """
import torch
def g(x):
    torch._dynamo.graph_break()
    return x + 1
def f(x):
    for _ in range(2):
        x = g(x) * 2
    return x
"""
    assert dynamo_runs(firesteel.compile(process(source).f), torch.randn(3))
    graphs = firesteel.stats()["graphs"]
    compiled = firesteel.compile(process(source.replace("torch._dynamo.graph_break()", "pass")).f)
    assert dynamo_runs(compiled, torch.randn(3))
    assert firesteel.stats()["graphs"] == graphs + 1


def test_apply_restores_blocks(process):
    for is_cold in (True, False):
        net, x = process().Net(), torch.randn(3, 4)
        expected, restored = net(x), firesteel.stats()["frames_restored"]
        firesteel.apply(net, {"targets": {"by_name": ["inner", "linear"]}})
        assert_same(net(x), expected)
        assert firesteel.stats()["frames_restored"] - restored == (0 if is_cold else 2)


def test_fullgraph_still_refuses_a_break(process):
    source = SOURCE.replace("2.0, False", "2.0, True")
    run(process(source).Net())
    with pytest.raises(torch._dynamo.exc.Unsupported):
        run(process(source).Net(), fullgraph=True)
    assert [bool(run(process().Net(), fullgraph=True)) for _ in range(2)] == [True, False]


def test_a_function_that_is_disabled_stays_so():
    skipped = torch.compiler.disable(lambda x: x + torch.compiler.is_compiling(), recursive=False)
    assert_same(firesteel.compile(lambda x: skipped(x * 2))(torch.ones(2)), torch.full((2,), 2.0))


def test_aot_compile(tmp_path):
    x = torch.randn(5, 3)
    with torch._dynamo.config.patch(enable_aot_compile=True):
        built = torch.compile(scaled_softmax, backend="firesteel", fullgraph=True).aot_compile(((x,), {}))
        built.save_compiled_function(str(tmp_path / "f"))
        torch.compiler.reset()
        graphs = firesteel.stats()["graphs"]
        with (tmp_path / "f").open("rb") as file:
            assert_same(torch.compiler.load_compiled_function(file)(x), scaled_softmax(x))
    assert firesteel.stats()["graphs"] == graphs + 1


def scaled_softmax(x):
    return (x * 2).softmax(-1)

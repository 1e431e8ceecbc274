"""Threads, processes, interruptions, and sizes far past the usual."""

import gc
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import firesteel
from firesteel._pass_runner import PassRunner
from firesteel._tracing import VariantBuilder
from oracle import assert_same, assert_same_gradients


def network(width):
    return nn.Sequential(
        nn.Linear(width, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, width), nn.Softmax(-1)
    )


def graph_of(function, count=1):
    """Without Dynamo, which has a lock of its own and is slow on large graphs."""
    graph = torch.fx.Graph()
    graph.output(graph.call_function(function, tuple(graph.placeholder(f"x{k}") for k in range(count))))
    return firesteel.backend(torch.fx.GraphModule(nn.Module(), graph), [])


def run_script(source):
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize("wrap", [firesteel.compile, graph_of], ids=["dynamo", "backend"])
def test_eight_threads_call_and_compile_at_once(cache_folder, wrap):
    def function(x):
        return ((x @ x.T).softmax(-1) @ x).cumsum(0), x.sin().sum(1)

    compiled, start = wrap(function), threading.Barrier(8)

    def work(number):
        start.wait()
        for turn in range(24):
            x = torch.randn(40 + (number + turn) % 6, 96, dtype=torch.float64, requires_grad=number % 2 == 0)
            actual, expected = tuple(compiled(x)), function(x)
            assert_same(actual, expected)
            assert_same_gradients(actual, x, expected, x)

    before = firesteel.stats()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert firesteel.stats()["graphs"] > before["graphs"]
    assert firesteel.stats()["untraced_graphs"] == before["untraced_graphs"]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_workers_run_and_compile():
    def prepare(x):
        return (x @ x.T).softmax(-1)

    compiled, samples = (
        firesteel.compile(prepare, dynamic=False),
        [torch.randn(n, 300) / 9 for n in (300, 300, 70, 90)],
    )
    compiled(samples[0])
    loader = torch.utils.data.DataLoader(
        samples,
        batch_size=None,
        num_workers=2,
        collate_fn=lambda x: (compiled(x), firesteel.stats()["graphs"]),
        multiprocessing_context="fork",
        timeout=100,
    )
    results, counts = zip(*loader, strict=True)
    assert_same(list(results), [prepare(x) for x in samples])
    assert counts[-1] > counts[1] >= firesteel.stats()["graphs"]


def test_an_interrupted_compilation_leaves_all_usable(cache_folder):
    model, x = (
        nn.Sequential(*(network(16) for _ in range(6))).requires_grad_(False),
        torch.randn(5, 16, requires_grad=True),
    )
    compiled, interruptions = graph_of(lambda x: (model(x).cummax(0).values,)), 0
    usual = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        while True:
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.0003 * 1.2**interruptions)
                with torch.enable_grad():
                    (actual,) = compiled(x)
                signal.setitimer(signal.ITIMER_REAL, 0)
                break
            except KeyboardInterrupt:
                interruptions += 1
                assert (torch.ones(2) + 1).tolist() == [2, 2]
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, usual)
    assert interruptions > 0
    assert_same(actual, model(x).cummax(0).values)


def test_the_interpreter_exits_with_programs_and_gradients_alive():
    source = """
import atexit, torch
step = torch.compile(lambda x: (x @ x).tanh(), backend="firesteel")
x = torch.randn(200, 200, requires_grad=True)
kept = step(x)
kept.cycle = kept
atexit.register(lambda: print(step(x).shape))
"""
    assert run_script(source) == "torch.Size([200, 200])\n"


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("compile", [firesteel.compile, lambda x: torch.compile(x, backend="firesteel")])
def test_a_dropped_model_is_freed(compile, trains):
    model = network(8)
    with torch.set_grad_enabled(trains):
        compile(model)(torch.randn(3, 8))
    weights = [weakref.ref(each.untyped_storage()) for each in model.parameters()]
    del model
    gc.collect()
    assert [each() for each in weights] == [None] * len(weights)


def test_a_reset_frees_programs(monkeypatch):
    builders, build = [], VariantBuilder.build
    monkeypatch.setattr(
        VariantBuilder, "build", lambda self, *args: builders.append(weakref.ref(self)) or build(self, *args)
    )
    with torch.enable_grad():
        firesteel.compile(network(8))(torch.randn(3, 8))
    torch.compiler.reset()
    gc.collect()
    assert [each() for each in builders] == [None]


def test_tensors_past_two_to_the_31(device, generates_cuda):
    if generates_cuda and device == "cpu":
        pytest.skip("too many threads to emulate")
    x = torch.zeros(2**16 + 3, 2**15, dtype=torch.uint8, device=device)
    x[-1, -1], x[-2, 5] = 7, 3
    places = torch.tensor([2**31 + 2**15 + 5, -1], device=device)
    compiled = torch.compile(
        lambda x: (x + 1, x.sum(), x.argmax(), x.amax(0), x.view(-1)[places]), backend="firesteel"
    )
    added, total, place, highest, picked = compiled(x)
    assert (added[-1, -2:].tolist(), total, place, picked.tolist()) == ([1, 8], 10, x.numel() - 1, [3, 7])
    assert highest.nonzero().flatten().tolist() == [5, 2**15 - 1]


def test_a_long_chain_needs_no_deep_stack():
    def chain(x):
        for k in range(20_000):
            x = (x + k % 3).flip(0) if k % 50 == 0 else x - 1
        return (x,)

    threading.stack_size(1 << 20)
    try:
        with ThreadPoolExecutor(1) as pool:
            actual = pool.submit(graph_of(chain), torch.arange(9)).result()
    finally:
        threading.stack_size(0)
    assert_same(actual, chain(torch.arange(9)))


def test_a_cat_of_many_inputs(device):
    parts = [torch.randn(3, 1 + k % 4, device=device) for k in range(600)]
    assert_same(graph_of(lambda *xs: (torch.cat(xs, 1) * 2,), len(parts))(*parts), (torch.cat(parts, 1) * 2,))


def test_an_internal_error_is_owned_and_can_be_repeated(monkeypatch, tmp_path):
    def fail_on_the_graph(self, kind, graph):
        raise IndexError(f"a fault\nimport sys; sys.exit(9)\n{graph.text()}")

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(PassRunner, "run_stage", fail_on_the_graph)
    compiled = torch.compile(network(8), backend="firesteel", dynamic=True)
    with (
        pytest.raises(firesteel.CompileError, match="fault in Firesteel, and not in") as first,
        torch.enable_grad(),
    ):
        compiled(torch.randn(8, 3).T)
    (script,) = tmp_path.glob("firesteel-fault-*.py")
    assert str(script) in str(first.value)
    with pytest.raises(firesteel.CompileError) as second:
        runpy.run_path(str(script))
    assert str(second.value).splitlines()[:-1] == str(first.value).splitlines()[:-1]

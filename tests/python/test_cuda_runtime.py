"""Streams, memory and the rules that make CUDA graphs safe. These need a GPU."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import firesteel
from firesteel._stats import recording
from oracle import assert_same

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
CALLS = 8


def mlp():
    parts = [part for _ in range(3) for part in (nn.Linear(256, 256), nn.LayerNorm(256), nn.Tanh())]
    return nn.Sequential(*parts).cuda()


def batch(rows=64):
    return torch.randn(rows, 256, device="cuda")


class Watched:
    def __init__(self, fn, **settings):
        self.compiled, self.graphs = torch.compile(fn, backend="firesteel", fullgraph=True, **settings), []

    def __call__(self, *args):
        with recording() as graphs:
            result = self.compiled(*args)
        self.graphs += graphs
        return result

    @property
    def captures(self):
        return sum(graph.variant.cuda_graphs() for graph in self.graphs)


@pytest.mark.parametrize("rows", [64, 8192])
def test_outputs_stay_valid_after_later_calls(rows):
    model = mlp()
    run, inputs = Watched(model), [batch(rows) for _ in range(CALLS)]
    for _ in range(2):
        kept = [run(x) for x in inputs]
        assert_same(kept, [model(x) for x in inputs])
        del kept
    x = inputs[0]
    for _ in range(CALLS):
        assert_same(run(x), model(x))
    assert run.captures > 0


@pytest.mark.parametrize("forwards", [1, 3])
def test_training_is_captured_whatever_else_is_allocated(forwards):
    model, clutter = nn.Sequential(mlp(), mlp()), []
    twin, run = copy.deepcopy(model), Watched(model)
    for step in range(3 * CALLS):
        clutter.append(torch.empty(1 + 997 * step, device="cuda"))
        inputs = [batch(512) for _ in range(forwards)]
        for module, call in ((model, run), (twin, twin)):
            with torch.enable_grad():
                loss = sum(call(x).square().sum() for x in inputs)
            module.zero_grad()
            loss.backward()
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            assert (ours.grad - theirs.grad).norm() <= 1e-4 * theirs.grad.norm()
    assert run.captures >= 2 * forwards


def test_graphs_can_be_switched_off():
    run, x = Watched(mlp(), options={"cuda_graphs": False}), batch()
    for _ in range(CALLS):
        run(x)
    assert run.captures == 0


def test_weights_may_change_and_move():
    model, x = mlp(), batch()
    run = Watched(model)
    for _ in range(3):
        for _ in range(CALLS):
            assert_same(run(x), model(x))
        model[0].weight.data.neg_()
        model[3].weight.data = torch.randn_like(model[3].weight) / 16
    assert run.captures > 1


def test_blocks_that_share_a_graph_keep_their_own_weights():
    blocks, x = [mlp() for _ in range(4)], batch()
    run = Watched(lambda block, x: block(x))
    for _ in range(CALLS):
        assert_same([run(block, x) for block in blocks], [block(x) for block in blocks])
    assert len(run.graphs) == 1
    assert run.captures >= len(blocks)


def test_each_call_mutates_the_callers_tensor_once():
    model = mlp()

    def fn(x, count):
        count += 1
        return model(x + count)

    run, x, counts = Watched(fn), batch(), [torch.zeros(256, device="cuda") for _ in range(2)]
    for call in range(CALLS):
        for count in counts:
            assert_same(run(x, count), model(x + count))
            assert count.eq(call + 1).all()
    assert run.captures > 0


def test_sizes_are_part_of_the_key():
    model = mlp()
    run = Watched(model, dynamic=True)
    for rows in (64, 40, 63) * CALLS:
        x = batch(rows)
        assert_same(run(x), model(x))
    assert run.captures > 0


def test_the_number_of_captures_is_bounded():
    model, inputs = mlp(), [nn.Parameter(batch()) for _ in range(300)]
    run = Watched(model)
    for x in inputs * 4:
        result = run(x)
    assert_same(result, model(x))
    assert 0 < run.captures <= 256


def test_random_numbers_differ_between_replays_and_follow_the_seed():
    model, x = mlp(), batch()
    run = Watched(lambda x: F.dropout(model(x), 0.5))
    sequences = []
    for _ in range(2):
        torch.manual_seed(5)
        sequences.append([run(x) for _ in range(CALLS)])
    assert_same(*sequences, tolerance=0)
    assert len({float(result.sum()) for result in sequences[0]}) == CALLS
    assert run.captures > 0


calls = []


@torch.library.custom_op("firesteel_tests::spy", mutates_args=())
def spy(x: torch.Tensor) -> torch.Tensor:
    calls.append(float(x.sum()))
    return x.clone()


spy.register_fake(torch.empty_like)


def test_unknown_ops_run_on_every_call():
    model, x = mlp(), batch()
    run = Watched(lambda x: model(spy(model(x))))
    calls.clear()
    for _ in range(CALLS):
        assert_same(run(x), model(model(x)))
    assert len(calls) == CALLS
    assert run.captures >= 2


def test_it_can_be_captured_by_the_user():
    model, x = mlp(), batch()
    run = Watched(model)
    for _ in range(CALLS):
        run(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run(x)
    x.copy_(batch())
    graph.replay()
    assert_same(result, model(x))


def test_the_tf32_setting_reaches_replayed_convolutions():
    model = nn.Sequential(*(part for _ in range(3) for part in (nn.Conv2d(64, 64, 3), nn.Tanh()))).cuda()
    run, x = Watched(model), torch.randn(8, 64, 32, 32, device="cuda")
    for allowed in (True, False):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
            for _ in range(CALLS):
                assert_same(run(x), model(x), tolerance=5e-3 if allowed else None)


def test_work_goes_on_the_callers_stream_from_any_thread():
    model = mlp()
    compiled = torch.compile(model, backend="firesteel")
    compiled(batch())

    def work(_):
        with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(CALLS):
                x = torch.zeros(64, 256, device="cuda")
                torch.cuda._sleep(2_000_000)
                x.normal_()
                assert_same(compiled(x), model(x))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


def test_it_works_again_after_running_out_of_memory():
    def fn(x, y):
        return (x[:, None] * y).tanh() + 1

    compiled = torch.compile(fn, backend="firesteel", dynamic=True)
    huge, x, y = torch.ones(1 << 20, device="cuda"), batch()[0], batch()[1, :99]
    with pytest.raises(torch.OutOfMemoryError):
        compiled(huge, huge[1:].clone())
    assert_same(compiled(x, y), fn(x, y))


def test_memory_is_flat_and_is_freed_with_the_model():
    def use():
        model, x = copy.deepcopy(mlp()), batch()
        run = Watched(model)
        for _ in range(CALLS):
            run(x)
        held = torch.cuda.memory_reserved()
        for _ in range(200):
            run(batch())
        assert torch.cuda.memory_reserved() <= held + (4 << 20)
        del run, model, x
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    first = use()
    assert use() <= first


def test_cpu_and_cuda_tensors_mix():
    def fn(x, scale, rows):
        y = (x * scale.exp() + torch.tensor(2.0))[rows]
        return y.sum(1).cpu() * 2 + rows, (rows + 1).to(x.device) * y[:, 0]

    run = Watched(fn)
    for _ in range(CALLS):
        args = batch(), torch.randn(()), torch.randint(64, (5,))
        assert_same(run(*args), fn(*args))
    assert not [step for step in run.graphs[0].steps if step.kind == "fallback"]


def test_indices_past_two_to_the_31():
    x = torch.zeros(3, (1 << 30) + 5, dtype=torch.int8, device="cuda")
    x[2, -1] = 7
    result, highest = torch.compile(lambda x: (x + 1, x.amax(1)), backend=firesteel.backend)(x)
    assert (result[2, -2:].tolist(), highest.tolist()) == ([1, 8], [0, 0, 7])

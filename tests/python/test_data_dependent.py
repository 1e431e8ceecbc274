import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

EXTREMES = [-(2**63), 2**63 - 1]


def one_program(run):
    assert len(run.graphs) == 1


@pytest.mark.filterwarnings("ignore:Truncating the start")
@pytest.mark.parametrize("step", [1, 2, 3])
def test_one_program_takes_every_slice(checked, step):
    def fn(x, bounds):
        start, end = bounds.tolist()
        return x[start:end:step], (x * 2)[start:end:step].sum(0), x[:, start:][:end] + 1

    run, x = checked(fn), torch.randn(5, 4)
    for bounds in itertools.product([*range(-8, 9), *EXTREMES], repeat=2):
        run(x, torch.tensor(bounds))
    one_program(run)


def test_a_slice_from_data_is_a_view_that_can_be_written(checked):
    def fn(x, bounds):
        start, end = bounds.tolist()
        part = x[start:end]
        part.mul_(2)
        part[1:].add_(1)
        return x.sum(), part

    run = checked(fn)
    for bounds in itertools.product(range(-7, 8, 2), repeat=2):
        run(torch.randn(6, 3), torch.tensor(bounds))
    one_program(run)


def test_a_slice_of_a_pointwise_result_fuses(check):
    run = check(lambda x, n: (x.exp() + 1)[: n.item()] * 2, torch.randn(50), torch.tensor([7]))
    assert len(run.steps("kernel")) == 1


def test_select_and_narrow_are_checked(checked):
    def fn(x, numbers):
        index, start, length = numbers.tolist()
        return x.select(0, index) + 1, x.narrow(1, start, length) * 2

    run, x = checked(fn), torch.randn(4, 6)
    for numbers in [(0, 0, 6), (3, 2, 3), (-4, 5, 1), (-1, 6, 0)]:
        run(x, torch.tensor(numbers))
    one_program(run)
    for numbers in [(4, 0, 1), (-5, 0, 1), (0, 5, 2), (0, 0, -1)]:
        with pytest.raises((IndexError, RuntimeError), match=r"test_data_dependent\.py:\d+.* has s\d+ = "):
            run.compiled(x.to(run.device), torch.tensor(numbers, device=run.device))


def test_shapes_built_from_an_element(checked):
    def fn(x, count):
        n = count.item()
        steps = torch.arange(n, device=x.device)
        wide = torch.cat([x[:1].expand(n, -1), x, x.new_ones(n, 4)])
        return steps * n, wide.view(-1, 2).softmax(0), wide.reshape(2, -1).sum(1), n + 1

    run = checked(fn)
    for n in (3, 0, 1, 300):
        run(torch.randn(2, 4), torch.tensor([n]))
    one_program(run)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.nonzero().sum(0),
        lambda x: (x[x > 0] * (x + 1)[x > 0]).sum(),
        lambda x: x[x[:, 0] > 0].t() @ x[x[:, 0] > 0],
        lambda x: x.masked_select(x < 0).exp(),
        lambda x: x.index_put((x > 0,), x[x > 0] * 2),
        lambda x: [y + 1 for y in x.unique(return_inverse=True, return_counts=True)],
        lambda x: x.repeat_interleave(x[:, 0].abs().long(), 0) * 2,
        lambda x: x[torch.where(x > 0)][:2] + 1,
    ],
)
def test_ops_that_find_out_a_size(checked, fn):
    run = checked(fn)
    lone = torch.zeros(9, 7)
    lone[2, 0] = 1
    for x in (torch.randn(9, 7).round(), torch.zeros(9, 7), lone, torch.full((9, 7), 2.0)):
        run(x)
    one_program(run)


@torch.library.custom_op("firesteel_tests::positives", mutates_args=())
def positives(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


@positives.register_fake
def _(x):
    return x.new_empty(torch.library.get_ctx().new_dynamic_size())


def test_a_custom_op_may_find_out_a_size(checked):
    run = checked(lambda x: positives(x - 1).sin(), fallbacks={"firesteel_tests::positives"})
    for x in (torch.randn(40), torch.zeros(40)):
        run(x)
    one_program(run)


def test_a_float_from_data_needs_no_new_program(checked):
    run = checked(lambda x: (x / (x.max().item() + 5)).add(x, alpha=x.sum().item()))
    for _ in range(3):
        run(torch.randn(7))
    one_program(run)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(32, 4)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 32)) for _ in range(4)
        )

    def forward(self, x, favour):
        weight, choice = (self.router(x) + favour).softmax(-1).max(-1)
        order = choice.argsort(stable=True)
        counts = F.one_hot(choice, 4).sum(0).tolist()
        parts = [expert(part) for expert, part in zip(self.experts, x[order].split(counts), strict=True)]
        return torch.zeros_like(x).index_add(0, order, torch.cat(parts)) * weight[:, None]


FAVOURS = [[0.0, 0, 0, 0], [-99.0, 0, -99, 0], [99.0, 0, 0, 0]]


def test_a_mixture_of_experts_is_one_graph(checked, device):
    run = checked(Experts().to(device))
    for favour in FAVOURS:
        run(torch.randn(50, 32), torch.tensor(favour))
    one_program(run)


def test_cond(checked):
    def fn(x, y):
        a = torch.cond(x.sum() > 0, lambda x, y: (x @ y).sin(), lambda x, y: x[:, :3] * 2, (x, y))
        return a + 1, torch.cond(y.sum() > 0, lambda: x[1:] + 1, lambda: x[:2] - 1).sum(0)

    run = checked(fn)
    for a, b in itertools.product((1, -1), repeat=2):
        run(torch.rand(5, 4) * a, torch.rand(4, 3) * b)
    one_program(run)


def test_cond_on_a_size(checked):
    run = checked(lambda x: torch.cond(x.shape[0] > 4, torch.sin, torch.cos, (x,)), dynamic=True)
    for rows in (3, 9):
        run(torch.randn(rows, 2))
    one_program(run)


def test_a_check_in_a_branch_that_is_not_taken_does_not_fail(checked):
    run = checked(lambda x, n: torch.cond(n < 4, lambda: x[n.item()] + 1, lambda: x[0] * 2))
    for n in (2, 9):
        run(torch.randn(4, 3), torch.tensor([n]))


def test_while_loop(checked):
    def fn(x, limit):
        count, y = torch.while_loop(lambda k, y: y.sum() < limit, lambda k, y: (k + 1, y * 2 + x), (0, x))
        return y * count

    run = checked(fn)
    for limit in (0.0, 20.0, 5000.0):
        run(torch.rand(3, 4), torch.tensor(limit))
    one_program(run)

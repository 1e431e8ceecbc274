import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import firesteel
from oracle import assert_same

calls = []


@torch.library.custom_op("firesteel_tests::scaled", mutates_args=())
def scaled(x: torch.Tensor, factor: float, shift: list[int]) -> torch.Tensor:
    calls.append(x.stride())
    return (x * factor + sum(shift)).t().contiguous().t()


@scaled.register_fake
def _(x, factor, shift):
    return x.new_empty(x.shape)  # wrong about the strides, on purpose


@torch.library.custom_op("firesteel_tests::accumulate", mutates_args=("total",))
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    total += x


def test_an_op_without_a_lowering_runs_inside_the_program(check):
    before = firesteel.stats()["fallbacks"].get("aten::cummax", 0)
    run = check(lambda x: (x * 2).cummax(1).values.t() + 1, torch.randn(5, 9), fallbacks={"aten::cummax"})
    assert run.steps("fallback")[0].detail == "it has no lowering"
    assert firesteel.stats()["fallbacks"]["aten::cummax"] == before + 1


def test_a_custom_op_gets_eagers_strides_and_may_return_others(check):
    calls.clear()
    check(
        lambda x: scaled(x.t() + 1, 2.0, [1, 2]).sum(0),
        torch.randn(4, 6),
        fallbacks={"firesteel_tests::scaled"},
    )
    assert calls == [(1, 6), (1, 6)]


def test_a_custom_op_may_mutate_inputs_views_and_intermediates(check):
    def fn(total, x):
        local = x * 2
        before = local + total
        accumulate(total, local)
        accumulate(local[1], total[0])
        return before, local, total.sum()

    check(fn, torch.randn(3, 4), torch.randn(3, 4), fallbacks={"firesteel_tests::accumulate"})


def test_random_ops_follow_the_seed_and_are_not_merged(device):
    fn = torch.compile(
        lambda x: (F.dropout(x, 0.5), F.dropout(x, 0.5), torch.randn_like(x)),
        backend="firesteel",
        fullgraph=True,
    )
    x = torch.ones(10_000, device=device)
    torch.manual_seed(3)
    first, second = fn(x), fn(x)
    torch.manual_seed(3)
    assert_same(fn(x), first, tolerance=0)
    assert torch.stack([*first, *second]).corrcoef().triu(1).abs().max() < 0.05
    assert abs(first[0].mean() - 1) < 0.05
    assert abs(first[2].std() - 1) < 0.05


def test_complex_tensors_go_to_the_dispatcher(check):
    def fn(x, turn):
        return torch.view_as_real(torch.view_as_complex(x + 1).t() * turn).flatten(1) * 2

    fallbacks = {"aten::view_as_complex", "aten::view_as_real", "aten::mul.Tensor"}
    check(fn, torch.randn(3, 4, 2), torch.randn(3, dtype=torch.complex64), fallbacks=fallbacks)


def test_a_dtype_that_eager_refuses_raises_eagers_error():
    with pytest.raises(RuntimeError, match="not implemented for 'Long'"):
        torch.compile(lambda x: x.softmax(0), backend="firesteel")(torch.arange(3))


def test_an_untraceable_graph_runs_with_one_warning_that_names_the_line():
    def fn(x):
        return (x + 1).cfloat().conj() * 2

    compiled, before = (
        torch.compile(fn, backend="firesteel", dynamic=False),
        firesteel.stats()["untraced_graphs"],
    )
    with pytest.warns(firesteel.UntracedGraphWarning, match=r"conj at .*test_fallbacks\.py:\d+") as caught:
        results = [compiled(torch.ones(2, 2)) for _ in range(2)]
    assert_same(results, [fn(torch.ones(2, 2))] * 2)
    assert len(caught) == 1
    assert firesteel.stats()["untraced_graphs"] == before + 1


@pytest.mark.skipif(torch.__version__ < "2.16", reason="the page is for the newest PyTorch")
def test_the_page_of_ops_is_current():
    root = Path(__file__).parents[2]
    assert runpy.run_path(str(root / "scripts/list_ops.py"))["page"]() == (root / "docs/ops.md").read_text()

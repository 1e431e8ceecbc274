import pytest
import torch

from oracle import Checked


def test_writes_show_through_every_view(check):
    def fn(x):
        y = x * 2
        column, flat = y[:, 1], y.view(-1)
        y[0].zero_()
        column += 5
        flat[::3].neg_()
        y.t().mul_(x.t())
        y.diagonal().fill_(7)
        return y, column, flat.sum()

    check(fn, torch.randn(5, 6))


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.t(), lambda x: x[1:, ::2]])
def test_inputs_are_updated(check, view):
    def fn(x, y):
        before = x.sum(0)
        x.mul_(2).add_(y)
        x[1:3, 0] = 9
        return before, x[2], x

    x = view(torch.randn(20, 30))
    check(fn, x, torch.randn(x.shape))


def test_an_update_of_an_input_is_one_kernel_and_no_copy(check):
    assert (
        len(
            check(
                lambda x, y: x.mul_(0.9).add_(y, alpha=0.1), torch.randn(300, 300), torch.randn(300, 300)
            ).steps()
        )
        == 1
    )


def test_a_cache_is_not_copied(check):
    def fn(cache, position, new):
        cache.index_copy_(1, position, new * 2)
        return cache.sum(1)

    assert len(check(fn, torch.randn(4, 100, 64), torch.tensor([37]), torch.randn(4, 1, 64)).steps()) == 2


def test_old_contents_are_read_before_they_are_overwritten(check):
    def fn(a, b, c, d):
        kept = a.clone()
        a.copy_(b)
        b.copy_(kept)
        c.copy_(c.t() + 1)
        d[1:] = d[:-1] * 2
        d.sub_(d.mean(0))
        return kept

    check(fn, *(torch.randn(40, 40) for _ in range(4)))


def test_arguments_that_start_to_overlap_get_a_variant(checked):
    def fn(written, read):
        written.sub_(3)
        return read * written

    pool = torch.randn(30)
    run = checked(fn)(torch.randn(20), torch.randn(20))(pool[7:27], pool[:20])(pool[:20], pool[2:22])
    assert len(run(torch.randn(20), torch.randn(20)).graphs) == 3


def test_outputs_share_memory_as_in_eager(check):
    def fn(x):
        y = x + 1
        return x * 1, x[1:, ::2], x.t(), y, y[2], y.t(), x + 1, (x - 1)[:, 1], x.sum(0).expand(3, -1)

    check(fn, torch.randn(9, 6)[3:])


def test_as_strided_follows_the_storage_offset(checked):
    pool = torch.randn(12)
    run = checked(lambda x: x.as_strided((2, 2), (1, 2), 5) + 1)
    assert len(run(pool[:10])(pool[2:]).graphs) == 2


def test_out_arguments_and_in_place_layout_changes(check):
    def fn(x, out):
        torch.add(x, 1, out=out)
        y = x * 3
        y.t_().unsqueeze_(0)
        return y + 1

    check(fn, torch.randn(3, 4), torch.empty(3, 4))


def test_a_literal_is_fresh_on_each_call(checked):
    checked(lambda x: torch.tensor([1.0, 2.0], device=x.device).add_(x))(torch.ones(2))(torch.ones(2))


def test_a_write_bumps_the_version():
    x = torch.ones(3)
    Checked(lambda x: x.add_(1), "cpu")(x).compiled(x)
    assert x._version > 0


def test_weights_may_change_between_calls(device):
    layer, x = torch.nn.Linear(40, 50, device=device), torch.randn(20, 40, device=device)
    run = Checked(layer, device)(x)
    layer.weight.data.neg_()
    run(x)
    layer.bias.data = torch.randn(50, device=device)
    assert len(run(x).graphs) == 1

import pytest
import torch
import torch.nn.functional as F

from oracle import Checked


def test_views_of_computed_values(check):
    def fn(x):
        y = x.sin()
        views = (
            y.permute(2, 0, 1).reshape(5, -1),
            y[1, ::2, -3:],
            y.diagonal(1, 1, 2),
            y.unfold(2, 4, 3),
            *y.chunk(3, 1),
        )
        return [view + 1 for view in views]

    check(fn, torch.randn(3, 8, 10))


@pytest.mark.parametrize("count", [2, 3, 9])
@pytest.mark.parametrize("size", [3, 70])
def test_cat_and_stack(check, count, size):
    def fn(parts):
        return (
            torch.cat(parts),
            torch.cat([p.cos() for p in parts], -1) * 2,
            torch.stack(parts, 1),
            torch.stack(parts, -1),
        )

    check(fn, [torch.randn(size, size + 1) for _ in range(count)])


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_padding(check, mode):
    check(lambda x: F.pad(x.exp(), (3, 1, 0, 2), mode), torch.randn(2, 3, 6, 21))


def test_rearranging(check):
    def fn(x):
        return (
            x.roll((2, -5), (1, 3)),
            x.repeat(2, 1, 1, 3),
            F.pixel_shuffle(x, 2),
            F.unfold(x, 3, padding=1),
            F.pad(x, (-1, 2)),
        )

    check(fn, torch.randn(2, 8, 5, 19))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_interpolation(check, mode):
    check(
        lambda x: (F.interpolate(x, scale_factor=2.0, mode=mode), F.interpolate(x, (7, 31), mode=mode)),
        torch.randn(2, 3, 9, 20),
    )


def test_gathers(check):
    def fn(x, rows, columns):
        return (
            x[rows],
            x[:, rows, columns],
            x[rows[:, None], :, columns],
            x.index_select(2, columns),
            x.gather(2, columns.expand(6, 2, -1)),
            F.embedding(columns, x[0].t()),
        )

    check(fn, torch.randn(6, 7, 30), torch.randint(-6, 6, (21,)), torch.randint(30, (21,)))


def test_scatters_with_repeated_indices(check):
    def fn(x, index, updates):
        spread = index[:, None].expand_as(updates)
        return (
            x.index_add(0, index, updates, alpha=2),
            x.index_put((index,), updates, accumulate=True),
            x.scatter_add(0, spread, updates),
            x.scatter_reduce(0, spread, updates, "amax", include_self=False),
            x.index_fill(0, index, 3),
        )

    check(fn, torch.randn(9, 70), torch.randint(7, (40,)), torch.randn(40, 70))


@pytest.mark.parametrize(
    ("fn", "bad", "error"),
    [
        (lambda x, i: x[i] * 2, 6, IndexError),
        (lambda x, i: x[i] * 2, -7, IndexError),
        (lambda x, i: F.embedding(i, x).sum(), -1, IndexError),
        (lambda x, i: x.t().gather(1, i.expand(4, -1)), 2**40, RuntimeError),
        (lambda x, i: x.index_add(0, i, x[:1].expand(20, -1)), 6, IndexError),
    ],
)
def test_a_bad_index_raises_with_the_users_line(fn, bad, error):
    x, index = torch.randn(6, 4), torch.arange(20) % 6
    run = Checked(fn, "cpu")(x, index)
    with pytest.raises(error, match=r"out of range.*test_indexing\.py:\d+"):
        run.compiled(x, index.index_fill(0, torch.tensor(18), bad))
    run(x, index)


def test_what_reads_a_scatter_stays_after_it(check):
    def fn(x, index):
        doubled = x * 2
        updated = (doubled + 1).scatter_add(0, index, x)
        return doubled.sin(), doubled, updated + 1

    check(fn, torch.randn(9), torch.randint(9, (9,)))

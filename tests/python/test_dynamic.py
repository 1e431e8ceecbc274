import torch
import torch.nn.functional as F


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
    assert len(run.graphs) == 2


def test_images_of_any_size(checked):
    run = checked(lambda x, w: F.max_pool2d(F.conv2d(x, w, padding=1).relu(), 2).mean((2, 3)), dynamic=True)
    for shape in [(2, 3, 16, 18), (4, 3, 9, 33), (2, 3, 40, 7)]:
        run(torch.randn(shape), torch.randn(8, 3, 3, 3))
    assert len(run.graphs) == 1


def test_integer_arguments(checked):
    run = checked(lambda x, n: (x[:n] * n, torch.arange(n, device=x.device) // 3), dynamic=True)
    for n in (2, 5, 9, 3):
        run(torch.randn(12), n)
    assert len(run.graphs) == 1


def test_a_size_on_the_other_side_of_a_branch_gets_a_variant(checked):
    run = checked(lambda x: x[:10] + 1, dynamic=True)
    for n in (20, 30, 5, 6, 25):
        run(torch.randn(n))
    assert len(run.graphs) <= 2


def test_a_float_argument_is_read_on_every_call(checked):
    run = checked(lambda x, knob: F.layer_norm(x * knob, (6,), eps=knob), dynamic=None)
    for knob in (0.1, 0.6, 2.5, 0.6):
        run(torch.randn(3, 6), knob)

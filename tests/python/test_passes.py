import math
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config as inductor
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.pattern_matcher import (
    CallFunction,
    KeywordArg,
    PatternMatcherPass,
    register_graph_pattern,
)

import firesteel
from oracle import Checked, assert_same

aten = torch.ops.aten
EXAMPLES = Path(__file__).parents[2] / "examples" / "passes"
ATEN_STAGES = ["joint", "pre_forward", "post_forward"]
X = torch.empty(2, 3)


def matches(fn, *args, passes=None, stage="pre_forward", device="cpu", dynamic=False, **options):
    run = Checked(fn, device, dynamic=dynamic, options={"passes": {stage: passes or []}, **options})(*args)
    return sum((Counter(graph.matches) for graph in run.graphs), Counter())


def compiled(fn, stage, *passes, **options):
    return torch.compile(
        fn, backend="firesteel", fullgraph=True, options={"passes": {stage: passes}, **options}
    )


def gated(x, y):
    return x * x.sigmoid() * y


GATED = firesteel.replace(gated, lambda x, y: F.silu(x) * y, [X, X])


@pytest.mark.parametrize("stage", ["pre_grad", *ATEN_STAGES])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_pattern_matches_at_any_size_and_spelling(stage, dynamic):
    def fn(x, y):
        return gated(gated(x, y) + 1, x), torch.mul(y, torch.sigmoid(y) * y)

    assert matches(
        fn, torch.randn(4, 5, 6), torch.randn(6), passes=[GATED], stage=stage, dynamic=dynamic
    ) == {"gated": 3}


def test_numbers_are_captured_and_conditions_are_asked():
    def scaled(x, factor):
        return (x * factor).exp() + 1

    rule = firesteel.replace(
        scaled, lambda x, factor: x.exp() ** factor + 1, [X, 0.5], when=lambda x, factor: factor > 0
    )

    def fn(x):
        return scaled(x, 0.25), scaled(x, 3), scaled(x, -1.0), (x * 2).exp() + 5

    assert matches(fn, torch.randn(5), passes=[rule]) == {"scaled": 2}
    assert ["condition" in why or "other arguments" in why for why in rule.near_misses] == [True, True]


def test_several_outputs_and_no_cycle():
    def pair(x, a, b):
        return x @ a, x @ b

    rule = firesteel.replace(
        pair, lambda x, a, b: (x @ torch.cat([a, b], 1)).split([a.shape[1], b.shape[1]], 1), [X, X.t(), X.t()]
    )
    x, a, b = torch.randn(3, 6, 6)
    assert matches(lambda x, a, b: ((x @ a).relu().view(-1), x @ b.sin()), x, a, b, passes=[rule]) == {
        "pair": 1
    }
    assert matches(lambda x, a: x @ (x @ a), x, a, passes=[rule]) == {}
    assert "depends on one of its outputs" in rule.near_misses[0]


@pytest.mark.parametrize("stage", ["pre_grad", "pre_forward"])
def test_a_pattern_loses_no_value_and_crosses_no_mutation(stage):
    def shared(x, y):
        gate = x.sigmoid()
        return x * gate * y, gate

    def mutated(x, y):
        gate = x.sigmoid()
        return x.add_(1) * gate * y

    for fn in (shared, mutated):
        assert matches(fn, torch.randn(5), torch.randn(5), passes=[GATED], stage=stage) == {}


def test_explain_says_why_a_pattern_did_not_match():
    report = firesteel.explain(compiled(lambda x: x * x.tanh() * x, "pre_forward", GATED), torch.randn(3))
    assert "gated nearly matched, but aten::tanh at " in str(report)


@pytest.mark.parametrize(("stage", "slope"), [("pre_grad", torch.cos), ("pre_forward", torch.exp)])
def test_only_pre_grad_changes_the_gradient(stage, slope):
    x = torch.randn(5, requires_grad=True)
    with torch.enable_grad():
        y = compiled(lambda x: x.expm1(), stage, firesteel.replace(torch.expm1, torch.sin, [X]))(x)
        y.sum().backward()
    assert_same((y, x.grad), (x.sin(), slope(x) if stage == "pre_grad" else x.sin() + 1))


def swap(old, new):
    def swap_op(graph):
        for node in graph.nodes:
            if node.target == old:
                assert isinstance(node.meta.get("val", node.meta.get("example_value")), torch.Tensor)
                node.target = new

    return swap_op


@pytest.mark.parametrize("stage", ["pre_grad", *ATEN_STAGES])
def test_fx_passes_run_in_order_and_belong_to_one_compilation(stage):
    sin, cos, tanh = (
        getattr(torch, name) if stage == "pre_grad" else getattr(aten, name).default
        for name in ("sin", "cos", "tanh")
    )

    def fn(x):
        return torch.sin(x).split(2)[1] + 1

    x = torch.randn(5, 3)
    assert_same(compiled(fn, stage, swap(sin, cos), swap(cos, tanh))(x), x.tanh()[2:4] + 1)
    assert_same(compiled(fn, stage)(x), fn(x))


@pytest.mark.parametrize("stage", ["joint", "pre_backward", "post_backward"])
def test_passes_over_the_backward(stage):
    x = torch.randn(5, requires_grad=True)
    with torch.enable_grad():
        compiled(torch.sin, stage, swap(aten.cos.default, aten.exp.default))(x).sum().backward()
    assert_same(x.grad, x.exp())


def test_every_kind_of_node_survives_the_way_through_fx():
    def fn(norm, x, n):
        y = norm(x)[: n.item()].to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        x[0].add_(1)
        return y[y > 0].sum(), F.dropout(x, 1e-9), x.new_ones(x.shape[0] + 1)

    stages = {stage: [lambda graph: graph.eliminate_dead_code()] for stage in ATEN_STAGES}
    run = Checked(fn, "cpu", dynamic=True, options={"passes": stages})
    for rows in (6, 9):
        run(torch.nn.BatchNorm1d(4), torch.randn(rows, 4), torch.tensor([5]))
    assert len(run.graphs) == 1


def test_inductors_pattern_matcher_and_hooks():
    patterns = PatternMatcherPass()

    @register_graph_pattern(
        CallFunction(
            aten.add.Tensor, CallFunction(aten.mm.default, KeywordArg("a"), KeywordArg("b")), KeywordArg("c")
        ),
        pass_dict=patterns,
    )
    def as_difference(match, a, b, c):
        match.replace_by_example(lambda a, b, c: a @ b - c, [a, b, c])

    class Hook(CustomGraphPass):
        def __call__(self, graph):
            patterns.apply(graph)

        def uuid(self):
            return None

    def fn(a, b, c):
        return a @ b + c

    a, b, c = torch.randn(3, 4, 4)
    assert_same(compiled(fn, "post_forward", patterns)(a, b, c), a @ b - c)
    with inductor.patch(post_grad_custom_post_pass=Hook()):
        assert_same(torch.compile(fn, backend="firesteel")(a, b, c), a @ b - c)


def raises(graph):
    raise KeyError("oops")


def drops_an_output(graph):
    graph.output_node().args = (graph.output_node().args[0][:1],)


def uses_too_early(graph):
    *_, first, second, _ = graph.nodes
    first.args = (second,)


def reshapes(graph):
    output = graph.output_node()
    with graph.inserting_before(output):
        output.args = ((graph.call_function(aten.sum.default, (output.args[0][0],)), output.args[0][1]),)


def adds_a_bad_node(graph):
    with graph.inserting_before(graph.output_node()):
        graph.call_function(aten.mm.default, graph.output_node().args[0])


@pytest.mark.parametrize("stage", ["pre_grad", "pre_forward"])
@pytest.mark.parametrize(
    ("bad", "told"),
    [
        (raises, "oops"),
        (drops_an_output, "outputs|return"),
        (uses_too_early, "cos"),
        (reshapes, "sum"),
        (adds_a_bad_node, "mm"),
    ],
)
def test_a_faulty_pass_is_named(stage, bad, told):
    with pytest.raises(
        firesteel.CompileError, match=f"(?s)'{bad.__name__}' failed in the stage {stage}.*({told})"
    ):
        compiled(lambda x: (x.sin(), x.cos()), stage, bad)(torch.randn(3))


@pytest.mark.parametrize("stage", ["pre_grad", "post_forward"])
def test_checking_names_the_first_pass_that_changes_the_numbers(stage):
    wrong = firesteel.replace(torch.tanh, torch.sin, [X], name="wrong")
    with pytest.raises(firesteel.CompileError, match=r"'wrong' failed .* changes the numbers"):
        compiled(lambda x: F.dropout(gated(x, x)).tanh(), stage, GATED, wrong, check_passes=True)(
            torch.randn(9)
        )
    with pytest.raises(firesteel.CompileError, match=r"'narrower' failed"):
        compiled(torch.tanh, stage, firesteel.replace(torch.tanh, torch.Tensor.half, [X], name="narrower"))(
            torch.randn(9)
        )


def test_passes_can_be_switched_off_and_dumped(tmp_path):
    x = torch.randn(3)
    assert matches(gated, x, x + 1, passes=[GATED], disabled_passes=["gated", "fold_constants"]) == {}
    matches(gated, x, x + 1, passes=[GATED], dump_dir=tmp_path)
    (after,) = tmp_path.glob("*/*-pre_forward-gated.txt")
    assert "aten::silu" in after.read_text()
    assert "prim::map" in command("opt", after, "decompose")


def flipped(x, k, end=None):
    waves = torch.cat([x.sin(), x.cos()], -1)
    return torch.cat([waves[..., k:end], waves[..., :k]], -1)


@pytest.mark.parametrize("dynamic", [False, True])
def test_timestep_flip(dynamic):
    for fn, count in [
        (lambda x: flipped(x, x.shape[-1]), 1),
        (lambda x: flipped(x[0], x.shape[-1], 2**63 - 1), 1),
        (lambda x: flipped(x, x.shape[-1] - 1), 0),
        (lambda x: flipped(x, x.shape[-1], -1), 0),
    ]:
        assert matches(fn, torch.randn(2, 3, 8), dynamic=dynamic)["timestep_flip"] == count
    embed = pytest.importorskip("diffusers.models.embeddings").get_timestep_embedding
    assert matches(lambda t: embed(t, 32, flip_sin_to_cos=True), torch.tensor([3, 20]), dynamic=dynamic) == {
        "timestep_flip": 1
    }


def test_merge_matmuls(device):
    x, a, b = torch.randn(3, 40, 40) / 6

    def heads(x, a, b):
        return F.linear(x, a, a[0]).view(4, 10, 40), F.linear(x, b, b[0]).relu()

    assert matches(heads, x, a, b, device=device) == {"merge_matmuls": 1}
    assert matches(lambda x, a: x @ (x @ a), x, a, device=device) == {}
    large = torch.randn(3, 200, 200) / 14
    assert matches(lambda x, a, b: (x @ a, x @ b), *large, device=device) == {}
    assert matches(lambda x, a, b: (x @ a, x @ b), *large, passes=["merge_matmuls"], device=device) == {
        "merge_matmuls": 1
    }


def test_attention_written_by_hand(device):
    q, k, v = torch.randn(3, 2, 3, 16, 16)
    mask = torch.rand(16, 16) < 0.3
    mask[3] = True
    for fn, count in [
        (lambda q, k, v, m: (q @ k.mT / 4).softmax(-1) @ v, 1),
        (
            lambda q, k, v, m: (
                F.dropout((q[0] @ k[0].mT * 0.2).masked_fill(m, -math.inf).softmax(2), training=False) @ v[0]
            ),
            1,
        ),
        (
            lambda q, k, v, m: (q @ k.mT + torch.where(m, -math.inf, 0.5)).softmax(-1) @ v,
            int(device == "cpu"),
        ),
        (lambda q, k, v, m: (q @ k.mT).softmax(-2) @ v, 0),
        (lambda q, k, v, m: (q @ k.mT).softmax(-1).mT @ v, 0),
        (lambda q, k, v, m: (q @ k.mT * q).softmax(-1) @ v, 0),
        (lambda q, k, v, m: ((weights := (q @ k.mT).softmax(-1)) @ v, weights), 0),
    ]:
        assert matches(fn, q, k, v, mask, device=device)["fuse_attention"] == count


@pytest.mark.parametrize(("constant", "count"), [(0.044715, 1), (0.05, 0)])
def test_gelu_written_by_hand(constant, count):
    def fn(x):
        return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + constant * torch.pow(x, 3.0))))

    assert matches(fn, torch.randn(50))["fuse_gelu"] == count
    with torch.enable_grad():
        assert matches(fn, torch.randn(50, requires_grad=True))["fuse_gelu"] == 2 * count


def output_of(*args, **settings):
    done = subprocess.run(list(map(os.fspath, args)), capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def command(*args, **settings):
    return output_of(sys.executable, "-m", "firesteel", *args, **settings)


def test_a_cpp_pass_built_outside_the_tree(tmp_path):
    output_of(
        "cmake",
        "-S",
        EXAMPLES / "cpp_pass",
        "-B",
        tmp_path,
        f"-DFiresteel_DIR={command('cmake-dir').strip()}",
    )
    output_of("cmake", "--build", tmp_path)
    library = tmp_path / "libsquare_by_multiplying.so"
    assert matches(lambda x: x**2 + x**3, torch.randn(5), passes=[library]) == {"square_by_multiplying": 1}
    text = "graph(%x: f32[4]) { %y: f32[4] = aten::pow.Tensor_Scalar(%x, 2) return %y }"
    assert "aten::mul.Tensor(%0, %0)" in command("opt", "-", library, input=text)


def test_the_diffusers_example():
    pytest.importorskip("diffusers")
    printed = output_of(sys.executable, EXAMPLES / "apply_to_diffusers.py")
    # The UNet, the first block, whose input has strides of its own, and the other three blocks.
    assert "Graphs: 3." in printed
    assert all(name in printed for name in ("merge_linears", "divide_by_one", "timestep_flip"))

"""Per-size code, splitting ops, dumps and progress."""

import io
import sys
import time
from html.parser import HTMLParser

import pytest
import torch
import torch.nn.functional as F

import firesteel
from firesteel import _core, _progress
from firesteel._stats import recording
from oracle import assert_same


def layer(x, weight):
    return F.linear(F.rms_norm(x, (16,)), weight).relu() + x


def steps_run(function, *args):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*args)
    return " ".join(event.name for event in profile.events() if event.name.startswith("firesteel"))


def test_listed_sizes_get_code_at_once_and_others_run_the_general_program(checked):
    compiled = checked(layer, dynamic_dims=[0], options={"compile_sizes": [2, 4, 8]})
    for rows in (5, 2, 4, 8, 9):
        compiled(torch.randn(rows, 16), torch.randn(16, 16))
    assert [graph.variant.program_count() for graph in compiled.graphs] == [4]


def test_a_listed_size_runs_its_own_program():
    compiled = torch.compile(layer, backend="firesteel", options={"compile_sizes": [1, 4]})
    torch._dynamo.decorators.mark_unbacked(x := torch.randn(5, 16), 0)
    with recording() as graphs:
        compiled(x, weight := torch.randn(16, 16))
        for rows, shown in ((1, "rsqrt, add, mm"), (4, "4, 16]"), (7, "s0, 16]")):
            x = torch.randn(rows, 16)
            assert shown in steps_run(compiled, x, weight)
            assert_same(compiled(x, weight), layer(x, weight))
    assert len(graphs) == 1


def test_tuples_of_sizes_and_gradients(checked):
    compiled = checked(
        lambda x, y: (x.sin() * y).softmax(0),
        dynamic_dims=[0, 1],
        options={"compile_sizes": [(2, 3), (8, 5)]},
    )
    with torch.enable_grad():
        for shape in ((4, 6), (2, 3), (8, 5), (2, 5)):
            compiled(torch.randn(shape, requires_grad=True), torch.randn((), requires_grad=True))
    assert [graph.variant.program_count() for graph in compiled.graphs] == [3]


def test_sizes_that_fit_nothing_warn():
    with pytest.warns(UserWarning, match="has 2 dynamic sizes"):
        torch.compile(lambda x: x + 1, backend="firesteel", dynamic=True, options={"compile_sizes": [4]})(
            torch.ones(3, 5)
        )


def test_adding_a_size_compiles_only_that_size(cache_folder):
    counts = []
    for sizes in ([2, 4], [2, 4, 8]):
        torch.compiler.reset()
        with recording() as graphs:
            torch.compile(
                lambda x: x.softmax(0), backend="firesteel", dynamic=True, options={"compile_sizes": sizes}
            )(torch.ones(3))
        counts.append(graphs.pop().kernels_compiled)
    assert counts == [3, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compile_sizes": 4}, "a list of sizes"),
        ({"compile_sizes": [2.5]}, "neither a size"),
        ({"compile_sizes": range(10**12)}, "at most 1024"),
        ({"splitting_ops": "aten::mm"}, "a list of ops"),
        ({"splitting_ops": ["serving::typo"]}, "no such op"),
        ({"cache_dir": 3}, "is a path"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(Exception, match=message):
        firesteel.compile(lambda x: x + 1, options=options)(torch.ones(2))


@torch.library.custom_op("serving::attend", mutates_args=["out", "cache"])
def attend(x: torch.Tensor, out: torch.Tensor, cache: torch.Tensor) -> None:
    cache.add_(x.sum(0))
    out.copy_(x * cache)


def test_pieces_lie_between_splitting_ops(checked):
    def model(x, weight, cache):
        for _ in range(3):
            attend(x, out := torch.empty_like(x), cache)
            x = layer(out, weight).tanh()
        return x

    compiled = checked(
        model, dynamic_dims=[0], options={"splitting_ops": ["serving::attend"], "compile_sizes": [2]}
    )
    for rows in (3, 2, 2, 2):
        compiled(torch.randn(rows, 16), torch.randn(16, 16) / 4, torch.randn(16))
    assert [step.name for step in compiled.steps("split")] == ["serving::attend"] * 3
    generated = compiled.steps("kernel", "contraction")
    assert len({step.detail for step in generated}) <= len(generated) // 2


@pytest.mark.parametrize("op", ["aten::scaled_dot_product_attention", torch.ops.aten.sin, "aten.sin.default"])
def test_pytorchs_own_ops_can_split(check, op):
    done = check(
        lambda x: F.scaled_dot_product_attention(x.sin(), x, x) + 1,
        torch.randn(1, 2, 5, 8),
        options={"splitting_ops": [op]},
    )
    assert len(done.steps("split")) == 1


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_the_dump_page_holds_every_stage_as_text(tmp_path):
    def function(x):
        return x.sin() + len("</pre><script>alert($1)</script>")

    def rewrite(graph):
        graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)[
            0
        ].target = torch.ops.aten.cos.default

    rewrite.__name__ = '../"><img src=x>'
    firesteel.compile(function, options={"dump_dir": tmp_path, "passes": {"post_forward": [rewrite]}})(
        torch.ones(9)
    )
    (index,) = tmp_path.glob("*/index.html")
    page = Page(index.read_text())
    assert not page.tags & {"script", "img", "link"}
    for part in (
        "<script>alert($1)",
        rewrite.__name__,
        "transformed bytecode",
        "aten::cos",
        "generated code",
        "is input 0",
        " ms",
    ):
        assert part in page.text
    for target in (value for name, value in page.attributes if name == "href" and value != "#"):
        assert ("id", target[1:]) in page.attributes or (index.parent / target).is_file()


def test_a_failed_compilation_has_a_page_too(tmp_path):
    with pytest.raises(firesteel.CompileError):
        firesteel.compile(
            lambda x: x + 1, options={"dump_dir": tmp_path, "passes": {"joint": [lambda graph: 1 / 0]}}
        )(torch.ones(2))
    assert "The compilation failed" in next(tmp_path.glob("*/index.html")).read_text()


def test_kernels_have_names_in_the_profiler():
    compiled = torch.compile(lambda x: x.sin() * 2, backend="firesteel")
    assert "firesteel kernel 0 (mul, sin)" in steps_run(compiled, torch.ones(8))


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_on_a_terminal_alone(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(_progress, "QUIET_SECONDS", 0)
    with _progress.progress_shown(_core.Settings(False, [], [], None, []), 35):
        while is_terminal and not stream.getvalue():
            time.sleep(0.001)
    assert ("0 of 35 sizes" in stream.getvalue()) == is_terminal


def test_freeze_computes_what_comes_from_weights_once(device):
    def function(x, weight, scale):
        return x @ (weight * scale.exp()).to(torch.bfloat16).float().T + weight.sum(1)

    compiled = torch.compile(function, backend="firesteel", options={"freeze": True, "compile_sizes": [2]})
    weights = [
        [torch.nn.Parameter(torch.randn(shape, device=device)) for shape in ((40, 64), (64,))]
        for _ in range(2)
    ]
    with recording() as graphs:
        for rows, turn in ((9, 0), (9, 1), (7, 0), (2, 1), (7, 1)):
            x = torch.randn(rows, 64, device=device)
            assert_same(compiled(x, *weights[turn]), function(x, *weights[turn]))
    assert graphs
    assert not {op for graph in graphs for step in graph.steps for op, _ in step.origins} & {
        "aten::exp",
        "aten::sum.dim_IntList",
    }


@pytest.mark.parametrize("trains", [False, True])
def test_a_frozen_model_matches_eager(checked, trains):
    model = torch.nn.Sequential(
        torch.nn.Conv2d(4, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.Linear(7, 5)
    ).train(trains)
    compiled = checked(lambda model, x: model(x), options={"freeze": True})
    with torch.set_grad_enabled(trains):
        for _ in range(2):
            model[0].reset_parameters()  # each call gets a copy, which may lie where the last one did
            compiled(model, torch.randn(2, 4, 9, 9))


def test_freeze_leaves_quantised_weights_narrow():
    weight = torch.nn.Parameter(torch.randint(-9, 9, (512, 256), dtype=torch.int8), requires_grad=False)
    scale = torch.nn.Parameter(torch.rand(512, 1))
    compiled = torch.compile(lambda x: x @ (weight * scale).T, backend="firesteel", options={"freeze": True})
    with recording() as graphs:
        assert_same(compiled(x := torch.randn(1, 256)), x @ (weight * scale).T)
    assert ["read i8" in step.detail for step in graphs[0].steps] == [True]

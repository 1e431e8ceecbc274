import functools
import gc
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import firesteel
from firesteel._torch_version import require_same_version
from oracle import assert_same


def run_python(*args, **environment):
    done = subprocess.run(
        [sys.executable, *args], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


SCRIPT = """
import torch
x = torch.randn(30, 30)
fn = lambda x: (x @ x).cummax(0).values.sin() + torch.arange(30)
for _ in range(2):  # the second time, Dynamo's fake tensors pass through our kernels
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(fn, backend="firesteel")(x), fn(x), atol=1e-4, rtol=0)
import firesteel
print(firesteel.stats()["graphs"])
"""


@pytest.mark.parametrize("cpp_fake_tensors", ["0", "1"])
def test_the_backend_needs_no_import_and_no_compiler(cpp_fake_tensors):
    assert run_python("-c", SCRIPT, PATH="", CPP_FAKETENSOR=cpp_fake_tensors).strip() == "2"


@pytest.mark.parametrize("capability", ["avx2", "default"])
def test_narrower_instruction_sets(capability):
    tests = [
        str(Path(__file__).with_name(f"test_{name}.py"))
        for name in ("pointwise", "reductions", "contractions")
    ]
    assert " passed" in run_python(
        "-m", "pytest", "-qx", "-k", "not cuda and not emulated", *tests, ATEN_CPU_CAPABILITY=capability
    )


def test_stats_count_programs_and_compile_each_kernel_once():
    def layers(x):
        for _ in range(5):
            x = (x * 1.234).softmax(0).t().contiguous()
        return x

    before = firesteel.stats()
    torch.compile(layers, backend="firesteel")(torch.randn(300, 300))
    after = firesteel.stats()
    assert after["graphs"] == before["graphs"] + 1
    assert 1 <= after["kernels_compiled"] - before["kernels_compiled"] < 5
    assert after["compile_seconds"] > before["compile_seconds"]


def test_explain_shows_kernels_lines_calls_fallbacks_and_times():
    def fn(x, weight):
        h = F.linear(x, weight).relu()
        p = h.softmax(-1)
        return p.cummax(0).values.double() @ weight.double()

    compiled = torch.compile(fn, backend="firesteel")
    args = torch.randn(20, 30), torch.randn(40, 30)
    compiled(*args)
    report = firesteel.explain(compiled, *args)
    for expected in (
        "p = h.softmax(-1)  [_softmax]",
        "[mm, relu]",
        "aten::mm",
        "aten::cummax: it has no lowering",
        "generate code",
    ):
        assert expected in str(report)
    assert "reduce [] max" in report.text(loops=True)
    assert "firesteel_reduce_" in report.assembly()


def test_unknown_modes_and_options_are_errors():
    x = torch.ones(2)
    assert_same(torch.compile(lambda x: x + 1, backend="firesteel", mode="max-autotune")(x), x + 1)
    with pytest.raises(Exception, match=r"no mode 'max-autotun'\. The nearest is 'max-autotune'"):
        torch.compile(lambda x: x + 2, backend="firesteel", mode="max-autotun")(x)
    with pytest.raises(Exception, match="no option 'fast'"):
        torch.compile(lambda x: x + 3, backend="firesteel", options={"fast": True})(x)


def test_another_pytorch_version_says_what_to_do():
    require_same_version("2.11.0", "2.11.0+cpu")
    with pytest.raises(ImportError, match=r"built for PyTorch 2\.11\.0.*2\.12\.1 is installed.*pip install"):
        require_same_version("2.11.0+cu130", "2.12.1")


def test_inference_mode(check):
    with torch.inference_mode():
        check(lambda x, w: F.linear(x.mul_(2), w).softmax(-1), torch.randn(2, 9, 20), torch.randn(30, 20))


def test_autocast(check, device):
    def inside(x, w):
        with torch.autocast(device, torch.bfloat16):
            y = x @ w
        return y, y.float() @ w

    args = torch.randn(20, 30) / 5, torch.randn(30, 30)
    check(inside, *args, tolerance=2e-2)
    with torch.autocast(device, torch.bfloat16):
        check(lambda x, w: (x @ w).sum(1), *args)


def test_a_graph_may_leave_the_grad_mode_switched():
    def fn(x):
        torch.set_grad_enabled(True)
        return x + 1

    compiled = torch.compile(fn, backend="firesteel", fullgraph=True)
    for _ in range(2):
        torch.set_grad_enabled(False)
        compiled(torch.ones(2))
        assert torch.is_grad_enabled()


def test_a_dispatch_mode_sees_the_ops():
    graph = torch.fx.symbolic_trace(lambda a: (a @ a,))
    compiled = firesteel.backend(graph, [])
    compiled(torch.ones(8, 8))
    with FlopCounterMode(display=False) as counter:
        compiled(torch.ones(8, 8))
    assert counter.get_total_flops() == 2 * 8**3


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_any_number_of_threads(check, threads):
    def fn(x, w, image, kernel):
        return (
            (x @ w).softmax(1),
            x[:1] @ w,
            F.conv2d(image, kernel),
            F.scaled_dot_product_attention(image, image, image),
        )

    previous = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        check(
            fn,
            torch.randn(203, 300),
            torch.randn(300, 999) / 17,
            torch.randn(2, 9, 70, 40),
            torch.randn(30, 9, 3, 3) / 9,
        )
    finally:
        torch.set_num_threads(previous)


def test_threads_may_call_at_once(device):
    def fn(x):
        return ((x @ x).softmax(1) @ x).sum(0)

    compiled = torch.compile(fn, backend="firesteel")
    inputs = [torch.randn(90, 90, device=device) / 9 for _ in range(64)]
    with ThreadPoolExecutor(8) as pool:
        assert_same(list(pool.map(compiled, inputs)), list(map(fn, inputs)))


def test_a_program_keeps_no_argument_alive():
    x = torch.randn(5)
    compiled = torch.compile(lambda x: x.sin(), backend="firesteel")
    compiled(x)
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    "compiler", [functools.partial(torch.compile, backend="firesteel"), firesteel.compile]
)
def test_explain_keeps_sizes_dynamic_if_they_were_compiled_so(compiler):
    def loops(dynamic):
        return firesteel.explain(compiler(lambda x: x.sin(), dynamic=dynamic), torch.randn(37)).text(
            loops=True
        )

    assert "<37>" in loops(False)
    assert "<37>" not in loops(True)

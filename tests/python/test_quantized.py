import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

from firesteel._stats import recording
from oracle import assert_same, assert_same_gradients

quantization = pytest.importorskip("torchao.quantization")
float8 = pytest.importorskip("torchao.float8")
EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/quantize.py"))


def network(device):
    return nn.Sequential(nn.Linear(256, 1040), nn.GELU(), nn.Linear(1040, 272, bias=False)).to(device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 3, 40])
def test_weight_only(device, rows, dtype):
    model, x = network(device).to(dtype), torch.randn(rows, 256, device=device, dtype=dtype)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig(set_inductor_config=False))
    with recording() as graphs:
        assert_same(torch.compile(model, backend="firesteel", fullgraph=True)(x), model(x))
    assert not [step for step in graphs[0].steps if step.kind == "fallback"]


@pytest.mark.parametrize("rows", [1, 3, 40])
@pytest.mark.parametrize(
    "dequantized",
    [
        lambda w, scale: w.to(scale.dtype),
        lambda w, scale: w * scale[:, :1],
        lambda w, scale: ((w.unflatten(1, (-1, 32)).to(scale.dtype) - 3) * scale[..., None]).flatten(1),
    ],
    ids=["cast", "by row", "by group"],
)
def test_decoding_reads_weights_as_they_are_stored(check, dequantized, rows):
    w, scale = torch.randint(-128, 128, (1031, 288), dtype=torch.int8), torch.rand(1031, 9) / 100
    done = check(lambda x, w, scale: x @ dequantized(w, scale).T, torch.randn(rows, 288), w, scale)
    assert rows > 3 or len(done.steps()) == 1


@pytest.mark.parametrize("rows", [1, 32])
def test_integer_products(check, device, rows):
    if device == "cuda" and rows == 1:
        pytest.skip("PyTorch refuses so few rows on CUDA")
    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((rows, 4096), (24, 4096)))
    check(lambda a, b: torch._int_mm(a, b.T) + 1, a, b)


def test_the_example_with_quantised_weights():
    with recording() as graphs:
        (expected, _), (actual, _) = EXAMPLE["embeddings"]("weight-only").values()
    assert {step.kind for graph in graphs for step in graph.steps} == {"kernel", "contraction"}
    assert_same(actual, expected)


def test_each_layer_of_the_example_with_quantised_activations():
    """Rounding to integers magnifies the last bit of an activation, so each layer gets eager's input."""
    model, batch = EXAMPLE["load"]("dynamic")
    calls = []
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_hook(
                lambda layer, args, y: calls.append((*args, layer.weight, layer.bias, y))
            )
    model(**batch)
    compiled = torch.compile(lambda *args: nn.functional.linear(*args), backend="firesteel", dynamic=False)
    with recording() as graphs:
        for *args, expected in calls:
            assert_same(compiled(*args), expected)
    assert {step.kind for graph in graphs for step in graph.steps} <= {"kernel", "library"}
    assert graphs


def test_float8_training(device):
    model = nn.Sequential(nn.Linear(64, 128)).to(device)
    float8.convert_to_float8_training(model, config=float8.Float8LinearConfig(emulate=device == "cpu"))
    x = torch.randn(32, 64, device=device, requires_grad=True)
    with torch.enable_grad(), recording() as graphs:
        actual, expected = torch.compile(model, backend="firesteel", fullgraph=True)(x), model(x)
        assert_same(actual, expected)
        assert_same_gradients(actual, (x, model), expected, (x, model))
    assert any(step.is_backward for step in graphs[0].steps)

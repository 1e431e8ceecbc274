import pytest
import torch

pytest.importorskip("timm")

from architectures import ARCHITECTURES, effects, first_output
from firesteel._stats import recording

ON_THE_EMULATOR = (
    "bert",
    "gpt2",
    "llama",
    "t5",
    "test_resnet",
    "test_efficientnet",
    "test_convnext",
    "test_vit",
    "UNet2DModel",
)
FALLBACKS = {"mixtral": ("aten::histc", "transformers::")}


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_is_as_exact_as_eager(device, generates_cuda, name, trains):
    """Deep gradients cancel, so the measure is how far eager itself is from the answer in float64."""
    if generates_cuda and device == "cpu" and (trains or name not in ON_THE_EMULATOR):
        pytest.skip("too slow to emulate")
    model, inputs = ARCHITECTURES[name](name)
    model.train(trains)
    with torch.set_grad_enabled(trains), recording() as graphs:
        exact = effects(first_output, model, inputs, device, torch.float64)
        eager = effects(first_output, model, inputs, device, torch.float32)
        ours = effects(torch.compile(first_output, backend="firesteel"), model, inputs, device, torch.float32)
    steps = [step for graph in graphs for step in graph.steps]
    assert steps
    assert any(step.is_backward for step in steps) == trains
    assert not [
        x.name for x in steps if x.kind == "fallback" and not x.name.startswith(FALLBACKS.get(name, ()))
    ]
    for got, usual, wanted in zip(ours, eager, exact, strict=True):
        assert (got is None) == (usual is None)
        if got is not None:
            assert (got.dtype, got.shape) == (usual.dtype, usual.shape)
            ours_off, eager_off = ((x.double() - wanted.double()).nan_to_num().norm() for x in (got, usual))
            assert ours_off <= 8 * eager_off + 2e-6 * (1 + wanted.double().nan_to_num(0, 0, 0).norm())
            assert torch.equal(got.isfinite(), usual.isfinite())

"""Compiles two small diffusion models as their YAML files say, and compares them with eager."""

from pathlib import Path

import diffusers
import torch

import firesteel

torch.manual_seed(0)
unet = diffusers.UNet2DModel(
    block_out_channels=(32, 64),
    layers_per_block=1,
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
)
transformer = diffusers.DiTTransformer2DModel(
    num_attention_heads=2, attention_head_dim=32, in_channels=3, num_layers=4, sample_size=16
)
images, steps = torch.randn(2, 3, 16, 16), torch.tensor([3, 700])

for model, config, args in [
    (unet, "unet.yaml", (images, steps)),
    (transformer, "transformer.yaml", (images, steps, steps)),
]:
    with torch.no_grad():
        expected = model.eval()(*args).sample
        names = firesteel.apply(model, Path(__file__).with_name(config))
        actual = model(*args).sample
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    print(f"{type(model).__name__}: compiled {names}, and the result is eager's")
print(f"Graphs: {firesteel.stats()['graphs']}. Rewrites: {firesteel.stats()['matches']}")

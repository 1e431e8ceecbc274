"""Models that nothing has been profiled or tuned on. One that is moves to more_workloads.py."""

from collections.abc import Callable

import timm
import torch
import transformers as hf
from torch import Tensor, nn

from workloads import FirstOutput, Workload, tokens

WORKLOADS: dict[str, Callable[[bool], Workload]] = {}
DECODER = {"hidden_size": 640, "intermediate_size": 1728, "num_hidden_layers": 6, "vocab_size": 24000}


def workload(build: Callable[[int], Workload]) -> None:
    """The builder takes a factor for its batch."""
    WORKLOADS[build.__name__] = lambda gpu: build(8 if gpu else 1)


class Sampled(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: Tensor) -> Tensor:
        return self.model(*args).sample


@workload
def gemma_prefill(batch: int) -> Workload:
    config = hf.Gemma2Config(
        **DECODER, num_attention_heads=4, num_key_value_heads=2, head_dim=160, use_cache=False
    )
    return Workload(FirstOutput(hf.Gemma2ForCausalLM(config), "input_ids"), lambda: (tokens(batch, 173),))


@workload
def qwen_train(batch: int) -> Workload:
    config = hf.Qwen3Config(
        **DECODER, num_attention_heads=10, num_key_value_heads=2, head_dim=64, use_cache=False
    )
    model = FirstOutput(hf.Qwen3ForCausalLM(config), "input_ids", "labels")
    return Workload(model, lambda: (tokens(2 * batch, 95), tokens(2 * batch, 95)), train=True)


@workload
def clip_text(batch: int) -> Workload:
    model = FirstOutput(hf.CLIPTextModel(hf.CLIPTextConfig()), "input_ids")
    return Workload(model, lambda: (tokens(2 * batch, 77),))


@workload
def whisper_encoder(batch: int) -> Workload:
    model = FirstOutput(hf.WhisperModel(hf.WhisperConfig()).get_encoder(), "input_features")
    return Workload(model, lambda: (torch.randn(batch, 80, 3000),))


@workload
def dit(batch: int) -> Workload:
    import diffusers

    model = diffusers.DiTTransformer2DModel(num_attention_heads=6, attention_head_dim=64, num_layers=8)
    return Workload(Sampled(model), lambda: (torch.randn(batch, 4, 32, 32), *tokens(2, batch)))


@workload
def conditional_unet(batch: int) -> Workload:
    import diffusers

    model = diffusers.UNet2DConditionModel(block_out_channels=(96, 192, 288, 288), cross_attention_dim=384)
    return Workload(
        Sampled(model),
        lambda: (torch.randn(batch, 4, 40, 40), tokens(1, batch)[0], torch.randn(batch, 77, 384)),
    )


@workload
def efficientnet_v2(batch: int) -> Workload:
    return Workload(timm.create_model("tf_efficientnetv2_b0"), lambda: (torch.randn(2 * batch, 3, 224, 224),))


@workload
def mobilevit(batch: int) -> Workload:
    return Workload(timm.create_model("mobilevit_s"), lambda: (torch.randn(batch, 3, 256, 256),))

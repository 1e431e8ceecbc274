"""Further architectures and sizes, to check that speed does not rest on those in workloads.py."""

from collections.abc import Callable

import timm
import torch
import transformers as hf
from torch import Tensor, nn

from workloads import FirstOutput, Workload, bert, decode_1b, tokens

WORKLOADS: dict[str, Callable[[bool], Workload]] = {}


def add_image_model(name: str, architecture: str, batch: int) -> None:
    def build(gpu: bool) -> Workload:
        shape = (batch * 16 if gpu else batch, 3, 224, 224)
        return Workload(timm.create_model(architecture), lambda: (torch.randn(shape),))

    WORKLOADS[name] = build


def add_text_model(name: str, model: Callable[[], nn.Module], shape: tuple[int, int], *inputs: str) -> None:
    def build(gpu: bool) -> Workload:
        batch, length = shape[0] * 8 if gpu else shape[0], shape[1]
        return Workload(FirstOutput(model(), *inputs), lambda: tuple(tokens(batch, length) for _ in inputs))

    WORKLOADS[name] = build


def llama() -> nn.Module:
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 8}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**heads, **sizes, use_cache=False))


class Denoiser(nn.Module):
    def __init__(self) -> None:
        import diffusers

        super().__init__()
        self.unet = diffusers.UNet2DModel(block_out_channels=(64, 128, 128, 256))

    def forward(self, x: Tensor, timestep: Tensor) -> Tensor:
        return self.unet(x, timestep).sample


def unet(gpu: bool) -> Workload:
    batch, side = (8, 64) if gpu else (2, 32)
    return Workload(Denoiser(), lambda: (torch.randn(batch, 3, side, side), torch.randint(1000, (batch,))))


def add_quantized(build: Callable[[bool], Workload]) -> None:
    def quantized(gpu: bool) -> Workload:
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        work = build(gpu)
        quantize_(work.module, Int8WeightOnlyConfig(set_inductor_config=False))
        return work

    WORKLOADS[f"{build.__name__}_int8"] = quantized


add_quantized(decode_1b)
add_quantized(bert)
add_image_model("mobilenet_v2", "mobilenetv2_100", 4)
add_image_model("convnext", "convnext_tiny", 1)
add_image_model("resnet18", "resnet18", 3)
add_image_model("vit", "vit_small_patch16_224", 1)
add_text_model("llama_prefill", llama, (1, 201), "input_ids")
add_text_model(
    "t5", lambda: hf.T5Model(hf.T5Config(use_cache=False)), (2, 77), "input_ids", "decoder_input_ids"
)
add_text_model("distilbert_short", lambda: hf.DistilBertModel(hf.DistilBertConfig()), (1, 13), "input_ids")
WORKLOADS["unet"] = unet

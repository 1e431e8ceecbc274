import pytest
import timm
import torch
import transformers as hf

from oracle import Checked

SMALL = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 99,
}
LANGUAGE_MODELS = {
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**SMALL)),
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(n_embd=64, n_layer=2, n_head=4, vocab_size=99, use_cache=False)
    ),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, num_key_value_heads=2, use_cache=False)),
    "t5": lambda: hf.T5EncoderModel(hf.T5Config(d_model=64, d_ff=96, d_kv=16, num_layers=2, vocab_size=99)),
}


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
@pytest.mark.parametrize("padded", [False, True])
def test_language_models(device, name, padded):
    model = LANGUAGE_MODELS[name]().eval().to(device)
    mask = (torch.arange(21) < torch.tensor([[21], [13]])).long() if padded else None
    Checked(lambda tokens, mask: model(tokens, attention_mask=mask)[0], device)(
        torch.randint(99, (2, 21)), mask
    )


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext", "test_vit"])
def test_image_models(device, name):
    Checked(timm.create_model(name).eval().to(device), device)(torch.randn(2, 3, 160, 160))


def test_diffusion_unet(device):
    diffusers = pytest.importorskip("diffusers")
    blocks = {
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    }
    model = diffusers.UNet2DModel(block_out_channels=(32, 64), layers_per_block=1, **blocks).eval().to(device)
    Checked(lambda x, t: model(x, t).sample, device)(torch.randn(2, 3, 16, 16), torch.tensor([3, 70]))

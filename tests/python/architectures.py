"""Models of transformers, timm and diffusers, at small sizes and with random weights."""

import copy

import timm
import torch
import transformers as hf

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 99,
    "embedding_size": 32,
    "d_ff": 96,
    "d_kv": 16,
    "ffn_dim": 96,
    "word_embed_proj_dim": 64,
    "hidden_dim": 96,
    "rotary_dim": 8,
    "decoder_layers": 1,
    "num_decoder_layers": 1,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 96,
    "decoder_ffn_dim": 96,
    "num_local_experts": 4,
    "image_size": 32,
    "patch_size": 8,
    "pad_token_id": 0,
    "use_cache": False,
}
TEXT = (
    "albert bart bert bloom deberta-v2 distilbert electra gemma2 gpt2 gpt_neox gptj llama mistral mixtral "
    "mpnet olmo2 opt phi3 qwen3 roberta t5"
)
VISION = "beit clip_vision_model dinov2 vit"
# For each of timm's: the side of an image, and what makes the model small.
IMAGE = {
    "test_resnet": (64, {}),
    "test_efficientnet": (64, {}),
    "test_convnext": (64, {}),
    "test_byobnet": (64, {}),
    "test_nfnet": (64, {}),
    "test_mambaout": (64, {}),
    "test_vit": (160, {"depth": 2}),
    "densenet121": (64, {"block_config": (2, 2), "growth_rate": 8}),
    "mobilenetv3_small_050": (64, {}),
    "mobilevit_xxs": (64, {}),
    "swin_tiny_patch4_window7_224": (
        56,
        {"img_size": 56, "depths": (2, 1), "num_heads": (2, 4), "embed_dim": 16, "drop_path_rate": 0},
    ),
    "xcit_nano_12_p16_224": (64, {"depth": 1}),
}


def from_transformers(name):
    config = hf.AutoConfig.for_model(name)
    fields = {config.attribute_map.get(key, key): value for key, value in SIZES.items()}
    known = config.to_dict()
    fields = {key: value for key, value in fields.items() if key in known}
    fields |= {key: 0.0 for key, value in known.items() if "drop" in key and isinstance(value, float)}
    model = hf.AutoModel.from_config(hf.AutoConfig.for_model(name, **fields))
    if name in VISION.split():
        return model, {"pixel_values": torch.randn(2, 3, 32, 32)}
    tokens = torch.randint(3, 99, (2, 21))
    inputs = {"input_ids": tokens, "attention_mask": (torch.arange(21) < torch.tensor([[21], [13]])).long()}
    return model, inputs | ({"decoder_input_ids": tokens[:, :7].clone()} if config.is_encoder_decoder else {})


def from_timm(name):
    side, small = IMAGE[name]
    return timm.create_model(name, num_classes=10, **small), {"x": torch.randn(4, 3, side, side)}


def from_diffusers(name):
    import diffusers

    image, time, text = torch.randn(2, 4, 8, 8), torch.tensor([3, 70]), torch.randn(2, 5, 32)
    stages = {"block_out_channels": (32, 64), "layers_per_block": 1, "norm_num_groups": 8, "in_channels": 4}
    blocks = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 4}
    guided = {"encoder_hidden_states": text, "pooled_projections": text[:, 0].clone(), "timestep": time / 100}
    joint = {"joint_attention_dim": 32, "pooled_projection_dim": 32}

    def unet(attention):
        return stages | {
            "down_block_types": ("DownBlock2D", f"{attention}DownBlock2D"),
            "up_block_types": (f"{attention}UpBlock2D", "UpBlock2D"),
        }

    settings, inputs = {
        "UNet2DModel": (unet("Attn"), {"sample": image, "timestep": time}),
        "UNet2DConditionModel": (
            unet("CrossAttn") | {"cross_attention_dim": 32},
            {"sample": image, "timestep": time, "encoder_hidden_states": text},
        ),
        "AutoencoderKL": (
            stages
            | {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2},
            {"sample": image},
        ),
        "PixArtTransformer2DModel": (
            blocks | {"sample_size": 8, "cross_attention_dim": 32, "use_additional_conditions": False},
            {"hidden_states": image, "encoder_hidden_states": text, "timestep": time},
        ),
        "SD3Transformer2DModel": (
            blocks | joint | {"sample_size": 8, "caption_projection_dim": 32},
            guided | {"hidden_states": image},
        ),
        "FluxTransformer2DModel": (
            blocks | joint | {"num_single_layers": 1, "axes_dims_rope": (4, 4, 8)},
            guided
            | {
                "hidden_states": torch.randn(2, 9, 4),
                "img_ids": torch.rand(9, 3),
                "txt_ids": torch.rand(5, 3),
            },
        ),
    }[name]
    return getattr(diffusers, name)(**settings), inputs


DIFFUSION = (
    "UNet2DModel UNet2DConditionModel AutoencoderKL PixArtTransformer2DModel SD3Transformer2DModel "
    "FluxTransformer2DModel"
)
ARCHITECTURES = (
    dict.fromkeys(f"{TEXT} {VISION}".split(), from_transformers)
    | dict.fromkeys(IMAGE, from_timm)
    | dict.fromkeys(DIFFUSION.split(), from_diffusers)
)


def first_output(model, inputs):
    output = model(**inputs)
    return output if isinstance(output, torch.Tensor) else output[0]


def effects(function, model, inputs, device, dtype):
    """The output, each gradient and each buffer."""
    model = copy.deepcopy(model).to(device, dtype)
    if dtype == torch.float64 and hasattr(getattr(model, "config", None), "num_local_experts"):
        model.set_experts_implementation("eager")  # the grouped product has no float64
    inputs = {name: x.to(device, dtype if x.is_floating_point() else None) for name, x in inputs.items()}
    output = function(model, inputs)
    if output.requires_grad:
        output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output))
    return [output.detach(), *(each.grad for each in model.parameters()), *model.buffers()]

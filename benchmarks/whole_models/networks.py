"""Models of several libraries with random weights, and a batch for each, on the default device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..workloads import padded_lengths

# A shallow model has the real one's attention calls, but few of them. A tiny one is for the CPU.
Scale = Literal["real", "shallow", "tiny"]
LLAMA_WIDTHS = {"1b": (2048, 8192), "8b": (4096, 14336)}


@dataclass(frozen=True)
class Network:
    model: Any
    run: Callable[[], Tensor]  # the output for one fixed batch, with 0 at padded positions


def is_live(batch: int, length: int) -> Tensor:
    """`[batch, length]`, padded on the right."""
    return torch.arange(length) < padded_lengths(batch, length)[:, None]


def llama_model(scale: Scale, widths: str, layers: int, dtype: torch.dtype) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    width, hidden, heads = (256, 64, 4) if scale == "tiny" else (*LLAMA_WIDTHS[widths], 32)
    config = LlamaConfig(
        vocab_size=128256 if scale == "real" else 128,
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=layers if scale == "real" else 1,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
    )
    return AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa")


def bert_model(scale: Scale) -> Any:
    from transformers import AutoModelForMaskedLM, BertConfig

    sizes = {} if scale == "real" else {"num_hidden_layers": 1, "vocab_size": 128}
    if scale == "tiny":
        sizes |= {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 8}
    return AutoModelForMaskedLM.from_config(BertConfig(**sizes), attn_implementation="sdpa")


def encoder(scale: Scale, batch: int, tokens: int, dtype: torch.dtype) -> Network:
    """`nn.TransformerEncoder` in the shape of BERT-base, with a padding mask."""
    width, hidden = (128, 64) if scale == "tiny" else (768, 3072)
    layer = nn.TransformerEncoderLayer(width, width // 64, hidden, batch_first=True, dtype=dtype)
    model = nn.TransformerEncoder(layer, 12 if scale == "real" else 1)
    states, padding = torch.randn(batch, tokens, width, dtype=dtype), ~is_live(batch, tokens)

    def run() -> Tensor:
        return model(states, src_key_padding_mask=padding).masked_fill(padding[..., None], 0)

    return Network(model, run)


def unet(scale: Scale, batch: int, side: int, dtype: torch.dtype) -> Network:
    """Stable Diffusion 1.5's, with heads of 40, 80 and 160, on latents and 77 tokens of text."""
    from diffusers import UNet2DConditionModel

    sizes: dict[str, Any] = {"layers_per_block": 2 if scale == "real" else 1}
    if scale == "tiny":
        sizes |= {
            "block_out_channels": (80, 80),
            "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
            "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
            "attention_head_dim": 1,  # the count of heads, despite its name
            "norm_num_groups": 8,
        }
    model = nn.Module.to(UNet2DConditionModel(cross_attention_dim=768, **sizes), dtype)
    latents = torch.randn(batch, 4, side, side, dtype=dtype)
    times, text = torch.randint(1000, [batch]), torch.randn(batch, 77, 768, dtype=dtype)
    return Network(model, lambda: model(latents, times, text).sample)


def dit(scale: Scale, batch: int, side: int, dtype: torch.dtype) -> Network:
    """DiT-XL/2, with heads of 72 and a token for each 2 x 2 latents."""
    from diffusers import DiTTransformer2DModel

    model = DiTTransformer2DModel(
        num_attention_heads=2 if scale == "tiny" else 16,
        num_layers=28 if scale == "real" else 1,
        out_channels=8,
        sample_size=side,
    )
    nn.Module.to(model, dtype)
    latents = torch.randn(batch, 4, side, side, dtype=dtype)
    times, classes = torch.randint(1000, [2, batch])
    return Network(model, lambda: model(latents, times, classes).sample)


def vae(scale: Scale, batch: int, side: int, dtype: torch.dtype) -> Network:
    """Stable Diffusion's, which encodes and decodes images. It has one head of 512; tiny, of 64."""
    from diffusers import AutoencoderKL

    widths = (32, 64) if scale == "tiny" else (128, 256, 512, 512)
    model = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * len(widths),
        up_block_types=("UpDecoderBlock2D",) * len(widths),
        block_out_channels=widths,
        layers_per_block=2 if scale == "real" else 1,
    )
    nn.Module.to(model, dtype)
    images = torch.randn(batch, 3, side, side, dtype=dtype)
    return Network(model, lambda: model(images).sample)


def vit(scale: Scale, batch: int, side: int, dtype: torch.dtype) -> Network:
    """timm's ViT-B/16."""
    import timm

    sizes = {"embed_dim": 128, "num_heads": 2} if scale == "tiny" else {}
    depth = 12 if scale == "real" else 1
    model = timm.create_model("vit_base_patch16_224", img_size=side, depth=depth, **sizes).to(dtype)
    images = torch.randn(batch, 3, side, side, dtype=dtype)
    return Network(model, lambda: model(images))


def llama(scale: Scale, batch: int, tokens: int, dtype: torch.dtype) -> Network:
    """Llama 3.2 1B's shape on "sdpa", with a padding mask."""
    model, live = llama_model(scale, "1b", 16, dtype), is_live(batch, tokens)
    words = torch.randint(model.config.vocab_size, live.shape)
    return Network(model, lambda: model(words, live, use_cache=False).logits * live[..., None])


# Each builder, and the tokens or the image's side that suit its tiny form.
NETWORKS = {
    "encoder": (encoder, 32),
    "unet": (unet, 8),
    "dit": (dit, 16),
    "vae": (vae, 16),
    "vit": (vit, 64),
    "llama": (llama, 32),
}


def tiny(name: str, dtype: torch.dtype = torch.bfloat16, size: int | None = None) -> Network:
    """With a batch of 3, and in evaluation mode, where `run` draws no random numbers."""
    build, usual_size = NETWORKS[name]
    network = build("tiny", 3, size or usual_size, dtype)
    network.model.eval()
    return network

"""Rotary embeddings, as `flash_attn_with_kvcache` applies them to a step."""

import torch
from torch import Tensor

from ._conventions import check_shape


def check_tables(cos: Tensor, sin: Tensor, capacity: int, head_dim: int) -> None:
    check_shape("rotary_cos", cos, "positions", "rotary_dim / 2")
    check_shape("rotary_sin", sin, *cos.shape)
    if cos.shape[0] < capacity or 2 * cos.shape[1] > head_dim:
        raise RuntimeError(
            f"sdpa_rocm: rotary_cos must have a row for each of the cache's {capacity} positions "
            f"and at most {head_dim // 2} columns, got shape {list(cos.shape)}"
        )


def rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, is_interleaved: bool) -> Tensor:
    """`x` is `[B, S, H, D]`, and the positions broadcast to `[B, S]`. It is rounded once."""
    pairs, wide = cos.shape[1], torch.promote_types(x.dtype, torch.float32)
    positions = positions.clamp(0, cos.shape[0] - 1)
    cos, sin = (table[positions][:, :, None].to(wide) for table in (cos, sin))
    shape, dim = ((pairs, 2), -1) if is_interleaved else ((2, pairs), -2)
    real, imaginary = x[..., : 2 * pairs].unflatten(-1, shape).unbind(dim)
    turned = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], dim)
    return torch.cat([turned.flatten(-2).to(x.dtype), x[..., 2 * pairs :]], -1)

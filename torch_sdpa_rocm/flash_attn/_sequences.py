"""Moves between packed sequences and a padded batch, without waiting for the GPU."""

import torch
from torch import Tensor


def lengths_of(offsets: Tensor, name: str, longest: int) -> Tensor:
    """To the operators `max_seqlen_*` is a hint, but here it sizes a tensor."""
    lengths = offsets.diff()
    torch._assert_async(
        (lengths <= longest).all(), f"sdpa_rocm: {name} is less than the longest sequence"
    )
    return lengths


def places(offsets: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Each token's sequence and its index there. One outside all sequences gets the nearest."""
    indices = torch.arange(tokens, device=offsets.device)
    begun = torch.searchsorted(offsets.contiguous(), indices, right=True)
    sequences = (begun - 1).clamp(0, offsets.shape[0] - 2)
    return sequences, indices - offsets[sequences]


def padded(packed: Tensor, offsets: Tensor, longest: int) -> Tensor:
    """From `[T, H, D]` to `[B, H, S, D]`. The padding repeats other tokens."""
    tokens = packed.shape[0]
    rows = torch.arange(min(max(longest, 1), tokens), device=packed.device)
    return packed[(offsets[:-1, None] + rows).clamp(0, tokens - 1)].transpose(1, 2)


def packed_results(
    output: Tensor, logsumexp: Tensor, offsets: Tensor, tokens: int
) -> tuple[Tensor, Tensor]:
    """From the results of `attention` to those of `varlen_attention`."""
    sequences, rows = places(offsets, tokens)
    is_outside = ((rows < 0) | (rows >= offsets.diff()[sequences]))[:, None]
    rows = rows.clamp(0, output.shape[2] - 1)
    return (
        output[sequences, :, rows].masked_fill(is_outside[..., None], 0).contiguous(),
        logsumexp[sequences, :, rows].masked_fill(is_outside, -torch.inf).T.contiguous(),
    )

"""Packs a batch by its mask and pads it again, under FlashAttention-2's names."""

import torch
from torch import Tensor

__all__ = ["index_first_axis", "index_put_first_axis", "pad_input", "unpad_input"]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """`input[indices]`."""
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows of zeros, with `values` at `indices`."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Takes from `[B, S, ...]` the tokens that either `[B, S]` mask marks. It waits for the GPU.

    Returns:
        The tokens, their indices among the `B * S`, `cu_seqlens`, the longest sequence's length,
        and each sequence's count of tokens in `attention_mask` alone.
    """
    is_used = attention_mask.bool()
    is_taken = is_used if unused_mask is None else is_used | unused_mask.bool()
    (indices,) = is_taken.flatten().nonzero(as_tuple=True)
    lengths = is_taken.sum(1)
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).int()
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    return tokens, indices, offsets, int(lengths.max()), is_used.sum(1).int()


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`. The padding is 0."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(
        0, (batch, seqlen)
    )

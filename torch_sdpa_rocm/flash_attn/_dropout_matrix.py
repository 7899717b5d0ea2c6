"""FlashAttention-2's `S_dmask`: every weight of a call, with a sign for whether it was dropped.

No kernel stores the weights, so they are computed again here, densely.
"""

from typing import Any

import torch
from torch import Tensor

_WORD = 2**32 - 1
_STEP = 0x9E3779B9
_GRANULE = 128  # of the matrix's rows and columns
_LEAST_HALF = 2.0**-24


def _times(word: Tensor, factor: Tensor | int) -> Tensor:
    """Modulo 2^32. By halves, since the whole product would overflow int64."""
    return (word * (factor & 0xFFFF) + ((word * (factor >> 16) & 0xFFFF) << 16)) & _WORD


def _mix(word: Tensor) -> Tensor:
    word = word & _WORD
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        word = _times(word ^ word >> shift, factor)
    return word ^ word >> 16


def _is_dropped(seed: Tensor, dropout_p: float, shape: torch.Size) -> Tensor:
    """The rule of docs/operators.md, over `[B, H, Sq / 16, 16, Sk / 16, 16]`."""
    batch, heads, queries, keys = shape
    sizes = batch, heads, (queries + 15) // 16, 16, (keys + 15) // 16, 16
    b, h, row_tile, i, key_tile, j = (
        torch.arange(size, device=seed.device).view(size, *[1] * (5 - dim))
        for dim, size in enumerate(sizes)
    )
    low, high = seed & _WORD, seed >> 32
    key = _mix(low + _mix(high + _times(b + 1, _STEP)))
    down = _mix(key + _times(h, _STEP) + row_tile) | 1
    across = _mix(_mix(high + key) + key_tile) | 1
    place = _mix(0x194000 + i * 16 + j)
    number = ((_times(down, across) >> 8) + 1) * ((place >> 16 | 0x8001) << 8)
    is_dropped = number.add_(place << 24).bitwise_and_(_WORD) < int(dropout_p * 2**32)
    return is_dropped.flatten(4, 5).flatten(2, 3)[:, :, :queries, :keys]


def _weights(
    query: Tensor, key: Tensor, query_lengths: Tensor, key_lengths: Tensor, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """`exp(score - the row's highest)`, and which of them are hidden."""
    rows, keys = query_lengths.view(-1, 1, 1, 1), key_lengths.view(-1, 1, 1, 1)
    i = torch.arange(query.shape[2], device=query.device)[:, None]
    j = torch.arange(key.shape[2], device=query.device)
    diagonal = i + keys - rows
    is_hidden = (i >= rows) | (j >= keys)
    if options["window_left"] is not None:
        is_hidden = is_hidden | (diagonal - j > options["window_left"])
    if (right := 0 if options["is_causal"] else options["window_right"]) is not None:
        is_hidden = is_hidden | (j - diagonal > right)

    scale = query.shape[3] ** -0.5 if options["scale"] is None else options["scale"]
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = (query.float() @ key.float().mT).mul_(scale)
    if (softcap := options["softcap"]) is not None:
        scores.div_(softcap).tanh_().mul_(softcap)
    if (slopes := options["alibi_slopes"]) is not None:
        scores.addcmul_(slopes[..., None, None], (diagonal - j).abs().float(), value=-1)
    scores.masked_fill_(is_hidden, -torch.inf)
    return scores.sub_(scores.amax(-1, keepdim=True)).exp_(), is_hidden


@torch.no_grad()
def dropout_matrix(
    query: Tensor,
    key: Tensor,
    query_lengths: Tensor,
    key_lengths: Tensor,
    longest: tuple[int, int],
    options: dict[str, Any],
) -> Tensor:
    """For a call of `attention`. Its Sq and Sk are `longest`, rounded up."""
    sizes = [(size + _GRANULE - 1) // _GRANULE * _GRANULE for size in longest]
    matrix = query.new_zeros(*query.shape[:2], *sizes)
    if matrix.numel() == 0 or key.numel() == 0:
        return matrix
    weights, is_hidden = _weights(query, key, query_lengths, key_lengths, options)
    is_dropped = _is_dropped(options["dropout_seed"], options["dropout_p"], weights.shape)
    # A weight that rounded to -0 would pass for a kept one.
    signed = torch.where(is_dropped, weights.clamp_min(_LEAST_HALF).neg_(), weights)
    matrix[:, :, : query.shape[2], : key.shape[2]] = signed.masked_fill_(is_hidden, 0)
    return matrix

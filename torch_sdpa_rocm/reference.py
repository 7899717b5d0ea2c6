"""The FP64 oracle that every backend is tested against. It shares no code with any of them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

__all__ = ["dense_attention_reference"]


def _per_batch(values: Tensor | None, default: int, batch: int) -> list[int]:
    return [default] * batch if values is None else values.reshape(batch).tolist()


def _clamp(value: int, lowest: int, highest: int) -> int:
    return min(max(value, lowest), highest)


def _mix(word: Any) -> Any:
    """MurmurHash3's finaliser, on the low 32 bits of Python's integers or of a uint64 array."""
    word = word % 2**32
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        word = (word ^ word >> shift) * factor % 2**32
    return word ^ word >> 16


def _kept(seed: int, p: float, b: int, heads: int, rows: int, keys: range) -> Tensor:
    h, i, j = (axis.astype(np.uint64) for axis in np.ix_(range(heads), range(rows), keys))
    step, high = 0x9E3779B9, seed >> 32
    row_key = _mix(seed + _mix(high + (b + 1) * step))
    down = _mix(row_key + h * step + i // 16) | 1
    across = _mix(_mix(high + row_key) + j // 16) | 1
    place = _mix(0x194000 + i % 16 * 16 + j % 16)
    factor = (place // 2**16 | 0x8001) * 256
    number = ((down * across % 2**32 // 256 + 1) * factor + place * 2**24) % 2**32
    return torch.from_numpy(number >= int(p * 2**32))


def _values_of(causal_bias: Any, queries: int, keys: int, device: torch.device) -> Tensor:
    """A CausalBias holds none."""
    rows, columns = causal_bias.seq_len_q, causal_bias.seq_len_kv
    if causal_bias.variant.name == "UPPER_LEFT" or rows == columns:
        return torch.ones(queries, keys, dtype=torch.bool, device=device).tril()
    return torch.ones(rows, columns, dtype=torch.bool, device=device).tril(columns - rows)


def dense_attention_reference(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_lengths: Tensor | None = None,
    query_lengths: Tensor | None = None,
    key_starts: Tensor | None = None,
    diagonal_offsets: Tensor | None = None,
    bias: Tensor | None = None,
    is_causal: bool = False,
    alignment: str | None = None,
    window_left: int | None = None,
    window_right: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    dropout_p: float = 0.0,
    dropout_seed: Tensor | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    invert_scale: bool = False,
) -> tuple[Tensor, Tensor]:
    """`attention` computed densely in float64, one batch element at a time.

    Both results are float64, and differentiable. Lengths are clamped, as those in GPU memory are.
    With `invert_scale`, a given `scale` divides the scores.
    """
    batch, heads, queries, head_dim = query.shape
    keys = key.shape[2]
    if not 0 <= dropout_p < 1 or (dropout_p > 0 and dropout_seed is None):
        raise ValueError(f"dropout_p must be 0, or below 1 with a dropout_seed; got {dropout_p}")
    if alignment not in (None, "top_left", "bottom_right"):
        raise ValueError(f"alignment must be 'top_left', 'bottom_right' or None, got {alignment!r}")
    if alignment is not None and diagonal_offsets is not None:
        raise ValueError("give alignment or diagonal_offsets, not both")
    is_banded = is_causal or window_left is not None or window_right is not None
    if (
        (is_banded or alibi_slopes is not None)
        and queries != keys
        and alignment is None
        and diagonal_offsets is None
    ):
        raise ValueError(
            "a causal or windowed call with Sq != Sk needs an alignment, as does ALiBi"
        )
    if any(kind.__name__ == "CausalBias" for kind in type(bias).__mro__):
        bias = _values_of(bias, queries, keys, query.device)
    if scale is None:
        scale = head_dim**-0.5
    elif invert_scale:
        scale = 1 / scale

    output = query.new_zeros((batch, heads, queries, value.shape[3]), dtype=torch.float64)
    logsumexp = query.new_full((batch, heads, queries), -torch.inf, dtype=torch.float64)
    if heads == 0:
        return output, logsumexp
    key_head = torch.arange(heads, device=query.device) // (heads // key.shape[1])
    sequences = zip(
        _per_batch(query_lengths, queries, batch),
        _per_batch(key_starts, 0, batch),
        _per_batch(key_lengths, keys, batch),
        _per_batch(diagonal_offsets, 0, batch),
        strict=True,
    )
    for b, (rows, start, end, diagonal) in enumerate(sequences):
        rows, start, end = _clamp(rows, 0, queries), _clamp(start, 0, keys), _clamp(end, 0, keys)
        if sinks is not None:
            is_absent = sinks.isneginf()[:, None]
            logits = sinks.double()[:, None].masked_fill(is_absent, -torch.inf).expand(heads, rows)
            logsumexp[b, :, :rows] = logits
        if rows == 0 or start >= end:
            continue
        if alignment == "bottom_right":
            diagonal = end - rows

        scores = scale * query[b, :, :rows].double() @ key[b, key_head, start:end].double().mT
        if softcap is not None:
            scores = softcap * torch.tanh(scores / softcap)
        seen = torch.ones_like(scores, dtype=torch.bool)
        if bias is not None:
            block = bias.expand(batch, heads, queries, keys)[b, :, :rows, start:end]
            if block.dtype == torch.bool:
                seen = block
            else:
                scores = scores + block.double()

        if alibi_slopes is not None:
            i, j = (torch.arange(n, device=query.device).double() for n in (rows, end - start))
            distances = (i[:, None] + float(diagonal - start) - j).abs()
            scores = scores - alibi_slopes.expand(batch, heads)[b, :, None, None] * distances

        # Python's integers do not overflow, and a diagonal outside the matrix is like its corner.
        main = diagonal - start
        if is_causal:
            seen = seen.tril(_clamp(main, -queries, keys))
        if window_left is not None:
            seen = seen.triu(_clamp(main - window_left, -queries, keys))
        if window_right is not None:
            seen = seen.tril(_clamp(main + window_right, -queries, keys))
        scores = scores.masked_fill(~seen, -torch.inf)

        is_empty = scores.isneginf().all(-1, keepdim=True)
        scores = scores.masked_fill(is_empty, 0)
        if sinks is not None:
            scores = torch.cat([scores, logits[..., None]], -1)
        weights = scores.softmax(-1)[..., : end - start]
        if dropout_p > 0 and dropout_seed is not None:
            kept = _kept(int(dropout_seed), dropout_p, b, heads, rows, range(start, end))
            weights = weights * kept.to(weights.device) / (1 - dropout_p)
        weighted = weights @ value[b, key_head, start:end].double()
        output[b, :, :rows] = weighted.masked_fill(is_empty, 0)
        without_keys = -torch.inf if sinks is None else logits
        logsumexp[b, :, :rows] = torch.where(is_empty[..., 0], without_keys, scores.logsumexp(-1))
    return output, logsumexp

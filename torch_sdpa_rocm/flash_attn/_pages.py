"""Queries over a paged cache, whose layout is `[pages, page_size, Hk, D]`."""

from typing import Any

import torch
from torch import Tensor

from ..ops import attention, paged_attention
from . import _deterministic
from ._sequences import lengths_of, packed_results, padded


def is_causal_in_effect(options: dict[str, Any], longest_queries: int) -> bool:
    """A single row is its sequence's last, so it has no keys to its right."""
    return options["is_causal"] or longest_queries == 1


def in_place(
    query: Tensor,
    k: Tensor,
    v: Tensor,
    block_table: Tensor,
    key_lengths: Tensor,
    options: dict[str, Any],
    **sequences: Any,
) -> tuple[Tensor, Tensor]:
    scores = {name: options[name] for name in ("window_left", "scale", "softcap", "alibi_slopes")}
    keys, values = k.transpose(1, 2), v.transpose(1, 2)
    return paged_attention(query, keys, values, block_table, key_lengths, **scores, **sequences)


def gathered(
    k: Tensor, v: Tensor, block_table: Tensor, lengths: Tensor, longest: int, name: str
) -> tuple[Tensor, Tensor]:
    """Copies, `[B, Hk, Sk, D]`. The table's entries past a length may hold anything."""
    pages, page_size = k.shape[:2]
    table = block_table[:, : (longest + page_size - 1) // page_size].to(k.device)
    starts = torch.arange(table.shape[1], device=k.device) * page_size
    table = table.masked_fill(starts >= lengths[:, None], 0)
    torch._assert_async(
        ((table >= 0) & (table < pages)).all(), f"sdpa_rocm: {name} points outside the cache"
    )
    return k[table].flatten(1, 2).transpose(1, 2), v[table].flatten(1, 2).transpose(1, 2)


def attend_to_pages(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    block_table: Tensor,
    deterministic: bool,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    """`flash_attn_varlen_func` with a `block_table`. The results are as `varlen_attention`'s."""
    if options["dropout_p"] != 0:
        raise RuntimeError(
            f"sdpa_rocm: dropout_p must be 0 with a block_table, got {options['dropout_p']}"
        )
    if deterministic and torch.is_grad_enabled() and (k.requires_grad or v.requires_grad):
        raise RuntimeError(
            "sdpa_rocm: with a block_table the gradients of k and v are not deterministic, since "
            "sequences may share pages. Detach them, or give deterministic=False."
        )
    if block_table.dim() != 2 or block_table.shape[0] == 0:
        raise RuntimeError(
            "sdpa_rocm: block_table must be [B, max_pages] with B at least 1, got shape "
            f"{list(block_table.shape)}"
        )
    for name, offsets in (("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k)):
        if offsets.shape != (block_table.shape[0] + 1,):
            raise RuntimeError(
                f"sdpa_rocm: {name} must have shape [{block_table.shape[0] + 1}] to match "
                f"block_table, got {list(offsets.shape)}"
            )

    wants_gradients = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    if is_causal_in_effect(options, max_seqlen_q) and not wants_gradients:
        if not options["is_causal"]:  # Then `max_seqlen_q` is more than a hint.
            lengths_of(cu_seqlens_q, "max_seqlen_q", max_seqlen_q)
        rows = {"cu_seqlens_q": cu_seqlens_q, "max_seqlen_q": max_seqlen_q}
        return in_place(q, k, v, block_table, cu_seqlens_k.diff(), options, **rows)

    offsets = cu_seqlens_q.to(q.device)
    query = padded(q, offsets, max_seqlen_q)
    query_lengths = lengths_of(offsets, "max_seqlen_q", max_seqlen_q)
    key_lengths = lengths_of(cu_seqlens_k.to(q.device), "max_seqlen_k", max_seqlen_k)
    key, value = gathered(k, v, block_table, key_lengths, max_seqlen_k, "block_table")
    attend = _deterministic.attention if deterministic else attention
    output, logsumexp = attend(
        query, key, value, key_lengths, query_lengths, alignment="bottom_right", **options
    )
    return packed_results(output, logsumexp, offsets, q.shape[0])

"""Packed queries over a paged cache: `flash_attn_varlen_func` with a `block_table`."""

from typing import Any

import torch
from torch import Tensor

from ..ops import attention, paged_attention
from . import _deterministic
from ._sequences import lengths_of, packed_results, padded


def _can_read_in_place(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> bool:
    page_size = key.shape[1]
    return (
        # A single row is its sequence's last, so it has no keys to its right.
        (options["is_causal"] or query.shape[2] == 1)
        and not (torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value)))
        and any(page_size == 2**power for power in range(32))
    )


def _gathered(cache: Tensor, block_table: Tensor, lengths: Tensor, longest: int) -> Tensor:
    """`[B, Hk, Sk, D]`. The table's entries past a length may hold anything."""
    page_size = cache.shape[1]
    table = block_table[:, : (longest + page_size - 1) // page_size].to(cache.device)
    starts = torch.arange(table.shape[1], device=cache.device) * page_size
    return cache[table.masked_fill(starts >= lengths[:, None], 0)].flatten(1, 2).transpose(1, 2)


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
    """`k` and `v` are `[pages, page_size, Hk, D]`. The results are as `varlen_attention`'s."""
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

    offsets = cu_seqlens_q.to(q.device)
    query = padded(q, offsets, max_seqlen_q)
    query_lengths = lengths_of(offsets, "max_seqlen_q", max_seqlen_q)
    if _can_read_in_place(query, k, v, options):
        results = paged_attention(
            query,
            k.transpose(1, 2),
            v.transpose(1, 2),
            block_table,
            cu_seqlens_k.diff(),
            query_lengths,
            **{name: options[name] for name in ("window_left", "scale", "softcap", "alibi_slopes")},
        )
    else:
        key_lengths = lengths_of(cu_seqlens_k.to(q.device), "max_seqlen_k", max_seqlen_k)
        key, value = (_gathered(cache, block_table, key_lengths, max_seqlen_k) for cache in (k, v))
        attend = _deterministic.attention if deterministic else attention
        results = attend(
            query, key, value, key_lengths, query_lengths, alignment="bottom_right", **options
        )
    return packed_results(*results, offsets, q.shape[0])

"""FlashAttention-2's functions, with its signatures and layouts.

docs/migration.md lists where the results differ.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops import attention, varlen_attention
from . import _deterministic
from ._conventions import (
    as_int,
    autocast_inputs,
    check_shape,
    has_shifted_alibi,
    marking_empty_rows,
    options_of,
    without_autocast,
)
from ._dropout_matrix import dropout_matrix
from ._kvcache import flash_attn_with_kvcache as flash_attn_with_kvcache
from ._pages import attend_to_pages
from ._sequences import lengths_of, padded, places


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over a dense batch. Its diagonal is bottom-right: `d = Sk - Sq`.

    Args:
        q: `[B, Sq, Hq, D]`.
        k: `[B, Sk, Hk, D]`. Hq is a multiple of Hk.
        v: `[B, Sk, Hk, Dv]`.
        dropout_p: The chance that a weight is dropped, below 1. The others are scaled up.
        softmax_scale: Multiplies `q.k`. The default is `D ** -0.5`.
        causal: Sets the window's right side to 0.
        window_size: Row i sees the keys from `i + d - left` to `i + d + right`. A negative side
            is open.
        softcap: If positive, turns each scaled score x into `softcap * tanh(x / softcap)`.
        alibi_slopes: float32, `[Hq]` or `[B, Hq]`. Adds `-slope * abs(i + d - j)`.
        deterministic: Makes this call's backward pass repeat bit for bit, on slower kernels.
        return_attn_probs: Also returns the logsumexp and `S_dmask`.

    Returns:
        The contiguous output `[B, Sq, Hq, Dv]`, or with `return_attn_probs` a tuple of it and:

        - The float32 logsumexp `[B, Hq, Sq]`, which is +inf for a row that sees no key.
        - `S_dmask`, which is empty without dropout. With it, it is `[B, Hq, Sq, Sk]`, both lengths
          rounded up to multiples of 128: `exp(score - the row's highest)`, negated if dropped.
    """
    check_shape("q", q, "B", "Sq", "Hq", "D")
    check_shape("k", k, "B", "Sk", "Hk", "D")
    check_shape("v", v, "B", "Sk", "Hk", "Dv")
    options = options_of(q, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    query, key, value = (tensor.transpose(1, 2) for tensor in autocast_inputs(q, k, v))
    attend = _deterministic.attention if deterministic else attention
    with without_autocast(q):
        output, logsumexp = attend(query, key, value, alignment="bottom_right", **options)
        output = output.transpose(1, 2).contiguous()
        if not return_attn_probs:
            return output

        queries, keys = q.shape[1], k.shape[1]
        if alibi_slopes is not None and has_shifted_alibi(options, keys):
            diagonal = torch.arange(keys - queries, keys, device=q.device)
            logsumexp = logsumexp + alibi_slopes[..., None] * diagonal
        matrix = output.new_empty(0)
        if dropout_p > 0:
            rows, columns = (q.new_full((1,), size, dtype=torch.int64) for size in (queries, keys))
            matrix = dropout_matrix(query, key, rows, columns, (queries, keys), options)
        return output, marking_empty_rows(logsumexp), matrix


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` over sequences that lie end to end, each with its own diagonal.

    Args:
        q: `[Tq, Hq, D]`.
        k: `[Tk, Hk, D]`, or with a `block_table` `[pages, page_size, Hk, D]`.
        v: The same, with Dv.
        cu_seqlens_q: `[B + 1]` rising integers. Sequence b has the queries from entry b up to
            entry b + 1.
        cu_seqlens_k: The same for the keys.
        max_seqlen_q: The most queries in one sequence, or more.
        max_seqlen_k: The most keys in one sequence, or more.
        block_table: `[B, max_pages]` integers: each sequence's pages, in order.

    Returns:
        The contiguous output `[Tq, Hq, Dv]`. `return_attn_probs` adds the logsumexp `[Hq, Tq]`,
        and `S_dmask` with `max_seqlen_q` and `max_seqlen_k` as its lengths.
    """
    tokens = ("Tk",) if block_table is None else ("pages", "page_size")
    check_shape("q", q, "Tq", "Hq", "D")
    check_shape("k", k, *tokens, "Hk", "D")
    check_shape("v", v, *tokens, "Hk", "Dv")
    options = options_of(q, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    queries, keys = as_int("max_seqlen_q", max_seqlen_q), as_int("max_seqlen_k", max_seqlen_k)
    sequences = cu_seqlens_q, cu_seqlens_k, queries, keys
    if block_table is None:  # A cache is too large to cast.
        q, k, v = autocast_inputs(q, k, v)
    with without_autocast(q):
        if block_table is None:
            attend = _deterministic.varlen_attention if deterministic else varlen_attention
            output, logsumexp = attend(q, k, v, *sequences, **options)
        else:
            output, logsumexp = attend_to_pages(
                q, k, v, *sequences, block_table, deterministic, options
            )
        if not return_attn_probs:
            return output

        if alibi_slopes is not None and has_shifted_alibi(options, keys) and len(cu_seqlens_q) > 1:
            offsets = cu_seqlens_q.to(q.device)
            b, i = places(offsets, q.shape[0])
            diagonal = i + (cu_seqlens_k.to(q.device) - offsets).diff()[b]
            slopes = alibi_slopes[b].T if alibi_slopes.dim() == 2 else alibi_slopes[:, None]
            logsumexp = logsumexp + slopes * diagonal
        matrix = output.new_empty(0)
        if dropout_p > 0:
            rows, columns = cu_seqlens_q.to(q.device), cu_seqlens_k.to(q.device)
            matrix = dropout_matrix(
                padded(q, rows, queries),
                padded(k, columns, keys),
                lengths_of(rows, "max_seqlen_q", queries),
                lengths_of(columns, "max_seqlen_k", keys),
                (queries, keys),
                options,
            )
        return output, marking_empty_rows(logsumexp), matrix


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on `qkv` of shape `[B, S, 3, H, D]`, which is read in place."""
    check_shape("qkv", qkv, "B", "S", 3, "H", "D")
    q, k, v = qkv.unbind(2)
    return flash_attn_func(
        q,
        k,
        v,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on `kv` of shape `[B, Sk, 2, Hk, D]`, which is read in place."""
    check_shape("kv", kv, "B", "Sk", 2, "Hk", "D")
    k, v = kv.unbind(2)
    return flash_attn_func(
        q,
        k,
        v,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on `qkv` of shape `[T, 3, H, D]`, which is read in place."""
    check_shape("qkv", qkv, "T", 3, "H", "D")
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens,
        cu_seqlens,
        max_seqlen,
        max_seqlen,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on `kv` of shape `[Tk, 2, Hk, D]`, which is read in place."""
    check_shape("kv", kv, "Tk", 2, "Hk", "D")
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )

"""`flash_attn_with_kvcache`. A cache with no table counts as one page for each sequence."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops import attention, write_cache
from ._conventions import (
    as_int,
    check_shape,
    has_shifted_alibi,
    marking_empty_rows,
    options_of,
    without_autocast,
)
from ._pages import gathered, in_place, is_causal_in_effect
from ._rotary import check_tables, rotated


def _check_on_host(numbers: Tensor, end: int, message: str) -> None:
    """As the operators do. In GPU memory, what follows stays in bounds without it."""
    if numbers.is_cpu:
        torch._assert_async(((numbers >= 0) & (numbers < end)).all(), f"sdpa_rocm: {message}")


def _check_integers(name: str, tensor: Tensor, q: Tensor, *later_sizes: str) -> None:
    check_shape(name, tensor, q.shape[0], *later_sizes)
    if tensor.device != q.device:  # A copy would wait for the GPU.
        raise RuntimeError(
            f"sdpa_rocm: {name} must be on q's device, {q.device}, got {tensor.device}"
        )
    if tensor.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"sdpa_rocm: {name} must be int32 or int64, got {tensor.dtype}")


def _table_of(
    q: Tensor, k_cache: Tensor, block_table: Tensor | None, **others: Tensor | None
) -> Tensor | None:
    """`[B, max_pages]`, or None if sequence b has entry b of the cache."""
    for name, tensor in others.items():
        if tensor is not None:
            _check_integers(name, tensor, q)
            if block_table is not None:
                raise RuntimeError(f"sdpa_rocm: give {name} or block_table, not both")
    if block_table is not None:
        _check_integers("block_table", block_table, q, "max_pages")
        return block_table
    if (entries := others["cache_batch_idx"]) is not None:
        _check_on_host(entries, k_cache.shape[0], "cache_batch_idx points outside the cache")
        return entries[:, None]
    if k_cache.shape[0] < q.shape[0]:
        raise RuntimeError(
            f"sdpa_rocm: k_cache must hold q's {q.shape[0]} sequences, got {k_cache.shape[0]}"
        )
    return None


def _lengths_before(cache_seqlens: int | Tensor | None, q: Tensor, room: int) -> Tensor:
    message = "cache_seqlens must be at least 0, and leave room in the cache for k"
    if isinstance(cache_seqlens, Tensor) and cache_seqlens.dim() > 0:
        _check_integers("cache_seqlens", cache_seqlens, q)
        _check_on_host(cache_seqlens, room + 1, message)
        return cache_seqlens
    if isinstance(cache_seqlens, Tensor):  # Reading it would wait for the GPU.
        return _lengths_before(cache_seqlens.expand(q.shape[0]), q, room)
    length = room if cache_seqlens is None else as_int("cache_seqlens", cache_seqlens)
    if not 0 <= length <= room:
        raise RuntimeError(f"sdpa_rocm: {message}: at most {room}, got {length}")
    return q.new_full(q.shape[:1], length, dtype=torch.int64)


def _slots(table: Tensor | None, positions: Tensor, k_cache: Tensor) -> Tensor:
    """A token beyond its sequence's room is skipped, and so never reaches another's."""
    pool, page_size = k_cache.shape[:2]
    kept = positions.clamp(0, page_size * (1 if table is None else table.shape[1]) - 1)
    if table is None:
        slots = kept.add(torch.arange(len(kept), device=kept.device)[:, None], alpha=page_size)
    else:
        pages = table.gather(1, kept // page_size)
        _check_on_host(pages, pool, "block_table points outside the cache where k is to be written")
        slots = (kept % page_size).add(pages.clamp(-1, pool), alpha=page_size)
    return slots.masked_fill(kept != positions, -1)


def _is_banded(options: dict[str, Any], capacity: int) -> bool:
    """To FlashAttention-2, a side that reaches over the whole cache is open."""
    sides = options["window_left"], options["window_right"]
    return options["is_causal"] or any(side is not None and side < capacity for side in sides)


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends `k` and `v` to a cache in place, and attends to it. There is no backward pass.

    The arguments that are not listed are those of `flash_attn_func`.

    Args:
        q: `[B, Sq, Hq, D]`.
        k_cache: `[entries, capacity, Hk, D]`, or with a `block_table` `[pages, page_size, Hk, D]`.
        v_cache: The same, with Dv.
        k: `[B, new, Hk, D]`, to be stored from position `cache_seqlens` on.
        v: The same, with Dv.
        rotary_cos: `[positions, rotary_dim / 2]`. Token i of `k` is turned for the position
            `cache_seqlens + i`, and so is row i in a causal or windowed call. In any other, all
            rows are turned for `cache_seqlens`.
        rotary_sin: The same.
        cache_seqlens: One integer or `[B]`: where the keys end before `k` is added. The default
            is the whole capacity.
        cache_batch_idx: `[B]` integers: each sequence's entry of the cache.
        cache_leftpad: `[B]` integers: where the keys begin.
        block_table: `[B, max_pages]` integers: each sequence's pages, in order.
        rotary_interleaved: Whether a pair is two neighbours, or one from each half.
        num_splits: Must be 0.

    Returns:
        The contiguous output `[B, Sq, Hq, Dv]`. `return_softmax_lse` adds the float32 logsumexp
        `[B, Hq, Sq]`, which is +inf for a row that sees no key.
    """
    check_shape("q", q, "B", "Sq", "Hq", "D")
    (batch, rows, _, head_dim), outer = q.shape, "entries" if block_table is None else "pages"
    check_shape("k_cache", k_cache, outer, "S", "Hk", head_dim)
    check_shape("v_cache", v_cache, *k_cache.shape[:3], "Dv")
    if not q.dtype == k_cache.dtype == v_cache.dtype:
        raise RuntimeError(
            f"sdpa_rocm: k_cache and v_cache must have q's {q.dtype}, got {k_cache.dtype} and "
            f"{v_cache.dtype}"
        )
    if num_splits != 0:
        raise RuntimeError(
            f"sdpa_rocm: num_splits must be 0, since the kernels choose it, got {num_splits}"
        )
    options = options_of(q, 0.0, softmax_scale, causal, window_size, softcap, alibi_slopes)
    table = _table_of(
        q, k_cache, block_table, cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad
    )
    capacity = k_cache.shape[1] * (1 if table is None else table.shape[1])
    has_rotary = rotary_cos is not None or rotary_sin is not None
    if (k is None) != (v is None) or (k is None and has_rotary):
        raise RuntimeError("sdpa_rocm: k and v go together, and rotary_cos needs both")
    if k is not None and v is not None:
        check_shape("k", k, batch, "new", *k_cache.shape[2:])
        check_shape("v", v, *k.shape[:3], v_cache.shape[3])
        if cache_seqlens is None:
            raise RuntimeError("sdpa_rocm: k and v need cache_seqlens, which says where they go")
    lengths = _lengths_before(cache_seqlens, q, capacity - (0 if k is None else k.shape[1]))

    with without_autocast(q):
        if k is not None and v is not None:
            positions = lengths[:, None] + torch.arange(k.shape[1], device=q.device)
            if has_rotary:
                tables: Any = rotary_cos, rotary_sin
                check_tables(tables[0], tables[1], capacity, head_dim)
                steps = torch.arange(rows if _is_banded(options, capacity) else 1, device=q.device)
                of_rows = lengths[:, None] + steps
                _check_on_host(of_rows, len(tables[0]), "rotary_cos is too short for q's rows")
                q = rotated(q, tables[0], tables[1], of_rows, rotary_interleaved)
                k = rotated(k, tables[0], tables[1], positions, rotary_interleaved)
            slots = _slots(table, positions, k_cache).flatten()
            caches = k_cache.transpose(1, 2), v_cache.transpose(1, 2)
            write_cache(k.flatten(0, 1), v.flatten(0, 1), *caches, slots)
            lengths = lengths + k.shape[1]

        query = q.transpose(1, 2)
        if table is not None and cache_leftpad is None and is_causal_in_effect(options, rows):
            output, logsumexp = in_place(query, k_cache, v_cache, table, lengths, options)
        else:
            key, value = k_cache[:batch].transpose(1, 2), v_cache[:batch].transpose(1, 2)
            if table is not None:
                name = "cache_batch_idx" if block_table is None else "block_table"
                key, value = gathered(k_cache, v_cache, table, lengths, capacity, name)
            options |= {"key_starts": cache_leftpad, "alignment": "bottom_right"}
            output, logsumexp = attention(query, key, value, lengths, **options)
        output = output.transpose(1, 2).contiguous()
        if not return_softmax_lse:
            return output

        if alibi_slopes is not None and has_shifted_alibi(options, capacity):
            keys = lengths if cache_leftpad is None else lengths - cache_leftpad
            diagonal = keys[:, None, None] + torch.arange(-rows, 0, device=q.device)
            logsumexp = logsumexp + alibi_slopes[..., None] * diagonal
        return output, marking_empty_rows(logsumexp)

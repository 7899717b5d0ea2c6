"""The kernels around AITER's backward ones."""

import triton
import triton.language as tl

from ..arguments import (
    Batch,
    FloatRows,
    RedoFlags,
    Residual,
    Rows,
    RowValues,
    Shape,
    StridedValues,
    symbol_of,
)
from ..common.gradients import Saved
from ..common.one_pass import NO_GRADIENT, UNSOUND, preprocess_rows, store_redo_flag
from ..common.schedule import WorkTile, key_rows, query_rows
from ..common.tiles import load_tile, store_tile, zero_tile
from .shares import Share, any_work_tile, clear_the_rest, is_packed, narrowed, share_of


@triton.jit(repr=symbol_of)
def asm_bwd_preprocess(
    output: Rows,
    residual: Residual,
    grad_output: Rows,
    logsumexp: tl.tensor,
    grad_logsumexp: StridedValues,
    lse_delta: tl.tensor,
    shifts: RowValues,
    deltas: RowValues,
    redo_flags: RedoFlags,
    dq_accum: FloatRows,
    batch: Batch,
    C: tl.constexpr,
) -> None:
    """Writes the LSE and delta of the rows that have keys, and clears their sums of dQ."""
    work = any_work_tile(batch, False, C)
    share = share_of(work.sequence, batch)
    begin = tl.maximum(work.first, share.first)
    end = tl.minimum(work.first + C.tile_rows, share.end)
    flag = tl.full([], NO_GRADIENT, tl.int32)
    if share.is_too_long:
        flag += UNSOUND
    elif begin < end:
        saved = Saved(output, residual, logsumexp, grad_output, grad_logsumexp)
        rows = narrowed(work, begin, end)
        flag = preprocess_rows(saved, lse_delta, shifts, deltas, rows, batch.shape, C)
        sums = query_rows(dq_accum, work, work.head, begin, end)
        store_tile(sums, zero_tile(C.tile_rows, C.head_dim), C.head_dim)
    if is_packed(batch):
        PACKED: tl.constexpr = C.as_packed
        store_redo_flag(flag, redo_flags, batch, PACKED)
    else:
        store_redo_flag(flag, redo_flags, batch, C)


@triton.jit
def _unshuffled(tile: tl.tensor) -> tl.tensor:
    """Some families exchange bit 3 of a row's index with bit 4 of a column's."""
    bits = tile.reshape(tile.shape[0] // 16, 2, 8, tile.shape[1] // 32, 2, 16)
    return bits.permute(0, 4, 2, 3, 1, 5).reshape(tile.shape[0], tile.shape[1])


@triton.jit(repr=symbol_of)
def asm_bwd_dq_convert(
    grad_query: Rows, dq_accum: FloatRows, batch: Batch, C: tl.constexpr
) -> None:
    """Rounds the sums to dQ, and fills the rows that AITER's kernel was not given."""
    work = any_work_tile(batch, False, C)
    share = share_of(work.sequence, batch)
    results = query_rows(grad_query, work, work.head, 0, work.queries)
    clear_the_rest(results, work.first, share.first, share.end, C.head_dim, C)
    begin = tl.maximum(work.first, share.first)
    end = tl.minimum(work.first + C.tile_rows, share.end)
    if (begin < end) & ~share.is_too_long:
        sums = query_rows(dq_accum, work, work.head, begin, end)
        tile = load_tile(sums, 0, C.tile_rows, C.head_dim, True)
        if C.unshuffles:
            tile = _unshuffled(tile)
        store_tile(query_rows(grad_query, work, work.head, begin, end), tile, C.head_dim)


@triton.jit
def _finish_keys(
    gradient: Rows,
    parts: Rows,
    work: WorkTile,
    share: Share,
    shape: Shape,
    WIDTH: tl.constexpr,
    C: tl.constexpr,
) -> None:
    results = key_rows(gradient, work, work.head, 0, work.keys)
    key_start = work.sequence.key_start
    clear_the_rest(results, work.first, key_start, share.key_end, WIDTH, C)
    begin = tl.maximum(work.first, key_start)
    end = tl.minimum(work.first + C.tile_rows, share.key_end)
    if (begin < end) & ~share.is_too_long & (parts.row_stride != 0):
        total = zero_tile(C.tile_rows, WIDTH)
        for member in range(shape.heads_per_key_head):
            part = key_rows(parts, work, work.head * shape.heads_per_key_head + member, begin, end)
            total += load_tile(part, 0, C.tile_rows, WIDTH, True).to(tl.float32)
        store_tile(key_rows(gradient, work, work.head, begin, end), total, WIDTH)


@triton.jit(repr=symbol_of)
def asm_bwd_dkdv_reduce(
    grad_key: Rows,
    grad_value: Rows,
    key_parts: Rows,
    value_parts: Rows,
    batch: Batch,
    C: tl.constexpr,
) -> None:
    """Adds up the parts of dK and dV over each group of heads, and fills the keys that no row saw.

    Parts with a row stride of 0 are absent: AITER's kernel wrote the gradients themselves.
    """
    work = any_work_tile(batch, True, C)
    share = share_of(work.sequence, batch)
    _finish_keys(grad_key, key_parts, work, share, batch.shape, C.head_dim, C)
    _finish_keys(grad_value, value_parts, work, share, batch.shape, C.value_dim, C)

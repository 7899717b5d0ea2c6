"""Cuts each sequence's idle last rows off a backward pass, which then takes them for padding.

A row is idle if it sees no key, or if its gradients are zeros and its output is finite. Most masks
hide only padded keys, so only the gradients tell which rows are padding.
"""

import triton
import triton.language as tl

from ..arguments import Batch, Residual, Rows, Shape, StridedValues, Trimmed, symbol_of
from .gradients import Saved, load_live_rows, load_logsumexp_grads, load_logsumexps
from .schedule import WorkTile, work_tile_at
from .seqlens import diagonal_of, padded_info


@triton.jit
def _end_from(
    first: tl.tensor, saved: Saved, tile: WorkTile, shape: Shape, C: tl.constexpr
) -> tl.tensor:
    """Of these rows, without the idle last ones; 0 if all are idle."""
    work = WorkTile(tile.batch, tile.number, tile.head, first, *tile[4:])
    has_keys = load_logsumexps(saved, work, shape, C.tile_rows) != float("-inf")
    end = first * 0
    if tl.max(has_keys.to(tl.int32)) != 0:
        grads = load_live_rows(saved.grad_output, work, C.value_dim, C).to(tl.float32)
        outputs = load_live_rows(saved.output, work, C.value_dim, C).to(tl.float32)
        direct = load_logsumexp_grads(saved.grad_logsumexp, work, C.tile_rows)
        # A NaN or an infinity in either gives a NaN.
        is_zero = (tl.sum(tl.abs(grads + outputs * 0.0), 1) == 0.0) & (direct == 0.0)
        end = tl.max(tl.where(has_keys & ~is_zero, first + 1 + tl.arange(0, C.tile_rows), 0))
    return end


@triton.jit(repr=symbol_of)
def bwd_find_ends(
    output: Rows,
    residual: Residual,
    grad_output: Rows,
    logsumexp: tl.tensor,
    grad_logsumexp: StridedValues,
    batch: Batch,
    trimmed: Trimmed,
    C: tl.constexpr,
) -> None:
    """From a tile's last row up, so that where nothing is idle it reads next to nothing."""
    work, shape = work_tile_at(tl.program_id(0), batch, batch.grid, False, C), batch.shape
    saved = Saved(output, residual, logsumexp, grad_output, grad_logsumexp)
    ROW: tl.constexpr = C.for_one_row
    CHUNK: tl.constexpr = C.in_chunks
    first = tl.minimum(work.first + C.tile_rows, work.sequence.query_length) - 1
    end = _end_from(tl.maximum(first, 0), saved, work, shape, ROW)
    while (end == 0) & (first > work.first):
        first = tl.maximum(first - CHUNK.tile_rows, work.first)
        end = _end_from(first, saved, work, shape, CHUNK)
    place = work.first // C.tile_rows * shape.heads + work.head
    tl.store(trimmed.ends + work.batch * trimmed.tiles + place, end)


@triton.jit(repr=symbol_of)
def bwd_trim(batch: Batch, trimmed: Trimmed, C: tl.constexpr) -> None:
    """The diagonal may depend on the query length, so it is noted before that changes."""
    number, shape = tl.program_id(0).to(tl.int64), batch.shape
    AT_ONCE: tl.constexpr = C.tile_rows
    ends = tl.zeros([AT_ONCE], tl.int32)
    for first in range(0, trimmed.tiles, AT_ONCE):
        places = first + tl.arange(0, AT_ONCE)
        found = tl.load(trimmed.ends + number * trimmed.tiles + places, places < trimmed.tiles, 0)
        ends = tl.maximum(ends, found)
    queries = padded_info(batch.queries, shape.queries, number, False)
    keys = padded_info(batch.keys, shape.keys, number, False)
    pair = trimmed.sequences.to(tl.pointer_type(tl.int64)) + 2 * number
    tl.store(pair, tl.max(ends))
    tl.store(pair + 1, diagonal_of(batch, number, queries.length, keys.length))

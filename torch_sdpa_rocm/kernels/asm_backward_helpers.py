"""The kernels around AITER's backward ones (`csrc/hip/backends/asm_backward.cpp`)."""

import triton
import triton.language as tl

from .arguments import (
    Band,
    FloatRows,
    Grades,
    Packing,
    PerBatch,
    Residual,
    Rows,
    RowValues,
    Shape,
    Slice,
    StridedValues,
    symbol_of,
)
from .asm_shares import Share, clear_the_rest, find_any_place, narrowed, share_of
from .gradients import Saved
from .one_pass import NO_GRADIENT, UNSOUND, store_grade, write_one_pass_terms
from .schedule import Place, key_rows, query_rows
from .tiles import load_tile, store_tile, zero_tile


@triton.jit(repr=symbol_of)
def backward_asm_rows(
    output: Rows,
    residual: Residual,
    grad_output: Rows,
    logsumexp: tl.tensor,
    grad_logsumexp: StridedValues,
    terms: tl.tensor,
    shifts: RowValues,
    deltas: RowValues,
    grades: Grades,
    accumulator: FloatRows,
    key_lengths: PerBatch,
    query_lengths: PerBatch,
    key_starts: PerBatch,
    diagonal_offsets: PerBatch,
    band: Band,
    shape: Shape,
    packing: Packing,
    work: Slice,
    C: tl.constexpr,
) -> None:
    """Writes the terms of the rows that have keys, and clears their accumulator of dQ."""
    place = find_any_place(
        key_lengths,
        query_lengths,
        key_starts,
        diagonal_offsets,
        band,
        shape,
        packing,
        work,
        False,
        C,
    )
    share = share_of(place.sequence, packing)
    begin = tl.maximum(place.first, share.first)
    end = tl.minimum(place.first + C.tile_rows, share.end)
    grade = tl.full([], NO_GRADIENT, tl.int32)
    if share.is_too_long:
        grade += UNSOUND
    elif begin < end:
        saved = Saved(output, residual, logsumexp, grad_output, grad_logsumexp)
        rows = narrowed(place, begin, end)
        grade = write_one_pass_terms(saved, terms, shifts, deltas, rows, shape, C)
        sums = query_rows(accumulator, place, place.head, begin, end)
        store_tile(sums, zero_tile(C.tile_rows, C.head_dim), C.head_dim)
    if packing.is_packed != 0:
        PACKED: tl.constexpr = C.as_packed
        store_grade(grade, grades, shape, work, PACKED)
    else:
        store_grade(grade, grades, shape, work, C)


@triton.jit
def _unshuffled(tile: tl.tensor) -> tl.tensor:
    """gfx1250's kernels exchange bit 3 of a row's index with bit 4 of a column's."""
    bits = tile.reshape(tile.shape[0] // 16, 2, 8, tile.shape[1] // 32, 2, 16)
    return bits.permute(0, 4, 2, 3, 1, 5).reshape(tile.shape[0], tile.shape[1])


@triton.jit(repr=symbol_of)
def backward_asm_query(
    grad_query: Rows,
    accumulator: FloatRows,
    key_lengths: PerBatch,
    query_lengths: PerBatch,
    key_starts: PerBatch,
    diagonal_offsets: PerBatch,
    band: Band,
    shape: Shape,
    packing: Packing,
    work: Slice,
    C: tl.constexpr,
) -> None:
    """Rounds the accumulator to dQ, and fills the rows that AITER's kernel was not given."""
    place = find_any_place(
        key_lengths,
        query_lengths,
        key_starts,
        diagonal_offsets,
        band,
        shape,
        packing,
        work,
        False,
        C,
    )
    share = share_of(place.sequence, packing)
    results = query_rows(grad_query, place, place.head, 0, place.queries)
    clear_the_rest(results, place.first, share.first, share.end, C)
    begin = tl.maximum(place.first, share.first)
    end = tl.minimum(place.first + C.tile_rows, share.end)
    if (begin < end) & ~share.is_too_long:
        sums = query_rows(accumulator, place, place.head, begin, end)
        tile = load_tile(sums, 0, C.tile_rows, C.head_dim, True)
        if C.kind == "backward_asm_unshuffle":
            tile = _unshuffled(tile)
        store_tile(query_rows(grad_query, place, place.head, begin, end), tile, C.head_dim)


@triton.jit
def _finish_keys(
    gradient: Rows, parts: Rows, place: Place, share: Share, shape: Shape, C: tl.constexpr
) -> None:
    results = key_rows(gradient, place, place.head, 0, place.keys)
    key_start = place.sequence.key_start
    clear_the_rest(results, place.first, key_start, share.key_end, C)
    begin = tl.maximum(place.first, key_start)
    end = tl.minimum(place.first + C.tile_rows, share.key_end)
    if (begin < end) & ~share.is_too_long & (parts.row_stride != 0):
        total = zero_tile(C.tile_rows, C.head_dim)
        for member in range(shape.heads_per_key_head):
            part = key_rows(
                parts, place, place.head * shape.heads_per_key_head + member, begin, end
            )
            total += load_tile(part, 0, C.tile_rows, C.head_dim, True).to(tl.float32)
        store_tile(key_rows(gradient, place, place.head, begin, end), total, C.head_dim)


@triton.jit(repr=symbol_of)
def backward_asm_keys(
    grad_key: Rows,
    grad_value: Rows,
    key_parts: Rows,
    value_parts: Rows,
    key_lengths: PerBatch,
    query_lengths: PerBatch,
    key_starts: PerBatch,
    diagonal_offsets: PerBatch,
    band: Band,
    shape: Shape,
    packing: Packing,
    work: Slice,
    C: tl.constexpr,
) -> None:
    """Adds up the parts of dK and dV over each group of heads, and fills the keys that no row saw.

    Parts with a row stride of 0 are absent: AITER's kernel wrote the gradients themselves.
    """
    place = find_any_place(
        key_lengths,
        query_lengths,
        key_starts,
        diagonal_offsets,
        band,
        shape,
        packing,
        work,
        True,
        C,
    )
    share = share_of(place.sequence, packing)
    _finish_keys(grad_key, key_parts, place, share, shape, C)
    _finish_keys(grad_value, value_parts, place, share, shape, C)

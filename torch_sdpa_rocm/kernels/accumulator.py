"""The kernels around a backward pass that adds dQ up in an fp32 buffer."""

import triton
import triton.language as tl

from .arguments import (
    Band,
    FloatRows,
    PerBatch,
    Queue,
    Rows,
    RowValues,
    Scoring,
    Shape,
    Slice,
    StridedValues,
    symbol_of,
)
from .gradients import write_row_terms
from .schedule import find_place, query_rows
from .tiles import load_tile, store_tile, zero_tile


@triton.jit(repr=symbol_of)
def backward_begin(
    output: Rows,
    grad_output: Rows,
    accumulator: FloatRows,
    logsumexp: tl.tensor,
    grad_logsumexp: StridedValues,
    shifts: RowValues,
    deltas: RowValues,
    key_lengths: PerBatch,
    query_lengths: PerBatch,
    key_starts: PerBatch,
    diagonal_offsets: PerBatch,
    band: Band,
    shape: Shape,
    work: Slice,
    queue: Queue,
    C: tl.constexpr,
) -> None:
    """Writes each live row's terms, and clears its sums and the queue."""
    tl.store(queue.taken, 0, tl.program_id(0) == 0)
    place = find_place(
        key_lengths, query_lengths, key_starts, diagonal_offsets, band, shape, work, False, C
    )
    if place.first < place.sequence.query_length:
        write_row_terms(
            output, grad_output, logsumexp, grad_logsumexp, shifts, deltas, place, shape, C
        )
        sums = query_rows(accumulator, place, place.head, place.first, place.sequence.query_length)
        store_tile(sums, zero_tile(C.tile_rows, C.head_dim), C.head_dim)


@triton.jit(repr=symbol_of)
def backward_end(
    accumulator: FloatRows,
    grad_query: Rows,
    key_lengths: PerBatch,
    query_lengths: PerBatch,
    key_starts: PerBatch,
    diagonal_offsets: PerBatch,
    band: Band,
    scoring: Scoring,
    shape: Shape,
    work: Slice,
    C: tl.constexpr,
) -> None:
    """Scales and rounds the sums, and writes zeros to the padded rows."""
    place = find_place(
        key_lengths, query_lengths, key_starts, diagonal_offsets, band, shape, work, False, C
    )
    sums = query_rows(accumulator, place, place.head, place.first, place.sequence.query_length)
    total = load_tile(sums, 0, C.tile_rows, C.head_dim, True) * scoring.scale
    store_tile(
        query_rows(grad_query, place, place.head, place.first, place.queries), total, C.head_dim
    )

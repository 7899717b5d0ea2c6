"""The fp32 buffer in which Hopper's backward kernel adds dQ up, and the kernels around that one."""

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
    Tally,
    symbol_of,
)
from .gradients import write_row_terms
from .schedule import Batch, Place, place_in, query_rows, tiles_per_head
from .tiles import store_tile, zero_tile

ROUNDED_ROWS = tl.constexpr(64)  # in a tile: both kernels that round must count them alike


@triton.jit
def column_summed_at(places: tl.tensor) -> tl.tensor:
    """Each run of 32 is shuffled in fours, which spares the kernel that adds its bank conflicts."""
    shuffled = (places & -32) | (places & 12) << 1 | (places & 16) >> 2 | (places & 3)
    return tl.max_contiguous(tl.multiple_of(shuffled, 4), 4)


@triton.jit
def jobs_done(tally: Tally, batch: tl.tensor, key_head: tl.tensor, shape: Shape) -> tl.tensor:
    return tally.jobs + (batch * shape.heads + key_head)


@triton.jit
def round_rows(
    accumulator: FloatRows,
    grad_query: Rows,
    place: Place,
    rows: tl.tensor,
    places: tl.tensor,
    scoring: Scoring,
    C: tl.constexpr,
) -> None:
    """Writes a tile of dQ, with zeros in its padded rows, as many `rows` at a time."""
    sums = query_rows(accumulator, place, place.head, place.first, place.sequence.query_length)
    grads = query_rows(grad_query, place, place.head, place.first, place.queries)
    sources = rows[:, None] * C.head_dim + places[None, :]
    targets = rows[:, None] * grads.row_stride + column_summed_at(places)[None, :]
    for first in range(0, tl.minimum(C.tile_rows, grads.rows), rows.shape[0]):
        is_live, is_row = rows[:, None] < sums.rows - first, rows[:, None] < grads.rows - first
        total = tl.load(
            sums.data + first * C.head_dim + sources, is_live, 0.0, cache_modifier=".cg"
        )
        tl.store(grads.data + first * grads.row_stride + targets, total * scoring.scale, is_row)


@triton.jit
def tiles_of_rows(shape: Shape, work: Slice, C: tl.constexpr) -> tl.tensor:
    """`work` counts key heads."""
    return work.pairs * shape.heads_per_key_head * tiles_per_head(shape, False, C)


@triton.jit
def place_of_rows(index: tl.tensor, batch: Batch, C: tl.constexpr) -> Place:
    work, group = batch.work, batch.shape.heads_per_key_head
    of_rows = Slice(work.first_batch, work.first_head, work.pairs * group, group, work.order)
    return place_in(index, batch, of_rows, False, C)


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
    tally: Tally,
    C: tl.constexpr,
) -> None:
    """Writes each live row's terms, and clears its sums, the queue and the tally."""
    tl.store(queue.taken, 0, tl.program_id(0) == 0)
    batch = Batch(key_lengths, query_lengths, key_starts, diagonal_offsets, band, shape, work)
    # Backwards, which leaves in cache what the next kernel needs first.
    place = place_in(tl.num_programs(0) - 1 - tl.program_id(0), batch, work, False, C)
    tl.store(jobs_done(tally, place.batch, place.head, shape), 0)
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
    tally: Tally,
    C: tl.constexpr,
) -> None:
    """Scales and rounds the sums, and writes zeros to the padded rows.

    The kernel before has dealt the tiles out to its workgroups, and each has done its first few.
    """
    batch = Batch(key_lengths, query_lengths, key_starts, diagonal_offsets, band, shape, work)
    tl.static_assert(C.tile_rows == ROUNDED_ROWS)
    rows, places = tl.arange(0, 4096 // C.head_dim), tl.arange(0, C.head_dim)
    owner = tl.program_id(0) % tally.workgroups
    first = tl.load(tally.rows + owner) + (tl.program_id(0) - owner)
    for index in range(first, tiles_of_rows(shape, work, C), tl.num_programs(0)):
        place = place_of_rows(index, batch, C)
        round_rows(accumulator, grad_query, place, rows, places, scoring, C)

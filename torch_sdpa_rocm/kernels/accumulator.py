"""The fp32 buffer in which Hopper's backward kernel adds dQ up, and the kernels around that one."""

import triton
import triton.language as tl

from .arguments import (
    Band,
    FloatRows,
    Grades,
    PerBatch,
    Queue,
    Residual,
    Rows,
    RowValues,
    Scoring,
    Shape,
    Slice,
    StridedValues,
    Tally,
    symbol_of,
)
from .bounds import Sequence
from .chaining import await_earlier_kernel, let_next_kernel_start
from .gradients import Saved
from .one_pass import NO_GRADIENT, store_grade, write_one_pass_terms
from .ordering import rank_sequence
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
    return tally.jobs + 2 * (batch * shape.heads + key_head)


@triton.jit
def steps_stored(tally: Tally, batch: tl.tensor, key_head: tl.tensor, shape: Shape) -> tl.tensor:
    return jobs_done(tally, batch, key_head, shape) + 1


@triton.jit
def first_job_stores(sequence: Sequence, C: tl.constexpr) -> tl.tensor:
    """If every live row sees key 0, then the sums need no clearing."""
    is_kept = (sequence.key_start == 0) & (sequence.key_length > 0)
    is_in_band = (sequence.band_high >= 0) & (sequence.query_length + sequence.band_low <= 1)
    # In a packed batch, a sequence's other jobs follow the first too closely.
    return is_kept & is_in_band & (not C.packed)


@triton.jit
def round_rows(
    accumulator: FloatRows,
    grad_query: Rows,
    place: Place,
    begin: tl.tensor,
    end: tl.tensor,
    rows: tl.tensor,
    places: tl.tensor,
    scoring: Scoring,
) -> None:
    """Writes part of a tile of dQ, with zeros in its padded rows, as many `rows` at a time."""
    WIDTH: tl.constexpr = places.shape[0]
    sums = query_rows(accumulator, place, place.head, place.first, place.sequence.query_length)
    grads = query_rows(grad_query, place, place.head, place.first, place.queries)
    sources = rows[:, None] * WIDTH + places[None, :]
    targets = rows[:, None] * grads.row_stride + column_summed_at(places)[None, :]
    for first in range(begin, tl.minimum(end, grads.rows), rows.shape[0]):
        is_live, is_row = rows[:, None] < sums.rows - first, rows[:, None] < grads.rows - first
        total = tl.load(sums.data + first * WIDTH + sources, is_live, 0.0, cache_modifier=".cg")
        tl.store(grads.data + first * grads.row_stride + targets, total * scoring.scale, is_row)


@triton.jit
def rotated(index: tl.tensor, tiles: tl.tensor) -> tl.tensor:
    """Without this, a workgroup that strides over the tiles may meet only padding, or none."""
    head = index // tiles
    return head * tiles + (index % tiles + head) % tiles


@triton.jit
def tiles_of_rows(shape: Shape, work: Slice, C: tl.constexpr) -> tl.tensor:
    """`work` counts key heads."""
    return work.pairs * shape.heads_per_key_head * tiles_per_head(shape, False, C)


@triton.jit
def place_of_rows(index: tl.tensor, batch: Batch, C: tl.constexpr) -> Place:
    work, group = batch.work, batch.shape.heads_per_key_head
    of_rows = Slice(
        work.first_batch, work.first_head, work.pairs * group, group, work.dies, work.order
    )
    index = rotated(index, tiles_per_head(batch.shape, False, C))
    return place_in(index, batch, of_rows, False, C)


@triton.jit(repr=symbol_of)
def backward_begin(
    output: Rows,
    residual: Residual,
    grad_output: Rows,
    accumulator: FloatRows,
    logsumexp: tl.tensor,
    grad_logsumexp: StridedValues,
    shifts: RowValues,
    deltas: RowValues,
    grades: Grades,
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
    """Writes each live row's terms, ranks the sequences, and clears what is added to next."""
    let_next_kernel_start()
    tl.store(queue.taken, 0, tl.program_id(0) == 0)
    batch = Batch(key_lengths, query_lengths, key_starts, diagonal_offsets, band, shape, work)
    if (work.order.to(tl.int64) != 0) & (tl.program_id(0) < shape.batch):
        rank_sequence(key_lengths, query_lengths, key_starts, band, shape, work, C)
    no_order = tl.full([], 0, tl.int64).to(work.order.dtype)
    unranked = Slice(
        work.first_batch, work.first_head, work.pairs, work.heads_per_die, work.dies, no_order
    )
    # Backwards, which leaves in cache what the next kernel needs first, unless it ranks them.
    place = place_in(tl.num_programs(0) - 1 - tl.program_id(0), batch, unranked, False, C)
    tl.store(jobs_done(tally, place.batch, place.head, shape) + tl.arange(0, 2), 0)
    grade = tl.full([], NO_GRADIENT, tl.int32)
    if place.first < place.sequence.query_length:
        saved = Saved(output, residual, logsumexp, grad_output, grad_logsumexp)
        grade = write_one_pass_terms(saved, None, shifts, deltas, place, shape, C)
        if not first_job_stores(place.sequence, C):
            end = place.sequence.query_length
            sums = query_rows(accumulator, place, place.head, place.first, end)
            store_tile(sums, zero_tile(C.tile_rows, C.head_dim), C.head_dim)
    store_grade(grade, grades, shape, work, C)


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
    """Scales and rounds the sums, in the tiles that have a live row.

    The kernel before has dealt the tiles out to its workgroups, and each has done its first few.
    """
    batch = Batch(key_lengths, query_lengths, key_starts, diagonal_offsets, band, shape, work)
    tl.static_assert(C.tile_rows == ROUNDED_ROWS)
    rows, places = tl.arange(0, 4096 // C.head_dim), tl.arange(0, C.head_dim)
    await_earlier_kernel()
    owner = tl.program_id(0) % tally.workgroups
    first = tl.load(tally.rows + owner) + (tl.program_id(0) - owner)
    for index in range(first, tiles_of_rows(shape, work, C), tl.num_programs(0)):
        place = place_of_rows(index, batch, C)
        if place.first < place.sequence.query_length:
            round_rows(accumulator, grad_query, place, 0, C.tile_rows, rows, places, scoring)

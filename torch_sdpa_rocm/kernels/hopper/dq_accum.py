"""The fp32 buffer in which the backward kernel adds dQ up, and the kernels around that one."""

import triton
import triton.language as tl

from ..arguments import (
    Batch,
    Bias,
    BiasCells,
    Dropout,
    FloatRows,
    Grid,
    Progress,
    Queue,
    RedoFlags,
    Residual,
    Rows,
    RowValues,
    Scoring,
    Shape,
    Sinks,
    StridedValues,
    symbol_of,
)
from ..common.gradients import Saved
from ..common.one_pass import Extras, preprocess_tile, store_redo_flag, sums_stride
from ..common.ordering import rank_sequence
from ..common.schedule import WorkTile, query_rows, tiles_per_head, work_tile_at
from ..common.seqlens import Sequence
from ..common.tiles import within
from .dependent_launch import await_earlier_kernel, let_next_kernel_start

ROUNDED_ROWS = tl.constexpr(64)  # in a tile: both kernels that round must count them alike


@triton.jit
def column_summed_at(places: tl.tensor) -> tl.tensor:
    """Each run of 32 is shuffled in fours, which spares the kernel that adds its bank conflicts."""
    shuffled = (places & -32) | (places & 12) << 1 | (places & 16) >> 2 | (places & 3)
    return tl.max_contiguous(tl.multiple_of(shuffled, 4), 4)


@triton.jit
def tiles_done(
    progress: Progress, batch: tl.tensor, key_head: tl.tensor, shape: Shape
) -> tl.tensor:
    return progress.work_tiles + 2 * (batch * shape.heads + key_head)


@triton.jit
def steps_stored(
    progress: Progress, batch: tl.tensor, key_head: tl.tensor, shape: Shape
) -> tl.tensor:
    return tiles_done(progress, batch, key_head, shape) + 1


@triton.jit
def first_tile_stores(sequence: Sequence, C: tl.constexpr) -> tl.tensor:
    """If every live row sees key 0, then the sums need no clearing."""
    is_kept = (sequence.key_start == 0) & (sequence.key_length > 0)
    is_in_band = (sequence.band_high >= 0) & (sequence.query_length + sequence.band_low <= 1)
    # In a packed batch, a sequence's other work tiles follow the first too closely.
    return is_kept & is_in_band & (not C.packed) & (not C.has_bias)


@triton.jit
def round_rows(
    dq_accum: FloatRows,
    grad_query: Rows,
    work: WorkTile,
    begin: tl.tensor,
    end: tl.tensor,
    rows: tl.tensor,
    places: tl.tensor,
    scoring: Scoring,
    C: tl.constexpr,
) -> None:
    """Writes part of a tile of dQ, with zeros in its padded rows, as many `rows` at a time."""
    WIDTH: tl.constexpr = sums_stride(C)
    sums = query_rows(dq_accum, work, work.head, work.first, work.sequence.query_length)
    grads = query_rows(grad_query, work, work.head, work.first, work.queries)
    sources = rows[:, None] * WIDTH + places[None, :]
    columns = column_summed_at(places)[None, :]
    targets = rows[:, None] * grads.row_stride + columns
    for first in range(begin, tl.minimum(end, grads.rows), rows.shape[0]):
        is_live, is_row = rows[:, None] < sums.rows - first, rows[:, None] < grads.rows - first
        is_live = within(is_live, places[None, :], WIDTH)
        total = tl.load(sums.data + first * WIDTH + sources, is_live, 0.0, cache_modifier=".cg")
        tl.store(
            grads.data + first * grads.row_stride + targets,
            total * scoring.scale,
            within(is_row, columns, C.head_dim),
        )


@triton.jit
def rotated(index: tl.tensor, tiles: tl.tensor) -> tl.tensor:
    """Without this, a workgroup that strides over the tiles may meet only padding, or none."""
    head = index // tiles
    return head * tiles + (index % tiles + head) % tiles


@triton.jit
def tiles_of_rows(shape: Shape, grid: Grid, C: tl.constexpr) -> tl.tensor:
    """`grid` counts key heads."""
    return grid.pairs * shape.heads_per_key_head * tiles_per_head(shape, False, C)


@triton.jit
def row_tile_at(index: tl.tensor, batch: Batch, C: tl.constexpr) -> WorkTile:
    grid, group = batch.grid, batch.shape.heads_per_key_head
    of_rows = Grid(
        grid.first_batch, grid.first_head, grid.pairs * group, group, grid.xcds, grid.order
    )
    index = rotated(index, tiles_per_head(batch.shape, False, C))
    return work_tile_at(index, batch, of_rows, False, C)


@triton.jit(repr=symbol_of)
def bwd_preprocess(
    output: Rows,
    residual: Residual,
    grad_output: Rows,
    dq_accum: FloatRows,
    logsumexp: tl.tensor,
    grad_logsumexp: StridedValues,
    shifts: RowValues,
    deltas: RowValues,
    redo_flags: RedoFlags,
    query: Rows,
    bias: Bias,
    bias_cells: BiasCells,
    dropout: Dropout,
    sinks: Sinks,
    lse_delta: tl.tensor,
    batch: Batch,
    queue: Queue,
    progress: Progress,
    C: tl.constexpr,
) -> None:
    """Writes each live row's LSE and delta, ranks the sequences, and clears what is added to."""
    let_next_kernel_start()
    shape, grid = batch.shape, batch.grid
    tl.store(queue.taken, 0, tl.program_id(0) == 0)
    if (grid.order.to(tl.int64) != 0) & (tl.program_id(0) < shape.batch):
        rank_sequence(batch, C, bias_cells if C.extras else None)
    no_order = tl.full([], 0, tl.int64).to(grid.order.dtype)
    unranked = Grid(
        grid.first_batch, grid.first_head, grid.pairs, grid.heads_per_xcd, grid.xcds, no_order
    )
    # Backwards, which leaves in cache what the next kernel needs first, unless it ranks them.
    work = work_tile_at(tl.num_programs(0) - 1 - tl.program_id(0), batch, unranked, False, C)
    tl.store(tiles_done(progress, work.batch, work.head, shape) + tl.arange(0, 2), 0)
    saved = Saved(output, residual, logsumexp, grad_output, grad_logsumexp)
    clears = ~first_tile_stores(work.sequence, C) | (bias.data.to(tl.int64) != 0)
    extras = Extras(query, bias, dropout, sinks, lse_delta)
    flag = preprocess_tile(saved, extras, shifts, deltas, dq_accum, clears, work, shape, C)
    store_redo_flag(flag, redo_flags, batch, C)


@triton.jit(repr=symbol_of)
def bwd_postprocess(
    dq_accum: FloatRows,
    grad_query: Rows,
    batch: Batch,
    scoring: Scoring,
    progress: Progress,
    C: tl.constexpr,
) -> None:
    """Scales and rounds the sums, in the tiles that have a live row.

    The kernel before has dealt the tiles out to its workgroups, and each has done its first few.
    """
    tl.static_assert(C.tile_rows == ROUNDED_ROWS)
    rows, places = tl.arange(0, 4096 // C.head_width), tl.arange(0, C.head_width)
    await_earlier_kernel()
    owner = tl.program_id(0) % progress.workgroups
    first = tl.load(progress.rows + owner) + (tl.program_id(0) - owner)
    for index in range(first, tiles_of_rows(batch.shape, batch.grid, C), tl.num_programs(0)):
        work = row_tile_at(index, batch, C)
        if work.first < work.sequence.query_length:
            round_rows(dq_accum, grad_query, work, 0, C.tile_rows, rows, places, scoring, C)

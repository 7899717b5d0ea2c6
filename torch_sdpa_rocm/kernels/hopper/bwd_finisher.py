"""The warp of the backward kernel that clears the tiles that are padding, and then rounds dQ.

Rounding is the work of `bwd_postprocess`, which is left with what this warp does not reach.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..arguments import Batch, BiasCells, FloatRows, Progress
from ..common.gluon_scores import Modifiers
from ..common.schedule import key_rows, query_rows, tiles_per_head
from .bwd_buffers import Buffers
from .bwd_order import Gradients
from .channel import along_lanes, uniform
from .dependent_launch import await_earlier_kernel
from .dq_accum import ROUNDED_ROWS, rotated, round_rows, row_tile_at, tiles_done, tiles_of_rows
from .products import memory_layout
from .scheduler import clear_tile, is_empty, queued_tile_at

PAUSE = gl.constexpr("nanosleep.u32 1000; mov.b32 $0, 0;")
# It looks whether to stop after this many rows, so that it never holds up the kernel's end.
ROWS_BETWEEN_LOOKS = gl.constexpr(16)


@gluon.jit
def _is_set(flag: gl.shared_memory_descriptor) -> gl.tensor:
    return uniform(gl.max(flag.load(along_lanes(1)), 0)) != 0


@gluon.jit
def _clear_padding(
    batch: Batch, cells: BiasCells, gradients: Gradients, progress: Progress, C: gl.constexpr
) -> None:
    tiles = tiles_per_head(batch.shape, True, C)
    for index in range(gl.program_id(0), batch.grid.pairs * tiles, gl.num_programs(0)):
        queued = queued_tile_at(rotated(index, tiles), batch, cells, True, C)
        if is_empty(queued):
            work = queued.work
            gl.atomic_add(
                tiles_done(progress, work.batch, work.head, batch.shape), 1, sem="relaxed"
            )
            keys = key_rows(gradients.key, work, work.head, work.first, work.keys)
            clear_tile(keys, C.head_dim, C)
            values = key_rows(gradients.value, work, work.head, work.first, work.keys)
            clear_tile(values, C.value_dim, C)

    BY_ROWS: gl.constexpr = C.transposed
    count = tiles_of_rows(batch.shape, batch.grid, BY_ROWS)
    for index in range(gl.program_id(0), count, gl.num_programs(0)):
        work = row_tile_at(index, batch, BY_ROWS)
        if work.first >= work.sequence.query_length:
            rows = query_rows(gradients.query, work, work.head, work.first, work.queries)
            clear_tile(rows, C.head_dim, BY_ROWS)


@gluon.jit
def finish_tiles(
    buffers: Buffers,
    batch: Batch,
    dq_accum: FloatRows,
    gradients: Gradients,
    progress: Progress,
    of: Modifiers,
    C: gl.constexpr,
) -> None:
    """Rounding stops with its own workgroup, so it never waits for one that cannot start."""
    await_earlier_kernel()
    _clear_padding(batch, of.cells, gradients, progress, C)

    BY_ROWS: gl.constexpr = C.transposed
    gl.static_assert(BY_ROWS.tile_rows == ROUNDED_ROWS)
    layout: gl.constexpr = memory_layout(C.head_width, 1, 4)
    rows = gl.arange(0, 256 // C.head_width, gl.SliceLayout(1, layout))
    places = gl.arange(0, C.head_width, gl.SliceLayout(0, layout))
    shape = batch.shape
    key_tiles = tiles_per_head(shape, True, C)
    index = gl.program_id(0)
    while (index < tiles_of_rows(shape, batch.grid, BY_ROWS)) & _is_set(buffers.is_loading):
        work = row_tile_at(index, batch, BY_ROWS)
        done = tiles_done(progress, work.batch, work.head // shape.heads_per_key_head, shape)
        if work.first >= work.sequence.query_length:
            index += gl.num_programs(0)
        elif uniform(gl.load(done, volatile=True)) == key_tiles:
            # Polling this way would keep clearing L1, and with it the other warps' spills. The
            # difference is 0, but Triton drops such a read unless its result is used.
            begin = uniform(gl.atomic_add(done, 0, sem="acquire")) - key_tiles
            while (begin < ROUNDED_ROWS) & _is_set(buffers.is_loading):
                end = begin + ROWS_BETWEEN_LOOKS
                round_rows(dq_accum, gradients.query, work, begin, end, rows, places, of.scoring, C)
                begin = end
            index += gl.where(begin == ROUNDED_ROWS, gl.num_programs(0), 0)
        else:
            gl.inline_asm_elementwise(PAUSE, "=r", [], gl.int32, is_pure=False, pack=1)
    gl.store(progress.rows + gl.program_id(0), index)

"""The warp of the backward kernel that rounds dQ for the heads that are done.

That is the work of `backward_end`, which is left with what this warp does not reach.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..accumulator import ROUNDED_ROWS, jobs_done, place_of_rows, round_rows, tiles_of_rows
from ..arguments import FloatRows, Rows, Scoring, Tally
from ..schedule import Batch, tiles_per_head
from .backward_jobs import Buffers
from .channel import along_lanes, uniform
from .products import memory_layout

PAUSE = gl.constexpr("nanosleep.u32 2000; mov.b32 $0, 0;")


@gluon.jit
def _is_set(flag: gl.shared_memory_descriptor) -> gl.tensor:
    return uniform(gl.max(flag.load(along_lanes(1)), 0)) != 0


@gluon.jit
def finish_rows(
    buffers: Buffers,
    batch: Batch,
    accumulator: FloatRows,
    grad_query: Rows,
    tally: Tally,
    scoring: Scoring,
    C: gl.constexpr,
) -> None:
    """Stops with its own workgroup, so it never waits for one that cannot start."""
    BY_ROWS: gl.constexpr = C.transposed
    gl.static_assert(BY_ROWS.tile_rows == ROUNDED_ROWS)
    layout: gl.constexpr = memory_layout(C.head_dim, 1, 4)
    rows = gl.arange(0, 256 // C.head_dim, gl.SliceLayout(1, layout))
    places = gl.arange(0, C.head_dim, gl.SliceLayout(0, layout))
    shape = batch.shape
    jobs_per_head = tiles_per_head(shape, True, C)
    index = gl.program_id(0)
    while (index < tiles_of_rows(shape, batch.work, BY_ROWS)) & _is_set(buffers.is_loading):
        place = place_of_rows(index, batch, BY_ROWS)
        done = jobs_done(tally, place.batch, place.head // shape.heads_per_key_head, shape)
        if uniform(gl.load(done, volatile=True)) == jobs_per_head:
            # Polling this way would keep clearing L1, and with it the other warps' spills.
            gl.atomic_add(done, 0, sem="acquire")
            round_rows(accumulator, grad_query, place, rows, places, scoring, BY_ROWS)
            index += gl.num_programs(0)
        else:
            gl.inline_asm_elementwise(PAUSE, "=r", [], gl.int32, is_pure=False, pack=1)
    gl.store(tally.rows + gl.program_id(0), index)

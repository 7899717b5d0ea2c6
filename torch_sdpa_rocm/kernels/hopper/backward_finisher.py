"""The warp of the backward kernel that clears the tiles that are padding, and then rounds dQ.

Rounding is the work of `backward_end`, which is left with what this warp does not reach.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..accumulator import ROUNDED_ROWS, jobs_done, place_of_rows, rotated, round_rows, tiles_of_rows
from ..arguments import FloatRows, Scoring, Tally
from ..chaining import await_earlier_kernel
from ..schedule import Batch, key_rows, query_rows, tiles_per_head
from .backward_buffers import Buffers
from .backward_jobs import Gradients
from .channel import along_lanes, uniform
from .jobs import clear_tile, is_empty, job_at
from .products import memory_layout

PAUSE = gl.constexpr("nanosleep.u32 1000; mov.b32 $0, 0;")
# It looks whether to stop after this many rows, so that it never holds up the kernel's end.
ROWS_BETWEEN_LOOKS = gl.constexpr(16)


@gluon.jit
def _is_set(flag: gl.shared_memory_descriptor) -> gl.tensor:
    return uniform(gl.max(flag.load(along_lanes(1)), 0)) != 0


@gluon.jit
def _clear_padding(batch: Batch, gradients: Gradients, tally: Tally, C: gl.constexpr) -> None:
    tiles = tiles_per_head(batch.shape, True, C)
    for index in range(gl.program_id(0), batch.work.pairs * tiles, gl.num_programs(0)):
        job = job_at(rotated(index, tiles), batch, True, C)
        if is_empty(job):
            place = job.place
            gl.atomic_add(jobs_done(tally, place.batch, place.head, batch.shape), 1, sem="relaxed")
            clear_tile(key_rows(gradients.key, place, place.head, place.first, place.keys), C)
            clear_tile(key_rows(gradients.value, place, place.head, place.first, place.keys), C)

    BY_ROWS: gl.constexpr = C.transposed
    count = tiles_of_rows(batch.shape, batch.work, BY_ROWS)
    for index in range(gl.program_id(0), count, gl.num_programs(0)):
        place = place_of_rows(index, batch, BY_ROWS)
        if place.first >= place.sequence.query_length:
            rows = query_rows(gradients.query, place, place.head, place.first, place.queries)
            clear_tile(rows, BY_ROWS)


@gluon.jit
def finish_tiles(
    buffers: Buffers,
    batch: Batch,
    accumulator: FloatRows,
    gradients: Gradients,
    tally: Tally,
    scoring: Scoring,
    C: gl.constexpr,
) -> None:
    """Rounding stops with its own workgroup, so it never waits for one that cannot start."""
    await_earlier_kernel()
    _clear_padding(batch, gradients, tally, C)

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
        if place.first >= place.sequence.query_length:
            index += gl.num_programs(0)
        elif uniform(gl.load(done, volatile=True)) == jobs_per_head:
            # Polling this way would keep clearing L1, and with it the other warps' spills. The
            # difference is 0, but Triton drops such a read unless its result is used.
            begin = uniform(gl.atomic_add(done, 0, sem="acquire")) - jobs_per_head
            while (begin < ROUNDED_ROWS) & _is_set(buffers.is_loading):
                end = begin + ROWS_BETWEEN_LOOKS
                round_rows(accumulator, gradients.query, place, begin, end, rows, places, scoring)
                begin = end
            index += gl.where(begin == ROUNDED_ROWS, gl.num_programs(0), 0)
        else:
            gl.inline_asm_elementwise(PAUSE, "=r", [], gl.int32, is_pure=False, pack=1)
    gl.store(tally.rows + gl.program_id(0), index)

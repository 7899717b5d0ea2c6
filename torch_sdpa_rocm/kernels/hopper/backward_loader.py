"""The warp of the backward kernel that loads the tiles."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..arguments import Rows, RowValues, Shape
from ..schedule import Place, key_rows, values_of_head
from .backward_jobs import Buffers, Step, count_steps, first_step, rows_of, step_after
from .channel import along_lanes, await_empty, next_turn
from .copy_engine import Described, barrier, describe, start_load
from .jobs import Job, ask_for_job, exists, receive_job

# The next job is asked for when this many steps are left to load.
NOTICE = gl.constexpr(4)


class Sources(NamedTuple):
    query: Described
    key: Described
    value: Described
    grad_output: Described
    shifts: RowValues
    deltas: RowValues


@gluon.jit
def _load_step(
    sources: Sources, buffers: Buffers, turn: gl.tensor, job: Job, step: Step, C: gl.constexpr
) -> gl.tensor:
    rows = step.row + gl.arange(0, C.tile_keys, along_lanes(1))
    is_live = rows < job.span.end
    shifts = gl.load(values_of_head(sources.shifts, job.place, step.head) + rows, is_live, 0.0)
    deltas = gl.load(values_of_head(sources.deltas, job.place, step.head) + rows, is_live, 0.0)
    slot = await_empty(buffers.step_ring, turn)
    filled, query, grads = buffers.step_ring.filled.index(slot), sources.query, sources.grad_output
    start_load(query, rows_of(query.tensor, step, job), filled, buffers.query_tiles.index(slot))
    start_load(grads, rows_of(grads.tensor, step, job), filled, buffers.grad_tiles.index(slot))
    buffers.shifts.index(slot).store(-shifts)
    buffers.deltas.index(slot).store(deltas)
    barrier()
    mbarrier.expect(filled, 2 * query.descriptor.block_type.nbytes)
    return next_turn(buffers.step_ring, turn)


@gluon.jit
def _load_keys(sources: Sources, buffers: Buffers, turn: gl.tensor, place: Place) -> gl.tensor:
    end = place.sequence.key_length
    keys = key_rows(sources.key.tensor, place, place.head, place.first, end)
    values = key_rows(sources.value.tensor, place, place.head, place.first, end)
    slot = await_empty(buffers.key_ring, turn)
    filled = buffers.key_ring.filled.index(slot)
    mbarrier.expect(filled, 2 * sources.key.descriptor.block_type.nbytes)
    start_load(sources.key, keys, filled, buffers.key_tiles.index(slot))
    start_load(sources.value, values, filled, buffers.value_tiles.index(slot))
    return next_turn(buffers.key_ring, turn)


@gluon.jit
def load_jobs(
    buffers: Buffers,
    query: Rows,
    key: Rows,
    value: Rows,
    grad_output: Rows,
    shifts: RowValues,
    deltas: RowValues,
    shape: Shape,
    C: gl.constexpr,
) -> None:
    HAS_SPARE_SLOT: gl.constexpr = buffers.key_tiles.shape[0] > 1
    heads = shape.heads_per_key_head
    sources = Sources(
        describe(query, C.tile_keys, C.head_dim),
        describe(key, C.tile_rows, C.head_dim),
        describe(value, C.tile_rows, C.head_dim),
        describe(grad_output, C.tile_keys, C.head_dim),
        shifts,
        deltas,
    )
    key_turn, step_turn = heads * 0, heads * 0
    job, job_turn = receive_job(buffers.jobs, heads * 0)
    while exists(job):
        step, steps = first_step(job, heads), count_steps(job, heads, C)
        if HAS_SPARE_SLOT:
            key_turn = _load_keys(sources, buffers, key_turn, job.place)
        for number in range(steps):
            ask_for_job(buffers.jobs, number == gl.maximum(steps - NOTICE, 0))
            step_turn = _load_step(sources, buffers, step_turn, job, step, C)
            if not HAS_SPARE_SLOT and number == 0:  # The keys' slot is the last to come free.
                key_turn = _load_keys(sources, buffers, key_turn, job.place)
            step = step_after(step, job, C)
        job, job_turn = receive_job(buffers.jobs, job_turn)
    buffers.is_loading.store(gl.zeros([1], gl.int32, along_lanes(1)))

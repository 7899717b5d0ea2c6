"""The warp of the backward kernel that takes jobs from the queue and loads their tiles."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..arguments import Band, PerBatch, Queue, RowValues, Shape, Slice
from ..bounds import row_span
from ..schedule import place_of, tiles_per_head, values_of_head
from .backward_jobs import (
    Buffers,
    Job,
    Step,
    corner_of,
    first_step,
    is_part_of,
    step_after,
    to_message,
)
from .channel import along_lanes, await_empty, next_turn, send, uniform
from .copy_engine import barrier, corner, start_load


class Sources(NamedTuple):
    query: tma.tensor_descriptor
    key: tma.tensor_descriptor
    value: tma.tensor_descriptor
    grad_output: tma.tensor_descriptor
    shifts: RowValues
    deltas: RowValues


@gluon.jit
def _load_step(
    sources: Sources, buffers: Buffers, turn: gl.tensor, job: Job, step: Step, C: gl.constexpr
) -> gl.tensor:
    rows = step.row + gl.arange(0, C.tile_keys, along_lanes(1))
    exists = rows < job.span.end
    shifts = gl.load(values_of_head(sources.shifts, job.place, step.head) + rows, exists, 0.0)
    deltas = gl.load(values_of_head(sources.deltas, job.place, step.head) + rows, exists, 0.0)
    slot = await_empty(buffers.step_ring, turn)
    filled, place = buffers.step_ring.filled.index(slot), corner_of(step, job, sources.query)
    start_load(sources.query, place, filled, buffers.query_tiles.index(slot))
    start_load(sources.grad_output, place, filled, buffers.grad_tiles.index(slot))
    buffers.shifts.index(slot).store(shifts)
    buffers.deltas.index(slot).store(deltas)
    barrier()
    mbarrier.expect(filled, 2 * sources.query.block_type.nbytes)
    return next_turn(buffers.step_ring, turn)


@gluon.jit
def _load_keys(sources: Sources, buffers: Buffers, turn: gl.tensor, job: Job) -> gl.tensor:
    slot = await_empty(buffers.job_ring, turn)
    filled, origin = buffers.job_ring.filled.index(slot), job.place.key_origin
    end = origin + job.place.sequence.key_length
    place = corner(sources.key, job.place.batch, job.place.head, origin + job.place.first, end)
    mbarrier.expect(filled, 2 * sources.key.block_type.nbytes)
    start_load(sources.key, place, filled, buffers.key_tiles.index(slot))
    start_load(sources.value, place, filled, buffers.value_tiles.index(slot))
    return next_turn(buffers.job_ring, turn)


@gluon.jit
def load_jobs(
    sources: Sources,
    buffers: Buffers,
    key_lengths: PerBatch,
    query_lengths: PerBatch,
    key_starts: PerBatch,
    diagonal_offsets: PerBatch,
    band: Band,
    shape: Shape,
    work: Slice,
    queue: Queue,
    C: gl.constexpr,
) -> None:
    """A message whose first word is negative says that the queue is empty."""
    heads = shape.heads_per_key_head
    message_turn, job_turn, step_turn = heads * 0, heads * 0, heads * 0
    index = uniform(gl.atomic_add(queue.taken, 1, sem="relaxed"))
    while index < work.pairs * tiles_per_head(shape, True, C):
        place = place_of(
            index,
            key_lengths,
            query_lengths,
            key_starts,
            diagonal_offsets,
            band,
            shape,
            work,
            True,
            C,
        )
        job = Job(place, row_span(place.sequence, place.first, C))
        message_turn = send(buffers.jobs, message_turn, to_message(job))
        step = first_step(job, heads)
        if is_part_of(step, job, heads):
            # The keys' buffers are the last to come free.
            step_turn = _load_step(sources, buffers, step_turn, job, step, C)
            job_turn = _load_keys(sources, buffers, job_turn, job)
            step = step_after(step, job, C)
            while is_part_of(step, job, heads):
                step_turn = _load_step(sources, buffers, step_turn, job, step, C)
                step = step_after(step, job, C)
        index = uniform(gl.atomic_add(queue.taken, 1, sem="relaxed"))
    send(buffers.jobs, message_turn, (heads * 0 - 1,))

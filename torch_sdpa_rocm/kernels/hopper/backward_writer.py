"""The warp of the backward kernel that sends the groups' results to memory.

Where a head's first job visits all rows, it stores its dQ and the others add theirs behind it. That
job was dealt before them, so it is running, and it waits for none.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..accumulator import first_job_stores, jobs_done, steps_stored
from ..arguments import FloatRows, Shape, Tally
from ..schedule import Place, key_rows
from ..tiles import Matrix
from .backward_buffers import Buffers, first_pairs, given_to_keys, pair_at
from .backward_jobs import (
    GROUP_KEYS,
    Gradients,
    Step,
    count_steps,
    first_step,
    has_share,
    rows_of,
    share_phase,
    step_after,
)
from .channel import along_lanes, await_filled, release, uniform
from .copy_engine import Described, await_writes, barrier, describe, start_adding, start_store
from .jobs import Job, exists, receive_job

# The first job counts its stores this many steps at a time: a fence takes nearly as long as a step.
REPORTED_STEPS = gl.constexpr(4)


@gluon.jit
def _steps_needed(job: Job, step: Step, heads: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Of the head's first job, to have stored this step's rows."""
    tiles_above = (job.place.sequence.query_length - 1) // C.tile_keys - step.row // C.tile_keys
    return (tiles_above - job.place.head) * heads + step.head + 1


@gluon.jit
def _send_sums(
    buffers: Buffers,
    sums: Described,
    job: Job,
    step_turn: gl.tensor,
    stored: gl.tensor,
    heads: gl.tensor,
    C: gl.constexpr,
) -> None:
    GROUPS: gl.constexpr = C.tile_rows // GROUP_KEYS
    is_led = first_job_stores(job.place.sequence, C)
    stores = is_led & (job.place.first == 0)
    step, steps = first_step(job, heads, C), count_steps(job, heads, C)
    known = gl.where(is_led & ~stores, 0, 0x7FFFFFFF)
    for number in range(steps):
        while known < _steps_needed(job, step, heads, C):
            known = uniform(gl.atomic_add(stored, 0, sem="acquire"))
        rows = rows_of(sums.tensor, step, job)
        for group in gl.static_range(GROUPS):
            if has_share(step_turn + number, group, C):
                ring, tile = buffers.outlet_ring, buffers.outlet_tiles.index(group)
                share = Matrix(rows.data + group * 64 % C.head_dim, rows.row_stride, rows.rows)
                mbarrier.wait(ring.filled.index(group), share_phase(step_turn + number, C))
                if stores:
                    start_store(sums, share, tile)
                else:
                    start_adding(sums, share, tile)
                tma.store_wait(0)
                release(ring, group)
        if stores & (number % REPORTED_STEPS == REPORTED_STEPS - 1) & (number < steps - 1):
            await_writes()
            gl.atomic_add(stored, REPORTED_STEPS, sem="release")
        step = step_after(step, job, heads, C)


@gluon.jit
def _send_total(
    tiles: gl.shared_memory_descriptor,
    target: Described,
    pair: gl.tensor,
    place: Place,
    C: gl.constexpr,
) -> None:
    for group in gl.static_range(C.tile_rows // GROUP_KEYS):
        first = place.first + group * GROUP_KEYS
        keys = key_rows(target.tensor, place, place.head, first, place.keys)
        start_store(target, keys, tiles.index(pair + group))
    tma.store_wait(0)
    barrier()


@gluon.jit
def _report_done(tally: Tally, place: Place, steps: gl.tensor, shape: Shape) -> None:
    """Both counts in one instruction, which takes one fence."""
    words = gl.arange(0, 2, along_lanes(1))
    amounts = gl.where(words == 0, 1, gl.where(place.first == 0, steps, 0))
    await_writes()
    barrier()
    gl.atomic_add(jobs_done(tally, place.batch, place.head, shape) + words, amounts, sem="release")


@gluon.jit
def empty_outlets(
    buffers: Buffers,
    accumulator: FloatRows,
    gradients: Gradients,
    tally: Tally,
    shape: Shape,
    C: gl.constexpr,
) -> None:
    sums = describe(accumulator, C.tile_keys, buffers.outlet_tiles.shape[4])
    key_grads = describe(gradients.key, GROUP_KEYS, C.head_dim)
    value_grads = describe(gradients.value, GROUP_KEYS, C.head_dim)
    heads, ring = shape.heads_per_key_head, buffers.ring
    turn, step_turn, pairs = heads * 0, heads * 0, first_pairs(heads * 0)
    job, job_turn = receive_job(buffers.jobs, turn)
    if exists(job):
        mbarrier.arrive(ring.emptied.index(await_filled(ring, turn)))
    while exists(job):
        place, steps = job.place, count_steps(job, heads, C)
        stored = steps_stored(tally, place.batch, place.head, shape)
        pairs = given_to_keys(pairs, ring, turn, C)
        _send_sums(buffers, sums, job, step_turn, stored, heads, C)
        step_turn, turn = (step_turn + steps) & 3, (turn + steps + 1) % (2 * C.stages)

        await_filled(buffers.totals_ring, ~job_turn & 1)
        _send_total(buffers.value_grad_tiles, value_grads, 0, place, C)
        mbarrier.arrive(buffers.totals_ring.emptied.index(0))
        _send_total(buffers.tiles, key_grads, pair_at(pairs, C.stages), place, C)
        job, job_turn = receive_job(buffers.jobs, job_turn)
        if exists(job):  # Its K has left this job's pair to the slot.
            mbarrier.arrive(ring.emptied.index(await_filled(ring, turn)))
        _report_done(tally, place, steps, shape)

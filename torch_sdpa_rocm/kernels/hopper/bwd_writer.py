"""The warp of the backward kernel that sends the groups' results to memory.

Where a head's first work tile visits all rows, it stores its dQ and the others add theirs behind
it. That work tile was dealt before them, so it is running, and it waits for none.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..arguments import FloatRows, Progress, Shape
from ..common.one_pass import sums_stride
from ..common.schedule import WorkTile, key_rows
from .bwd_buffers import Buffers, first_pairs, given_to_keys, outlet_of, pair_at
from .bwd_order import (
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
from .dq_accum import first_tile_stores, steps_stored, tiles_done
from .scheduler import QueuedTile, exists, receive_tile

# The first work tile counts its stores this many steps at a time: a fence takes nearly a step.
REPORTED_STEPS = gl.constexpr(4)


@gluon.jit
def _steps_needed(queued: QueuedTile, step: Step, heads: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Of the head's first work tile, to have stored this step's rows."""
    tiles_above = (queued.work.sequence.query_length - 1) // C.tile_keys - step.row // C.tile_keys
    return (tiles_above - queued.work.head) * heads + step.head + 1


@gluon.jit
def _send_sums(
    buffers: Buffers,
    sums: Described,
    queued: QueuedTile,
    step_turn: gl.tensor,
    stored: gl.tensor,
    heads: gl.tensor,
    C: gl.constexpr,
) -> None:
    GROUPS: gl.constexpr = C.tile_rows // GROUP_KEYS
    is_led = first_tile_stores(queued.work.sequence, C)
    stores = is_led & (queued.work.first == 0)
    step, steps = first_step(queued, heads, C), count_steps(queued, heads, C)
    known = gl.where(is_led & ~stores, 0, 0x7FFFFFFF)
    for number in range(steps):
        while known < _steps_needed(queued, step, heads, C):
            known = uniform(gl.atomic_add(stored, 0, sem="acquire"))
        rows, ring = rows_of(sums.tensor, step, queued), buffers.outlet_ring
        for part in gl.static_range(len(sums.descriptors)):
            for group in gl.static_range(GROUPS):
                if has_share(step_turn + number, group, C):
                    tile = outlet_of(buffers, group, part)
                    column = part * C.value_dim + group * tile.shape[3] % C.value_width
                    mbarrier.wait(
                        ring.filled.index(group), share_phase(step_turn + number, part, C)
                    )
                    if stores:
                        start_store(sums, rows, tile, part, column)
                    else:
                        start_adding(sums, rows, tile, part, column)
                    tma.store_wait(0)
                    release(ring, group)
        if stores & (number % REPORTED_STEPS == REPORTED_STEPS - 1) & (number < steps - 1):
            await_writes()
            gl.atomic_add(stored, REPORTED_STEPS, sem="release")
        step = step_after(step, queued, heads, C)


@gluon.jit
def _send_total(
    tiles: gl.shared_memory_descriptor,
    target: Described,
    pair: gl.tensor,
    work: WorkTile,
    C: gl.constexpr,
) -> None:
    for group in gl.static_range(C.tile_rows // GROUP_KEYS):
        first = work.first + group * GROUP_KEYS
        keys = key_rows(target.tensor, work, work.head, first, work.keys)
        start_store(target, keys, tiles.index(pair + group))
    tma.store_wait(0)
    barrier()


@gluon.jit
def _report_done(progress: Progress, work: WorkTile, steps: gl.tensor, shape: Shape) -> None:
    """Both counts in one instruction, which takes one fence."""
    words = gl.arange(0, 2, along_lanes(1))
    amounts = gl.where(words == 0, 1, gl.where(work.first == 0, steps, 0))
    await_writes()
    barrier()
    gl.atomic_add(
        tiles_done(progress, work.batch, work.head, shape) + words, amounts, sem="release"
    )


@gluon.jit
def empty_outlets(
    buffers: Buffers,
    dq_accum: FloatRows,
    gradients: Gradients,
    progress: Progress,
    shape: Shape,
    C: gl.constexpr,
) -> None:
    SHARE: gl.constexpr = buffers.outlet_tiles.shape[4]
    sums = describe(dq_accum, C.tile_keys, sums_stride(C), SHARE, C.rest_width // 2)
    key_grads = describe(gradients.key, GROUP_KEYS, C.value_dim, C.value_width)
    value_grads = describe(gradients.value, GROUP_KEYS, C.value_dim, C.value_width)
    heads, ring = shape.heads_per_key_head, buffers.ring
    turn, step_turn, pairs = heads * 0, heads * 0, first_pairs(heads * 0)
    queued, queue_turn = receive_tile(buffers.work_tiles, turn, C)
    if exists(queued):
        mbarrier.arrive(ring.emptied.index(await_filled(ring, turn)))
    while exists(queued):
        work, steps = queued.work, count_steps(queued, heads, C)
        stored = steps_stored(progress, work.batch, work.head, shape)
        pairs = given_to_keys(pairs, ring, turn, C)
        _send_sums(buffers, sums, queued, step_turn, stored, heads, C)
        step_turn, turn = (step_turn + steps) & 3, (turn + steps + 1) % (2 * C.stages)

        await_filled(buffers.totals_ring, ~queue_turn & 1)
        _send_total(buffers.value_grad_tiles, value_grads, 0, work, C)
        mbarrier.arrive(buffers.totals_ring.emptied.index(0))
        _send_total(buffers.tiles, key_grads, pair_at(pairs, C.stages), work, C)
        queued, queue_turn = receive_tile(buffers.work_tiles, queue_turn, C)
        if exists(queued):  # Its K has left this work tile's pair to the slot.
            mbarrier.arrive(ring.emptied.index(await_filled(ring, turn)))
        _report_done(progress, work, steps, shape)

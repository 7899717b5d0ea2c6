"""The warp of the backward kernel that loads the tiles."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..arguments import Rows, RowValues, Shape
from ..common.gluon_scores import Modifiers
from ..common.one_pass import negated
from ..common.schedule import WorkTile, key_rows, values_of_head
from .bwd_buffers import Buffers, first_pairs, given_to_keys, keys_and_values, pair_at
from .bwd_order import GROUP_KEYS, Step, count_steps, first_step, rows_of, step_after
from .channel import Ring, along_lanes, await_empty, next_turn
from .copy_engine import Described, barrier, bytes_in, describe, start_load, start_loads
from .scheduler import QueuedTile, exists, receive_tile, request_tile

# The next work tile is asked for when this many steps are left to load.
NOTICE = gl.constexpr(4)


class Sources(NamedTuple):
    query: Described
    grad_output: Described
    shifts: RowValues
    deltas: RowValues
    rescale: gl.tensor  # dropout's


@gluon.jit
def _load_step(
    sources: Sources,
    buffers: Buffers,
    pairs: gl.tensor,
    turn: gl.tensor,
    queued: QueuedTile,
    step: Step,
    C: gl.constexpr,
) -> None:
    rows = step.row + gl.arange(0, C.tile_keys, along_lanes(1))
    shifts = values_of_head(sources.shifts, queued.work, step.head)
    deltas = values_of_head(sources.deltas, queued.work, step.head)
    shift = gl.load(shifts + rows, rows < queued.span.end, float("inf"))
    delta = gl.load(deltas + rows, rows < queued.span.end, 0.0)
    slot = await_empty(buffers.ring, turn)
    filled, query, grads = buffers.ring.filled.index(slot), sources.query, sources.grad_output
    pair = pair_at(pairs, slot)
    tiles = buffers.tiles.index(pair + 1), buffers.tiles.index(pair)  # type: gl.tuple
    if C.rest_width:
        tiles += (buffers.rest_of_queries.index(slot),)
    start_loads(query, rows_of(query.tensor, step, queued), filled, tiles[1:])
    start_load(grads, rows_of(grads.tensor, step, queued), filled, tiles[0])
    buffers.shifts.index(slot).store(negated(shift, True, sources.rescale, C))
    buffers.deltas.index(slot).store(negated(delta, False, sources.rescale, C))
    barrier()
    mbarrier.expect(filled, bytes_in(tiles))
    mbarrier.arrive(buffers.ring.emptied.index(slot))


@gluon.jit
def _load_keys(
    sources: gl.tuple,
    tiles: gl.tuple,
    FIRST: gl.constexpr,
    ring: Ring,
    turn: gl.tensor,
    work: WorkTile,
) -> None:
    """Some of K, V and the rest of K, from the `FIRST` of these on."""
    filled = ring.filled.index(await_empty(ring, turn))
    mbarrier.expect(filled, bytes_in(tiles))
    for index in gl.static_range(FIRST, FIRST + len(tiles)):
        source, end = sources[index % 2], work.sequence.key_length
        keys = key_rows(source.tensor, work, work.head, work.first, end)
        start_load(source, keys, filled, tiles[index - FIRST], index // 2)


@gluon.jit
def load_tiles(
    buffers: Buffers,
    query: Rows,
    key: Rows,
    value: Rows,
    grad_output: Rows,
    shifts: RowValues,
    deltas: RowValues,
    shape: Shape,
    of: Modifiers,
    C: gl.constexpr,
) -> None:
    GROUPS: gl.constexpr = C.tile_rows // GROUP_KEYS
    heads = shape.heads_per_key_head
    sources = Sources(
        describe(query, C.tile_keys, C.head_dim, C.value_width, C.rest_width),
        describe(grad_output, C.tile_keys, C.value_dim, C.value_width),
        shifts,
        deltas,
        of.dropout.rescale,
    )
    keys = describe(key, C.tile_rows, C.head_dim, C.value_width, C.rest_width)
    both = keys, describe(value, C.tile_rows, C.value_dim, C.value_width)
    turn, pairs = heads * 0, first_pairs(heads * 0)
    queued, queue_turn = receive_tile(buffers.work_tiles, turn, C)
    while exists(queued):
        work, pairs = queued.work, given_to_keys(pairs, buffers.ring, turn, C)
        tiles = keys_and_values(buffers, pair_at(pairs, C.stages), 0, C)
        if C.rest_width:
            tiles += (buffers.rest_of_keys.index(0),)
        _load_keys(both, tiles if GROUPS == 1 else tiles[:1], 0, buffers.ring, turn, work)
        turn = next_turn(buffers.ring, turn)
        step, steps = first_step(queued, heads, C), count_steps(queued, heads, C)
        for number in range(steps):
            request_tile(buffers.work_tiles, number == gl.maximum(steps - NOTICE, 0))
            _load_step(sources, buffers, pairs, turn, queued, step, C)
            if GROUPS > 1 and number == 0:  # V's slot comes free later than the first step's.
                _load_keys(both, tiles[1:], 1, buffers.value_ring, ~queue_turn & 1, work)
            step, turn = step_after(step, queued, heads, C), next_turn(buffers.ring, turn)
        queued, queue_turn = receive_tile(buffers.work_tiles, queue_turn, C)
    buffers.is_loading.store(gl.zeros([1], gl.int32, along_lanes(1)))

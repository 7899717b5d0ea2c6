"""A group of warps of the backward kernel, which computes dK and dV for 64 keys of a work tile."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma_wait,
)
from triton.language import condition
from triton.language import range as loop

from ..arguments import Batch, Rows, Scoring
from ..common.dropout import place_words
from ..common.gluon_scores import Modifiers, of_head
from ..common.schedule import WorkTile, key_rows
from ..common.slices import from_column
from .bwd_buffers import Buffers, first_pairs, given_to_keys, keys_and_values, pair_at
from .bwd_order import GROUP_KEYS, Step, count_steps, first_step, has_share, step_after
from .bwd_scores import first_masked_row, for_step, start_bias, weigh
from .bwd_step import (
    Operands,
    add_step,
    add_step_alone,
    own_keys,
    start_query_grads,
    write_query_grads,
)
from .channel import await_filled, hand_over, next_turn, release, slot_of
from .copy_engine import barrier, clear_rows_before, tile_in
from .products import (
    for_each_row,
    in_pieces,
    left_operand_layout,
    of_rows,
    product_layout,
    start_row_products,
    store_rows,
    zeros,
)
from .scheduler import QueuedTile, exists, receive_tile


class Turns(NamedTuple):
    queued: gl.tensor
    step: gl.tensor
    ring: gl.tensor
    pairs: gl.tensor


@gluon.jit
def _keys_and_values(
    buffers: Buffers, pair: gl.tensor, zero: gl.tensor, C: gl.constexpr
) -> tuple[gl.tuple, gl.shared_memory_descriptor]:
    """K's tile, followed by its rest if there is one, and V's."""
    keys, values = keys_and_values(buffers, pair, zero, C)
    keys = (keys.reshape([C.tile_rows, C.value_width]),)
    if C.rest_width:
        keys += (tile_in(buffers.rest_of_keys, zero),)
    return keys, values.reshape([C.tile_rows, C.value_width])


@gluon.jit
def _operands(
    buffers: Buffers,
    pairs: gl.tensor,
    turn: gl.tensor,
    slot: gl.tensor,
    keys: gl.shared_memory_descriptor,
    PART: gl.constexpr,
    C: gl.constexpr,
) -> tuple[Operands, gl.shared_memory_descriptor]:
    """And the part's shifts."""
    ROWS: gl.constexpr = C.for_a_part.tile_keys
    pair = pair_at(pairs, slot)
    tiles = (
        buffers.shifts.index(slot),
        buffers.deltas.index(slot),
        tile_in(buffers.tiles, pair + 1),
        tile_in(buffers.tiles, pair),
    )  # type: gl.tuple
    if C.rest_width:
        tiles += (tile_in(buffers.rest_of_queries, slot),)
        tiles = [tile.slice(PART * ROWS, ROWS) for tile in tiles]
    return Operands(turn, slot, tiles[3:], tiles[2], tiles[1], keys), tiles[0]


@gluon.jit
def _end_tile(
    buffers: Buffers,
    turns: Turns,
    totals: gl.tuple,
    scoring: Scoring,
    GROUP: gl.constexpr,
    C: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = buffers.tiles.dtype
    key_pair, last = pair_at(turns.pairs, C.stages), turns.step - 1
    if C.tile_rows > GROUP_KEYS:
        mbarrier.wait(buffers.step_done, last & 1)
        if has_share(last, GROUP, C):
            keys, _ = _keys_and_values(buffers, key_pair, 0, C)
            for part in gl.static_range(len(keys)):
                share = start_query_grads(buffers, keys[part], last, GROUP, part)
                write_query_grads(buffers, share, last, 0, GROUP, C, part)
                hand_over(buffers.outlet_ring, GROUP)
    if C.rest_width:
        mbarrier.arrive(buffers.value_ring.emptied.index(0))
    mbarrier.arrive(buffers.tile_done)
    value_grads, key_grads = totals[0].to(DTYPE), (totals[1] * scoring.scale).to(DTYPE)
    mbarrier.wait(buffers.tile_done, turns.queued & 1)
    tile_in(buffers.value_grad_tiles, GROUP).store(value_grads)
    tile_in(buffers.tiles, key_pair + GROUP).store(key_grads)
    hand_over(buffers.totals_ring, 0)


@gluon.jit
def _store_rest(
    total: gl.tensor, grad_key: Rows, work: WorkTile, GROUP: gl.constexpr, C: gl.constexpr
) -> None:
    """Shared memory has no room for it."""
    rows = key_rows(grad_key, work, work.head, work.first + GROUP * GROUP_KEYS, work.keys)
    store_rows(from_column(rows, C.value_dim), total, C.rest_width)


@gluon.jit
def _visit_rows(
    queued: QueuedTile,
    turns: Turns,
    buffers: Buffers,
    batch: Batch,
    given: Modifiers,
    grad_key: Rows,
    GROUP: gl.constexpr,
    C: gl.constexpr,
) -> Turns:
    # At D 256 the totals fill the registers of eight warps, which are then the only group.
    ACROSS: gl.constexpr = gl.num_warps() // 4
    HOLDS_KEYS: gl.constexpr = C.value_width == 64
    PART: gl.constexpr = C.for_a_part
    ROWS: gl.constexpr = PART.tile_keys
    of_scores: gl.constexpr = product_layout(4, ACROSS, ROWS)
    by_row: gl.constexpr = gl.SliceLayout(0, of_scores)

    ring, heads = buffers.ring, batch.shape.heads_per_key_head
    of = of_head(given, batch, queued.work, queued.work.head * heads, C)
    release(ring, await_filled(ring, turns.ring))
    pairs = given_to_keys(turns.pairs, ring, turns.ring, C)
    key_pair, ring_turn, turn = pair_at(pairs, C.stages), next_turn(ring, turns.ring), turns.step
    if ACROSS == 1:
        await_filled(buffers.value_ring, turns.queued & 1)

    # dQ mixes the keys, so padded ones must be zeros, and their tile is masked throughout.
    key_start, first_key = queued.work.sequence.key_start, queued.work.first + GROUP * GROUP_KEYS
    keys, values = _keys_and_values(buffers, key_pair, 0, C)
    keys, values = [own_keys(tile, GROUP) for tile in keys], own_keys(values, GROUP)
    if first_key < key_start:
        for index in gl.static_range(len(keys)):
            clear_rows_before(keys[index], key_start - first_key)
        clear_rows_before(values, key_start - first_key)
        fence_async_shared()
        barrier()
    masked_from = first_masked_row(queued, first_key, C)
    if HOLDS_KEYS:
        keys = (keys[0].load(left_operand_layout(of_scores)),)
        values = values.load(left_operand_layout(of_scores))
        fence_async_shared()
        release(buffers.value_ring, 0)

    own = gl.arange(0, GROUP_KEYS, gl.SliceLayout(1, of_scores))
    places = place_words(own, gl.arange(0, ROWS, by_row), True)
    of_totals: gl.constexpr = product_layout(4, ACROSS, C.value_width)
    totals = (zeros(GROUP_KEYS, C.value_width, of_totals),) * 2  # type: gl.tuple
    if C.rest_width:
        totals += (zeros(GROUP_KEYS, C.rest_width, product_layout(4, 1, C.rest_width)),)
    step, steps = first_step(queued, heads, C), count_steps(queued, heads, C)
    for number in loop(steps, disable_licm=not HOLDS_KEYS):
        for part in gl.static_range(C.tile_keys // ROWS):
            at = Step(step.head, step.row + part * ROWS)
            # Were it plainly 0, each operand's address would hold two registers throughout.
            zero = (at.row < 0).to(gl.int32)
            all_keys, all_values = _keys_and_values(buffers, key_pair, zero, C)
            if HOLDS_KEYS:
                left = keys, (values,)  # type: gl.tuple
            else:
                own_tiles = [own_keys(tile, GROUP) for tile in all_keys]
                left = of_rows(own_tiles, C), in_pieces(own_keys(all_values, GROUP), C.value_dim)
            bias = start_bias(of, queued, at, of_scores, GROUP, PART)
            slot = await_filled(ring, ring_turn) if part == 0 else slot_of(ring, ring_turn) + zero
            operands, shifts = _operands(buffers, pairs, turn, slot, all_keys[part], part, C)
            shifts = shifts.load(by_row)[None, :]
            # The second product starts from these, which spares registers and the subtraction.
            deltas = for_each_row(operands.deltas.load(by_row), GROUP_KEYS)
            unused = zeros(GROUP_KEYS, ROWS, of_scores)
            scores = start_row_products(left[0], of_rows(operands.queries, C), unused, False)
            grads = in_pieces(operands.grads, C.value_dim)
            weight_grads = start_row_products(left[1], grads, deltas, True)

            scores = warpgroup_mma_wait(len(grads), deps=[scores])
            is_edge = (step.row < queued.span.interior_begin) | (step.row >= masked_from)
            at_head = for_step(of, given, queued, step, heads, C)
            weights = weigh(
                scores, shifts, bias, places, at_head, queued, at, first_key + zero, is_edge, PART
            )
            if part == 0:  # The last work tile's dV must have left before its memory is written.
                is_needed = number == (steps - 1 if HOLDS_KEYS else 0)
                mbarrier.wait(buffers.totals_ring.emptied.index(0), ~turns.queued & 1, is_needed)
            if ACROSS == 2:
                totals = add_step_alone(buffers, operands, weights, weight_grads, totals, C)
            else:
                totals = add_step(
                    buffers, operands, weights, weight_grads, totals, number == 0, GROUP, part, C
                )
        step, ring_turn = step_after(step, queued, heads, C), next_turn(ring, ring_turn)
        turn += 1

    if ACROSS == 1 and not HOLDS_KEYS and not C.rest_width:
        mbarrier.arrive(buffers.value_ring.emptied.index(0))
    turns = Turns(turns.queued, turn & 3, ring_turn, pairs)
    _end_tile(buffers, turns, totals, given.scoring, GROUP, C)
    if C.rest_width:
        _store_rest(totals[2] * given.scoring.scale, grad_key, queued.work, GROUP, C)
    return turns


@gluon.jit
def compute_keys(
    buffers: Buffers,
    batch: Batch,
    given: Modifiers,
    grad_key: Rows,
    GROUP: gl.constexpr,
    C: gl.constexpr,
) -> None:
    zero = batch.shape.heads * 0
    turns = Turns(zero, zero, zero, first_pairs(zero))
    queued, queue_turn = receive_tile(buffers.work_tiles, zero, C)
    # Addresses hoisted out of this loop would be spilled.
    while condition(exists(queued), disable_licm=True):
        turns = _visit_rows(queued, turns, buffers, batch, given, grad_key, GROUP, C)
        turns = Turns(queue_turn, turns.step, turns.ring, turns.pairs)
        queued, queue_turn = receive_tile(buffers.work_tiles, queue_turn, C)

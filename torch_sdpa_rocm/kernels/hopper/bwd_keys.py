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

from ..arguments import Batch, Scoring
from ..common.dropout import place_words
from ..common.gluon_scores import Modifiers, of_head
from .bwd_buffers import Buffers, first_pairs, given_to_keys, keys_and_values, pair_at
from .bwd_order import GROUP_KEYS, count_steps, first_step, has_share, step_after
from .bwd_scores import first_masked_row, for_step, start_bias, weigh
from .bwd_step import (
    Operands,
    add_step,
    add_step_alone,
    own_keys,
    start_query_grads,
    write_query_grads,
)
from .channel import await_filled, hand_over, next_turn, release
from .copy_engine import barrier, clear_rows_before, tile_in
from .products import in_pieces, left_operand_layout, product_layout, start_row_products, zeros
from .scheduler import QueuedTile, exists, receive_tile


class Turns(NamedTuple):
    queued: gl.tensor
    step: gl.tensor
    ring: gl.tensor
    pairs: gl.tensor


@gluon.jit
def _keys_and_values(
    buffers: Buffers, pair: gl.tensor, zero: gl.tensor, C: gl.constexpr
) -> tuple[gl.shared_memory_descriptor, gl.shared_memory_descriptor]:
    keys, values = keys_and_values(buffers, pair, zero, C)
    return keys.reshape([C.tile_rows, C.head_width]), values.reshape([C.tile_rows, C.head_width])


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
            share = start_query_grads(buffers, keys, last, GROUP)
            write_query_grads(buffers, share, last, 0, GROUP, C)
            hand_over(buffers.outlet_ring, GROUP)
    mbarrier.arrive(buffers.tile_done)
    key_grads, value_grads = (totals[0] * scoring.scale).to(DTYPE), totals[1].to(DTYPE)
    mbarrier.wait(buffers.tile_done, turns.queued & 1)
    tile_in(buffers.value_grad_tiles, GROUP).store(value_grads)
    tile_in(buffers.tiles, key_pair + GROUP).store(key_grads)
    hand_over(buffers.totals_ring, 0)


@gluon.jit
def _visit_rows(
    queued: QueuedTile,
    turns: Turns,
    buffers: Buffers,
    batch: Batch,
    given: Modifiers,
    GROUP: gl.constexpr,
    C: gl.constexpr,
) -> Turns:
    # At D 256 the totals fill the registers of eight warps, which are then the only group.
    ACROSS: gl.constexpr = gl.num_warps() // 4
    HOLDS_KEYS: gl.constexpr = C.head_width == 64
    of_scores: gl.constexpr = product_layout(4, ACROSS, C.tile_keys)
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
    keys, values = own_keys(keys, GROUP), own_keys(values, GROUP)
    if first_key < key_start:
        clear_rows_before(keys, key_start - first_key)
        clear_rows_before(values, key_start - first_key)
        fence_async_shared()
        barrier()
    masked_from = first_masked_row(queued, first_key, C)
    if HOLDS_KEYS:
        keys = keys.load(left_operand_layout(of_scores))
        values = values.load(left_operand_layout(of_scores))
        fence_async_shared()
        release(buffers.value_ring, 0)

    own = gl.arange(0, GROUP_KEYS, gl.SliceLayout(1, of_scores))
    places = place_words(own, gl.arange(0, C.tile_keys, by_row), True)
    totals = (zeros(GROUP_KEYS, C.head_width, product_layout(4, ACROSS, C.head_width)),) * 2
    step, steps = first_step(queued, heads, C), count_steps(queued, heads, C)
    for number in loop(steps, disable_licm=not HOLDS_KEYS):
        # Were it plainly 0, each operand's address would hold two registers for the whole loop.
        zero = (step.row < 0).to(gl.int32)
        all_keys, all_values = _keys_and_values(buffers, key_pair, zero, C)
        if HOLDS_KEYS:
            left = (keys,), (values,)  # type: gl.tuple
        else:
            left = [in_pieces(own_keys(tile, GROUP), C.head_dim) for tile in (all_keys, all_values)]
        bias = start_bias(of, queued, step, of_scores, GROUP, C)
        slot = await_filled(ring, ring_turn)
        queries = tile_in(buffers.tiles, pair_at(pairs, slot))
        grads = tile_in(buffers.tiles, pair_at(pairs, slot) + 1)
        shifts = buffers.shifts.index(slot).load(by_row)[None, :]
        # The second product starts from these, which spares their registers and the subtraction.
        deltas = buffers.deltas.index(slot).load(by_row)[None, :]
        deltas = deltas.broadcast_to(GROUP_KEYS, C.tile_keys)
        unused = zeros(GROUP_KEYS, C.tile_keys, of_scores)
        scores = start_row_products(left[0], in_pieces(queries, C.head_dim), unused, False)
        weight_grads = start_row_products(left[1], in_pieces(grads, C.head_dim), deltas, True)

        scores = warpgroup_mma_wait(len(left[1]), deps=[scores])
        is_edge = (step.row < queued.span.interior_begin) | (step.row >= masked_from)
        at_head = for_step(of, given, queued, step, heads, C)
        weights = weigh(
            scores, shifts, bias, places, at_head, queued, step, first_key + zero, is_edge, C
        )
        # The last work tile's dV must have left before its memory is written again.
        is_needed = number == (steps - 1 if HOLDS_KEYS else 0)
        mbarrier.wait(buffers.totals_ring.emptied.index(0), ~turns.queued & 1, is_needed)
        operands = Operands(turn, slot, queries, grads, all_keys)
        if ACROSS == 2:
            totals = add_step_alone(buffers, operands, weights, weight_grads, totals, C)
        else:
            is_first = number == 0
            totals = add_step(buffers, operands, weights, weight_grads, totals, is_first, GROUP, C)
        step, ring_turn = step_after(step, queued, heads, C), next_turn(ring, ring_turn)
        turn += 1

    if ACROSS == 1 and not HOLDS_KEYS:
        mbarrier.arrive(buffers.value_ring.emptied.index(0))
    turns = Turns(turns.queued, turn & 3, ring_turn, pairs)
    _end_tile(buffers, turns, totals, given.scoring, GROUP, C)
    return turns


@gluon.jit
def compute_keys(
    buffers: Buffers, batch: Batch, given: Modifiers, GROUP: gl.constexpr, C: gl.constexpr
) -> None:
    zero = batch.shape.heads * 0
    turns = Turns(zero, zero, zero, first_pairs(zero))
    queued, queue_turn = receive_tile(buffers.work_tiles, zero, C)
    # Addresses hoisted out of this loop would be spilled.
    while condition(exists(queued), disable_licm=True):
        turns = _visit_rows(queued, turns, buffers, batch, given, GROUP, C)
        turns = Turns(queue_turn, turns.step, turns.ring, turns.pairs)
        queued, queue_turn = receive_tile(buffers.work_tiles, queue_turn, C)

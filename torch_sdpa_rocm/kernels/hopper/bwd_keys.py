"""A group of warps of the backward kernel, which computes dK and dV for 64 keys of a work tile."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.language import condition
from triton.language import range as loop

from ..arguments import Scoring
from ..common.mask import key_is_kept, mask_columns, visible_range
from ..common.one_pass import weights_of
from ..common.seqlens import transposed
from .bwd_buffers import Buffers, first_pairs, given_to_keys, keys_and_values, pair_at
from .bwd_order import GROUP_KEYS, count_steps, first_step, has_share, step_after
from .bwd_step import (
    Operands,
    add_step,
    add_step_alone,
    own_keys,
    start_query_grads,
    write_query_grads,
)
from .channel import await_filled, hand_over, next_turn, release
from .copy_engine import barrier, tile_in
from .products import left_operand_layout, memory_layout, product_layout, start_product, zeros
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
    return keys.reshape([C.tile_rows, C.head_dim]), values.reshape([C.tile_rows, C.head_dim])


@gluon.jit
def _clear_rows_before(tile: gl.shared_memory_descriptor, end: gl.tensor) -> None:
    layout: gl.constexpr = memory_layout(tile.shape[1], gl.num_warps())
    rows = gl.arange(0, tile.shape[0], gl.SliceLayout(1, layout))[:, None]
    tile.store(gl.where(rows < end, 0.0, tile.load(layout)).to(tile.dtype))


@gluon.jit
def _first_masked_row(queued: QueuedTile, first_key: gl.tensor) -> gl.tensor:
    """After the interior. Rows past the span need no mask, since their shifts clear them."""
    sequence, span = queued.work.sequence, queued.span
    is_whole = (sequence.key_start <= first_key) & (first_key + GROUP_KEYS <= sequence.key_length)
    is_seen_by_last_row = span.end - 1 + sequence.band_low <= first_key
    end = gl.where(is_seen_by_last_row, span.end, span.interior_end)
    return gl.where(is_whole, end, span.interior_begin)


@gluon.jit
def _mask(
    weights: gl.tensor, queued: QueuedTile, first_key: gl.tensor, row: gl.tensor
) -> gl.tensor:
    """One side at a time, as in forward."""
    sequence = queued.work.sequence
    keys = first_key + gl.arange(0, weights.shape[0], gl.SliceLayout(1, weights.type.layout))
    start, end = visible_range(transposed(sequence), keys)
    end = gl.where(key_is_kept(keys, sequence.key_start, sequence.key_length), end, 0)
    rows = gl.arange(0, weights.shape[1], gl.SliceLayout(0, weights.type.layout))
    far = gl.full_like(keys, 2 * weights.shape[1])
    weights = mask_columns(weights, rows, -far, end - row, 0.0)
    if row < queued.span.interior_begin:
        weights = mask_columns(weights, rows, start - row, far, 0.0)
    return weights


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
    heads: gl.tensor,
    scoring: Scoring,
    GROUP: gl.constexpr,
    C: gl.constexpr,
) -> Turns:
    # At D 256 the totals fill the registers of eight warps, which are then the only group.
    ACROSS: gl.constexpr = gl.num_warps() // 4
    HOLDS_KEYS: gl.constexpr = C.head_dim == 64
    of_scores: gl.constexpr = product_layout(4, ACROSS, C.tile_keys)
    by_row: gl.constexpr = gl.SliceLayout(0, of_scores)

    ring = buffers.ring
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
        _clear_rows_before(keys, key_start - first_key)
        _clear_rows_before(values, key_start - first_key)
        fence_async_shared()
        barrier()
    first_masked_row = _first_masked_row(queued, first_key)
    if HOLDS_KEYS:
        keys = keys.load(left_operand_layout(of_scores))
        values = values.load(left_operand_layout(of_scores))
        fence_async_shared()
        release(buffers.value_ring, 0)

    totals = (zeros(GROUP_KEYS, C.head_dim, product_layout(4, ACROSS, C.head_dim)),) * 2
    step, steps = first_step(queued, heads, C), count_steps(queued, heads, C)
    for number in loop(steps, disable_licm=not HOLDS_KEYS):
        # Were it plainly 0, each operand's address would hold two registers for the whole loop.
        zero = (step.row < 0).to(gl.int32)
        all_keys, all_values = _keys_and_values(buffers, key_pair, zero, C)
        left = keys, values
        if not HOLDS_KEYS:
            left = own_keys(all_keys, GROUP), own_keys(all_values, GROUP)
        slot = await_filled(ring, ring_turn)
        queries = tile_in(buffers.tiles, pair_at(pairs, slot))
        grads = tile_in(buffers.tiles, pair_at(pairs, slot) + 1)
        shifts = buffers.shifts.index(slot).load(by_row)[None, :]
        # The second product starts from these, which spares their registers and the subtraction.
        deltas = buffers.deltas.index(slot).load(by_row)[None, :]
        deltas = deltas.broadcast_to(GROUP_KEYS, C.tile_keys)
        scores = start_product(left[0], queries.permute([1, 0]), of_scores)
        weight_grads = warpgroup_mma(left[1], grads.permute([1, 0]), deltas, is_async=True)

        scores = warpgroup_mma_wait(1, deps=[scores])
        weights = weights_of(scores, shifts, scoring.scale)
        if (step.row < queued.span.interior_begin) | (step.row >= first_masked_row):
            weights = _mask(weights, queued, first_key + zero, step.row)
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
    _end_tile(buffers, turns, totals, scoring, GROUP, C)
    return turns


@gluon.jit
def compute_keys(
    buffers: Buffers, heads: gl.tensor, scoring: Scoring, GROUP: gl.constexpr, C: gl.constexpr
) -> None:
    zero = heads * 0
    turns = Turns(zero, zero, zero, first_pairs(zero))
    queued, queue_turn = receive_tile(buffers.work_tiles, zero)
    # Addresses hoisted out of this loop would be spilled.
    while condition(exists(queued), disable_licm=True):
        turns = _visit_rows(queued, turns, buffers, heads, scoring, GROUP, C)
        turns = Turns(queue_turn, turns.step, turns.ring, turns.pairs)
        queued, queue_turn = receive_tile(buffers.work_tiles, queue_turn)

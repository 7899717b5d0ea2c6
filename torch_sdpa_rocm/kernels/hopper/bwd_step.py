"""One group's part of a step of the backward kernel: five products on 64 keys and 64 rows.

It works on the transposed scores, as the portable `bwd_dkdv` does. A step's dQ needs the score
gradients of both groups. It is formed one step late, so that the groups need not keep in step.

Where K is wider than V, a step has two parts of 32 rows. The second forms the rest of dQ.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from .bwd_buffers import Buffers, outlet_of
from .bwd_order import GROUP_KEYS, has_share, share_phase
from .channel import hand_over, release
from .copy_engine import barrier, tile_in
from .products import as_left_operand, product_layout, start_product


class Weights(NamedTuple):
    used: gl.tensor  # in dV's product
    factors: gl.tensor  # of the score gradients; negated where dropout has taken the weight


class Operands(NamedTuple):
    turn: gl.tensor  # counts the workgroup's steps
    slot: gl.tensor
    queries: gl.tuple  # the part's rows of the tile, and of the rest if there is one
    grads: gl.shared_memory_descriptor
    deltas: gl.shared_memory_descriptor
    keys: gl.shared_memory_descriptor  # of all groups: the columns of the part's dQ


@gluon.jit
def own_keys(tile: gl.shared_memory_descriptor, GROUP: gl.constexpr) -> gl.shared_memory_descriptor:
    return tile.slice(GROUP * GROUP_KEYS, GROUP_KEYS)


@gluon.jit
def start_query_grads(
    buffers: Buffers,
    keys: gl.shared_memory_descriptor,
    turn: gl.tensor,
    GROUP: gl.constexpr,
    PART: gl.constexpr = 0,
) -> gl.base_value:
    """This group's share of the step `turn`."""
    COLUMNS: gl.constexpr = buffers.outlet_tiles.shape[4] >> PART
    own_columns = keys.slice(GROUP * COLUMNS % keys.shape[1], COLUMNS, 1)
    score_grads = tile_in(buffers.score_grad_tiles, turn & 1).permute([1, 0])
    return start_product(score_grads, own_columns, product_layout(4, gl.num_warps() // 4, COLUMNS))


@gluon.jit
def write_query_grads(
    buffers: Buffers,
    product: gl.base_value,
    turn: gl.tensor,
    PENDING: gl.constexpr,
    GROUP: gl.constexpr,
    C: gl.constexpr,
    PART: gl.constexpr = 0,
) -> None:
    """In the order of `column_summed_at`. `PENDING` products were started after this one."""
    ROWS: gl.constexpr = C.tile_keys
    COLUMNS: gl.constexpr = buffers.outlet_tiles.shape[4] >> PART
    mbarrier.wait(buffers.outlet_ring.emptied.index(GROUP), share_phase(turn, PART, C) ^ 1)
    runs = warpgroup_mma_wait(PENDING, deps=[product]).reshape([ROWS, COLUMNS // 32, 4, 2, 4])
    shuffled = runs.permute([0, 1, 3, 2, 4]).reshape([ROWS, COLUMNS])
    outlet_of(buffers, GROUP, PART).reshape([ROWS, COLUMNS]).store(shuffled)


@gluon.jit
def _score_grads(
    operands: Operands, weights: Weights, weight_grads: gl.tensor, C: gl.constexpr
) -> gl.tensor:
    factors = weights.factors
    if C.dropout:
        deltas = operands.deltas.load(gl.SliceLayout(0, factors.type.layout))[None, :]
        weight_grads, factors = gl.where(factors > 0.0, weight_grads, deltas), gl.abs(factors)
    return (factors * weight_grads).to(operands.grads.dtype)


@gluon.jit
def add_step_alone(
    buffers: Buffers,
    operands: Operands,
    weights: Weights,
    weight_grads: gl.base_value,
    totals: gl.tuple,
    C: gl.constexpr,
) -> gl.tuple:
    """Eight warps lie in two columns, so their left operands pass through shared memory."""
    DTYPE: gl.constexpr = buffers.tiles.dtype
    turn, slot, queries, grads, _, keys = operands
    score_grad_tile = tile_in(buffers.score_grad_tiles, turn & 1)
    weight_tile = tile_in(buffers.score_grad_tiles, ~turn & 1)
    weight_tile.store(weights.used.to(DTYPE))
    score_grad_tile.store(
        _score_grads(operands, weights, warpgroup_mma_wait(0, deps=[weight_grads]), C)
    )
    fence_async_shared()
    barrier()
    value_sum = warpgroup_mma(weight_tile, grads, totals[0], is_async=True)
    key_sum = warpgroup_mma(score_grad_tile, queries[0], totals[1], is_async=True)
    value_total, key_total = warpgroup_mma_wait(0, deps=[value_sum, key_sum])
    release(buffers.ring, slot)
    write_query_grads(buffers, start_query_grads(buffers, keys, turn, 0), turn, 0, 0, C)
    hand_over(buffers.outlet_ring, 0)
    return value_total, key_total


@gluon.jit
def add_step(
    buffers: Buffers,
    operands: Operands,
    weights: Weights,
    weight_grads: gl.base_value,
    totals: gl.tuple,
    is_first: gl.tensor,
    GROUP: gl.constexpr,
    PART: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    """Adds to the totals of dV, of dK and of its rest, and hands over the last step's dQ."""
    DTYPE: gl.constexpr = buffers.tiles.dtype
    turn, slot, queries, grads, _, keys = operands
    ROWS: gl.constexpr = grads.shape[0]
    score_grad_tile = own_keys(tile_in(buffers.score_grad_tiles, turn & 1), GROUP)
    score_grad_tile = score_grad_tile.slice(PART * ROWS, ROWS, 1)
    rounded = as_left_operand(weights.used.to(DTYPE), totals[0])
    value_sum = warpgroup_mma(rounded, grads, totals[0], is_async=True)
    score_grads = _score_grads(operands, weights, warpgroup_mma_wait(1, deps=[weight_grads]), C)
    if PART == 0:  # Past this, the last step's tile is whole, and the one before it has been read.
        mbarrier.wait(buffers.step_done, ~turn & 1)
    factors = as_left_operand(score_grads, totals[1])
    is_due = has_share(turn - 1, GROUP, C) & ~is_first
    if C.value_width == 64:
        score_grad_tile.store(score_grads)
        key_sums = (warpgroup_mma(factors, queries[0], totals[1], is_async=True),)  # type: gl.tuple
        value_sum, _ = warpgroup_mma_wait(1, deps=[value_sum, rounded])
        if is_due:
            share = start_query_grads(buffers, keys, turn - 1, GROUP)
            write_query_grads(buffers, share, turn - 1, 0, GROUP, C)
    else:
        if C.rest_width and PART == 0:  # dQ's product needs the weights' registers.
            value_sum, rounded = warpgroup_mma_wait(0, deps=[value_sum, rounded])[0], factors
        # Both stores overlap dK's product. ptxas cannot branch around dQ's, so a tile wastes one.
        share = start_query_grads(buffers, keys, turn - 1, GROUP, PART)
        key_sums = (warpgroup_mma(factors, queries[0], totals[1], is_async=True),)
        if C.rest_width:
            again = as_left_operand(score_grads, totals[2])
            key_sums += (warpgroup_mma(again, queries[1], totals[2], is_async=True),)
        score_grad_tile.store(score_grads)
        share = warpgroup_mma_wait(len(queries), deps=[share])
        if is_due:
            write_query_grads(buffers, share, turn - 1, len(queries), GROUP, C, PART)
    fence_async_shared()
    sums = gl.tuple([value_sum]) + key_sums
    finished = warpgroup_mma_wait(0, deps=sums + gl.tuple([factors, rounded]))
    if C.tile_keys == (PART + 1) * ROWS:
        release(buffers.ring, slot)
        mbarrier.arrive(buffers.step_done)
    else:
        barrier()
    mbarrier.arrive(buffers.outlet_ring.filled.index(GROUP), pred=is_due)
    return finished[: len(totals)]

"""A group of warps of the backward kernel, which computes the gradients of 64 keys of each job.

It works on the transposed scores, as the portable `backward_keys` does. A step's dQ needs the score
gradients of both groups. It is formed one step late, so that the groups need not keep in step.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.language import condition

from ..arguments import Scoring
from ..bounds import transposed
from ..mask import key_is_kept, mask_columns, visible_range
from ..schedule import Place
from ..softmax import LOG2_E
from .backward_jobs import (
    GROUP_KEYS,
    Buffers,
    Outlet,
    count_steps,
    first_step,
    has_share,
    step_after,
)
from .channel import await_empty, await_filled, next_turn, release
from .copy_engine import as_tiles_of, barrier, tile_in
from .jobs import Job, exists, receive_job
from .products import (
    as_left_operand,
    left_operand_layout,
    memory_layout,
    product_layout,
    start_product,
    zeros,
)


@gluon.jit
def _own(tile: gl.shared_memory_descriptor, GROUP: gl.constexpr) -> gl.shared_memory_descriptor:
    return tile.slice(GROUP * GROUP_KEYS, GROUP_KEYS)


@gluon.jit
def _clear_rows_before(tile: gl.shared_memory_descriptor, end: gl.tensor) -> None:
    layout: gl.constexpr = memory_layout(tile.shape[1], gl.num_warps())
    rows = gl.arange(0, tile.shape[0], gl.SliceLayout(1, layout))[:, None]
    tile.store(gl.where(rows < end, 0.0, tile.load(layout)).to(tile.dtype))


@gluon.jit
def _mask(weights: gl.tensor, place: Place, first_key: gl.tensor, row: gl.tensor) -> gl.tensor:
    sequence = place.sequence
    keys = first_key + gl.arange(0, weights.shape[0], gl.SliceLayout(1, weights.type.layout))
    start, end = visible_range(transposed(sequence), keys)
    end = gl.where(key_is_kept(keys, sequence.key_start, sequence.key_length), end, 0)
    rows = gl.arange(0, weights.shape[1], gl.SliceLayout(0, weights.type.layout))
    return mask_columns(weights, rows, start - row, end - row, 0.0)


@gluon.jit
def _write_query_grads(
    buffers: Buffers,
    outlet: Outlet,
    outlet_turn: gl.tensor,
    key_slot: gl.tensor,
    turn: gl.tensor,
    GROUP: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """This group's share of the step `turn`, in the order of `column_summed_at`."""
    ROWS: gl.constexpr = C.tile_keys
    COLUMNS: gl.constexpr = outlet.tiles.shape[4]
    keys = tile_in(buffers.key_tiles, key_slot).slice(GROUP * COLUMNS % C.head_dim, COLUMNS, 1)
    score_grads = buffers.score_grad_tiles.index(turn & 1).permute([1, 0])
    product = start_product(score_grads, keys, product_layout(4, gl.num_warps() // 4, COLUMNS))
    await_empty(outlet.ring, outlet_turn)
    runs = warpgroup_mma_wait(0, deps=[product]).reshape([ROWS, COLUMNS // 32, 4, 2, 4])
    tile_in(outlet.tiles, 0).store(runs.permute([0, 1, 3, 2, 4]).reshape([ROWS, COLUMNS]))


@gluon.jit
def _hand_over(outlet: Outlet, outlet_turn: gl.tensor, is_filled: gl.tensor) -> gl.tensor:
    fence_async_shared()
    barrier()
    mbarrier.arrive(outlet.ring.filled.index(0), pred=is_filled)
    return gl.where(is_filled, outlet_turn ^ 1, outlet_turn)


@gluon.jit
def _write_totals(outlet: Outlet, outlet_turn: gl.tensor, totals: gl.tuple) -> gl.tensor:
    """dV and dK: both at once, if the outlet holds them."""
    WIDTH: gl.constexpr = totals[0].shape[1]
    tiles = as_tiles_of(outlet.tiles, WIDTH, totals[0].dtype)
    AT_ONCE: gl.constexpr = tiles.shape[0]
    for first in gl.static_range(0, 2, AT_ONCE):
        await_empty(outlet.ring, outlet_turn)
        for slot in gl.static_range(AT_ONCE):
            tile_in(tiles, slot).store(totals[first + slot])
        outlet_turn = _hand_over(outlet, outlet_turn, True)
    return outlet_turn


@gluon.jit
def _visit_rows(
    job: Job,
    key_slot: gl.tensor,
    turn: gl.tensor,
    buffers: Buffers,
    outlet: Outlet,
    outlet_turn: gl.tensor,
    heads: gl.tensor,
    scoring: Scoring,
    GROUP: gl.constexpr,
    C: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    DTYPE: gl.constexpr = buffers.key_tiles.dtype
    # At D 256 the totals fill the registers of eight warps, which are then the only group.
    ACROSS: gl.constexpr = gl.num_warps() // 4
    HOLDS_KEYS: gl.constexpr = C.head_dim == 64
    of_scores: gl.constexpr = product_layout(4, ACROSS, C.tile_keys)
    by_row: gl.constexpr = gl.SliceLayout(0, of_scores)

    # dQ mixes the keys, so padded ones must be zeros, and their tile is masked throughout.
    sequence, first_key, span = job.place.sequence, job.place.first + GROUP * GROUP_KEYS, job.span
    keys = _own(tile_in(buffers.key_tiles, key_slot), GROUP)
    values = _own(tile_in(buffers.value_tiles, key_slot), GROUP)
    if first_key < sequence.key_start:
        _clear_rows_before(keys, sequence.key_start - first_key)
        _clear_rows_before(values, sequence.key_start - first_key)
        fence_async_shared()
        barrier()
    is_whole = (sequence.key_start <= first_key) & (first_key + GROUP_KEYS <= sequence.key_length)
    interior_end = gl.where(is_whole, span.interior_end, span.interior_begin)
    if HOLDS_KEYS:
        keys = keys.load(left_operand_layout(of_scores))
        values = values.load(left_operand_layout(of_scores))

    key_total = zeros(GROUP_KEYS, C.head_dim, product_layout(4, ACROSS, C.head_dim))
    value_total = key_total
    step = first_step(job, heads)
    for number in range(count_steps(job, heads, C)):
        # Were it plainly 0, each operand's address would hold two registers for the whole loop.
        zero = (step.row < 0).to(gl.int32)
        own_keys, own_values = keys, values
        if not HOLDS_KEYS:
            own_keys = _own(tile_in(buffers.key_tiles, key_slot + zero), GROUP)
            own_values = _own(tile_in(buffers.value_tiles, key_slot + zero), GROUP)
        slot = await_filled(buffers.step_ring, turn)
        queries, grads = tile_in(buffers.query_tiles, slot), tile_in(buffers.grad_tiles, slot)
        shifts = buffers.shifts.index(slot).load(by_row)[None, :]
        scores = start_product(own_keys, queries.permute([1, 0]), of_scores)
        weight_grads = start_product(own_values, grads.permute([1, 0]), of_scores)

        scores = warpgroup_mma_wait(1, deps=[scores])
        weights = gl.exp2(gl.fma(scores, scoring.scale * LOG2_E, shifts))
        if (step.row < span.interior_begin) | (step.row >= interior_end):
            weights = _mask(weights, job.place, first_key + zero, step.row)
        deltas = buffers.deltas.index(slot).load(by_row)[None, :]
        score_grad_tile = _own(buffers.score_grad_tiles.index(turn & 1), GROUP)
        if ACROSS == 2:
            weight_tile = buffers.score_grad_tiles.index(~turn & 1)
            weight_tile.store(weights.to(DTYPE))
            weight_grads = warpgroup_mma_wait(0, deps=[weight_grads])
            score_grad_tile.store((weights * (weight_grads - deltas)).to(DTYPE))
            fence_async_shared()
            barrier()
            value_sum = warpgroup_mma(weight_tile, grads, value_total, is_async=True)
            key_sum = warpgroup_mma(score_grad_tile, queries, key_total, is_async=True)
            key_total, value_total = warpgroup_mma_wait(0, deps=[key_sum, value_sum])
            release(buffers.step_ring, slot)
            _write_query_grads(buffers, outlet, outlet_turn, key_slot + zero, turn, GROUP, C)
            outlet_turn = _hand_over(outlet, outlet_turn, True)
        else:
            rounded = as_left_operand(weights.to(DTYPE), value_total)
            value_sum = warpgroup_mma(rounded, grads, value_total, is_async=True)
            weight_grads = warpgroup_mma_wait(1, deps=[weight_grads])
            score_grads = (weights * (weight_grads - deltas)).to(DTYPE)
            # Past this, the last step's tile is whole, and the one before it has been read.
            mbarrier.wait(buffers.step_done, ~turn & 1)
            score_grad_tile.store(score_grads)
            score_grads = as_left_operand(score_grads, key_total)
            key_sum = warpgroup_mma(score_grads, queries, key_total, is_async=True)
            value_total, _ = warpgroup_mma_wait(1, deps=[value_sum, rounded])

            is_due = has_share(~turn, GROUP, C) & (number > 0)
            if is_due:
                _write_query_grads(buffers, outlet, outlet_turn, key_slot + zero, ~turn, GROUP, C)
            key_total, _ = warpgroup_mma_wait(0, deps=[key_sum, score_grads])
            outlet_turn = _hand_over(outlet, outlet_turn, is_due)
            mbarrier.arrive(buffers.step_done)
            release(buffers.step_ring, slot)
        step, turn = step_after(step, job, C), next_turn(buffers.step_ring, turn)

    if ACROSS == 1:
        mbarrier.wait(buffers.step_done, ~turn & 1)
        if has_share(~turn, GROUP, C):
            _write_query_grads(buffers, outlet, outlet_turn, key_slot, ~turn, GROUP, C)
            outlet_turn = _hand_over(outlet, outlet_turn, True)
    release(buffers.key_ring, key_slot)
    totals = value_total.to(DTYPE), (key_total * scoring.scale).to(DTYPE)
    return turn, _write_totals(outlet, outlet_turn, totals)


@gluon.jit
def compute_keys(
    buffers: Buffers,
    outlet: Outlet,
    heads: gl.tensor,
    scoring: Scoring,
    GROUP: gl.constexpr,
    C: gl.constexpr,
) -> None:
    key_turn, step_turn, outlet_turn = heads * 0, heads * 0, heads * 0
    job, job_turn = receive_job(buffers.jobs, heads * 0)
    # Addresses hoisted out of this loop would be spilled.
    while condition(exists(job), disable_licm=True):
        key_slot = await_filled(buffers.key_ring, key_turn)
        key_turn = next_turn(buffers.key_ring, key_turn)
        step_turn, outlet_turn = _visit_rows(
            job, key_slot, step_turn, buffers, outlet, outlet_turn, heads, scoring, GROUP, C
        )
        job, job_turn = receive_job(buffers.jobs, job_turn)

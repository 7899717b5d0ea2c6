"""A group of warps of the forward kernel, which computes 64 rows of each work tile.

A step multiplies the next tile of keys and the last tile's weights, and weighs the new scores while
the second product runs. Steps run on from one work tile into the next, so the pipeline fills only
once. One loop serves all of them: a second copy of it would overflow the instruction cache.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.language import condition
from triton.language import range as loop

from ..arguments import Batch, Residual, Rows, Shape, Sinks
from ..common.alibi import add_alibi
from ..common.bias_cells import is_changed, next_shown, read_cells
from ..common.dropout import are_kept, place_words
from ..common.gluon_scores import Modifiers, capped, of_head, softmax_scale, with_bias, without_bias
from ..common.gluon_softmax import masked, scale_rows, sums_by_lane
from ..common.mask import row_is_live
from ..common.residual import is_given, residual_of, residual_rows
from ..common.schedule import WorkTile, logsumexps_of_tile, query_rows
from ..common.sinks import has_sinks, sink_of_head
from ..common.softmax import (
    Softmax,
    conditional_rescale,
    exp_scores,
    finish_softmax,
    largest_weight,
)
from ..common.tiles import Matrix, within
from .channel import await_filled, next_turn, release
from .copy_engine import barrier, clear_rows_before, tile_in
from .fwd_loader import GROUP_ROWS, Buffers
from .products import (
    LANE_BITS,
    in_pieces,
    left_operand_layout,
    memory_layout,
    packed,
    product_layout,
    residual_layout,
    start_row_products,
    unpacked,
    zeros,
)
from .scheduler import QueuedTile, exists, no_tile, receive_tile


class Results(NamedTuple):
    output: Rows
    logsumexp: gl.tensor
    residual: Residual
    sinks: Sinks


@gluon.jit
def _by_row(values: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(values, gl.SliceLayout(1, like.type.layout), assert_trivial=True)


@gluon.jit
def _finish_rows(
    state: Softmax,
    top: gl.tensor,
    work: WorkTile,
    results: Results,
    of: Modifiers,
    shape: Shape,
    GROUP: gl.constexpr,
    C: gl.constexpr,
) -> gl.tensor:
    """Stores the logsumexps, and gives the factors that normalise the rows: 0 for no result."""
    BY_ROW: gl.constexpr = state.row_max.type.layout
    offsets = GROUP * GROUP_ROWS + gl.arange(0, GROUP_ROWS, BY_ROW)
    rows = work.first + offsets
    row_sum = gl.convert_layout(gl.sum(state.row_sum, 1), BY_ROW, assert_trivial=True)
    of_ones = Softmax(state.row_max, row_sum, gl.full_like(row_sum, 1.0)[:, None])
    live = row_is_live(rows, work.sequence.query_length)
    scale = softmax_scale(of.scoring, C)
    largest = largest_weight(top, state.row_max, scale, C.shifts_rows)
    surplus = largest.to(results.output.data.dtype.element_ty).to(gl.float32) - largest
    if has_sinks(results.sinks):
        sink = sink_of_head(results.sinks, work.head)
        factors, logsumexps = finish_softmax(of_ones, scale, live, surplus, sink)
    else:
        factors, logsumexps = finish_softmax(of_ones, scale, live, surplus)
    if C.dropout:
        factors *= of.dropout.rescale
    addresses = logsumexps_of_tile(results.logsumexp, work, shape) + offsets
    gl.store(addresses, logsumexps, rows < work.queries)
    return gl.convert_layout(factors.reshape([GROUP_ROWS]), BY_ROW, assert_trivial=True)


@gluon.jit
def _store_residual(steps: gl.tensor, kept: Matrix, C: gl.constexpr) -> None:
    layout: gl.constexpr = residual_layout(C.value_width)
    if C.interleaves_residual:
        runs = steps.reshape([GROUP_ROWS, C.value_dim // 64, 8, 4, 2]).permute([0, 1, 3, 2, 4])
        steps = runs.reshape([GROUP_ROWS, C.value_dim])
    tile = gl.convert_layout(steps, layout, assert_trivial=C.interleaves_residual)
    rows = gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, layout))[:, None]
    columns = gl.arange(0, C.value_width, gl.SliceLayout(0, layout))[None, :]
    gl.store(
        kept.data + (rows * C.value_dim + columns),
        tile,
        within(rows < kept.rows, columns, C.value_dim),
    )


@gluon.jit
def _store(
    total: gl.tensor,
    has_result: gl.tensor,
    work: WorkTile,
    results: Results,
    shape: Shape,
    GROUP: gl.constexpr,
    C: gl.constexpr,
) -> None:
    output, first = results.output, work.first + GROUP * GROUP_ROWS
    DTYPE: gl.constexpr = output.data.dtype.element_ty
    OF_TOTAL: gl.constexpr = total.type.layout
    if is_given(results.residual):
        kept = residual_rows(results.residual, work, first, shape, C)
        _store_residual(residual_of(total, total.to(DTYPE)), kept, C)
    words = packed(total, DTYPE)
    words = gl.where(_by_row(has_result, words)[:, None], words, 0)
    layout: gl.constexpr = memory_layout(total.shape[1], 4)
    tile = gl.convert_layout(unpacked(words, DTYPE, OF_TOTAL), layout)
    rows = gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, layout))[:, None]
    columns = gl.arange(0, total.shape[1], gl.SliceLayout(0, layout))[None, :]
    matrix = query_rows(output, work, work.head, first, work.queries)
    gl.store(
        matrix.data + (rows * matrix.row_stride + columns),
        tile,
        within(rows < matrix.rows, columns, C.value_dim),
    )


@gluon.jit
def _clear_values_before(
    buffers: Buffers, turn: gl.tensor, end: gl.tensor, C: gl.constexpr
) -> None:
    """An aligned tile may begin in the padding. Both groups clear it alike."""
    tile = tile_in(buffers.value.tiles, await_filled(buffers.value.ring, turn))
    MOST: gl.constexpr = C.key_alignment
    for first in gl.static_range(0, MOST, 16):
        clear_rows_before(tile.slice(first, 16), end - first)
    fence_async_shared()
    barrier()


@gluon.jit
def _modified(
    scores: gl.tensor,
    bias: gl.tuple,
    of: Modifiers,
    queued: QueuedTile,
    own_rows: gl.tensor,
    first_key: gl.tensor,
    C: gl.constexpr,
) -> gl.tensor:
    """A floating bias has been read ahead. A mask's few edge tiles do not repay that."""
    work, rows = queued.work, queued.work.first + own_rows
    columns = gl.arange(0, C.tile_keys, gl.SliceLayout(0, scores.type.layout))
    scores = capped(scores, of.scoring, C)
    if not C.has_bias:
        scores = without_bias(scores, of.scoring, C)
    elif exists(queued) & is_changed(queued.granules, first_key):
        cells = (
            bias
            if C.adds_bias
            else read_cells(of.cells, work, work.head, own_rows, first_key, columns, C)
        )
        scores = with_bias(scores, cells, first_key, of.scoring, LANE_BITS, C)
    else:
        scores = without_bias(scores, of.scoring, C)
    scores = add_alibi(scores, of.alibi, rows, first_key, columns, C, False, LANE_BITS)
    return masked(scores, work.sequence, queued.span, rows, first_key)


@gluon.jit
def compute_rows(
    buffers: Buffers,
    results: Results,
    given: Modifiers,
    batch: Batch,
    GROUP: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """The first step's second product and the last step's first one read stale memory, unused."""
    GROUPS: gl.constexpr = C.tile_rows // GROUP_ROWS
    DTYPE: gl.constexpr = buffers.key.tiles.dtype
    HOLDS_QUERIES: gl.constexpr = C.head_width < 256
    of_scores: gl.constexpr = product_layout(4, 1, C.tile_keys)
    of_total: gl.constexpr = product_layout(4, 1, C.head_width)
    own_rows = GROUP * GROUP_ROWS + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, of_scores))
    row_max = gl.full_like(own_rows, 0.0, dtype=gl.float32)
    top = row_max  # That one lags.
    row_sum = sums_by_lane(zeros(GROUP_ROWS, C.tile_keys, of_scores), 4, 2)
    words = packed(zeros(GROUP_ROWS, C.tile_keys, of_scores), DTYPE)
    total = zeros(GROUP_ROWS, C.head_width, of_total)
    columns = gl.arange(0, C.tile_keys, gl.SliceLayout(0, of_scores))
    places = place_words(own_rows, columns, False)
    shape, scale = batch.shape, softmax_scale(given.scoring, C)
    zero = shape.heads * 0
    padded_values = zero  # of the last step's tile
    query_turn, turn, earlier_turn, total_is_new = zero, zero, zero - 1, zero == 0

    earlier = no_tile(zero, C)
    queued, queue_turn = receive_tile(buffers.work_tiles, zero, C)
    while condition(exists(queued) | exists(earlier), disable_licm=True):
        of = of_head(given, batch, queued.work, gl.maximum(queued.work.head, 0), C)
        query_slot = await_filled(buffers.query.ring, query_turn, exists(queued))
        query_turn = next_turn(buffers.query.ring, query_turn)
        queries = in_pieces(tile_in(buffers.query.tiles, GROUP), C.head_dim)
        if HOLDS_QUERIES:
            queries = [piece.load(left_operand_layout(of_scores)) for piece in queries]
            fence_async_shared()
            release(buffers.query.ring, query_slot, exists(queued))

        shown_key = queued.span.begin
        end = shown_key + queued.steps * C.tile_keys if C.has_bias else queued.span.end
        end = gl.maximum(end, queued.span.begin + 1)
        for counted_key in loop(queued.span.begin, end, C.tile_keys, disable_licm=True):
            first_key, bias = shown_key if C.has_bias else counted_key, (zero,)
            shown_key = next_shown(queued.granules, first_key + C.tile_keys, queued.span.end, C)
            if C.key_alignment > 1:
                if padded_values > 0:
                    _clear_values_before(buffers, earlier_turn, padded_values, C)
                padded_values = gl.where(
                    exists(queued), queued.work.sequence.key_start - first_key, 0
                )
            if C.adds_bias:
                is_read = exists(queued) & is_changed(queued.granules, first_key)
                work = queued.work
                bias = read_cells(
                    of.cells, work, work.head, own_rows, first_key, columns, C, is_read
                )
            key_slot = await_filled(buffers.key.ring, turn, exists(queued))
            keys = in_pieces(tile_in(buffers.key.tiles, key_slot), C.head_dim)
            scores = start_row_products(
                queries, keys, zeros(GROUP_ROWS, C.tile_keys, of_scores), False
            )
            value_slot = await_filled(buffers.value.ring, earlier_turn, earlier_turn >= 0)
            value_tile = tile_in(buffers.value.tiles, gl.maximum(value_slot, 0))
            used = unpacked(words, DTYPE, left_operand_layout(of_total))
            summed = warpgroup_mma(used, value_tile, total, use_acc=~total_is_new, is_async=True)

            scores = warpgroup_mma_wait(1, deps=[scores])
            release(buffers.key.ring, key_slot, exists(queued))
            scores = _modified(scores, bias, of, queued, own_rows, first_key, C)
            is_first = first_key == queued.span.begin
            tile_max = gl.max(scores, 1)
            rescale = conditional_rescale(
                gl.where(is_first, float("-inf"), row_max), tile_max, scale, C.shifts_rows
            )
            weights = exp_scores(rescale, scores, True)
            sums = sums_by_lane(weights, 4, 2)
            if C.dropout:
                kept = are_kept(
                    of.dropout, queued.work.first + own_rows, first_key, columns, False, places
                )
                weights = gl.where(kept, weights, 0.0)
            if GROUPS > 1:
                # Both are over at once, but keep the compilers from moving the next wait up. A lone
                # group gains nothing by it: other workgroups fill its gaps.
                weights, sums = warpgroup_mma_wait(1, deps=[weights, sums])
                await_filled(buffers.value.ring, earlier_turn, earlier_turn >= 0)
            total, _ = warpgroup_mma_wait(0, deps=[summed, used])
            release(buffers.value.ring, value_slot, earlier_turn >= 0)
            words = packed(weights, DTYPE)

            factors, ends_a_tile = rescale.alpha, is_first & exists(earlier)
            if ends_a_tile:
                state = Softmax(row_max, row_sum, total)
                factors = _finish_rows(state, top, earlier.work, results, given, shape, GROUP, C)
            total = scale_rows(total, _by_row(factors, total), C.head_width // 2)
            if ends_a_tile:
                _store(total, factors != 0.0, earlier.work, results, shape, GROUP, C)
            row_sum = gl.where(
                is_first, sums, sums + row_sum * _by_row(rescale.alpha, sums)[:, None]
            )
            top = gl.where(is_first, tile_max, gl.maximum(top, tile_max))
            row_max, total_is_new = rescale.row_max, is_first
            earlier_turn, turn = turn, next_turn(buffers.key.ring, turn)

        if not HOLDS_QUERIES:
            release(buffers.query.ring, query_slot, exists(queued))
        earlier = queued
        if exists(queued):
            queued, queue_turn = receive_tile(buffers.work_tiles, queue_turn, C)

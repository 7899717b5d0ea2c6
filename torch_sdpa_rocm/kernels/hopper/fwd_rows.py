"""A group of warps of the forward kernel, which computes 64 rows of each work tile.

A step multiplies the next tile of keys and the last tile's weights, then weighs the new scores
while another group has the tensor cores. Steps run on from one work tile into the next, so the
pipeline fills only once. One loop serves all: a second copy would overflow the instruction cache.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.language import condition
from triton.language import range as loop

from ..arguments import Batch
from ..common.alibi import add_alibi
from ..common.bias_cells import is_changed, next_shown, read_cells
from ..common.dropout import are_kept, place_words
from ..common.gluon_scores import Modifiers, capped, of_head, softmax_scale, with_bias, without_bias
from ..common.gluon_softmax import masked
from .channel import await_filled, next_turn, release
from .copy_engine import barrier, clear_rows_before, tile_in
from .fwd_loader import GROUP_ROWS, Buffers, Feed
from .fwd_pages import hide_runs, noted
from .fwd_results import Results, finish_rows, store_output
from .fwd_softmax import added, carried_over, scale_rows, start_running, weigh
from .products import (
    LANE_BITS,
    by_row,
    left_operand_layout,
    of_rows,
    only,
    packed,
    product_layout,
    start_row_products,
    unpacked,
    zeros,
)
from .scheduler import QueuedTile, exists, no_tile, receive_tile


@gluon.jit
def _pieces_in(feed: Feed, slot: gl.tensor, C: gl.constexpr) -> gl.tuple:
    return of_rows([tile_in(tiles, slot) for tiles in feed.tiles], C)


@gluon.jit
def _clear_values_before(
    buffers: Buffers, turn: gl.tensor, end: gl.tensor, C: gl.constexpr
) -> None:
    """An aligned tile may begin in the padding. Both groups clear it alike."""
    tile = tile_in(buffers.value.tiles[0], await_filled(buffers.value.ring, turn))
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
        scores = with_bias(scores, cells, first_key, of, LANE_BITS, C)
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
    DTYPE: gl.constexpr = buffers.key.tiles[0].dtype
    NEEDS_REGISTERS: gl.constexpr = C.has_bias or C.dropout or C.alibi
    HOLDS_QUERIES: gl.constexpr = C.head_dim <= 128 and not NEEDS_REGISTERS
    of_scores: gl.constexpr = product_layout(4, 1, C.tile_keys)
    of_total: gl.constexpr = product_layout(4, 1, C.value_width)
    own_rows = GROUP * GROUP_ROWS + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, of_scores))
    state = start_running(zeros(GROUP_ROWS, C.tile_keys, of_scores))
    words = packed(zeros(GROUP_ROWS, C.tile_keys, of_scores), DTYPE)
    total = zeros(GROUP_ROWS, C.value_width, of_total)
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
        queries = _pieces_in(buffers.query, GROUP, C)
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
                # Pages may hold anything behind the window too.
                first_kept = queued.span.first if C.paged else queued.work.sequence.key_start
                padded_values = gl.where(exists(queued), first_kept - first_key, 0)
            if C.adds_bias:
                is_read = exists(queued) & is_changed(queued.granules, first_key)
                work = queued.work
                bias = read_cells(
                    of.cells, work, work.head, own_rows, first_key, columns, C, is_read
                )
            key_slot = await_filled(buffers.key.ring, turn, exists(queued))
            keys = _pieces_in(buffers.key, key_slot, C)
            scores = start_row_products(
                queries, keys, zeros(GROUP_ROWS, C.tile_keys, of_scores), False
            )
            value_slot = await_filled(buffers.value.ring, earlier_turn, earlier_turn >= 0)
            value_tile = tile_in(buffers.value.tiles[0], gl.maximum(value_slot, 0))
            used = unpacked(words, DTYPE, left_operand_layout(of_total))
            summed = warpgroup_mma(used, value_tile, total, use_acc=~total_is_new, is_async=True)
            if C.paged:
                missing = noted(buffers.notes[0], turn)

            scores = warpgroup_mma_wait(1, deps=[scores])
            release(buffers.key.ring, key_slot, exists(queued))
            scores = _modified(scores, bias, of, queued, own_rows, first_key, C)
            if C.paged:
                scores = hide_runs(scores, missing, columns)
            is_first = first_key == queued.span.begin
            # There are no registers for both the scores and two steps' weights.
            total, _ = warpgroup_mma_wait(0, deps=[summed, used])
            release(buffers.value.ring, value_slot, earlier_turn >= 0)
            words, own, has_looked = weigh(state, scores, scale, is_first, DTYPE, C)
            if C.dropout:
                rows = queued.work.first + own_rows
                words = only(words, are_kept(of.dropout, rows, first_key, columns, False, places))

            if has_looked:  # Warps may differ here, so only a tile's end may hold a barrier.
                factors, ends_a_tile = own.rescale.alpha, is_first & exists(earlier)
                if ends_a_tile:
                    factors = finish_rows(state, earlier.work, results, given, shape, GROUP, C)
                total = scale_rows(total, by_row(factors, total), C.value_width // 2)
                if ends_a_tile:
                    store_output(total, factors != 0.0, earlier.work, results, shape, GROUP, C)
                state = carried_over(state, own.rescale.alpha, is_first)
            state, total_is_new = added(state, own), is_first
            earlier_turn, turn = turn, next_turn(buffers.key.ring, turn)

        if not HOLDS_QUERIES:
            release(buffers.query.ring, query_slot, exists(queued))
        earlier = queued
        if exists(queued):
            queued, queue_turn = receive_tile(buffers.work_tiles, queue_turn, C)

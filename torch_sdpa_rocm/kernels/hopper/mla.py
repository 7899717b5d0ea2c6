"""MLA decode. A tile of keys is read once, and its first columns are the values.

The output of 64 rows fills the registers of two groups. The first forms the scores and the left
half, and hands its weights to the second, which forms the right half.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..arguments import (
    Alibi,
    Batch,
    BlockTable,
    Cache,
    HeadScale,
    Partials,
    Rows,
    Scoring,
    Shape,
    Sinks,
    symbol_of,
)
from ..common.alibi import add_alibi, alibi_of_head
from ..common.gluon_softmax import masked
from ..common.scores import scale_scores
from ..common.softmax import Softmax, exp_scores, rescale_to
from ..decode.cache import scale_of_head
from ..decode.work import (
    Decoded,
    DecodeTile,
    decode_tile_at,
    is_spare,
    row_addresses,
    rows_and_heads,
    store_decoded,
)
from .channel import await_empty, await_filled, hand_over, next_turn, release
from .copy_engine import barrier
from .fwd_softmax import scale_rows
from .mla_loader import IN_FLIGHT, Buffers, close_buffers, load_keys, open_buffers, start_copies
from .products import (
    LANE_BITS,
    as_left_operand,
    by_row,
    product_layout,
    start_row_products,
    zeros,
)

# The first group gets the rest.
SECOND_REGISTERS, LOADER_REGISTERS = gl.constexpr(168), gl.constexpr(120)


@gluon.jit
def _no_total(C: gl.constexpr) -> gl.tensor:
    return zeros(C.tile_rows, C.value_dim // 2, product_layout(4, 1, C.value_dim // 2))


@gluon.jit
def _added(
    total: gl.tensor, alpha: gl.tensor, weights: gl.base_value, values: gl.shared_memory_descriptor
) -> gl.tensor:
    total = scale_rows(total, alpha, total.shape[1] // 2)
    return warpgroup_mma_wait(0, deps=[warpgroup_mma(weights, values, total, is_async=True)])


@gluon.jit
def _store_half(
    state: Softmax,
    factor: gl.tensor,
    work: DecodeTile,
    decoded: Decoded,
    shape: Shape,
    HALF: gl.constexpr,
    C: gl.constexpr,
) -> None:
    total = state.weighted_values * factor
    offsets = gl.arange(0, total.shape[0], gl.SliceLayout(1, total.type.layout))
    columns = gl.arange(0, total.shape[1], gl.SliceLayout(0, total.type.layout))
    state = Softmax(state.row_max, state.row_sum, total)
    store_decoded(state, offsets, HALF * total.shape[1] + columns, work, decoded, shape, C)


@gluon.jit
def _load_queries(
    buffers: Buffers, query: Rows, work: DecodeTile, shape: Shape, C: gl.constexpr
) -> None:
    offsets = gl.arange(0, C.tile_rows, gl.SliceLayout(1, IN_FLIGHT))
    rows, heads = rows_and_heads(work, shape, offsets)
    start_copies(buffers.queries, 0, row_addresses(query, work.share, heads, rows), rows >= 0)
    async_copy.commit_group()
    async_copy.wait_group(0)
    barrier()


@gluon.jit
def _first_group(
    buffers: Buffers,
    query: Rows,
    factors: gl.tuple,
    work: DecodeTile,
    decoded: Decoded,
    batch: Batch,
    scoring: Scoring,
    alibi: Alibi,
    C: gl.constexpr,
) -> None:
    _load_queries(buffers, query, work, batch.shape, C)
    OF_SCORES: gl.constexpr = product_layout(4, 1, C.tile_keys)
    offsets = gl.arange(0, C.tile_rows, gl.SliceLayout(1, OF_SCORES))
    columns = gl.arange(0, C.tile_keys, gl.SliceLayout(0, OF_SCORES))
    rows, heads = rows_and_heads(work, batch.shape, offsets)
    one = gl.to_tensor(1.0)
    slopes = alibi_of_head(alibi, batch, work.sequence, work.number, heads[:, None], one, C)
    row_max = gl.full([C.tile_rows], float("-inf"), gl.float32, offsets.type.layout)
    row_sum, total = gl.zeros_like(row_max), _no_total(C)
    turn, weights_turn = work.begin * 0, work.begin * 0
    for first_key in range(work.begin, work.end, C.tile_keys):
        slot = await_filled(buffers.of_keys, turn)
        fence_async_shared()
        keys = [part.index(slot) for part in buffers.keys]
        queries = [part.index(0) for part in buffers.queries]
        started = start_row_products(
            queries, keys, zeros(C.tile_rows, C.tile_keys, OF_SCORES), False
        )
        hidden = buffers.hidden.index(slot).load(columns.type.layout)
        scores = scale_scores(warpgroup_mma_wait(0, deps=[started]) * factors[0], scoring, C)
        scores = add_alibi(scores, slopes, rows, first_key, columns, C, False, LANE_BITS)
        scores = masked(scores + hidden[None, :], work.sequence, work.span, rows, first_key)
        rescale = rescale_to(gl.maximum(row_max, gl.max(scores, 1)), row_max, one, False)
        weights = exp_scores(rescale, scores, False)
        rounded = weights.to(buffers.weights.dtype)

        await_empty(buffers.of_weights, weights_turn)
        buffers.weights.store(rounded)
        buffers.by_row.index(0).store(rescale.alpha)
        hand_over(buffers.of_weights, 0)
        row_max, row_sum = rescale.row_max, row_sum * rescale.alpha + gl.sum(weights, 1)
        used = as_left_operand(rounded, total)
        total = _added(total, by_row(rescale.alpha, total), used, keys[0])
        release(buffers.of_keys, slot)
        turn, weights_turn = next_turn(buffers.of_keys, turn), weights_turn ^ 1

    await_empty(buffers.of_weights, weights_turn)
    buffers.by_row.index(0).store(row_max)
    buffers.by_row.index(1).store(row_sum)
    hand_over(buffers.of_weights, 0)
    state = Softmax(by_row(row_max, total), by_row(row_sum, total), total)
    _store_half(state, factors[1], work, decoded, batch.shape, 0, C)


@gluon.jit
def _second_group(
    buffers: Buffers,
    factor: gl.tensor,
    work: DecodeTile,
    decoded: Decoded,
    shape: Shape,
    C: gl.constexpr,
) -> None:
    total, turn, weights_turn = _no_total(C), work.begin * 0, work.begin * 0
    BY_ROW: gl.constexpr = gl.SliceLayout(1, total.type.layout)
    for _ in range(work.begin, work.end, C.tile_keys):
        await_filled(buffers.of_weights, weights_turn)
        slot = await_filled(buffers.of_keys, turn)
        fence_async_shared()
        alpha = buffers.by_row.index(0).load(BY_ROW)
        total = _added(total, alpha, buffers.weights, buffers.keys[1].index(slot))
        release(buffers.of_keys, slot)
        release(buffers.of_weights, 0)
        turn, weights_turn = next_turn(buffers.of_keys, turn), weights_turn ^ 1

    await_filled(buffers.of_weights, weights_turn)
    state = Softmax(
        buffers.by_row.index(0).load(BY_ROW), buffers.by_row.index(1).load(BY_ROW), total
    )
    _store_half(state, factor, work, decoded, shape, 1, C)


@gluon.jit(repr=symbol_of)
def mla_hopper(
    query: Rows,
    key_cache: Cache,
    output: Rows,
    logsumexp: gl.tensor,
    partials: Partials,
    block_table: BlockTable,
    key_scale: HeadScale,
    value_scale: HeadScale,
    batch: Batch,
    scoring: Scoring,
    alibi: Alibi,
    sinks: Sinks,
    C: gl.constexpr,
) -> None:
    if C.packed:  # noqa: SIM102  (the outer test is at compile time)
        if is_spare(gl.program_id(0), batch):
            return
    work = decode_tile_at(gl.program_id(0), batch, partials, C)
    buffers = open_buffers(query.data.dtype.element_ty, C)
    decoded = Decoded(output, logsumexp, partials, sinks)
    factors = (
        scale_of_head(key_scale, work.key_head, C),
        scale_of_head(value_scale, work.key_head, C),
    )
    gl.warp_specialize(
        [
            (_first_group, (buffers, query, factors, work, decoded, batch, scoring, alibi, C)),
            (_second_group, (buffers, factors[1], work, decoded, batch.shape, C)),
            (load_keys, (buffers, key_cache, block_table, work, C)),
        ],
        [4, 4],
        [SECOND_REGISTERS, LOADER_REGISTERS],
    )
    close_buffers(buffers)

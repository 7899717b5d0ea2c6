"""Split-KV for AMD's chips, which streams the cache through registers.

The waves of a workgroup take its split's steps in turns, each with a softmax of its own, and merge
those at the end. So a chip is filled by few splits, and little is left for `decode_combine`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..arguments import (
    Alibi,
    Batch,
    BlockTable,
    Cache,
    HeadScale,
    Partials,
    Rows,
    Scoring,
    Sinks,
    symbol_of,
)
from ..common.alibi import add_alibi, alibi_of_head
from ..common.mask import mask_columns, visible_range
from ..common.pages import PAGE_RUN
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
from . import decode_layouts as layouts
from .decode_feed import columns_in_order, key_operand, start_loads, value_operand
from .decode_runs import are_whole, look_ahead, runs_of_step, steps_per_look, wave_number
from .products import narrow, product


@gluon.jit
def _rows_and_heads(
    work: DecodeTile, batch: Batch, LAYOUT: gl.constexpr, C: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Once for each wave."""
    offsets = gl.arange(0, C.waves * C.tile_rows, gl.SliceLayout(1, LAYOUT)) % C.tile_rows
    return rows_and_heads(work, batch.shape, offsets)


@gluon.jit
def _batched(tile: gl.tensor, LAYOUT: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    tile = tile.reshape([C.waves, C.tile_rows, tile.shape[1]])
    return gl.convert_layout(tile, LAYOUT, assert_trivial=True)


@gluon.jit
def _product(left: gl.tensor, right: gl.tensor, total: gl.tensor, C: gl.constexpr) -> gl.tensor:
    batched = product(left, right, _batched(total, layouts.results(C, True), C), C)
    return gl.convert_layout(batched.reshape(total.shape), total.type.layout, assert_trivial=True)


@gluon.jit
def _load_queries(query: Rows, work: DecodeTile, batch: Batch, C: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = layouts.operand("queries", C, False)
    rows, heads = _rows_and_heads(work, batch, LAYOUT, C)
    columns = gl.arange(0, C.head_width, gl.SliceLayout(0, LAYOUT))[None, :]
    addresses = row_addresses(query, work.share, heads, rows)[:, None] + columns
    queries = gl.load(addresses, columns < C.head_dim, 0.0)
    return _batched(queries, layouts.operand("queries", C), C)


@gluon.jit
def _masked(
    scores: gl.tensor,
    work: DecodeTile,
    rows: gl.tensor,
    first_key: gl.tensor,
    runs: gl.tuple,
    C: gl.constexpr,
) -> gl.tensor:
    HIDDEN: gl.constexpr = float("-inf")
    is_edge = (first_key < work.span.interior_begin) | (first_key >= work.span.interior_end)
    if is_edge | ~are_whole(runs):
        start, end = visible_range(work.sequence, rows)
        columns = gl.arange(0, C.tile_keys, gl.SliceLayout(0, scores.type.layout))
        scores = mask_columns(scores, columns, start - first_key, end - first_key, HIDDEN)
        for number in gl.static_range(len(runs)):
            is_unread = (columns[None, :] // PAGE_RUN == number) & (runs[number].wanted == 0)
            scores = gl.where(is_unread, HIDDEN, scores)
    return scores


@gluon.jit
def _summands(weights: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """A sum for each key spares a reduction in each step, but wide heads lack the registers."""
    if C.value_width > 128:
        weights = gl.sum(weights, 1)[:, None]
    return weights


@gluon.jit
def _merged(state: Softmax, C: gl.constexpr) -> Softmax:
    """The waves' states as one. They cross LDS once, so that the sums are within each lane."""
    LAYOUT: gl.constexpr = layouts.merging(C)
    BY_ROW: gl.constexpr = gl.SliceLayout(2, LAYOUT)
    maxima = gl.convert_layout(state.row_max.reshape([C.waves, C.tile_rows]), BY_ROW)
    sums = gl.convert_layout(state.row_sum.reshape([C.waves, C.tile_rows]), BY_ROW)
    totals = gl.convert_layout(columns_in_order(state.weighted_values, C), LAYOUT)
    row_max = gl.max(maxima, 0)
    alpha = rescale_to(row_max[None, :], maxima, 1.0, False).alpha
    total = gl.sum(totals * alpha[:, :, None], 0)
    ROWS: gl.constexpr = gl.SliceLayout(1, total.type.layout)
    row_sum = gl.convert_layout(gl.sum(sums * alpha, 0), ROWS, assert_trivial=True)
    return Softmax(gl.convert_layout(row_max, ROWS, assert_trivial=True), row_sum, total)


@gluon.jit(repr=symbol_of)
def decode_stream(
    query: Rows,
    key_cache: Cache,
    value_cache: Cache,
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
    DTYPE: gl.constexpr = query.data.dtype.element_ty
    LAYOUT: gl.constexpr = layouts.results(C)
    ROWS: gl.constexpr = C.waves * C.tile_rows
    TURN: gl.constexpr = C.waves * C.tile_keys
    work = decode_tile_at(gl.program_id(0), batch, partials, C, HOLDS_ALL_ROWS=True)
    key_head, own = work.key_head, wave_number(C) * C.tile_keys
    queries = _load_queries(query, work, batch, C)
    ahead = look_ahead(key_cache, value_cache, block_table, work, work.begin + own, C)
    runs = runs_of_step(ahead, gl.to_tensor(0), C)
    keys = start_loads(key_cache, runs, "keys", C)
    values = start_loads(value_cache, runs, "values", C)

    rows, heads = _rows_and_heads(work, batch, LAYOUT, C)
    columns = gl.arange(0, C.tile_keys, gl.SliceLayout(0, LAYOUT))
    scoring = Scoring(scoring.scale * scale_of_head(key_scale, key_head, C), scoring.softcap)
    value_factor, one = scale_of_head(value_scale, key_head, C), gl.to_tensor(1.0)
    slopes = alibi_of_head(alibi, batch, work.sequence, work.number, heads[:, None], one, C)
    zeros = gl.full([ROWS, C.tile_keys], 0.0, gl.float32, LAYOUT)
    row_max = gl.full([ROWS], float("-inf"), gl.float32, gl.SliceLayout(1, LAYOUT))
    sums, total = _summands(zeros, C), gl.full([ROWS, C.value_width], 0.0, gl.float32, LAYOUT)
    # All waves take as many steps, since a change of layout may hold a barrier.
    for step in range(gl.cdiv(work.end - work.begin, TURN)):
        first_key, since_look = work.begin + step * TURN + own, (step + 1) & (steps_per_look(C) - 1)
        if since_look == 0:
            ahead = look_ahead(key_cache, value_cache, block_table, work, first_key + TURN, C)
        next_runs = runs_of_step(ahead, since_look, C)
        products = _product(queries, key_operand(keys, DTYPE, C), zeros, C)
        keys = start_loads(key_cache, next_runs, "keys", C)
        scores = scale_scores(products, scoring, C)
        scores = add_alibi(scores, slopes, rows, first_key, columns, C)
        scores = _masked(scores, work, rows, first_key, runs, C)

        rescale = rescale_to(gl.maximum(row_max, gl.max(scores, 1)), row_max, one, False)
        weights, alpha = exp_scores(rescale, scores, False), rescale.alpha[:, None]
        row_max, sums = rescale.row_max, sums * alpha + _summands(weights, C)
        weights = _batched(narrow(weights, DTYPE, C), layouts.operand("weights", C), C)
        total = _product(weights, value_operand(values, DTYPE, C), total * alpha, C)
        values = start_loads(value_cache, next_runs, "values", C)
        runs = next_runs

    row_max, row_sum, total = _merged(Softmax(row_max, gl.sum(sums, 1), total), C)
    offsets = gl.arange(0, C.tile_rows, row_max.type.layout)
    columns = gl.arange(0, C.value_width, gl.SliceLayout(0, total.type.layout))
    state = Softmax(row_max, row_sum, total * value_factor)
    decoded = Decoded(output, logsumexp, partials, sinks)
    store_decoded(state, offsets, columns, work, decoded, batch.shape, C)

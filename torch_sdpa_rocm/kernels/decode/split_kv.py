"""Split-KV in plain Triton: many workgroups share one sequence's keys.

Each wave owns whole rows, which keeps the softmax's reductions within the wave.
"""

import triton
import triton.language as tl

from ..arguments import (
    Alibi,
    Batch,
    Bias,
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
from ..common.mask import mask_scores
from ..common.scores import apply_bias, bias_of_head, scale_scores
from ..common.slices import slice_width, slices
from ..common.softmax import Softmax, add_values, online_softmax, start_softmax
from ..common.tiles import tile_width
from .cache import Places, find_places, fit_to_fp16, read_rows, read_value_pairs, scale_of_head
from .work import Decoded, decode_tile_at, is_spare, row_addresses, rows_and_heads, store_decoded

WIDE_RUN = tl.constexpr(64)


@triton.jit
def _load_queries(
    rows: tl.tensor, first: tl.tensor, COLUMNS: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    columns = first + tl.arange(0, COLUMNS)[None, :]
    return tl.load(rows[:, None] + columns, columns < C.head_dim, 0.0)


@triton.jit
def _wide_products(
    query_rows: tl.tensor, cache: Cache, head: tl.tensor, places: Places, C: tl.constexpr
) -> tl.tensor:
    """As in `common/slices.py`, a head of over 256 is summed over runs of its columns."""
    products = tl.full([C.tile_rows, C.tile_keys], 0.0, tl.float32)
    for first in tl.range(0, C.head_dim, WIDE_RUN, num_stages=1):
        queries = _load_queries(query_rows, first, WIDE_RUN, C)
        keys = read_rows(cache, head, places, first, WIDE_RUN, C.head_dim, queries.dtype, C)
        products = tl.dot(queries, tl.trans(keys), products, input_precision="ieee")
    return products


@triton.jit(repr=symbol_of)
def decode(
    query: Rows,
    key_cache: Cache,
    value_cache: Cache,
    output: Rows,
    logsumexp: tl.tensor,
    partials: Partials,
    block_table: BlockTable,
    key_scale: HeadScale,
    value_scale: HeadScale,
    batch: Batch,
    scoring: Scoring,
    bias: Bias,
    alibi: Alibi,
    sinks: Sinks,
    C: tl.constexpr,
) -> None:
    if C.packed:  # noqa: SIM102  (the outer test is at compile time)
        if is_spare(tl.program_id(0), batch):
            return
    work = decode_tile_at(tl.program_id(0), batch, partials, C)
    sequence, key_head, span = work.sequence, work.key_head, work.span
    offsets = tl.arange(0, C.tile_rows)
    rows, heads = rows_and_heads(work, batch.shape, offsets)
    query_rows = row_addresses(query, work.share, heads, rows)
    factor = scale_of_head(key_scale, key_head, C)
    value_factor = scale_of_head(value_scale, key_head, C)
    DTYPE: tl.constexpr = tl.float16 if C.queries_in_fp16 else query.data.dtype.element_ty
    HELD: tl.constexpr = tile_width(C.head_dim)
    if not C.is_wide:
        queries = _load_queries(query_rows, 0, HELD, C)
    if C.queries_in_fp16:
        queries, row_factors = fit_to_fp16(queries)
        factor = factor * row_factors[:, None]
    head_bias = bias_of_head(bias, work.number, key_head)  # Heads that share keys also share it.
    scale = tl.full([], 1.0, tl.float32)
    slopes = alibi_of_head(alibi, batch, sequence, work.number, heads[:, None], scale, C)
    every_row = tl.full(rows.shape, True, tl.int1)

    WIDTH: tl.constexpr = tile_width(slice_width(C.value_dim))
    for number in range(slices(C.value_dim)):
        # With paired values, `state` has the even columns.
        state = start_softmax(C.tile_rows, WIDTH // (1 + C.paired_values))
        odd_total = state.weighted_values
        first_column = number * WIDTH if slices(C.value_dim) > 1 else 0
        for first_key in range(work.begin, work.end, C.tile_keys):
            places = find_places(block_table, work.number, first_key, span, C)
            if not C.is_wide:
                key_tile = read_rows(key_cache, key_head, places, 0, HELD, C.head_dim, DTYPE, C)
            if C.paired_values:
                value_tile, odd_values = read_value_pairs(value_cache, key_head, places, DTYPE, C)
            else:
                value_tile = read_rows(
                    value_cache, key_head, places, first_column, WIDTH, C.value_dim, DTYPE, C
                )
            if C.is_wide:
                products = _wide_products(query_rows, key_cache, key_head, places, C)
            else:
                products = tl.dot(queries, tl.trans(key_tile), input_precision="ieee")
            scores = scale_scores(products * factor, scoring, C)
            if C.bias_layout != "none":
                scores = apply_bias(scores, head_bias, rows, every_row, first_key, span.end, C)
            scores = add_alibi(scores, slopes, rows, first_key, tl.arange(0, C.tile_keys), C)
            scores = mask_scores(scores, sequence, rows, first_key)
            if C.paged:
                scores = tl.where(places.exists[None, :], scores, float("-inf"))
            if C.paired_values:
                odd = Softmax(state.row_max, state.row_sum, odd_total)
                odd, weights = online_softmax(odd, scores, scale, False)
                odd_total = add_values(odd, weights, weights, odd_values).weighted_values
            state, weights = online_softmax(state, scores, scale, False)
            state = add_values(state, weights, weights, value_tile)

        total = state.weighted_values
        if C.paired_values:
            total = tl.interleave(total, odd_total)
        state = Softmax(state.row_max, state.row_sum, total * value_factor)
        columns = first_column + tl.arange(0, WIDTH)
        decoded = Decoded(output, logsumexp, partials, sinks)
        store_decoded(state, offsets, columns, work, decoded, batch.shape, C)

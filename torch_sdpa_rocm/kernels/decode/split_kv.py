"""Split-KV: many workgroups share one sequence's keys, and one combines their results.

A tile's rows are the query rows of all the heads that share a key head, so K and V are read once.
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
from ..common.bounds import key_span
from ..common.mask import mask_scores, row_is_live
from ..common.scores import apply_bias, bias_of_head, scale_scores
from ..common.seqlens import padded_sequence
from ..common.sinks import has_sinks, sink_of_head
from ..common.softmax import (
    LOG2_E,
    Softmax,
    add_values,
    finish_softmax,
    online_softmax,
    start_softmax,
)
from ..common.tiles import tile_width
from .cache import find_slots, fit_to_fp16, read_rows, read_value_pairs, scale_of_head


@triton.jit
def _addresses_and_mask(
    tensor: Rows,
    element: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    wanted: tl.tensor,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    offsets = heads * tensor.head_stride + rows.to(tl.int64) * tensor.row_stride
    columns = tl.arange(0, tile_width(WIDTH))[None, :]
    addresses = tensor.data + element * tensor.batch_stride + offsets[:, None] + columns
    return addresses, wanted[:, None] & (columns < WIDTH)


@triton.jit
def _records(
    partials: Partials, row: tl.tensor, split: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """There are only as many as keep the chip busy, so 32 bits reach them all."""
    return partials.data + (row.to(tl.int32) * partials.splits + split) * (WIDTH + 4)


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
    """Writes its softmax's state to `partials`, or the results if there is only one split."""
    shape, grid = batch.shape, batch.grid
    group = shape.heads_per_key_head
    key_heads = shape.heads // group
    tiles = tl.cdiv(shape.queries * group, C.tile_rows)
    first = tl.program_id(0) % tiles * C.tile_rows
    pair = grid.first_head + tl.program_id(0) // tiles % grid.pairs
    split = tl.program_id(0) // tiles // grid.pairs
    element, key_head = grid.first_batch + pair // key_heads, pair % key_heads
    stacked = first + tl.arange(0, C.tile_rows)
    # A tile's spare rows repeat its last. Masks for them would take up AMD's scalar registers.
    repeated = tl.minimum(stacked, shape.queries * group - 1).to(tl.uint32)
    rows = (repeated // group.to(tl.uint32)).to(tl.int32)
    heads = key_head * group + (repeated.to(tl.int32) - rows * group)

    sequence = padded_sequence(batch, element)
    row_count = (first + C.tile_rows - 1) // group - first // group + 1
    span = key_span(sequence, first // group, row_count, C.tile_keys, C.key_alignment)
    steps = tl.cdiv(span.end - span.begin, C.tile_keys)
    share, spare = steps // partials.splits, steps % partials.splits
    begin = span.begin + (share * split + tl.minimum(split, spare)) * C.tile_keys
    end = begin + (share + (split < spare).to(tl.int32)) * C.tile_keys

    every_row = tl.full(rows.shape, True, tl.int1)
    addresses, mask = _addresses_and_mask(query, element, heads, rows, every_row, C.head_dim)
    queries = tl.load(addresses, mask, 0.0)
    factor, value_factor = (
        scale_of_head(key_scale, key_head, C),
        scale_of_head(value_scale, key_head, C),
    )
    if C.queries_in_fp16:
        queries, row_factors = fit_to_fp16(queries)
        factor = factor * row_factors[:, None]
    head_bias = bias_of_head(bias, element, key_head)  # Heads that share keys also share it.
    scale = tl.full([], 1.0, tl.float32)
    slopes = alibi_of_head(alibi, batch, sequence, element, heads[:, None], scale, C)

    # With paired values, `state` has the even columns.
    state = start_softmax(C.tile_rows, tile_width(C.value_dim) // (1 + C.paired_values))
    odd_total = state.weighted_values
    for first_key in range(begin, end, C.tile_keys):
        slots = find_slots(block_table, element, first_key, span, C)
        key_tile = read_rows(key_cache, key_head, slots, C.head_dim, queries.dtype, C)
        if C.paired_values:
            value_tile, odd_values = read_value_pairs(
                value_cache, key_head, slots, queries.dtype, C
            )
        else:
            value_tile = read_rows(value_cache, key_head, slots, C.value_dim, queries.dtype, C)
        products = tl.dot(queries, tl.trans(key_tile), input_precision="ieee")
        scores = scale_scores(products * factor, scoring, C)
        if C.bias_layout != "none":
            scores = apply_bias(scores, head_bias, rows, every_row, first_key, span.end, C)
        scores = add_alibi(scores, slopes, rows, first_key, tl.arange(0, C.tile_keys), C)
        scores = mask_scores(scores, sequence, rows, first_key)
        if C.paged:
            scores = tl.where(slots.exists[None, :], scores, float("-inf"))
        if C.paired_values:
            odd = Softmax(state.row_max, state.row_sum, odd_total)
            odd, weights = online_softmax(odd, scores, scale, False)
            odd_total = add_values(odd, weights, weights, odd_values).weighted_values
        state, weights = online_softmax(state, scores, scale, False)
        state = add_values(state, weights, weights, value_tile)

    # Rows do not mix, so whatever a padded row holds stays in it until here.
    live = row_is_live(rows, sequence.query_length)
    has_keys = live & (state.row_sum != 0.0)
    total = state.weighted_values
    if C.paired_values:
        total = tl.interleave(total, odd_total)
    state = Softmax(
        tl.where(has_keys, state.row_max, float("-inf")),
        tl.where(has_keys, state.row_sum, 0.0),
        tl.where(has_keys[:, None], total * value_factor, 0.0),
    )
    if has_sinks(sinks) & (split == 0):
        logits = tl.where(live, sink_of_head(sinks, heads), float("-inf"))
        state, weights = online_softmax(state, logits[:, None], scale, False)
        state = Softmax(state.row_max, state.row_sum + tl.sum(weights, 1), state.weighted_values)
    exists = stacked < shape.queries * group
    numbers = (element * shape.heads + heads) * shape.queries + rows
    if partials.splits == 1:
        results, logsumexps = finish_softmax(state, scale, live)
        places, inside = _addresses_and_mask(output, element, heads, rows, exists, C.value_dim)
        tl.store(places, results.to(output.data.dtype.element_ty), inside)
        tl.store(logsumexp + numbers, logsumexps, exists)
    else:
        width: tl.constexpr = tile_width(C.value_dim)
        records = _records(partials, numbers, split, width)
        tl.store(records[:, None] + tl.arange(0, width), state.weighted_values, exists[:, None])
        tl.store(records + width, state.row_max, exists)
        tl.store(records + width + 1, state.row_sum, exists)


@triton.jit(repr=symbol_of)
def decode_combine(
    output: Rows, logsumexp: tl.tensor, partials: Partials, batch: Batch, C: tl.constexpr
) -> None:
    """One workgroup takes `C.tile_rows` columns of one row, `C.tile_keys` splits at a time."""
    width: tl.constexpr = tile_width(C.value_dim)
    shape = batch.shape
    number = tl.program_id(0) // (width // C.tile_rows)
    first_column = tl.program_id(0) % (width // C.tile_rows) * C.tile_rows
    columns = first_column + tl.arange(0, C.tile_rows)[None, :]

    row_max = tl.full([1, 1], float("-inf"), tl.float32)
    row_sum = tl.full([1, 1], 0.0, tl.float32)
    total = tl.full(columns.shape, 0.0, tl.float32)
    for first in range(0, partials.splits, C.tile_keys):
        splits = first + tl.arange(0, C.tile_keys)[:, None]
        records, exists = _records(partials, number, splits, width), splits < partials.splits
        maxima = tl.load(records + width, exists, float("-inf"))
        sums = tl.load(records + width + 1, exists, 0.0)
        totals = tl.load(records + columns, exists, 0.0)
        new_max = tl.maximum(row_max, tl.max(maxima, 0, keep_dims=True))
        finite_max = tl.where(new_max == float("-inf"), 0.0, new_max)
        alpha = tl.exp2((row_max - finite_max) * LOG2_E)
        weights = tl.exp2((maxima - finite_max) * LOG2_E)
        row_sum = row_sum * alpha + tl.sum(sums * weights, 0, keep_dims=True)
        total = total * alpha + tl.sum(totals * weights, 0, keep_dims=True)
        row_max = new_max

    state = Softmax(tl.reshape(row_max, [1]), tl.reshape(row_sum, [1]), total)
    results, logsumexps = finish_softmax(state, 1.0, True)
    pair, row = number // shape.queries, (number % shape.queries).to(tl.int64)
    offset = pair // shape.heads * output.batch_stride + pair % shape.heads * output.head_stride
    addresses = output.data + (offset + row * output.row_stride) + columns
    tl.store(addresses, results.to(output.data.dtype.element_ty), columns < C.value_dim)
    tl.store(logsumexp + number + tl.arange(0, 1), logsumexps, first_column == 0)

"""The gradient of Q: one workgroup takes one tile of rows of one head over its keys."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import (
    Band,
    Bias,
    Dropout,
    PerBatch,
    Rows,
    RowValues,
    Scoring,
    Shape,
    Slice,
    StridedValues,
    symbol_of,
)
from .bounds import KeySpan, Sequence, key_span, loop_limits, tile_start
from .dropout import HeadDropout, dropout_of_head, through_dropout
from .gradients import (
    RowTerms,
    compute_row_terms,
    recompute_weights,
    store_row_terms,
    terms_without_keys,
    through_soft_cap,
)
from .mask import mask_edge_scores, row_is_live
from .schedule import find_place, key_rows, query_rows
from .scores import apply_bias, bias_of_head, scale_scores
from .tiles import Stream, load_tile, open_stream, read_stream, store_tile, zero_tile


class QueryTile(NamedTuple):
    """What stays the same over the key tiles."""

    queries: tl.tensor
    grads: tl.tensor
    terms: RowTerms
    rows: tl.tensor
    sequence: Sequence
    span: KeySpan
    scoring: Scoring
    dropout: HeadDropout


@triton.jit
def _visit_keys(
    total: tl.tensor,
    tile: QueryTile,
    keys: Stream,
    values: Stream,
    bias: Bias,
    WHICH: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    span = tile.span
    begin, end = loop_limits(span, WHICH)
    for step in range(begin, end, C.tile_keys):
        first_key = tile_start(span, step, WHICH)
        key_tile = read_stream(keys, first_key - span.begin, C.head_dim, C, WHICH != "interior")
        value_tile = read_stream(
            values, first_key - span.begin, C.value_dim, C, WHICH != "interior"
        )
        products = tl.dot(tile.queries, tl.trans(key_tile), input_precision="ieee")
        weight_grads = tl.dot(tile.grads, tl.trans(value_tile), input_precision="ieee")

        capped = scale_scores(products, tile.scoring, C)
        scores = capped
        if C.bias_layout != "none":
            live = row_is_live(tile.rows, tile.sequence.query_length)
            scores = apply_bias(scores, bias, tile.rows, live, first_key, span.end, C)
        scores = mask_edge_scores(scores, tile.sequence, span, tile.rows, first_key, WHICH)
        weights = recompute_weights(scores, tile.terms.shift[:, None], tile.scoring, C)
        columns = first_key + tl.arange(0, C.tile_keys)
        weight_grads = through_dropout(
            weight_grads, tile.dropout, tile.rows[:, None], columns[None, :], C
        )
        score_grads = weights * (weight_grads - tile.terms.delta[:, None])
        score_grads = through_soft_cap(score_grads, capped, tile.scoring, C)
        total = tl.dot(score_grads.to(key_tile.dtype), key_tile, total, input_precision="ieee")
    return total


@triton.jit(repr=symbol_of)
def backward_query(
    query: Rows,
    key: Rows,
    value: Rows,
    output: Rows,
    grad_output: Rows,
    grad_query: Rows,
    logsumexp: tl.tensor,
    grad_logsumexp: StridedValues,
    shifts: RowValues,
    deltas: RowValues,
    key_lengths: PerBatch,
    query_lengths: PerBatch,
    key_starts: PerBatch,
    diagonal_offsets: PerBatch,
    band: Band,
    scoring: Scoring,
    shape: Shape,
    work: Slice,
    bias: Bias,
    dropout: Dropout,
    C: tl.constexpr,
) -> None:
    """Also does the work of `backward_rows`."""
    place = find_place(
        key_lengths, query_lengths, key_starts, diagonal_offsets, band, shape, work, False, C
    )
    sequence, head, first_row = place.sequence, place.head, place.first
    span = key_span(sequence, first_row, C.tile_rows, C.tile_keys, C.key_alignment)
    results = query_rows(grad_query, place, head, first_row, place.queries)
    total = zero_tile(C.tile_rows, C.head_dim)
    if span.begin == span.end:
        store_tile(results, total, C.head_dim)
        store_row_terms(terms_without_keys(C.tile_rows), shifts, deltas, place)
        return

    queries = query_rows(query, place, head, first_row, sequence.query_length)
    grads = query_rows(grad_output, place, head, first_row, sequence.query_length)
    grad_tile = load_tile(grads, 0, C.tile_rows, C.value_dim, True)
    terms = compute_row_terms(output, grad_tile, logsumexp, grad_logsumexp, place, shape, C)
    store_row_terms(terms, shifts, deltas, place)
    tile = QueryTile(
        load_tile(queries, 0, C.tile_rows, C.head_dim, True),
        grad_tile,
        terms,
        first_row + tl.arange(0, C.tile_rows),
        sequence,
        span,
        scoring,
        dropout_of_head(dropout, place.number, head, C),
    )
    key_head = head // shape.heads_per_key_head
    keys = open_stream(key_rows(key, place, key_head, span.begin, span.end), C.head_dim, C)
    values = open_stream(key_rows(value, place, key_head, span.begin, span.end), C.value_dim, C)
    head_bias = bias_of_head(bias, place.batch, head)
    if C.loops == 1:
        total = _visit_keys(total, tile, keys, values, head_bias, "all", C)
    else:
        total = _visit_keys(total, tile, keys, values, head_bias, "interior", C)
        total = _visit_keys(total, tile, keys, values, head_bias, "edge", C)
    # Rows do not mix, so whatever a row without keys holds stays in it until here.
    has_keys = terms.shift != float("inf")
    store_tile(results, tl.where(has_keys[:, None], total * scoring.scale, 0.0), C.head_dim)


@triton.jit(repr=symbol_of)
def backward_rows(
    output: Rows,
    grad_output: Rows,
    logsumexp: tl.tensor,
    grad_logsumexp: StridedValues,
    shifts: RowValues,
    deltas: RowValues,
    key_lengths: PerBatch,
    query_lengths: PerBatch,
    key_starts: PerBatch,
    diagonal_offsets: PerBatch,
    band: Band,
    shape: Shape,
    work: Slice,
    C: tl.constexpr,
) -> None:
    """Writes each live row's terms, when `backward_query` does not run."""
    place = find_place(
        key_lengths, query_lengths, key_starts, diagonal_offsets, band, shape, work, False, C
    )
    if place.first < place.sequence.query_length:
        grads = query_rows(grad_output, place, place.head, place.first, place.sequence.query_length)
        grad_tile = load_tile(grads, 0, C.tile_rows, C.value_dim, True)
        terms = compute_row_terms(output, grad_tile, logsumexp, grad_logsumexp, place, shape, C)
        store_row_terms(terms, shifts, deltas, place)

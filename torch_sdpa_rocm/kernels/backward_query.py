"""The gradient of Q: one workgroup takes one tile of rows of one head over its keys.

It also corrects the deltas. They start from the rounded output, and where one key takes nearly all
of a row's weight, that rounding is as large as the gradients. A row's score gradients must sum to
its dLSE, so what they miss that by is the error of its delta.
"""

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
    load_logsumexp_grads,
    recompute_weights,
    store_row_terms,
    terms_without_keys,
    through_soft_cap,
    write_row_terms,
)
from .mask import mask_edge_scores, row_is_live
from .schedule import find_place, key_rows, query_rows
from .scores import apply_bias, bias_of_head, scale_scores
from .tiles import Stream, load_tile, open_stream, read_stream, store_tile, zero_tile


class QueryTile(NamedTuple):
    """What stays the same over the key tiles."""

    queries: tl.tensor
    grads: tl.tensor
    first_row: tl.tensor
    rows: tl.tensor
    sequence: Sequence
    span: KeySpan
    scoring: Scoring
    dropout: HeadDropout


class Sums(NamedTuple):
    query_grads: tl.tensor
    score_grads: tl.tensor
    magnitudes: tl.tensor  # of the score gradients


@triton.jit
def _start_sums(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> Sums:
    return Sums(zero_tile(ROWS, WIDTH), tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32))


@triton.constexpr_function
def _negligible_share(dtype: tl.dtype) -> float:
    """Half an ulp, or in fp32 a little under what the accuracy rule allows."""
    return 2.0 ** -min(dtype.fp_mantissa_width + 1, 18)


@triton.jit
def _visit_keys(
    sums: Sums,
    tile: QueryTile,
    terms: RowTerms,
    keys: Stream,
    values: Stream,
    bias: Bias,
    WHICH: tl.constexpr,
    C: tl.constexpr,
) -> Sums:
    span = tile.span
    begin, end = loop_limits(span, WHICH)
    for step in range(begin, end, C.tile_keys):
        first_key = tile_start(span, step, WHICH)
        key_tile = read_stream(keys, first_key - span.first, C.head_dim, C, WHICH != "interior")
        value_tile = read_stream(
            values, first_key - span.first, C.value_dim, C, WHICH != "interior"
        )
        products = tl.dot(tile.queries, tl.trans(key_tile), input_precision="ieee")
        weight_grads = tl.dot(tile.grads, tl.trans(value_tile), input_precision="ieee")

        capped = scale_scores(products, tile.scoring, C)
        scores = capped
        if C.bias_layout != "none":
            live = row_is_live(tile.rows, tile.sequence.query_length)
            scores = apply_bias(scores, bias, tile.rows, live, first_key, span.end, C)
        scores = mask_edge_scores(scores, tile.sequence, span, tile.rows, first_key, WHICH)
        weights = recompute_weights(scores, terms.shift[:, None], tile.scoring, C)
        weight_grads = through_dropout(weight_grads, tile.dropout, tile.first_row, first_key, C)
        score_grads = weights * (weight_grads - terms.delta[:, None])
        total = sums.query_grads
        if C.kind == "backward_query":
            uncapped = through_soft_cap(score_grads, capped, tile.scoring, C)
            total = tl.dot(uncapped.to(key_tile.dtype), key_tile, total, input_precision="ieee")
        sums = Sums(
            total,
            sums.score_grads + tl.sum(score_grads, 1),
            sums.magnitudes + tl.sum(tl.abs(score_grads), 1),
        )
    return sums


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
    """Also writes the row terms. As "backward_deltas" it writes nothing else."""
    place = find_place(
        key_lengths, query_lengths, key_starts, diagonal_offsets, band, shape, work, False, C
    )
    sequence, head, first_row = place.sequence, place.head, place.first
    span = key_span(sequence, first_row, C.tile_rows, C.tile_keys, C.key_alignment)
    results = query_rows(grad_query, place, head, first_row, place.queries)
    sums = _start_sums(C.tile_rows, C.head_dim)
    if span.begin == span.end:
        if C.kind == "backward_query":
            store_tile(results, sums.query_grads, C.head_dim)
        store_row_terms(terms_without_keys(C.tile_rows), shifts, deltas, place)
        return

    queries = query_rows(query, place, head, first_row, sequence.query_length)
    grads = query_rows(grad_output, place, head, first_row, sequence.query_length)
    grad_tile = load_tile(grads, 0, C.tile_rows, C.value_dim, True)
    terms = compute_row_terms(output, grad_tile, logsumexp, grad_logsumexp, place, shape, C)
    tile = QueryTile(
        load_tile(queries, 0, C.tile_rows, C.head_dim, True),
        grad_tile,
        first_row,
        first_row + tl.arange(0, C.tile_rows),
        sequence,
        span,
        scoring,
        dropout_of_head(dropout, place.number, head, C),
    )
    key_head = head // shape.heads_per_key_head
    keys = open_stream(key_rows(key, place, key_head, span.first, span.end), C.head_dim, C)
    values = open_stream(key_rows(value, place, key_head, span.first, span.end), C.value_dim, C)
    head_bias = bias_of_head(bias, place.batch, head)
    # Rows do not mix, so whatever a row without keys holds stays in it.
    has_keys = terms.shift != float("inf")
    passes_left = tl.full([], 2 if C.kind == "backward_query" else 1, tl.int32)
    while passes_left > 0:
        sums = _start_sums(C.tile_rows, C.head_dim)
        if C.loops == 1:
            sums = _visit_keys(sums, tile, terms, keys, values, head_bias, "all", C)
        else:
            sums = _visit_keys(sums, tile, terms, keys, values, head_bias, "interior", C)
            sums = _visit_keys(sums, tile, terms, keys, values, head_bias, "edge", C)
        errors = sums.score_grads - load_logsumexp_grads(grad_logsumexp, place, C.tile_rows)
        errors = tl.where(has_keys, errors, 0.0)
        terms = RowTerms(terms.shift, terms.delta + errors)
        # The tile is done again only if the errors could show in its largest gradient.
        largest = tl.max(tl.where(has_keys, sums.magnitudes, 0.0))
        shows = tl.max(tl.abs(errors)) > _negligible_share(grad_tile.dtype) * largest
        passes_left = tl.where(shows, passes_left - 1, 0)
    store_row_terms(terms, shifts, deltas, place)
    if C.kind == "backward_query":
        total = tl.where(has_keys[:, None], sums.query_grads * scoring.scale, 0.0)
        store_tile(results, total, C.head_dim)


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
    """Writes each live row's terms, which is all that the gradient of V needs."""
    place = find_place(
        key_lengths, query_lengths, key_starts, diagonal_offsets, band, shape, work, False, C
    )
    if place.first < place.sequence.query_length:
        write_row_terms(
            output, grad_output, logsumexp, grad_logsumexp, shifts, deltas, place, shape, C
        )

"""Flash-attention forward: one workgroup computes one tile of rows of one head."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Band, Bias, PerBatch, Rows, Scoring, Shape, Slice, symbol_of
from .bounds import KeySpan, Sequence, key_span, load_sequence
from .mask import mask_scores, row_is_live
from .schedule import locate_tile
from .scores import apply_bias, bias_of_head, scale_scores
from .softmax import Softmax, add_values, finish_softmax, start_softmax, weigh_scores
from .tiles import (
    Matrix,
    Stream,
    load_tile,
    matrix_of,
    open_stream,
    read_stream,
    store_tile,
    tile_width,
)


class QueryTile(NamedTuple):
    """What stays the same over the key tiles."""

    queries: tl.tensor
    rows: tl.tensor
    live: tl.tensor
    sequence: Sequence
    span: KeySpan
    scoring: Scoring
    unit: tl.tensor


@triton.jit
def _visit_keys(
    state: Softmax,
    tile: QueryTile,
    keys: Stream,
    values: Stream,
    bias: Bias,
    WHICH: tl.constexpr,
    C: tl.constexpr,
) -> Softmax:
    """Loops over the "interior" key tiles, the "edge" ones on both sides of them, or "all"."""
    span = tile.span
    interior_keys = span.interior_end - span.interior_begin
    begin = span.interior_begin if WHICH == "interior" else span.begin
    if WHICH == "interior":
        end = span.interior_end
    elif WHICH == "edge":
        end = span.end - interior_keys
    else:
        end = span.end

    for place in range(begin, end, C.tile_keys):
        first_key = place
        if WHICH == "edge":
            first_key = tl.where(place < span.interior_begin, place, place + interior_keys)
        offset = first_key - span.begin
        key_tile = read_stream(keys, offset, C.head_dim, C, WHICH != "interior")
        products = tl.dot(tile.queries, tl.trans(key_tile), input_precision="ieee")
        scores = scale_scores(products, tile.scoring, C)
        if C.bias_layout != "none":
            scores = apply_bias(scores, bias, tile.rows, tile.live, first_key, span.end, C)
        if WHICH == "edge":
            scores = mask_scores(scores, tile.sequence, tile.rows, first_key)
        elif WHICH == "all":  # noqa: SIM102  (the outer test is at compile time)
            if (first_key < span.interior_begin) | (first_key >= span.interior_end):
                scores = mask_scores(scores, tile.sequence, tile.rows, first_key)

        state, weights = weigh_scores(state, scores, tile.unit, C.fused_exponent)
        value_tile = read_stream(values, offset, C.value_dim, C, WHICH != "interior")
        state = add_values(state, weights, value_tile)
    return state


@triton.jit
def _store_results(
    outputs: Matrix, logsumexps: tl.tensor, output: tl.tensor, logsumexp: tl.tensor, C: tl.constexpr
) -> None:
    store_tile(outputs, output, C.value_dim)
    rows = tl.arange(0, C.tile_rows)
    tl.store(logsumexps + rows, logsumexp, mask=rows < outputs.rows)


@triton.jit(repr=symbol_of)
def attention_forward(
    query: Rows,
    key: Rows,
    value: Rows,
    output: Rows,
    logsumexp: tl.tensor,
    key_lengths: PerBatch,
    query_lengths: PerBatch,
    key_starts: PerBatch,
    diagonal_offsets: PerBatch,
    band: Band,
    scoring: Scoring,
    shape: Shape,
    work: Slice,
    bias: Bias,
    C: tl.constexpr,
) -> None:
    """`C` holds the `Constants`."""
    batch, head, first_row = locate_tile(work, shape, C.tile_rows)
    sequence = load_sequence(
        key_lengths, query_lengths, key_starts, diagonal_offsets, band, shape, batch
    )
    span = key_span(sequence, first_row, C.tile_rows, C.tile_keys, C.key_alignment)
    outputs = matrix_of(output, batch, head, first_row, shape.queries)
    logsumexps = logsumexp + ((batch * shape.heads + head) * shape.queries + first_row)
    state = start_softmax(C.tile_rows, tile_width(C.value_dim))
    if span.begin == span.end:
        # The starting state is the result of rows that see no key: zeros and -inf.
        _store_results(outputs, logsumexps, state.weighted_values, state.row_max, C)
        return

    rows = first_row + tl.arange(0, C.tile_rows)
    queries = matrix_of(query, batch, head, first_row, sequence.query_length)
    tile = QueryTile(
        load_tile(queries, 0, C.tile_rows, C.head_dim, True),
        rows,
        row_is_live(rows, sequence.query_length),
        sequence,
        span,
        scoring,
        scoring.scale if C.scoring == "folded" else tl.full([], 1.0, tl.float32),
    )
    key_head = head // shape.heads_per_key_head
    keys = open_stream(matrix_of(key, batch, key_head, span.begin, span.end), C.head_dim, C)
    values = open_stream(matrix_of(value, batch, key_head, span.begin, span.end), C.value_dim, C)
    head_bias = bias_of_head(bias, batch, head)
    if C.loops == 1:
        state = _visit_keys(state, tile, keys, values, head_bias, "all", C)
    else:
        state = _visit_keys(state, tile, keys, values, head_bias, "interior", C)
        state = _visit_keys(state, tile, keys, values, head_bias, "edge", C)
    output_tile, row_logsumexps = finish_softmax(state, tile.unit, tile.live)
    _store_results(outputs, logsumexps, output_tile, row_logsumexps, C)

"""Flash-attention forward: one workgroup computes one tile of rows of one head."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Alibi, Batch, Bias, Dropout, Residual, Rows, Scoring, Sinks, symbol_of
from ..common.alibi import HeadAlibi, add_alibi, alibi_of_head
from ..common.bounds import KeySpan, key_span, loop_limits, tile_start
from ..common.dropout import HeadDropout, dropout_of_head, through_dropout
from ..common.mask import mask_edge_scores, row_is_live
from ..common.residual import is_given, residual_of, residual_rows
from ..common.schedule import WorkTile, key_rows, logsumexps_of_tile, query_rows, work_tile_at
from ..common.scores import Operands, apply_bias, bias_of_head, scale_scores, softmax_scale
from ..common.seqlens import Sequence
from ..common.sinks import sink_of_head
from ..common.slices import Held, hold, read_slice, row_products, slice_of, slice_width, slices
from ..common.softmax import (
    Softmax,
    add_values,
    finish_softmax,
    largest_weight,
    online_softmax,
    start_softmax,
)
from ..common.tiles import (
    Matrix,
    Stream,
    open_stream,
    store_tile,
    tile_width,
    zero_tile,
)


class QueryTile(NamedTuple):
    """What stays the same over the key tiles."""

    queries: Held
    slice: tl.tensor  # of the output
    rows: tl.tensor
    live: tl.tensor
    sequence: Sequence
    span: KeySpan
    scoring: Scoring
    scale: tl.tensor
    dropout: HeadDropout
    alibi: HeadAlibi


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
    span = tile.span
    begin, end = loop_limits(span, WHICH)
    for step in range(begin, end, C.tile_keys):
        first_key = tile_start(span, step, WHICH)
        offset = first_key - span.first
        key_tile = read_slice(keys, 0, offset, C.head_dim, C, WHICH != "interior")
        products = row_products(tile.queries, key_tile, keys, offset, C.head_dim, C)
        scores = scale_scores(products, tile.scoring, C)
        if C.bias_layout != "none":
            scores = apply_bias(scores, bias, tile.rows, tile.live, first_key, span.end, C)
        scores = add_alibi(scores, tile.alibi, tile.rows, first_key, tl.arange(0, C.tile_keys), C)
        scores = mask_edge_scores(scores, tile.sequence, span, tile.rows, first_key, WHICH)

        state, weights = online_softmax(state, scores, tile.scale, C.fused_exponent)
        value_tile = read_slice(values, tile.slice, offset, C.value_dim, C, WHICH != "interior")
        used = through_dropout(weights, tile.dropout, tile.rows, first_key, C)
        state = add_values(state, weights, used, value_tile)
    return state


@triton.jit
def attend(
    work: WorkTile,
    span: KeySpan,
    operands: Operands,
    batch: Batch,
    number: tl.tensor,
    C: tl.constexpr,
    sink: tl.tensor = None,
) -> tuple[tl.tensor, tl.tensor]:
    """A slice of the fp32 output, and the logsumexp of a tile that sees some key."""
    query, key, value, bias, scoring, dropout, alibi, _ = operands
    sequence, head, first_row = work.sequence, work.head, work.first
    rows = first_row + tl.arange(0, C.tile_rows)
    queries = query_rows(query, work, head, first_row, sequence.query_length)
    tile = QueryTile(
        hold(queries, C.head_dim, C),
        number,
        rows,
        row_is_live(rows, sequence.query_length),
        sequence,
        span,
        scoring,
        softmax_scale(scoring, C),
        dropout_of_head(dropout, work.number, head, C),
        alibi_of_head(alibi, batch, sequence, work.number, head, softmax_scale(scoring, C), C),
    )
    key_head = head // batch.shape.heads_per_key_head
    keys = open_stream(key_rows(key, work, key_head, span.first, span.end), C.head_dim, C)
    values = open_stream(key_rows(value, work, key_head, span.first, span.end), C.value_dim, C)
    head_bias = bias_of_head(bias, work.batch, head)
    state = start_softmax(C.tile_rows, tile_width(slice_width(C.value_dim)))
    if C.loops == 1:
        state = _visit_keys(state, tile, keys, values, head_bias, "all", C)
    else:
        state = _visit_keys(state, tile, keys, values, head_bias, "interior", C)
        state = _visit_keys(state, tile, keys, values, head_bias, "edge", C)
    surplus = None
    if C.fused_exponent:
        largest = largest_weight(state.row_max, state.row_max, tile.scale)
        surplus = largest.to(query.data.dtype.element_ty).to(tl.float32) - largest
    return finish_softmax(state, tile.scale, tile.live, surplus, sink)


@triton.jit
def store_results(
    outputs: Matrix,
    number: tl.tensor,
    logsumexps: tl.tensor,
    output: tl.tensor,
    logsumexp: tl.tensor,
    C: tl.constexpr,
) -> None:
    store_tile(slice_of(outputs, number, C.value_dim), output, slice_width(C.value_dim))
    rows = tl.arange(0, C.tile_rows)
    tl.store(logsumexps + rows, logsumexp, mask=rows < outputs.rows)


@triton.jit(repr=symbol_of)
def fwd(
    query: Rows,
    key: Rows,
    value: Rows,
    output: Rows,
    logsumexp: tl.tensor,
    residual: Residual,
    batch: Batch,
    scoring: Scoring,
    bias: Bias,
    dropout: Dropout,
    alibi: Alibi,
    sinks: Sinks,
    C: tl.constexpr,
) -> None:
    """`C` holds the `Constants`."""
    shape = batch.shape
    work = work_tile_at(tl.program_id(0), batch, batch.grid, False, C)
    span = key_span(work.sequence, work.first, C.tile_rows, C.tile_keys, C.key_alignment)
    outputs = query_rows(output, work, work.head, work.first, work.queries)
    logsumexps = logsumexps_of_tile(logsumexp, work, shape)
    live = row_is_live(work.first + tl.arange(0, C.tile_rows), work.sequence.query_length)
    # By row, it takes none of the scalar registers that AMD's loops are short of.
    of_sinks = tl.where(live, sink_of_head(sinks, work.head), float("-inf"))
    if span.begin == span.end:
        for number in range(slices(C.value_dim)):
            zeros = zero_tile(C.tile_rows, slice_width(C.value_dim))
            store_results(outputs, number, logsumexps, zeros, of_sinks, C)
        return

    kept = residual_rows(residual, work, work.first, shape, C)
    operands = Operands(query, key, value, bias, scoring, dropout, alibi, sinks)
    for number in range(slices(C.value_dim)):
        exact, row_logsumexps = attend(work, span, operands, batch, number, C, of_sinks)
        store_results(outputs, number, logsumexps, exact, row_logsumexps, C)
        if C.has_residual:  # noqa: SIM102  (the outer test is at compile time)
            if is_given(residual):
                steps = residual_of(exact, exact.to(output.data.dtype.element_ty))
                store_tile(kept, steps, C.value_dim)

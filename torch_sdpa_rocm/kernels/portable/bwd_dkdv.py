"""The gradients of K and V: one workgroup takes one tile of keys over all rows that see them.

It works on the transposed scores, so `C.tile_rows` counts keys and `C.tile_keys` counts rows. The
query heads that share the keys are summed here, in a fixed order.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import (
    Alibi,
    Batch,
    Bias,
    Dropout,
    RedoFlags,
    Rows,
    Scoring,
    Shape,
    Sinks,
    symbol_of,
)
from ..common.alibi import HeadAlibi, add_alibi, alibi_of_head
from ..common.bounds import KeySpan, loop_limits, row_span, tile_start
from ..common.dropout import HeadDropout, dropout_of_head, through_dropout
from ..common.gradients import (
    load_lse_delta,
    lse_delta_of_head,
    recompute_weights,
    through_soft_cap,
)
from ..common.mask import key_is_kept, mask_edge_scores
from ..common.one_pass import tiles_to_redo
from ..common.schedule import key_rows, query_rows, work_tile_at
from ..common.scores import (
    Operands,
    apply_transposed_bias,
    bias_of_head,
    scale_scores,
    softmax_scale,
)
from ..common.seqlens import Sequence, transposed
from ..common.slices import Held, hold, read_slice, row_products, slice_of, slice_width, slices
from ..common.tiles import Stream, open_stream, store_tile, zero_tile


class KeyTile(NamedTuple):
    """What stays the same over the heads and the tiles of rows."""

    key_tile: Held
    value_tile: Held
    slice: tl.tensor  # of dK and dV
    indices: tl.tensor
    kept: tl.tensor
    sequence: Sequence  # transposed
    span: KeySpan  # of rows
    scoring: Scoring
    shape: Shape


class Head(NamedTuple):
    lse_delta: tl.tensor
    bias: Bias
    dropout: HeadDropout
    alibi: HeadAlibi


@triton.jit
def _visit_rows(
    key_total: tl.tensor,
    value_total: tl.tensor,
    tile: KeyTile,
    head: Head,
    queries: Stream,
    grads: Stream,
    WHICH: tl.constexpr,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    span = tile.span
    begin, end = loop_limits(span, WHICH)
    for step in range(begin, end, C.tile_keys):
        first_row = tile_start(span, step, WHICH)
        rows = first_row + tl.arange(0, C.tile_keys)
        offset = first_row - span.first
        query_tile = read_slice(queries, tile.slice, offset, C.head_dim, C, WHICH != "interior")
        grad_tile = read_slice(grads, tile.slice, offset, C.value_dim, C, WHICH != "interior")
        lse_delta = load_lse_delta(
            head.lse_delta, first_row, span.end, tile.shape, C.tile_keys, WHICH != "interior"
        )
        if C.bias_layout != "none":
            # A bias can leave a row of the span without keys, and a zero weight stops no NaN.
            has_keys = (lse_delta.shift != float("inf"))[:, None]
            query_tile = tl.where(has_keys, query_tile, tl.zeros_like(query_tile))
            grad_tile = tl.where(has_keys, grad_tile, tl.zeros_like(grad_tile))
        products = row_products(tile.key_tile, query_tile, queries, offset, C.head_dim, C)
        weight_grads = row_products(tile.value_tile, grad_tile, grads, offset, C.value_dim, C)
        if C.bias_layout != "none" and C.is_wide:  # Those products have read their rows anew.
            products = tl.where(tl.trans(has_keys), products, 0.0)
            weight_grads = tl.where(tl.trans(has_keys), weight_grads, 0.0)

        capped = scale_scores(products, tile.scoring, C)
        scores = capped
        if C.bias_layout != "none":
            scores = apply_transposed_bias(
                scores, head.bias, tile.indices, tile.kept, rows, span.end, C
            )
        columns = tl.arange(0, C.tile_keys)
        scores = add_alibi(scores, head.alibi, tile.indices, first_row, columns, C, True)
        scores = mask_edge_scores(scores, tile.sequence, span, tile.indices, first_row, WHICH)
        weights = recompute_weights(scores, lse_delta, tile.scoring, 0, C)
        if C.writes_dv:
            used = through_dropout(weights, head.dropout, tile.indices, first_row, C, True)
            value_total = tl.dot(
                used.to(grad_tile.dtype), grad_tile, value_total, input_precision="ieee"
            )
        if C.writes_dk:
            weight_grads = through_dropout(
                weight_grads, head.dropout, tile.indices, first_row, C, True
            )
            score_grads = weights * (weight_grads - lse_delta.delta[None, :])
            score_grads = through_soft_cap(score_grads, capped, tile.scoring, C)
            key_total = tl.dot(
                score_grads.to(query_tile.dtype), query_tile, key_total, input_precision="ieee"
            )
    return key_total, value_total


@triton.jit
def _take_slice(
    index: tl.tensor,
    part: tl.tensor,
    batch: Batch,
    operands: Operands,
    grad_output: Rows,
    grad_key: Rows,
    grad_value: Rows,
    lse_delta: tl.tensor,
    C: tl.constexpr,
) -> None:
    query, key, value, bias, scoring, dropout, alibi, _ = operands
    shape, work = batch.shape, work_tile_at(index, batch, batch.grid, True, C)
    sequence, key_head, first_key = work.sequence, work.head, work.first
    span = row_span(sequence, first_key, C)
    indices = first_key + tl.arange(0, C.tile_rows)
    kept = key_is_kept(indices, sequence.key_start, sequence.key_length)
    key_total = zero_tile(C.tile_rows, slice_width(C.head_dim))
    value_total = zero_tile(C.tile_rows, slice_width(C.value_dim))

    if span.begin != span.end:
        keys = key_rows(key, work, key_head, first_key, sequence.key_length)
        values = key_rows(value, work, key_head, first_key, sequence.key_length)
        tile = KeyTile(
            hold(keys, C.head_dim, C),
            hold(values, C.value_dim, C),
            part,
            indices,
            kept,
            transposed(sequence),
            span,
            scoring,
            shape,
        )
        first_head = key_head * shape.heads_per_key_head
        for number in range(first_head, first_head + shape.heads_per_key_head):
            head = Head(
                lse_delta_of_head(lse_delta, work.batch, number, shape) + work.query_origin,
                bias_of_head(bias, work.batch, number),
                dropout_of_head(dropout, work.number, number, C),
                alibi_of_head(
                    alibi, batch, sequence, work.number, number, softmax_scale(scoring, C), C
                ),
            )
            queries = open_stream(
                query_rows(query, work, number, span.first, span.end), C.head_dim, C
            )
            grads = open_stream(
                query_rows(grad_output, work, number, span.first, span.end), C.value_dim, C
            )
            if C.loops == 1:
                key_total, value_total = _visit_rows(
                    key_total, value_total, tile, head, queries, grads, "all", C
                )
            else:
                key_total, value_total = _visit_rows(
                    key_total, value_total, tile, head, queries, grads, "interior", C
                )
                key_total, value_total = _visit_rows(
                    key_total, value_total, tile, head, queries, grads, "edge", C
                )

    # Keys do not mix, so whatever a padded key holds stays in its row until here.
    if C.writes_dk:
        key_grads = slice_of(
            key_rows(grad_key, work, key_head, first_key, work.keys), part, C.head_dim
        )
        store_tile(
            key_grads,
            tl.where(kept[:, None], key_total * scoring.scale, 0.0),
            slice_width(C.head_dim),
        )
    if C.writes_dv:
        value_grads = slice_of(
            key_rows(grad_value, work, key_head, first_key, work.keys), part, C.value_dim
        )
        store_tile(value_grads, tl.where(kept[:, None], value_total, 0.0), slice_width(C.value_dim))


@triton.jit(repr=symbol_of)
def bwd_dkdv(
    query: Rows,
    key: Rows,
    value: Rows,
    grad_output: Rows,
    grad_key: Rows,
    grad_value: Rows,
    lse_delta: tl.tensor,
    redo_flags: RedoFlags,
    batch: Batch,
    scoring: Scoring,
    bias: Bias,
    dropout: Dropout,
    alibi: Alibi,
    sinks: Sinks,
    C: tl.constexpr,
) -> None:
    operands = Operands(query, key, value, bias, scoring, dropout, alibi, sinks)
    if C.is_redo:
        tiles = tiles_to_redo(redo_flags, batch, True, C)
        for index in tl.range(tl.program_id(0), tiles, tl.num_programs(0), disable_licm=True):
            _take_slice(index, 0, batch, operands, grad_output, grad_key, grad_value, lse_delta, C)
    else:
        index = tl.program_id(0)
        for part in range(slices(max(C.head_dim, C.value_dim))):
            _take_slice(
                index, part, batch, operands, grad_output, grad_key, grad_value, lse_delta, C
            )

"""The gradient of Q: one workgroup takes one tile of rows of one head over its keys.

It also corrects the deltas. They start from the rounded output, and where one key takes nearly all
of a row's weight, that rounding is as large as the gradients. A row's score gradients must sum to
its dLSE, so what they miss that by is the error of its delta.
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
    Residual,
    Rows,
    Scoring,
    Sinks,
    StridedValues,
    symbol_of,
)
from ..common.alibi import HeadAlibi, add_alibi, alibi_of_head
from ..common.bounds import KeySpan, key_span, loop_limits, tile_start
from ..common.dropout import HeadDropout, dropout_of_head, through_dropout
from ..common.gradients import (
    LseDelta,
    Saved,
    compute_lse_delta,
    largest_sound_logsumexp,
    live_rows,
    load_logsumexp_grads,
    lse_delta_without_keys,
    recompute_weights,
    store_lse_delta,
    through_soft_cap,
)
from ..common.mask import mask_edge_scores, row_is_live
from ..common.one_pass import tiles_to_redo
from ..common.schedule import WorkTile, key_rows, query_rows, work_tile_at
from ..common.scores import Operands, apply_bias, bias_of_head, scale_scores, softmax_scale
from ..common.seqlens import Sequence
from ..common.sinks import sink_of_head
from ..common.slices import Held, hold, read_slice, row_products, slice_of, slice_width, slices
from ..common.softmax import exp_scores, rescale_to
from ..common.tiles import (
    Matrix,
    Stream,
    load_tile,
    open_stream,
    store_tile,
    zero_tile,
)

# Each rounds what it adds, so a dQ that cancels altogether can take three.
MOST_PASSES = tl.constexpr(3)


class QueryTile(NamedTuple):
    """What stays the same over the key tiles."""

    queries: Held
    grads: Held
    slice: tl.tensor  # of dQ
    rows: tl.tensor
    sequence: Sequence
    span: KeySpan
    scoring: Scoring
    bias: Bias
    dropout: HeadDropout
    alibi: HeadAlibi
    sink: tl.tensor  # as a score


class Sums(NamedTuple):
    query_grads: tl.tensor
    score_grads: tl.tensor
    magnitudes: tl.tensor  # of the score gradients


@triton.constexpr_function
def _negligible_share(dtype: tl.dtype) -> float:
    """Half an ulp, or in fp32 a little under what the accuracy rule allows."""
    return 2.0 ** -min(dtype.fp_mantissa_width + 1, 18)


@triton.jit
def _scores(
    products: tl.tensor, tile: QueryTile, first_key: tl.tensor, WHICH: tl.constexpr, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Before the bias and the mask, and after them."""
    capped = scale_scores(products, tile.scoring, C)
    scores = capped
    if C.bias_layout != "none":
        live = row_is_live(tile.rows, tile.sequence.query_length)
        scores = apply_bias(scores, tile.bias, tile.rows, live, first_key, tile.span.end, C)
    scores = add_alibi(scores, tile.alibi, tile.rows, first_key, tl.arange(0, C.tile_keys), C)
    return capped, mask_edge_scores(scores, tile.sequence, tile.span, tile.rows, first_key, WHICH)


@triton.jit
def _with_sound_shifts(
    lse_delta: LseDelta, tile: QueryTile, keys: Stream, DTYPE: tl.constexpr, C: tl.constexpr
) -> LseDelta:
    """Forms the softmax anew if a logsumexp is too large to hold the sum of its weights."""
    has_keys, scale, span = (
        lse_delta.shift != float("inf"),
        softmax_scale(tile.scoring, C),
        tile.span,
    )
    largest = tl.max(tl.where(has_keys, tl.abs(lse_delta.shift), 0.0)) * scale
    if largest > largest_sound_logsumexp(DTYPE):
        row_max = tl.full([C.tile_rows], tile.sink, tl.float32)
        row_sum = tl.where(row_max == float("-inf"), 0.0, 1.0)
        for first_key in tl.range(span.begin, span.end, C.tile_keys, num_stages=1):
            offset = first_key - span.first
            key_tile = read_slice(keys, 0, offset, C.head_dim, C, True)
            products = row_products(tile.queries, key_tile, keys, offset, C.head_dim, C)
            _, scores = _scores(products, tile, first_key, "edge", C)
            rescale = rescale_to(tl.maximum(row_max, tl.max(scores, 1)), row_max, scale, False)
            row_sum = row_sum * rescale.alpha + tl.sum(exp_scores(rescale, scores, False), 1)
            row_max = rescale.row_max
        shift = tl.where(has_keys, row_max, float("inf"))
        lse_delta = LseDelta(shift, tl.where(has_keys, tl.log2(row_sum), 0.0), lse_delta.delta)
    return lse_delta


@triton.jit
def _visit_keys(
    sums: Sums,
    tile: QueryTile,
    lse_delta: LseDelta,
    share_of_dp: tl.tensor,
    keys: Stream,
    values: Stream,
    WHICH: tl.constexpr,
    C: tl.constexpr,
) -> Sums:
    span = tile.span
    begin, end = loop_limits(span, WHICH)
    for step in range(begin, end, C.tile_keys):
        first_key = tile_start(span, step, WHICH)
        offset = first_key - span.first
        key_tile = read_slice(keys, tile.slice, offset, C.head_dim, C, WHICH != "interior")
        value_tile = read_slice(values, 0, offset, C.value_dim, C, WHICH != "interior")
        products = row_products(tile.queries, key_tile, keys, offset, C.head_dim, C)
        weight_grads = row_products(tile.grads, value_tile, values, offset, C.value_dim, C)

        capped, scores = _scores(products, tile, first_key, WHICH, C)
        weights = recompute_weights(scores, lse_delta, tile.scoring, 1, C)
        weight_grads = through_dropout(weight_grads, tile.dropout, tile.rows, first_key, C)
        score_grads = weights * tl.fma(weight_grads, share_of_dp, -lse_delta.delta[:, None])
        total = sums.query_grads
        if C.writes_dq:
            used = through_soft_cap(score_grads, capped, tile.scoring, C).to(key_tile.dtype)
            total = tl.dot(used, key_tile, total, input_precision="ieee")
            if C.scoring != "softcap":  # What the keys share cancels only if these sum to dLSE.
                score_grads = used.to(tl.float32)
        sums = Sums(
            total,
            sums.score_grads + tl.sum(score_grads, 1),
            sums.magnitudes + tl.sum(tl.abs(score_grads), 1),
        )
    return sums


@triton.jit
def _common_part(keys: Matrix, C: tl.constexpr) -> tl.tensor:
    """The largest mean of a column, judged by the first few keys."""
    SAMPLE: tl.constexpr = 32
    sums = tl.sum(load_tile(keys, 0, SAMPLE, slice_width(C.head_dim), True).to(tl.float32), 0)
    return tl.max(tl.abs(sums)) / tl.minimum(keys.rows, SAMPLE)


@triton.jit
def _run_passes(
    lse_delta: LseDelta,
    tile: QueryTile,
    keys: Stream,
    values: Stream,
    common: tl.tensor,
    saved: Saved,
    work: WorkTile,
    C: tl.constexpr,
) -> tuple[LseDelta, tl.tensor]:
    # Rows do not mix, so whatever a row without keys holds stays in it.
    has_keys = lse_delta.shift != float("inf")
    total, delta = zero_tile(C.tile_rows, slice_width(C.head_dim)), lse_delta.delta
    passes = tl.full([], 0, tl.int32)
    is_due = tl.full([], True, tl.int1)
    while is_due:
        # A later pass takes the errors out of dQ again: it adds `P * (0 * dP - error)`.
        share_of_dp = tl.where(passes == 0, 1.0, 0.0)
        sums = Sums(total, tl.zeros_like(delta), tl.zeros_like(delta))
        if C.loops == 1:
            sums = _visit_keys(sums, tile, lse_delta, share_of_dp, keys, values, "all", C)
        else:
            sums = _visit_keys(sums, tile, lse_delta, share_of_dp, keys, values, "interior", C)
            sums = _visit_keys(sums, tile, lse_delta, share_of_dp, keys, values, "edge", C)
        direct = load_logsumexp_grads(saved.grad_logsumexp, work, C.tile_rows)
        errors = sums.score_grads + tl.where(passes == 0, -direct, lse_delta.delta)
        of_sinks = recompute_weights(
            tl.full([1, 1], tile.sink, tl.float32), lse_delta, tile.scoring, 1, C
        )
        errors -= tl.sum(of_sinks, 1) * lse_delta.delta
        total, errors = sums.query_grads, tl.where(has_keys, errors, 0.0)
        delta += tl.where(passes == 0, errors, 0.0)
        lse_delta = LseDelta(lse_delta.shift, lse_delta.log2_sum, errors)
        passes += 1

        # They show beside small score gradients, or in a dQ from which the common part has gone.
        largest_score_grad = tl.max(tl.where(has_keys, sums.magnitudes, 0.0))
        largest_query_grad = tl.max(tl.where(has_keys, tl.max(tl.abs(total), 1), 0.0))
        error = tl.max(tl.abs(errors)) / _negligible_share(saved.output.data.dtype.element_ty)
        shows = (error > largest_score_grad) | (error * common > largest_query_grad)
        is_due = shows & (passes < MOST_PASSES) & C.writes_dq
    total = tl.where(has_keys[:, None], total * tile.scoring.scale, 0.0)
    return LseDelta(lse_delta.shift, lse_delta.log2_sum, delta), total


@triton.jit
def _differentiate(
    work: WorkTile,
    span: KeySpan,
    operands: Operands,
    saved: Saved,
    batch: Batch,
    number: tl.tensor,
    C: tl.constexpr,
) -> tuple[LseDelta, tl.tensor]:
    """Returns the rows' LSE and delta, and a slice of their dQ."""
    shape, scale = batch.shape, softmax_scale(operands.scoring, C)
    grads = hold(live_rows(saved.grad_output, work), C.value_dim, C)
    sink = sink_of_head(operands.sinks, work.head)
    lse_delta = compute_lse_delta(saved, grads, sink, work, operands.scoring, shape, C)
    tile = QueryTile(
        hold(live_rows(operands.query, work), C.head_dim, C),
        grads,
        number,
        work.first + tl.arange(0, C.tile_rows),
        work.sequence,
        span,
        operands.scoring,
        bias_of_head(operands.bias, work.batch, work.head),
        dropout_of_head(operands.dropout, work.number, work.head, C),
        alibi_of_head(operands.alibi, batch, work.sequence, work.number, work.head, scale, C),
        tl.div_rn(sink, scale),
    )
    key_head = work.head // shape.heads_per_key_head
    key_matrix = key_rows(operands.key, work, key_head, span.first, span.end)
    value_matrix = key_rows(operands.value, work, key_head, span.first, span.end)
    keys = open_stream(key_matrix, C.head_dim, C)
    values = open_stream(value_matrix, C.value_dim, C)
    common = _common_part(slice_of(key_matrix, number, C.head_dim), C)
    lse_delta = _with_sound_shifts(lse_delta, tile, keys, saved.output.data.dtype.element_ty, C)
    if C.corrects_delta:
        return _run_passes(lse_delta, tile, keys, values, common, saved, work, C)
    else:
        return lse_delta, zero_tile(C.tile_rows, slice_width(C.head_dim))


@triton.jit
def _take_tile(
    index: tl.tensor,
    batch: Batch,
    operands: Operands,
    saved: Saved,
    grad_query: Rows,
    lse_delta: tl.tensor,
    C: tl.constexpr,
) -> None:
    work = work_tile_at(index, batch, batch.grid, False, C)
    span = key_span(work.sequence, work.first, C.tile_rows, C.tile_keys, C.key_alignment)
    results = query_rows(grad_query, work, work.head, work.first, work.queries)
    WIDTH: tl.constexpr = slice_width(C.head_dim)
    for number in range(slices(C.head_dim) if C.writes_dq else 1):
        part = slice_of(results, number, C.head_dim)
        if span.begin == span.end:
            found = lse_delta_without_keys(saved, work, batch.shape, C)
            store_lse_delta(found, lse_delta, work, batch.shape)
            if C.writes_dq:
                store_tile(part, zero_tile(C.tile_rows, WIDTH), WIDTH)
        else:
            found, total = _differentiate(work, span, operands, saved, batch, number, C)
            store_lse_delta(found, lse_delta, work, batch.shape)
            if C.writes_dq:
                store_tile(part, total, WIDTH)


@triton.jit(repr=symbol_of)
def bwd_dq(
    query: Rows,
    key: Rows,
    value: Rows,
    output: Rows,
    residual: Residual,
    grad_output: Rows,
    grad_query: Rows,
    logsumexp: tl.tensor,
    grad_logsumexp: StridedValues,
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
    """Also writes each row's LSE and delta, for the other kernels."""
    operands = Operands(query, key, value, bias, scoring, dropout, alibi, sinks)
    saved = Saved(output, residual, logsumexp, grad_output, grad_logsumexp)
    if C.is_redo:
        tiles = tiles_to_redo(redo_flags, batch, False, C)
        for index in tl.range(tl.program_id(0), tiles, tl.num_programs(0), disable_licm=True):
            _take_tile(index, batch, operands, saved, grad_query, lse_delta, C)
    else:
        _take_tile(tl.program_id(0), batch, operands, saved, grad_query, lse_delta, C)

"""Backward in one pass. A workgroup keeps dK and dV of a tile of keys, and steps through the rows
of each head that shares them. A step's score gradients cross LDS, and its dQ goes out by atomics,
or by stores if one tile holds all the keys.

It works on the transposed scores, so `C.tile_rows` counts keys and `C.tile_keys` counts rows.

For wide heads it leaves dQ out, and a second pass with the two sides exchanged gives that as this
one gives dK. There, read Q and dO for K and V, and the opposite.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..arguments import (
    Alibi,
    Batch,
    BiasCells,
    Dropout,
    FloatRows,
    Rows,
    RowValues,
    Scoring,
    symbol_of,
)
from ..common.alibi import with_slope_of
from ..common.bias_cells import granules_of, shown_part
from ..common.bounds import KeySpan, key_span, row_span
from ..common.gluon_scores import Modifiers, capped, of_head, softmax_scale
from ..common.one_pass import negated
from ..common.schedule import WorkTile, values_of_head, work_tile_at
from . import bwd_layouts as layouts
from .bwd_held import Keys, keys_for, load_keys, own_indices, store_totals, zero_totals
from .bwd_scores import biased, visible, weights_and_score_grads
from .bwd_walk import (
    Buffers,
    Step,
    Walk,
    allocate_buffers,
    fetch,
    land,
    land_by_row,
    read_negated,
    send_query_grads,
    start_walk,
    step_after,
)
from .products import narrow, product, product_into, product_over


class OwnTerms(NamedTuple):
    """Negated, by part, in a kernel over rows."""

    shifts: gl.tuple
    deltas: gl.tuple


@gluon.jit
def _span_of(work: WorkTile, C: gl.constexpr) -> KeySpan:
    """A padded key's weight could overflow, so a tile that has one is masked throughout."""
    sequence = work.sequence
    if C.is_over_keys:
        first, begin, interior_begin, interior_end, end = row_span(sequence, work.first, C)
        is_whole = (sequence.key_start <= work.first) & (
            work.first + C.tile_rows <= sequence.key_length
        )
        span = KeySpan(first, begin, interior_begin, gl.where(is_whole, interior_end, begin), end)
    else:
        span = key_span(sequence, work.first, C.tile_rows, C.tile_keys, C.key_alignment)
    return span


@gluon.jit
def _own_terms(
    values: RowValues, work: WorkTile, rescale: gl.tensor, ARE_SHIFTS: gl.constexpr, C: gl.constexpr
) -> gl.tuple:
    parts = gl.tuple([])
    if not C.is_over_keys:
        for part in gl.static_range(layouts.parts(C)):
            own, is_live = own_indices(work, part, layouts.by_key(C), C)
            addresses = values_of_head(values, work, work.head) + work.first + own
            found = gl.load(addresses, is_live, float("inf") if ARE_SHIFTS else 0.0)
            parts += (negated(found, ARE_SHIFTS, rescale, C)[:, None],)
    return parts


@gluon.jit
def _terms(buffers: Buffers, own: gl.tuple, NAME: gl.constexpr, C: gl.constexpr) -> gl.tuple:
    if C.is_over_keys:
        own = (read_negated(buffers, NAME, C),) * layouts.parts(C)
    return [terms.broadcast_to(C.part_rows, C.tile_keys) for terms in own]


@gluon.jit
def _products(keys: Keys, buffers: Buffers, C: gl.constexpr) -> gl.tuple:
    queries = buffers.queries.permute([1, 0]).load(layouts.operand(1, "columns", C))
    zeros = gl.full([C.part_rows, C.tile_keys], 0.0, gl.float32, layouts.by_key(C))
    parts = gl.tuple([])
    for part in gl.static_range(layouts.parts(C)):
        parts += (product_over(C.head_dim, keys_for(keys, part, "columns", C), queries, zeros, C),)
    return parts


@gluon.jit
def _weight_grads(keys: Keys, buffers: Buffers, deltas: gl.tuple, C: gl.constexpr) -> gl.tuple:
    """They start from the deltas, which spares the subtraction."""
    grads = buffers.grads.permute([1, 0]).load(layouts.operand(1, "columns", C))
    parts = gl.tuple([])
    for part in gl.static_range(layouts.parts(C)):
        parts += (product_over(C.value_dim, keys.for_weight_grads[part], grads, deltas[part], C),)
    return parts


@gluon.jit
def _first_half(
    keys: Keys,
    buffers: Buffers,
    value_totals: gl.tuple,
    own: OwnTerms,
    of: Modifiers,
    work: WorkTile,
    walk: Walk,
    step: Step,
    C: gl.constexpr,
) -> tuple[gl.tuple, gl.tuple]:
    """Adds to dV, and gives the score gradients."""
    DTYPE: gl.constexpr = buffers.queries.dtype
    LEFT: gl.constexpr = layouts.operand(0, "rows", C)
    tanh = [capped(part, of.scoring, C) for part in _products(keys, buffers, C)]
    if C.scoring == "softcap":  # These products hide its work, if no branch lies between.
        deltas = _terms(buffers, own.deltas, "deltas", C)
        weight_grads = _weight_grads(keys, buffers, deltas, C)
    scores = visible(biased(tanh, of, work, walk, step, C), work, walk, step, C)
    shifts = _terms(buffers, own.shifts, "shifts", C)
    if C.scoring != "softcap":
        deltas = _terms(buffers, own.deltas, "deltas", C)
        weight_grads = _weight_grads(keys, buffers, deltas, C)
    if C.writes_dv:
        grads = buffers.grads_by_row.load(layouts.operand(1, "rows", C))
    totals, score_grads = gl.tuple([]), gl.tuple([])
    for part in gl.static_range(layouts.parts(C)):
        weights, exact = weights_and_score_grads(
            scores[part], tanh[part], weight_grads[part], shifts[part], deltas[part],
            of, work, walk, step, part, C,
        )  # fmt: skip
        if C.writes_dv:
            used = gl.convert_layout(narrow(weights, DTYPE, C), LEFT, assert_trivial=True)
            totals += (product_into(C.value_dim, used, grads, value_totals[part], C),)
        rounded = narrow(exact, DTYPE, C)
        if C.writes_dq:
            buffers.score_grads[part].store(rounded)
        score_grads += (gl.convert_layout(rounded, LEFT, assert_trivial=True),)
    return totals if C.writes_dv else value_totals, score_grads


@gluon.jit
def _query_grads(keys: Keys, buffers: Buffers, C: gl.constexpr) -> gl.tensor:
    total = gl.full([C.tile_keys, C.head_width], 0.0, gl.float32, layouts.by_column(C))
    for part in gl.static_range(layouts.parts(C)):
        score_grads = buffers.score_grads[part].permute([1, 0]).load(layouts.operand(0, "keys", C))
        total = product(score_grads, keys_for(keys, part, "keys", C), total, C)
    return total


@gluon.jit
def _add_key_grads(
    score_grads: gl.tuple, buffers: Buffers, key_totals: gl.tuple, C: gl.constexpr
) -> gl.tuple:
    queries = buffers.queries_by_row.load(layouts.operand(1, "rows", C))
    totals = gl.tuple([])
    for part in gl.static_range(layouts.parts(C)):
        totals += (product_into(C.head_dim, score_grads[part], queries, key_totals[part], C),)
    return totals


@gluon.jit
def _without_keyless_rows(totals: gl.tuple, own: OwnTerms) -> gl.tuple:
    """Rows do not mix in a kernel over them, so whatever such a row holds has stayed in it."""
    parts = gl.tuple([])
    for part in gl.static_range(len(totals)):
        parts += (gl.where(own.shifts[part] == float("-inf"), 0.0, totals[part]),)
    return parts


@gluon.jit(repr=symbol_of)
def bwd_one_pass(
    query: Rows,
    key: Rows,
    value: Rows,
    grad_output: Rows,
    grad_query: Rows,
    grad_key: Rows,
    grad_value: Rows,
    shifts: RowValues,
    deltas: RowValues,
    dq_accum: FloatRows,
    batch: Batch,
    scoring: Scoring,
    bias_cells: BiasCells,
    dropout: Dropout,
    alibi: Alibi,
    C: gl.constexpr,
) -> None:
    work = work_tile_at(gl.program_id(0), batch, batch.grid, C.is_over_keys, C)
    group, scale = batch.shape.heads_per_key_head, softmax_scale(scoring, C)
    if C.is_over_keys:
        held, walked = (key, value), (query, grad_output)
        head, walked_head, heads = work.head * group, work.head * group, group
    else:
        held, walked = (query, grad_output), (key, value)
        head, walked_head, heads = work.head, work.head // group, 1
    granules = granules_of(bias_cells, work, head, heads, C)
    span, steps = shown_part(_span_of(work, C), granules, C)
    key_totals, value_totals = zero_totals(C.head_width, C), zero_totals(C.value_width, C)

    if span.begin != span.end:
        query_grads = dq_accum if C.adds_dq else grad_query
        walk, step = start_walk(
            *walked, shifts, deltas, query_grads, work, walked_head, span, granules, C
        )
        fetched = fetch(step, walk, True, C)
        keys = load_keys(*held, work, C)
        own = OwnTerms(
            _own_terms(shifts, work, dropout.rescale, True, C),
            _own_terms(deltas, work, dropout.rescale, False, C),
        )
        first = of_head(Modifiers(scoring, bias_cells, alibi, dropout), batch, work, head, C)
        slope = first.alibi
        buffers = allocate_buffers(query.data.dtype.element_ty, C)
        land(fetched, buffers, dropout.rescale, C)
        queries = fetched.queries
        for left in range(heads * steps, 0, -1):
            land_by_row(queries, buffers.queries_by_row, C)
            following = step_after(step, walk, C)
            fetched = fetch(following, walk, left > 1, C)
            of = Modifiers(scoring, bias_cells, slope, first.dropout)
            if C.is_over_keys:
                later = gl.minimum(following.head, head + heads - 1)
                slope = with_slope_of(slope, alibi, work.number, later, scale, C)
            value_totals, score_grads = _first_half(
                keys, buffers, value_totals, own, of, work, walk, step, C
            )
            if C.writes_dq:
                send_query_grads(_query_grads(keys, buffers, C), step, walk, scoring.scale, C)
            key_totals = _add_key_grads(score_grads, buffers, key_totals, C)
            land(fetched, buffers, dropout.rescale, C)
            step, queries = following, fetched.queries
        if not C.is_over_keys:
            key_totals = _without_keyless_rows(key_totals, own)

    if C.writes_dv:
        store_totals(grad_value, value_totals, 1.0, work, C.value_dim, C)
    own_grads = grad_key if C.is_over_keys else grad_query
    store_totals(own_grads, key_totals, scoring.scale, work, C.head_dim, C)

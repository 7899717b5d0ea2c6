"""Forward with two waves on each SIMD, half a step apart: one multiplies while the other weighs.

A step has two stages, with a barrier after each. The second half of the waves starts one stage
late. So a buffer may be refilled only two stages after its last read, and a copy must be waited for
two stages before its first. The copies start in the stage that multiplies, and `C.loops`
says how it is arranged.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import cdna3, warp_pipeline_stage

from .. import constants
from ..arguments import (
    Alibi,
    Batch,
    BiasCells,
    BlockTable,
    Dropout,
    HeadScale,
    Residual,
    Rows,
    Scoring,
    Sinks,
    symbol_of,
)
from ..common.alibi import add_alibi
from ..common.bias_cells import (
    Granules,
    granules_of,
    is_changed,
    next_shown,
    read_cells,
    shown_part,
)
from ..common.bounds import KeySpan, key_span
from ..common.dropout import are_kept
from ..common.gluon_scores import Modifiers, capped, of_head, softmax_scale, with_bias, without_bias
from ..common.gluon_softmax import masked
from ..common.intrinsics import uniform
from ..common.mask import row_is_live
from ..common.residual import is_given, residual_of, residual_rows
from ..common.schedule import WorkTile, query_rows, work_per_head, work_tile_at
from ..common.sinks import sink_of_head
from ..common.softmax import (
    Rescale,
    Softmax,
    exp_scores,
    finish_softmax,
    largest_weight,
    rescale_to,
)
from ..decode.cache import scale_of_head
from . import layouts
from .feed import await_copies, land, open_feed, read, refill, start_copy
from .fwd_rows import offsets_and_mask, store_results, store_rows
from .fwd_softmax import by_row, lane_sums, raised_tops, rescaled
from .paging import Pages, aim, find_runs, hide_missing, open_pages, read_entry, run_at
from .products import narrow, product_into, product_over

EARLY, LATE, ALONE = map(gl.constexpr, (constants.EARLY, constants.LATE, constants.ALONE))


@gluon.jit
def _zeros(WIDTH: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    return gl.full([C.tile_rows, WIDTH], 0.0, gl.float32, layouts.results(C))


@gluon.jit
def _rows(C: gl.constexpr) -> gl.tensor:
    return gl.arange(0, C.tile_rows, layouts.along(0, C))


@gluon.jit
def _columns(C: gl.constexpr) -> gl.tensor:
    return gl.arange(0, C.tile_keys, layouts.along(1, C))


@gluon.jit
def _scores(
    queries: gl.tensor, key_tile: gl.tensor, scoring: Scoring, C: gl.constexpr
) -> gl.tensor:
    products = product_over(C.head_dim, queries, key_tile, _zeros(C.tile_keys, C), C)
    return capped(products, scoring, C) if C.loops == ALONE else products


@gluon.jit
def _with_key_scale(
    scoring: Scoring, key_scale: gl.tensor, C: gl.constexpr
) -> tuple[Scoring, gl.tensor]:
    """Also gives a factor for the queries, which is 1 unless the product cannot be folded."""
    scale, rest = scoring.scale * key_scale, gl.to_tensor(1.0)
    if C.scoring == "folded":  # As in csrc/hip/select/kernel_spec.cpp
        folded = gl.maximum(gl.abs(scale), 1e-10 if C.alibi else 1e-30)
        scale, rest = folded, scale / folded
    bits = uniform(scale.to(gl.int32, bitcast=True))  # It spares a vector register.
    return Scoring(bits.to(gl.float32, bitcast=True), scoring.softcap), rest


@gluon.jit
def _read_bias(of: Modifiers, work: WorkTile, first_key: gl.tensor, C: gl.constexpr) -> gl.tuple:
    return read_cells(of.cells, work, work.head, _rows(C), first_key, _columns(C), C)


@gluon.jit
def _modified(
    scores: gl.tensor,
    bias: gl.tuple,
    of: Modifiers,
    pages: Pages,
    work: WorkTile,
    span: KeySpan,
    granules: Granules,
    first_key: gl.tensor,
    C: gl.constexpr,
) -> gl.tensor:
    LANE_BITS: gl.constexpr = layouts.lane_bits(C)
    rows = work.first + _rows(C)
    if C.loops != ALONE:
        scores = capped(scores, of.scoring, C)
    if not C.has_bias:
        scores = without_bias(scores, of.scoring, C)
    elif is_changed(granules, first_key):
        scores = with_bias(scores, bias, first_key, of, LANE_BITS, C)
    else:
        scores = without_bias(scores, of.scoring, C)
    scores = add_alibi(scores, of.alibi, rows, first_key, _columns(C), C, False, LANE_BITS)
    if not C.paged:
        scores = masked(scores, work.sequence, span, rows, first_key, LANE_BITS)
    elif (first_key < span.interior_begin) | (first_key >= span.interior_end):  # One test for both
        scores = masked(scores, work.sequence, span, rows, first_key, LANE_BITS)
        scores = hide_missing(scores, pages, span, first_key, _columns(C), C)
    return scores


@gluon.jit
def _weigh(
    scores: gl.tensor,
    rescale: Rescale,
    of: Modifiers,
    work: WorkTile,
    first_key: gl.tensor,
    DTYPE: gl.constexpr,
    C: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """The weights as the second product takes them, and their sums before dropout."""
    weights = exp_scores(rescale, scores, True)
    sums = lane_sums(weights, C)
    if C.dropout:
        kept = are_kept(of.dropout, work.first + _rows(C), first_key, _columns(C), False)
        weights = gl.where(kept, weights, 0.0)
    return gl.convert_layout(narrow(weights, DTYPE, C), layouts.operand("weights", C)), sums


@gluon.jit
def _visit_keys(
    state: Softmax,
    query: Rows,
    query_factor: gl.tensor,
    key: Rows,
    value: Rows,
    pages: Pages,
    key_head: gl.tensor,
    of: Modifiers,
    work: WorkTile,
    span: KeySpan,
    granules: Granules,
    steps: gl.tensor,
    C: gl.constexpr,
) -> tuple[Softmax, gl.tensor]:
    """Also gives each row's highest score, which the state's maximum lags."""
    AHEAD: gl.constexpr = 3 if C.loops >= LATE else 4  # K's copies; V's are 2 ahead
    IN_REGISTERS: gl.constexpr = C.loops >= LATE and C.chip.async_copies == "none"
    DTYPE: gl.constexpr = query.data.dtype.element_ty
    gl.static_assert(C.stages == AHEAD - IN_REGISTERS, "the rings must hold the tiles ahead")
    scale, begin = softmax_scale(of.scoring, C), span.begin
    tops = gl.full_like(state.row_sum, float("-inf"))
    firsts = (begin,)  # type: gl.tuple
    for _ in gl.static_range(AHEAD):
        firsts += (next_shown(granules, firsts[len(firsts) - 1] + C.tile_keys, span.end, C),)
    origins = firsts
    if C.paged:
        origins = gl.tuple([])
        for tile in gl.static_range(AHEAD):
            origins += (find_runs(pages, firsts[tile], C),)

    source = query_rows(query, work, work.head, work.first, work.sequence.query_length)
    OF_QUERIES: gl.constexpr = layouts.operand("queries", C)
    places, live = offsets_and_mask(source, C.head_dim, C.head_width, OF_QUERIES, C)
    keys = open_feed(key, work, key_head, span.end, DTYPE, "keys", C)
    values = open_feed(value, work, key_head, span.end, DTYPE, "values", C)
    unseen = span.first - begin if C.key_alignment > 1 else None
    early_keys = (start_copy(keys, 0, origins[0], "keys", C, unseen),)  # type: gl.tuple
    queries = cdna3.buffer_load(source.data, places, live)
    for tile in gl.static_range(1, AHEAD - 1):
        early_keys += (start_copy(keys, tile, origins[tile], "keys", C),)
    first_values = start_copy(values, 0, origins[0], "values", C, unseen)
    held_values = start_copy(values, 1, origins[1], "values", C)
    held_keys = start_copy(keys, AHEAD - 1, origins[AHEAD - 1], "keys", C)
    bias = _read_bias(of, work, begin, C) if C.has_bias else (begin,)
    if C.paged:
        runs, lookup = origins[2:], aim(pages, firsts[AHEAD], C)
    for tile in gl.static_range(AHEAD - 1):
        land(keys, tile, early_keys[tile], C)
    land(values, 0, first_values, C)
    await_copies(2, C)
    gl.barrier()
    if C.paged:  # noqa: SIM102  (the outer test is at compile time)
        if query_factor != 1.0:
            queries = narrow(queries * query_factor, DTYPE, C)
    scores = _scores(queries, read(keys, 0, "keys", C), of.scoring, C)
    rescale = rescale_to(state.row_max, state.row_max, scale, True)
    if C.loops == EARLY:
        key_tile = read(keys, 1, "keys", C)

    for step in range(steps):
        with warp_pipeline_stage("weigh", priority=0):
            if not C.has_bias:
                firsts = gl.tuple([])
                for ahead in gl.static_range(AHEAD + 1):
                    firsts += (begin + (step + ahead) * C.tile_keys,)
            if C.paged:  # Here, since a wait for LDS would wait for these too.
                words = read_entry(pages.table, lookup.entry)
            scores = _modified(scores, bias, of, pages, work, span, granules, firsts[0], C)
            if C.has_bias:  # noqa: SIM102  (the outer test is at compile time)
                if is_changed(granules, firsts[1]):
                    bias = _read_bias(of, work, firsts[1], C)
            tops = raised_tops(tops, scores, C)
            state, rescale = rescaled(state, rescale, tops, scale, C)
            if C.loops != ALONE:
                used, sums = _weigh(scores, rescale, of, work, firsts[0], DTYPE, C)
                row_sum = state.row_sum + sums
            if C.lands_early:  # The rings have a buffer to spare for it.
                land(values, step + 1, held_values, C)
                land(keys, step + AHEAD - 1, held_keys, C)
        with warp_pipeline_stage("multiply", priority=1):
            if C.loops == ALONE:
                used, sums = _weigh(scores, rescale, of, work, firsts[0], DTYPE, C)
                row_sum = state.row_sum + sums
            if C.loops >= LATE:
                key_tile = read(keys, step + 1, "keys", C)
            scores = _scores(queries, key_tile, of.scoring, C)
            if C.paged:
                due = runs + (run_at(pages, lookup, words, C),)  # noqa: RUF005  (Triton has no `*`)
                runs = due[1:]
                lookup = aim(pages, firsts[AHEAD] + C.tile_keys, C)
            else:
                due = firsts[2:]
            held_values = refill(values, step + 2, due[0], held_values, "values", C)
            held_keys = refill(keys, step + AHEAD, due[AHEAD - 2], held_keys, "keys", C)
            total = product_into(
                C.value_dim, used, read(values, step, "values", C), state.weighted_values, C
            )
            if C.loops == EARLY:
                key_tile = read(keys, step + 2, "keys", C)
            state = Softmax(state.row_max, row_sum, total)
            following = next_shown(granules, firsts[AHEAD] + C.tile_keys, span.end, C)
            firsts = firsts[1:] + (following,)  # noqa: RUF005  (Triton has no `*`)
        await_copies(2, C)
    await_copies(0, C)
    gl.barrier()  # The output goes through the rings' memory.
    return state, by_row(gl.max(tops, 1), C)


@gluon.jit(repr=symbol_of)
def fwd_pingpong(
    query: Rows,
    key: Rows,
    value: Rows,
    output: Rows,
    logsumexp: gl.tensor,
    residual: Residual,
    batch: Batch,
    scoring: Scoring,
    bias_cells: BiasCells,
    dropout: Dropout,
    alibi: Alibi,
    sinks: Sinks,
    block_table: BlockTable,
    key_scale: HeadScale,
    value_scale: HeadScale,
    C: gl.constexpr,
) -> None:
    if C.packed and C.paged:  # noqa: SIM102  (the outer test is at compile time)
        if gl.program_id(0) >= batch.grid.pairs * work_per_head(batch, False, C):
            return
    shape = batch.shape
    work = work_tile_at(gl.program_id(0), batch, batch.grid, False, C)
    sequence, head, first_row = work.sequence, work.head, work.first
    granules = granules_of(bias_cells, work, head, 1, C)
    no_key = gl.full([C.tile_rows], float("-inf"), gl.float32, layouts.along(0, C))
    if first_row >= sequence.query_length:  # Loads after these stores are no longer scalar ones.
        store_results(output, logsumexp, None, no_key, work, shape, C)
        return
    span = key_span(sequence, first_row, C.tile_rows, C.tile_keys, C.key_alignment)
    factor, pages = None, None
    if C.paged:
        of_keys = scale_of_head(key_scale, head // shape.heads_per_key_head, C)
        scoring, factor = _with_key_scale(scoring, of_keys, C)
        pages, span = open_pages(block_table, work.number, span, C)
    scale = softmax_scale(scoring, C)
    span, steps = shown_part(span, granules, C)
    state = Softmax(
        no_key,
        gl.zeros_like(lane_sums(_zeros(C.tile_keys, C), C)),
        _zeros(C.value_width, C),
    )
    top = state.row_max
    if span.begin != span.end:
        of = of_head(Modifiers(scoring, bias_cells, alibi, dropout), batch, work, head, C)
        key_head = head // shape.heads_per_key_head
        state, top = _visit_keys(
            state, query, factor, key, value, pages, key_head, of, work, span, granules, steps, C
        )

    joined = by_row(gl.sum(state.row_sum, 1), C)
    total = state.weighted_values
    if C.paged:
        total *= scale_of_head(value_scale, head // shape.heads_per_key_head, C)
    largest = largest_weight(top, state.row_max, scale, True)
    row_max = state.row_max + 0.5 if C.lowers_tanh else state.row_max
    state = Softmax(row_max, joined, total * dropout.rescale if C.dropout else total)
    DTYPE: gl.constexpr = output.data.dtype.element_ty
    surplus = narrow(largest, DTYPE, C).to(gl.float32) - largest
    is_live = row_is_live(first_row + _rows(C), sequence.query_length)
    sink = sink_of_head(sinks, head)
    exact, row_logsumexps = finish_softmax(state, scale, is_live, surplus, sink)
    rounded = exact.to(DTYPE)
    store_results(output, logsumexp, rounded, row_logsumexps, work, shape, C)
    if is_given(residual):
        store_rows(
            residual_rows(residual, work, first_row, shape, C),
            residual_of(exact, rounded),
            C.value_dim,
            C,
        )

"""Split-KV over a latent cache, whose values are the first columns of its keys and are read once.

A step has two phases, and each hides its other work under its products:

1. This tile's scores. The tile before is weighed, and its weights go to LDS.
2. The product of those weights and their values. The next tile goes to LDS, and the loads of the
   one after it start.

Triton puts a barrier after each; `gl.barrier` would also wait for the loads on gfx1250. Masks and
rescaling share one branch at the end, which few steps take.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..arguments import (
    Alibi,
    Batch,
    BlockTable,
    Cache,
    HeadScale,
    Partials,
    Rows,
    Scoring,
    Sinks,
    symbol_of,
)
from ..common.alibi import HeadAlibi, add_alibi, alibi_of_head
from ..common.bounds import KeySpan
from ..common.gluon_scores import capped, without_bias
from ..common.gluon_softmax import masked
from ..common.intrinsics import in_any_lane, uniform
from ..common.pages import flag_missing_pages, hide_missing_pages
from ..common.seqlens import Sequence
from ..common.softmax import LOG2_E, Softmax, outgrows
from ..common.step import DECODE_SLOTS, total_of
from ..decode.cache import scale_of_head
from ..decode.work import (
    Decoded,
    decode_tile_at,
    is_spare,
    row_addresses,
    rows_and_heads,
    store_decoded,
)
from . import mla_feed as feed
from . import mla_layouts as layouts
from .mla_feed import Source
from .mla_softmax import (
    by_lane,
    joined,
    open_poll,
    post_growth,
    raised_tops,
    read_growth,
    rescaled,
    weigh,
)
from .products import narrow, product

MOST_DRAFTED = gl.constexpr(4)  # rows of a sequence whose tiles are kept together


class Scorer(NamedTuple):
    """What makes scores of a tile's products."""

    scoring: Scoring  # with the keys' scale
    scale: gl.tensor  # makes logits of the scores
    alibi: HeadAlibi
    sequence: Sequence
    rows: gl.tensor


@gluon.jit
def in_one_xcd(
    workgroup: gl.tensor, count: gl.tensor, together: gl.tensor, xcds: gl.tensor
) -> gl.tensor:
    """Workgroups are dealt to the XCDs in turn. This gives each XCD runs of `together` tiles."""
    place = workgroup % (xcds * together)
    first = workgroup - place
    is_whole = first + xcds * together <= count
    return first + place % xcds * together + place // xcds if is_whole else workgroup


@gluon.jit
def _index_of(workgroup: gl.tensor, batch: Batch, C: gl.constexpr) -> gl.tensor:
    """Tiles that share keys are neighbours, and should meet in one XCD's L2."""
    shape = batch.shape
    count, queries = gl.num_programs(0), shape.queries
    if C.packed:  # It is a guess, but any number gives each tile one workgroup.
        count = total_of(batch, DECODE_SLOTS) * batch.grid.pairs
        queries = gl.maximum(queries // gl.maximum(shape.batch - 2, 1), 1)
    together = gl.cdiv(gl.minimum(queries, MOST_DRAFTED) * shape.heads_per_key_head, C.tile_rows)
    return in_one_xcd(workgroup, count, together, batch.grid.xcds)


@gluon.jit
def _columns(C: gl.constexpr) -> gl.tensor:
    return gl.arange(0, C.tile_keys, gl.SliceLayout(0, layouts.scores(C)))


@gluon.jit
def _filled(VALUE: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    return gl.full([C.tile_rows, C.tile_keys], VALUE, gl.float32, layouts.scores(C))


@gluon.jit
def _scores(
    products: gl.tensor, scorer: Scorer, first_key: gl.tensor, C: gl.constexpr
) -> gl.tensor:
    scores = without_bias(capped(products, scorer.scoring, C), scorer.scoring, C)
    LANE_BITS: gl.constexpr = layouts.lane_bits(C)
    return add_alibi(scores, scorer.alibi, scorer.rows, first_key, _columns(C), C, False, LANE_BITS)


@gluon.jit
def _flagged(source: Source, C: gl.constexpr) -> KeySpan:
    """If a page is missing, every tile becomes an edge."""
    HELD: gl.constexpr = 4 if C.key_alignment == 1 else 1
    LAYOUT: gl.constexpr = gl.BlockedLayout([HELD], [C.chip.wave_size], [C.waves], [0])
    lanes = gl.arange(0, HELD * C.chip.wave_size * C.waves, LAYOUT)
    span = flag_missing_pages(source.span, source.table, source.number, lanes)
    return KeySpan(
        span.first, span.begin, uniform(span.interior_begin), span.interior_end, span.end
    )


@gluon.jit
def _visit_keys(
    state: Softmax,
    tops: gl.tensor,
    query_rows: gl.tensor,
    source: Source,
    scorer: Scorer,
    C: gl.constexpr,
) -> tuple[Softmax, gl.tensor]:
    """`tops` is each lane's highest score, which the state's maximum lags."""
    DTYPE: gl.constexpr = query_rows.dtype.element_ty
    TILE: gl.constexpr = C.tile_keys
    scale, begin = scorer.scale, source.span.begin
    first_lookup, lookup = feed.look_up(source, begin, C), feed.look_up(source, begin + TILE, C)
    queries = feed.load_rows(query_rows, C)
    span = _flagged(source, C)
    lacks_pages = span.interior_begin != source.span.interior_begin
    held = feed.fetch(source, first_lookup, begin, C)
    OF_QUERIES: gl.constexpr = layouts.operand("queries", C)
    latent = feed.converted(queries.latent, OF_QUERIES, C)
    # The rest of Q stays in LDS, since gfx950 has no registers for it beside the values.
    OF_REST: gl.constexpr = layouts.rows_in_lds(C.rest_width, C)
    rest = gl.allocate_shared_memory(DTYPE, queries.rest.shape, OF_REST, queries.rest)
    if lacks_pages:
        held = feed.without_missing(held, source, begin, C)
    ring, poll = feed.open_ring(DTYPE, C), open_poll(tops)
    shared = gl.allocate_shared_memory(DTYPE, [C.tile_rows, TILE], layouts.rows_in_lds(TILE, C))
    feed.land(ring, gl.to_tensor(0), held, C)
    gl.barrier()
    second_lookup, lookup = lookup, feed.look_up(source, begin + 2 * TILE, C)
    held = feed.fetch(source, second_lookup, begin + TILE, C)
    if lacks_pages:
        held = feed.without_missing(held, source, begin + TILE, C)

    # The first step has no weights to apply, and the last has only those.
    scores, slot, earlier = _filled(float("-inf"), C), gl.to_tensor(0), gl.to_tensor(0)
    values = gl.zeros_like(feed.read_values(ring, earlier, C))
    rests = feed.read_rests(rest, ring, C)
    for step in range(gl.cdiv(span.end - begin, TILE) + 1):
        first_key = begin + step * TILE
        weights = weigh(scores, state.row_max, scale)
        row_sum = state.row_sum + gl.sum(by_lane(weights, C), 2)
        shared.store(narrow(weights, DTYPE, C))
        rest_of_queries, rest_of_keys = feed.as_operands(rests, DTYPE, C)
        products = product(rest_of_queries, rest_of_keys, _filled(0.0, C), C)
        products = product(latent, feed.read_keys(ring.latent.index(slot), C), products, C)
        scores = _scores(products, scorer, first_key, C)
        if C.stages == 1:  # With one buffer, the values wait for their weights in registers.
            earlier_values, values = values, feed.read_values(ring, slot, C)
        else:
            earlier_values, earlier = feed.read_values(ring, earlier, C), slot

        used = shared.load(layouts.operand("weights", C))
        total = product(used, feed.as_operand(earlier_values, DTYPE, C), state.weighted_values, C)
        state = Softmax(state.row_max, row_sum, total)
        slot = feed.next_slot(slot, C)
        feed.land(ring, slot, held, C)
        known, lookup = lookup, feed.look_up(source, first_key + 3 * TILE, C)
        held = feed.fetch(source, known, first_key + 2 * TILE, C)
        unmasked_tops = raised_tops(tops, scores, C)
        post_growth(poll, unmasked_tops, state.row_max)

        is_edge = (first_key < span.interior_begin) | (first_key >= span.interior_end)
        is_real = first_key < span.end
        growth = read_growth(poll, C)
        rests = feed.read_rests(rest, ring, C)
        if (in_any_lane(outgrows(0.0, growth, scale)) | is_edge) & is_real:
            LANE_BITS: gl.constexpr = layouts.lane_bits(C)
            scores = masked(scores, scorer.sequence, span, scorer.rows, first_key, LANE_BITS)
            scores = hide_missing_pages(
                scores, span, source.table, source.number, first_key, _columns(C), C
            )
            tops = raised_tops(tops, scores, C)
            state = rescaled(state, tops, scale, C)
            if lacks_pages:
                held = feed.without_missing(held, source, first_key + 2 * TILE, C)
        else:
            tops = gl.where(is_real, unmasked_tops, tops)
    return state, tops


@gluon.jit(repr=symbol_of)
def mla(
    query: Rows,
    key_cache: Cache,
    output: Rows,
    logsumexp: gl.tensor,
    partials: Partials,
    block_table: BlockTable,
    key_scale: HeadScale,
    value_scale: HeadScale,
    batch: Batch,
    scoring: Scoring,
    alibi: Alibi,
    sinks: Sinks,
    C: gl.constexpr,
) -> None:
    if C.packed:  # noqa: SIM102  (the outer test is at compile time)
        if is_spare(gl.program_id(0), batch):
            return
    work = decode_tile_at(_index_of(gl.program_id(0), batch, C), batch, partials, C)
    shape, whole = batch.shape, work.span
    value_factor = scale_of_head(value_scale, work.key_head, C)
    factor = scoring.scale * scale_of_head(key_scale, work.key_head, C)
    if C.scoring == "softcap":
        scoring, scale = Scoring(factor, scoring.softcap), scoring.softcap
    else:  # Scores in base 2 spare a multiplication each.
        scoring, scale = Scoring(factor * LOG2_E, scoring.softcap), gl.to_tensor(1 / LOG2_E)

    BY_ROW: gl.constexpr = gl.SliceLayout(1, layouts.scores(C))
    tops = gl.max(by_lane(_filled(float("-inf"), C), C), 2)
    state = Softmax(
        gl.full([C.tile_rows], float("-inf"), gl.float32, BY_ROW),
        gl.zeros_like(tops),
        gl.full([C.tile_rows, C.value_dim], 0.0, gl.float32, layouts.totals(C)),
    )
    if (work.begin < work.end) & (block_table.pool.pages > 0):
        first, end = gl.maximum(whole.first, work.begin), gl.minimum(whole.end, work.end)
        span = KeySpan(first, work.begin, whole.interior_begin, whole.interior_end, end)
        source = Source(key_cache, work.key_head, block_table, work.number, span)
        INCOMING: gl.constexpr = gl.SliceLayout(1, layouts.in_flight(C.tile_rows, C))
        own_rows, own_heads = rows_and_heads(work, shape, gl.arange(0, C.tile_rows, INCOMING))
        query_rows = row_addresses(query, work.share, own_heads, own_rows)
        rows, heads = rows_and_heads(work, shape, gl.arange(0, C.tile_rows, BY_ROW))
        slopes = alibi_of_head(alibi, batch, work.sequence, work.number, heads[:, None], scale, C)
        scorer = Scorer(scoring, scale, slopes, work.sequence, rows)
        state, tops = _visit_keys(state, tops, query_rows, source, scorer, C)

    total = feed.converted(feed.in_column_order(state.weighted_values, C), layouts.outgoing(C), C)
    state = Softmax(state.row_max, state.row_sum, total)
    state = joined(state, tops, scale, value_factor, query.data.dtype.element_ty, C)
    offsets = gl.arange(0, C.tile_rows, gl.SliceLayout(1, layouts.outgoing(C)))
    columns = gl.arange(0, C.value_dim, gl.SliceLayout(0, layouts.outgoing(C)))
    decoded = Decoded(output, logsumexp, partials, sinks)
    store_decoded(state, offsets, columns, work, decoded, shape, C)

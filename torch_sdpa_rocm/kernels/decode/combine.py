"""Joins the splits of a decode kernel."""

import triton
import triton.language as tl

from ..arguments import Batch, Partials, Rows, Shape, symbol_of
from ..common.softmax import LOG2_E, Softmax, finish_softmax
from ..common.tiles import tile_width
from .work import Share, logsumexp_offsets, packed_share, padded_share, records_of, row_addresses


@triton.jit
def _combine_row(
    output: Rows,
    logsumexp: tl.tensor,
    partials: Partials,
    shape: Shape,
    share: Share,
    head: tl.tensor,
    row: tl.tensor,
    first_column: tl.tensor,
    COLUMNS: tl.constexpr,
    C: tl.constexpr,
) -> None:
    width: tl.constexpr = tile_width(C.value_dim)
    AT_ONCE: tl.constexpr = C.tile_rows * C.tile_keys // COLUMNS
    columns = first_column + tl.arange(0, COLUMNS)[None, :]
    row_max = tl.full([1, 1], float("-inf"), tl.float32)
    row_sum = tl.full([1, 1], 0.0, tl.float32)
    total = tl.full(columns.shape, 0.0, tl.float32)
    for first in range(0, share.splits, AT_ONCE):
        splits = first + tl.arange(0, AT_ONCE)[:, None]
        records, exists = records_of(partials, share, head, row, splits, C), splits < share.splits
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
    addresses = row_addresses(output, share, head, row) + columns
    tl.store(addresses, results.to(output.data.dtype.element_ty), columns < C.value_dim)
    place = logsumexp + logsumexp_offsets(share, shape, head, row)
    tl.store(place + tl.arange(0, 1), logsumexps, first_column == 0)


@triton.jit
def combine_rows(
    COMBINE_ROW: tl.constexpr,
    output: Rows,
    logsumexp: tl.tensor,
    partials: Partials,
    batch: Batch,
    COLUMNS: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """In a step, a sequence's workgroups take its rows in turns."""
    PARTS: tl.constexpr = tile_width(C.value_dim) // COLUMNS
    shape, number = batch.shape, tl.program_id(0) // PARTS
    first = tl.program_id(0) % PARTS * COLUMNS
    if C.packed:
        sequences, head, turn = shape.batch - 2, number % shape.heads, number // shape.heads
        share = packed_share(turn % sequences + 1, batch)
        turns = tl.num_programs(0) // (PARTS * shape.heads * sequences)
        for row in range(turn // sequences, tl.where(share.splits > 1, share.rows, 0), turns):
            COMBINE_ROW(output, logsumexp, partials, shape, share, head, row, first, COLUMNS, C)
    else:
        pair, row = number // shape.queries, number % shape.queries
        share = padded_share((pair // shape.heads).to(tl.int64), shape, partials)
        head = pair % shape.heads
        COMBINE_ROW(output, logsumexp, partials, shape, share, head, row, first, COLUMNS, C)


@triton.jit(repr=symbol_of)
def decode_combine(
    output: Rows, logsumexp: tl.tensor, partials: Partials, batch: Batch, C: tl.constexpr
) -> None:
    """A workgroup takes `C.tile_rows` columns of a row, `C.tile_keys` splits at a time.

    Many rows have few splits each, and starting their workgroups is most of the work. Then one
    takes a whole row.
    """
    if partials.takes_whole_rows != 0:
        combine_rows(_combine_row, output, logsumexp, partials, batch, tile_width(C.value_dim), C)
    else:
        combine_rows(_combine_row, output, logsumexp, partials, batch, C.tile_rows, C)

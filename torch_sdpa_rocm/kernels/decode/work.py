"""What a workgroup of any decode kernel computes, and where its results go.

A tile's rows are the query rows of all the heads that share a key head, so K and V are read once.
These functions make no tensor of their own, so Gluon kernels can call them in any layout.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Batch, Partials, Rows, Shape, Sinks
from ..common.bounds import KeySpan, key_span
from ..common.mask import row_is_live
from ..common.seqlens import (
    Sequence,
    bottom_right_sequence,
    packed_info,
    padded_sequence,
    paged_info,
    paged_sequence,
)
from ..common.sinks import has_sinks, sink_of_head
from ..common.softmax import LOG2_E, Softmax, finish_softmax, rescale_to
from ..common.step import DECODE_SLOTS, RECORDS, SPLITS, owner_in, planned, total_of
from ..common.tiles import tile_width


class Share(NamedTuple):
    """A sequence's part of the query, of the results and of the partial results."""

    element: tl.tensor  # 0 if the queries are packed
    origin: tl.tensor
    rows: tl.tensor  # padded ones included
    splits: tl.tensor
    first_record: tl.tensor


class DecodeTile(NamedTuple):
    share: Share
    number: tl.tensor  # of the sequence; at least 0, but in a run of padding not a row of the table
    key_head: tl.tensor
    first: tl.tensor  # of the stacked rows: row times the heads of a group, plus head
    sequence: Sequence
    first_live: tl.tensor  # row; only a step's lone sequence has padding before it
    span: KeySpan  # of all the splits
    split: tl.tensor
    begin: tl.tensor  # of this split's steps
    end: tl.tensor


class Decoded(NamedTuple):
    """The arguments that `store_decoded` needs."""

    output: Rows
    logsumexp: tl.tensor
    partials: Partials
    sinks: Sinks


@triton.jit
def padded_share(element: tl.tensor, shape: Shape, partials: Partials) -> Share:
    first_record = element.to(tl.int32) * shape.heads * shape.queries * partials.splits
    return Share(element, shape.heads * 0, shape.queries, partials.splits, first_record)


@triton.jit
def packed_share(run: tl.tensor, batch: Batch) -> Share:
    tokens = packed_info(batch.queries, run, True)
    first_record = tl.load(planned(batch, RECORDS) + run) * batch.shape.heads
    splits = tl.load(planned(batch, SPLITS) + run)
    return Share((run * 0).to(tl.int64), tokens.offset, tokens.size, splits, first_record)


@triton.jit
def is_spare(index: tl.tensor, batch: Batch) -> tl.tensor:
    """A step's grid has room for any lengths. Its spare workgroups come last, and end at once."""
    return index // batch.grid.pairs >= total_of(batch, DECODE_SLOTS)


@triton.jit
def decode_tile_at(
    index: tl.tensor,
    batch: Batch,
    partials: Partials,
    C: tl.constexpr,
    HOLDS_ALL_ROWS: tl.constexpr = False,
) -> DecodeTile:
    """A kernel that is given only padded calls of one tile is spared some divisions."""
    shape, grid = batch.shape, batch.grid
    group, first_live = shape.heads_per_key_head, index * 0
    if C.packed:
        key_head = grid.first_head + index % grid.pairs
        LANES: tl.constexpr = C.chip.wave_size if C.chip.is_amd else 1
        run, slot = owner_in(batch, DECODE_SLOTS, index // grid.pairs, LANES)
        share, is_live = packed_share(run, batch), (run > 0) & (run < shape.batch - 1)
        number = tl.maximum(tl.minimum(run, shape.batch - 2) - 1, 0).to(tl.int64)
        keys = paged_info(batch.keys, shape.keys, number, is_live)
        sequence = bottom_right_sequence(packed_info(batch.queries, run, is_live), keys, batch)
        tiles = tl.cdiv(share.rows * group, C.tile_rows)
        tile, split = slot % tiles, slot // tiles
    else:
        key_heads = shape.heads // group
        tiles = 1 if HOLDS_ALL_ROWS else tl.cdiv(shape.queries * group, C.tile_rows)
        pair = grid.first_head + index // tiles % grid.pairs
        number, key_head = grid.first_batch + pair // key_heads, pair % key_heads
        share = padded_share(number, shape, partials)
        if C.paged:
            sequence, first_live = paged_sequence(batch, number)
        else:
            sequence = padded_sequence(batch, number)
        tile, split = index % tiles, index // tiles // grid.pairs

    first = tile * C.tile_rows
    first_row, end_row = first_live, shape.queries
    if C.packed or not HOLDS_ALL_ROWS:
        first_row = tl.maximum(first // group, first_live)
        end_row = (first + C.tile_rows - 1) // group + 1
    span = key_span(sequence, first_row, end_row - first_row, C.tile_keys, C.key_alignment)
    steps = tl.cdiv(span.end - span.begin, C.tile_keys)
    each, spare = steps // share.splits, steps % share.splits
    begin = span.begin + (each * split + tl.minimum(split, spare)) * C.tile_keys
    end = begin + (each + (split < spare).to(tl.int32)) * C.tile_keys
    return DecodeTile(share, number, key_head, first, sequence, first_live, span, split, begin, end)


@triton.jit
def rows_and_heads(
    work: DecodeTile, shape: Shape, offsets: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Of these rows of the tile.

    Its spare rows repeat its last. Masks for them would take up AMD's scalar registers.
    """
    group = shape.heads_per_key_head
    repeated = tl.minimum(work.first + offsets, work.share.rows * group - 1).to(tl.uint32)
    rows = (repeated // group.to(tl.uint32)).to(tl.int32)
    return rows, work.key_head * group + (repeated.to(tl.int32) - rows * group)


@triton.jit
def row_addresses(tensor: Rows, share: Share, heads: tl.tensor, rows: tl.tensor) -> tl.tensor:
    offsets = heads * tensor.head_stride + (share.origin + rows).to(tl.int64) * tensor.row_stride
    return tensor.data + share.element * tensor.batch_stride + offsets


@triton.jit
def logsumexp_offsets(share: Share, shape: Shape, heads: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return (share.element * shape.heads + heads) * shape.queries + (share.origin + rows)


@triton.jit
def records_of(
    partials: Partials,
    share: Share,
    heads: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """There are only as many as keep the chip busy, so 32 bits reach them all."""
    records = share.first_record + (heads * share.rows + rows) * share.splits + splits
    return partials.data + records * (tile_width(C.value_dim) + 4)


@triton.jit
def store_decoded(
    state: Softmax,
    offsets: tl.tensor,
    columns: tl.tensor,
    work: DecodeTile,
    decoded: Decoded,
    shape: Shape,
    C: tl.constexpr,
) -> None:
    """Writes the softmax's state to `partials`, or the results if there is only one split.

    The state's maxima are logits. `offsets` and `columns` say what part of the tile it holds.
    """
    output, logsumexp, partials, sinks = decoded
    share = work.share
    rows, heads = rows_and_heads(work, shape, offsets)
    # Rows do not mix, so whatever a padded row holds stays in it until here.
    live = row_is_live(rows, work.sequence.query_length)
    if C.paged and not C.packed:
        live &= rows >= work.first_live
    has_keys = live & (state.row_sum != 0.0)
    row_max = tl.where(has_keys, state.row_max, float("-inf"))
    row_sum = tl.where(has_keys, state.row_sum, 0.0)
    total = tl.where(has_keys[:, None], state.weighted_values, 0.0)
    if has_sinks(sinks) & (work.split == 0):
        logits = tl.where(live, sink_of_head(sinks, heads), float("-inf"))
        rescale = rescale_to(tl.maximum(row_max, logits), row_max, 1.0, False)
        row_max, total = rescale.row_max, total * rescale.alpha[:, None]
        row_sum = row_sum * rescale.alpha + tl.exp2((logits - rescale.shift) * LOG2_E)
    exists = work.first + offsets < share.rows * shape.heads_per_key_head
    width: tl.constexpr = tile_width(C.value_dim)
    if share.splits == 1:
        results, logsumexps = finish_softmax(Softmax(row_max, row_sum, total), 1.0, live)
        places = row_addresses(output, share, heads, rows)[:, None] + columns[None, :]
        inside = exists[:, None] & (columns[None, :] < C.value_dim)
        tl.store(places, results.to(output.data.dtype.element_ty), inside)
        tl.store(logsumexp + logsumexp_offsets(share, shape, heads, rows), logsumexps, exists)
    else:
        records = records_of(partials, share, heads, rows, work.split, C)
        tl.store(records[:, None] + columns[None, :], total, exists[:, None])
        tl.store(records + width, row_max, exists)
        tl.store(records + width + 1, row_sum, exists)

"""The kernels that run before and after AITER's forward ones (`csrc/hip/backends/asm.cpp`)."""

import triton
import triton.language as tl

from .arguments import (
    Band,
    Bias,
    Dropout,
    Groups,
    Packing,
    PerBatch,
    Rows,
    RowValues,
    Scoring,
    Shape,
    Slice,
    symbol_of,
)
from .asm_shares import clear_the_rest, find_any_place, narrowed, share_of
from .bounds import banded_sequence, key_span, load_sequence
from .forward import attend, store_results
from .schedule import logsumexps_of_tile, query_rows, values_of_head
from .scores import Operands
from .tiles import Matrix, load_tile

# AITER's kernels round `maximum * scale`, which overflows their weights from about 1e9 on.
LARGEST_SOUND_LOGSUMEXP = tl.constexpr(2.0**20)


@triton.jit
def _store_sums(
    array: tl.tensor, elements: tl.tensor, exists: tl.tensor, lengths: tl.tensor, before: tl.tensor
) -> tl.tensor:
    """Extends a running sum. The kernels only take differences, so it may wrap around."""
    tl.store(array + elements + 1, before + tl.cumsum(lengths, 0), mask=exists)
    return before + tl.sum(lengths, 0)


@triton.jit(repr=symbol_of)
def asm_prepare(
    key_lengths: PerBatch,
    query_lengths: PerBatch,
    key_starts: PerBatch,
    diagonal_offsets: PerBatch,
    band: Band,
    shape: Shape,
    packing: Packing,
    groups: Groups,
    C: tl.constexpr,
) -> None:
    """One workgroup clamps the lengths and writes the arrays of the grouped kernels."""
    size = groups.batch + 1
    for kernel in range(3):
        arrays = groups.data + 4 * kernel * size
        tl.store(arrays, 0)
        tl.store(arrays + size, 0)
        queries_before, keys_before = 0, 0
        for begin in range(0, groups.batch, C.tile_rows):
            elements = begin + tl.arange(0, C.tile_rows)
            exists = elements < groups.batch
            batch = tl.minimum(elements, groups.batch - 1)
            if packing.is_packed != 0:
                # The first sequence that the offsets delimit is padding.
                query_origin = tl.load(query_lengths.data + batch + 1)
                key_origin = tl.load(key_lengths.data + batch + 1)
                rows = tl.load(query_lengths.data + batch + 2) - query_origin
                keys = tl.load(key_lengths.data + batch + 2) - key_origin
                diagonal = (keys - rows).to(tl.int64)
                sequence = banded_sequence(rows, rows * 0, keys, diagonal, band, shape)
            else:
                query_origin, key_origin = batch * groups.query_rows, batch * groups.key_rows
                sequence = load_sequence(
                    key_lengths,
                    query_lengths,
                    key_starts,
                    diagonal_offsets,
                    band,
                    shape,
                    batch.to(tl.int64),
                )
            share = share_of(sequence, packing)
            first = tl.where(kernel == 1, share.middle, share.first)
            end = tl.where(kernel == 0, share.middle, share.end)
            queries = tl.where(share.is_too_long, 0, end - first)
            keys = tl.where(queries > 0, share.key_end - sequence.key_start, 0)
            queries_before = _store_sums(arrays, elements, exists, queries, queries_before)
            keys_before = _store_sums(arrays + size, elements, exists, keys, keys_before)
            tl.store(arrays + 2 * size + elements, query_origin + first, mask=exists)
            tl.store(arrays + 3 * size + elements, key_origin + sequence.key_start, mask=exists)


@triton.jit
def _is_finite(outputs: Matrix, C: tl.constexpr) -> tl.tensor:
    """Early keys with huge negative scores can overflow the output and leave the sum sound."""
    ROWS: tl.constexpr = 128
    # Times 0, an infinity is NaN too.
    sums = tl.zeros([ROWS], tl.float32)
    for first in range(0, outputs.rows, ROWS):
        sums += tl.sum(load_tile(outputs, first, ROWS, C.value_dim, True).to(tl.float32), 1) * 0.0
    return tl.sum(sums) == 0.0


@triton.jit(repr=symbol_of)
def asm_finish(
    query: Rows,
    key: Rows,
    value: Rows,
    output: Rows,
    logsumexp: tl.tensor,
    written: RowValues,
    key_lengths: PerBatch,
    query_lengths: PerBatch,
    key_starts: PerBatch,
    diagonal_offsets: PerBatch,
    band: Band,
    scoring: Scoring,
    shape: Shape,
    packing: Packing,
    work: Slice,
    bias: Bias,
    dropout: Dropout,
    C: tl.constexpr,
) -> None:
    """Fills the rows that AITER's kernels were not given, and puts their logsumexp in order.

    A tile that they did not get right, or did not get at all, it computes as the portable kernel.
    """
    place = find_any_place(
        key_lengths,
        query_lengths,
        key_starts,
        diagonal_offsets,
        band,
        shape,
        packing,
        work,
        False,
        C,
    )
    share = share_of(place.sequence, packing)
    offsets = tl.arange(0, C.tile_rows)
    rows = place.first + offsets
    has_keys = (share.first <= rows) & (rows < share.end)

    source = values_of_head(written, place, place.head) + rows
    values = tl.load(source, has_keys & ~share.is_too_long, float("-inf"))
    # A NaN fails this too, and so does the -inf that the kernels store for one.
    is_sound = tl.abs(values) <= LARGEST_SOUND_LOGSUMEXP
    last = tl.minimum(place.first + C.tile_rows, place.queries)
    begin, end = tl.maximum(place.first, share.first), tl.minimum(last, share.end)
    written_rows = query_rows(output, place, place.head, begin, tl.where(share.is_too_long, 0, end))
    if (tl.max((has_keys & ~is_sound).to(tl.int32)) == 0) & _is_finite(written_rows, C):
        tl.store(
            logsumexps_of_tile(logsumexp, place, shape) + offsets, values, rows < place.queries
        )
        all_rows = query_rows(output, place, place.head, 0, place.queries)
        clear_the_rest(all_rows, place.first, share.first, share.end, C)
    else:
        operands = Operands(query, key, value, bias, scoring, dropout)
        SMALL: tl.constexpr = C.for_redoing
        for first in tl.range(place.first, last, SMALL.tile_rows, disable_licm=True):
            part = narrowed(place, first, place.sequence.query_length)
            span = key_span(part.sequence, first, SMALL.tile_rows, C.tile_keys, 1)
            redone, sums = attend(part, span, operands, shape, SMALL)
            outputs = query_rows(output, part, part.head, first, part.queries)
            store_results(outputs, logsumexps_of_tile(logsumexp, part, shape), redone, sums, SMALL)

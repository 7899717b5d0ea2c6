"""The kernels that run before and after AITER's forward ones."""

import triton
import triton.language as tl

from ..arguments import (
    Alibi,
    Batch,
    Bias,
    Dropout,
    Groups,
    Rows,
    RowValues,
    Scoring,
    Sinks,
    symbol_of,
)
from ..common.bounds import key_span
from ..common.schedule import logsumexps_of_tile, query_rows, values_of_head
from ..common.scores import Operands
from ..common.seqlens import bottom_right_sequence, packed_info, padded_sequence
from ..common.tiles import Matrix, load_tile
from ..portable.fwd import attend, store_results
from .shares import any_work_tile, clear_the_rest, is_packed, narrowed, share_of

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
def asm_prepare(batch: Batch, groups: Groups, C: tl.constexpr) -> None:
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
            number = tl.minimum(elements, groups.batch - 1)
            if is_packed(batch):
                rows = packed_info(batch.queries, number + 1, True)
                columns = packed_info(batch.keys, number + 1, True)
                query_origin, key_origin = rows.offset, columns.offset
                sequence = bottom_right_sequence(rows, columns, batch)
            else:
                query_origin, key_origin = number * groups.query_rows, number * groups.key_rows
                sequence = padded_sequence(batch, number.to(tl.int64))
            share = share_of(sequence, batch)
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
    batch: Batch,
    scoring: Scoring,
    bias: Bias,
    dropout: Dropout,
    alibi: Alibi,
    sinks: Sinks,
    C: tl.constexpr,
) -> None:
    """Fills the rows that AITER's kernels were not given, and puts their logsumexp in order.

    A tile that they did not get right, or did not get at all, it computes as the portable kernel.
    """
    shape = batch.shape
    work = any_work_tile(batch, False, C)
    share = share_of(work.sequence, batch)
    offsets = tl.arange(0, C.tile_rows)
    rows = work.first + offsets
    has_keys = (share.first <= rows) & (rows < share.end)

    source = values_of_head(written, work, work.head) + rows
    values = tl.load(source, has_keys & ~share.is_too_long, float("-inf"))
    # A NaN fails this too, and so does the -inf that the kernels store for one.
    is_sound = tl.abs(values) <= LARGEST_SOUND_LOGSUMEXP
    last = tl.minimum(work.first + C.tile_rows, work.queries)
    begin, end = tl.maximum(work.first, share.first), tl.minimum(last, share.end)
    written_rows = query_rows(output, work, work.head, begin, tl.where(share.is_too_long, 0, end))
    if (tl.max((has_keys & ~is_sound).to(tl.int32)) == 0) & _is_finite(written_rows, C):
        tl.store(logsumexps_of_tile(logsumexp, work, shape) + offsets, values, rows < work.queries)
        all_rows = query_rows(output, work, work.head, 0, work.queries)
        clear_the_rest(all_rows, work.first, share.first, share.end, C.value_dim, C)
    else:
        operands = Operands(query, key, value, bias, scoring, dropout, alibi, sinks)
        SMALL: tl.constexpr = C.for_redoing
        for first in tl.range(work.first, last, SMALL.tile_rows, disable_licm=True):
            part = narrowed(work, first, work.sequence.query_length)
            span = key_span(part.sequence, first, SMALL.tile_rows, C.tile_keys, 1)
            redone, sums = attend(part, span, operands, batch, 0, SMALL)
            outputs = query_rows(output, part, part.head, first, part.queries)
            store_results(
                outputs, 0, logsumexps_of_tile(logsumexp, part, shape), redone, sums, SMALL
            )

"""The kernels that run before and after AITER's (`csrc/hip/backends/asm_schedule.h`)."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Band, Groups, PerBatch, Rows, RowValues, Shape, Slice, symbol_of
from .bounds import Sequence, load_sequence
from .schedule import find_place
from .tiles import Matrix, matrix_of, store_tile


class RowSplit(NamedTuple):
    """Rows from `first` to `middle` end on the diagonal; the rest up to `end` see every key."""

    first: tl.tensor
    middle: tl.tensor
    end: tl.tensor


@triton.jit
def _split_rows(sequence: Sequence) -> RowSplit:
    # The kernels never get a row without keys: some give junk for one, or form a wild address.
    end = tl.where(sequence.key_start < sequence.key_length, sequence.query_length, 0)
    first = tl.minimum(tl.maximum(sequence.key_start - sequence.band_high, 0), end)
    middle = tl.minimum(tl.maximum(sequence.key_length - sequence.band_high, first), end)
    return RowSplit(first, middle, end)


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
    groups: Groups,
    C: tl.constexpr,
) -> None:
    """One workgroup clamps the lengths and writes the arrays of both grouped kernels."""
    size = groups.batch + 1
    for kernel in tl.static_range(2):
        arrays = groups.data + 4 * kernel * size
        tl.store(arrays, 0)
        tl.store(arrays + size, 0)
        queries_before, keys_before = 0, 0
        for begin in range(0, groups.batch, C.tile_rows):
            elements = begin + tl.arange(0, C.tile_rows)
            exists = elements < groups.batch
            batch = tl.minimum(elements, groups.batch - 1)
            sequence = load_sequence(
                key_lengths,
                query_lengths,
                key_starts,
                diagonal_offsets,
                band,
                shape,
                batch.to(tl.int64),
            )
            split = _split_rows(sequence)
            if kernel == 0:
                first, queries = split.first, split.middle - split.first
                key_end = split.middle + sequence.band_high
            else:
                first, queries = split.middle, split.end - split.middle
                key_end = sequence.key_length
            keys = tl.where(queries > 0, key_end - sequence.key_start, 0)
            queries_before = _store_sums(arrays, elements, exists, queries, queries_before)
            keys_before = _store_sums(arrays + size, elements, exists, keys, keys_before)
            tl.store(arrays + 2 * size + elements, batch * groups.query_rows + first, mask=exists)
            key_start = batch * groups.key_rows + sequence.key_start
            tl.store(arrays + 3 * size + elements, key_start, mask=exists)


@triton.jit
def _store_zeros(matrix: Matrix, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> None:
    store_tile(matrix, tl.zeros([ROWS, WIDTH], tl.float32), WIDTH)


@triton.jit(repr=symbol_of)
def asm_finish(
    output: Rows,
    logsumexp: tl.tensor,
    written: RowValues,
    key_lengths: PerBatch,
    query_lengths: PerBatch,
    key_starts: PerBatch,
    diagonal_offsets: PerBatch,
    band: Band,
    shape: Shape,
    work: Slice,
    C: tl.constexpr,
) -> None:
    """Fills the rows that AITER's kernels were not given, and puts their logsumexp in order."""
    place = find_place(
        key_lengths, query_lengths, key_starts, diagonal_offsets, band, shape, work, False, C
    )
    sequence, batch, head, first_row = place.sequence, place.batch, place.head, place.first
    split = _split_rows(sequence)
    rows = first_row + tl.arange(0, C.tile_rows)
    has_keys = (split.first <= rows) & (rows < split.end)

    source = written.data + batch * written.batch_stride + head * written.head_stride
    values = tl.load(source + rows, mask=has_keys)
    # The kernels store -inf for a NaN or an underflow too, which must not pass for padding.
    values = tl.where(values == float("-inf"), float("nan"), values)
    destination = logsumexp + (batch * shape.heads + head) * shape.queries
    tl.store(destination + rows, tl.where(has_keys, values, float("-inf")), rows < shape.queries)

    if first_row < split.first:
        _store_zeros(
            matrix_of(output, batch, head, first_row, split.first), C.tile_rows, C.value_dim
        )
    if first_row + C.tile_rows > split.end:
        begin = tl.maximum(first_row, split.end)
        end = tl.minimum(first_row + C.tile_rows, shape.queries)
        _store_zeros(matrix_of(output, batch, head, begin, end), C.tile_rows, C.value_dim)

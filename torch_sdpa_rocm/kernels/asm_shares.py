"""Which rows and keys of a sequence AITER's kernels get (`csrc/hip/backends/asm_rows.h`)."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Band, Packing, PerBatch, Shape, Slice
from .bounds import Sequence
from .schedule import Place, find_place
from .tiles import Matrix, store_tile, zero_tile


class Share(NamedTuple):
    """Rows from `first` to `middle` end on the diagonal; the rest up to `end` see every key."""

    first: tl.tensor
    middle: tl.tensor
    end: tl.tensor
    key_end: tl.tensor  # of the keys that some row sees
    # The sequence is longer than the caller said. It is left to the portable kernels.
    is_too_long: tl.tensor


@triton.jit
def share_of(sequence: Sequence, packing: Packing) -> Share:
    # The kernels never get a row without keys: some give junk for one, or form a wild address.
    end = tl.where(sequence.key_start < sequence.key_length, sequence.query_length, 0)
    first = tl.minimum(tl.maximum(sequence.key_start - sequence.band_high, 0), end)
    middle = tl.minimum(tl.maximum(sequence.key_length - sequence.band_high, first), end)
    key_end = tl.minimum(sequence.key_length, end + sequence.band_high)
    is_long = (end > packing.most_queries) | (sequence.key_length > packing.most_keys)
    return Share(
        first,
        middle,
        end,
        tl.where(first < end, key_end, sequence.key_start),
        is_long & (first < end),
    )


@triton.jit
def find_any_place(
    key_lengths: PerBatch,
    query_lengths: PerBatch,
    key_starts: PerBatch,
    diagonal_offsets: PerBatch,
    band: Band,
    shape: Shape,
    packing: Packing,
    work: Slice,
    OF_KEYS: tl.constexpr,
    C: tl.constexpr,
) -> Place:
    """A branch costs these kernels nothing, and halves their variants."""
    PACKED: tl.constexpr = C.as_packed
    if packing.is_packed != 0:
        found = find_place(
            key_lengths,
            query_lengths,
            key_starts,
            diagonal_offsets,
            band,
            shape,
            work,
            OF_KEYS,
            PACKED,
        )
        # Both branches must give the same types.
        place = Place(
            found.batch,
            found.number.to(tl.int64),
            found.head,
            found.first,
            found.sequence,
            found.query_origin,
            found.queries,
            found.key_origin,
            found.keys,
        )
    else:
        place = find_place(
            key_lengths, query_lengths, key_starts, diagonal_offsets, band, shape, work, OF_KEYS, C
        )
    return place


@triton.jit
def narrowed(place: Place, begin: tl.tensor, end: tl.tensor) -> Place:
    """As if the tile began at row `begin`, and the sequence's live rows ended at `end`."""
    whole = place.sequence
    return Place(
        place.batch,
        place.number,
        place.head,
        begin,
        Sequence(end, whole.key_start, whole.key_length, whole.band_low, whole.band_high),
        place.query_origin,
        place.queries,
        place.key_origin,
        place.keys,
    )


@triton.jit
def _clear(matrix: Matrix, begin: tl.tensor, end: tl.tensor, C: tl.constexpr) -> None:
    ROWS: tl.constexpr = 64
    for first in range(begin, end, ROWS):
        data = matrix.data + tl.cast(first, tl.int64) * matrix.row_stride
        zeros = zero_tile(ROWS, C.value_dim)
        store_tile(Matrix(data, matrix.row_stride, end - first), zeros, C.value_dim)


@triton.jit
def clear_the_rest(
    matrix: Matrix, first: tl.tensor, begin: tl.tensor, end: tl.tensor, C: tl.constexpr
) -> None:
    """In the tile from row `first` of a sequence, whose share is the rows `begin` to `end`."""
    last = tl.minimum(first + C.tile_rows, matrix.rows)
    _clear(matrix, first, tl.minimum(begin, last), C)
    _clear(matrix, tl.maximum(first, end), last, C)

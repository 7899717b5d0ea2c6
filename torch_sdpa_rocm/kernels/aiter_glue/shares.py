"""Which rows and keys of a sequence AITER's kernels get (`csrc/hip/select/aiter_rows.h`)."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Batch
from ..common.schedule import WorkTile, work_tile_at
from ..common.seqlens import Sequence
from ..common.tiles import Matrix, store_tile, zero_tile


class Share(NamedTuple):
    """Rows from `first` to `middle` end on the diagonal; the rest up to `end` see every key."""

    first: tl.tensor
    middle: tl.tensor
    end: tl.tensor
    key_end: tl.tensor  # of the keys that some row sees
    # The sequence is longer than the caller said. It is left to the portable kernels.
    is_too_long: tl.tensor


@triton.jit
def share_of(sequence: Sequence, batch: Batch) -> Share:
    # The kernels never get a row without keys: some give junk for one, or form a wild address.
    end = tl.where(sequence.key_start < sequence.key_length, sequence.query_length, 0)
    first = tl.minimum(tl.maximum(sequence.key_start - sequence.band_high, 0), end)
    middle = tl.minimum(tl.maximum(sequence.key_length - sequence.band_high, first), end)
    key_end = tl.minimum(sequence.key_length, end + sequence.band_high)
    is_long = (end > batch.queries.longest) | (sequence.key_length > batch.keys.longest)
    return Share(
        first,
        middle,
        end,
        tl.where(first < end, key_end, sequence.key_start),
        is_long & (first < end),
    )


@triton.jit
def is_packed(batch: Batch) -> tl.tensor:
    return batch.queries.offsets.to(tl.int64) != 0


@triton.jit
def any_work_tile(batch: Batch, OF_KEYS: tl.constexpr, C: tl.constexpr) -> WorkTile:
    """A branch costs these kernels nothing, and halves their variants."""
    PACKED: tl.constexpr = C.as_packed
    if is_packed(batch):
        found = work_tile_at(tl.program_id(0), batch, batch.grid, OF_KEYS, PACKED)
        # Both branches must give the same types.
        work = WorkTile(found.batch, found.number.to(tl.int64), *found[2:])
    else:
        work = work_tile_at(tl.program_id(0), batch, batch.grid, OF_KEYS, C)
    return work


@triton.jit
def narrowed(work: WorkTile, begin: tl.tensor, end: tl.tensor) -> WorkTile:
    """As if the tile began at row `begin`, and the sequence's live rows ended at `end`."""
    whole = work.sequence
    part = Sequence(end, whole.key_start, whole.key_length, whole.band_low, whole.band_high)
    return WorkTile(work.batch, work.number, work.head, begin, part, *work[5:])


@triton.jit
def _clear(matrix: Matrix, begin: tl.tensor, end: tl.tensor, WIDTH: tl.constexpr) -> None:
    ROWS: tl.constexpr = 64
    for first in range(begin, end, ROWS):
        data = matrix.data + tl.cast(first, tl.int64) * matrix.row_stride
        store_tile(Matrix(data, matrix.row_stride, end - first), zero_tile(ROWS, WIDTH), WIDTH)


@triton.jit
def clear_the_rest(
    matrix: Matrix,
    first: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    WIDTH: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """In the tile from row `first` of a sequence, whose share is the rows `begin` to `end`."""
    last = tl.minimum(first + C.tile_rows, matrix.rows)
    _clear(matrix, first, tl.minimum(begin, last), WIDTH)
    _clear(matrix, tl.maximum(first, end), last, WIDTH)

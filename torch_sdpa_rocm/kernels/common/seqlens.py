"""Where a sequence's queries and keys lie, and which keys each of its rows sees.

Each side is dense, padded or packed by itself. Paged keys are padded ones, and `pages.py`
finds their pages.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Batch, PerBatch, Seqlens


class SeqlenInfo(NamedTuple):
    """The queries or the keys of one sequence."""

    offset: tl.tensor  # of its first row, within a batch element
    size: tl.tensor  # of its share of the tensor, padding included
    start: tl.tensor
    length: tl.tensor


class Sequence(NamedTuple):
    """Row i sees the kept keys from `i + band_low` to `i + band_high`."""

    query_length: tl.tensor
    key_start: tl.tensor
    key_length: tl.tensor
    band_low: tl.tensor
    band_high: tl.tensor


@triton.jit
def load_int64(address: tl.tensor, words: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    # Both loads are predicated, not branched on, so that all of a sequence's are in flight at once.
    low = tl.load(address, mask=wanted, other=0).to(tl.int64)
    high = tl.load(address + 1, mask=wanted & (words > 1), other=0).to(tl.int64)
    return tl.where(words > 1, (high << 32) | (low & 0xFFFFFFFF), low)


@triton.jit
def _value_of(tensor: PerBatch, number: tl.tensor, default: tl.tensor) -> tl.tensor:
    value = load_int64(tensor.data + number * tensor.stride, tensor.words, tensor.words > 0)
    return tl.where(tensor.words > 0, value, default)


@triton.jit
def _clamp(value: tl.tensor, lowest: tl.tensor, highest: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, lowest), highest).to(tl.int32)


@triton.jit
def padded_info(
    side: Seqlens, size: tl.tensor, number: tl.tensor, HAS_STARTS: tl.constexpr
) -> SeqlenInfo:
    length = _clamp(_value_of(side.lengths, number, size), 0, size)
    start = _clamp(_value_of(side.starts, number, 0), 0, size) if HAS_STARTS else length * 0
    return SeqlenInfo(length * 0, size, start, length)


@triton.jit
def packed_info(side: Seqlens, run: tl.tensor, is_live: tl.tensor) -> SeqlenInfo:
    """Sequence n is run n + 1 of the tokens. The first and the last run are padding."""
    offset = tl.load(side.offsets + run)
    size = tl.load(side.offsets + run + 1) - offset
    return SeqlenInfo(offset, size, size * 0, tl.where(is_live, size, 0))


@triton.jit
def paged_info(side: Seqlens, size: tl.tensor, number: tl.tensor, is_live: tl.tensor) -> SeqlenInfo:
    """The runs of padding around packed queries have no length to read."""
    address = side.lengths.data + number.to(tl.int64) * side.lengths.stride
    length = _clamp(load_int64(address, side.lengths.words, is_live), 0, size)
    return SeqlenInfo(length * 0, size, length * 0, length)


@triton.jit
def diagonal_of(batch: Batch, number: tl.tensor, queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """Of a sequence with these lengths."""
    aligned = tl.where(batch.band.bottom_right != 0, keys - queries, 0)
    return _value_of(batch.diagonal_offsets, number, aligned)


@triton.jit
def _banded(queries: SeqlenInfo, keys: SeqlenInfo, diagonal: tl.tensor, batch: Batch) -> Sequence:
    band, shape = batch.band, batch.shape
    # The inner maximum and minimum keep the sums within int64, whatever the diagonal is.
    low = tl.maximum(diagonal, band.left - shape.queries) - band.left
    high = tl.minimum(diagonal, shape.keys - band.right) + band.right
    low = tl.where(band.bounded_left != 0, low, -shape.queries)
    high = tl.where(band.bounded_right != 0, high, shape.keys)
    return Sequence(
        queries.length,
        keys.start,
        keys.length,
        _clamp(low, -shape.queries, shape.keys),
        _clamp(high, -shape.queries, shape.keys),
    )


@triton.jit
def padded_sequence(batch: Batch, number: tl.tensor) -> Sequence:
    keys = padded_info(batch.keys, batch.shape.keys, number, True)
    queries = padded_info(batch.queries, batch.shape.queries, number, False)
    return _banded(queries, keys, diagonal_of(batch, number, queries.length, keys.length), batch)


@triton.jit
def paged_sequence(batch: Batch, number: tl.tensor) -> tuple[Sequence, tl.tensor]:
    """Of padded queries over pages, with its first live row."""
    keys = paged_info(batch.keys, batch.shape.keys, number, True)
    queries = padded_info(batch.queries, batch.shape.queries, number, True)
    diagonal = (keys.length - queries.length).to(tl.int64)
    return _banded(queries, keys, diagonal, batch), queries.start


@triton.jit
def bottom_right_sequence(queries: SeqlenInfo, keys: SeqlenInfo, batch: Batch) -> Sequence:
    """As every call with packed queries is aligned."""
    return _banded(queries, keys, (keys.length - queries.size).to(tl.int64), batch)


@triton.jit
def transposed(sequence: Sequence) -> Sequence:
    """The same mask with rows and keys exchanged, except that the key start is left out."""
    return Sequence(
        sequence.key_length,
        sequence.key_start * 0,
        sequence.query_length,
        -sequence.band_high,
        -sequence.band_low,
    )

"""From the per-batch tensors to the keys that a tile of rows has to visit."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Band, PerBatch, Shape


class Sequence(NamedTuple):
    """One batch element. Row i sees the kept keys from `i + band_low` to `i + band_high`."""

    query_length: tl.tensor
    key_start: tl.tensor
    key_length: tl.tensor
    band_low: tl.tensor
    band_high: tl.tensor


class KeySpan(NamedTuple):
    """The key tiles in `[begin, end)`; those in `[interior_begin, interior_end)` need no mask."""

    first: tl.tensor  # visible key; alignment may put `begin` before it
    begin: tl.tensor
    interior_begin: tl.tensor
    interior_end: tl.tensor
    end: tl.tensor


@triton.jit
def load_int64(address: tl.tensor, words: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    # Both loads are predicated, not branched on, so that all of a sequence's are in flight at once.
    low = tl.load(address, mask=wanted, other=0).to(tl.int64)
    high = tl.load(address + 1, mask=wanted & (words > 1), other=0).to(tl.int64)
    return tl.where(words > 1, (high << 32) | (low & 0xFFFFFFFF), low)


@triton.jit
def _value_of(tensor: PerBatch, batch: tl.tensor, default: tl.tensor) -> tl.tensor:
    value = load_int64(tensor.data + batch * tensor.stride, tensor.words, tensor.words > 0)
    return tl.where(tensor.words > 0, value, default)


@triton.jit
def _clamp(value: tl.tensor, lowest: tl.tensor, highest: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, lowest), highest).to(tl.int32)


@triton.jit
def banded_sequence(
    query_length: tl.tensor,
    key_start: tl.tensor,
    key_length: tl.tensor,
    diagonal: tl.tensor,
    band: Band,
    shape: Shape,
) -> Sequence:
    # The inner maximum and minimum keep the sums within int64, whatever the diagonal is.
    low = tl.maximum(diagonal, band.left - shape.queries) - band.left
    high = tl.minimum(diagonal, shape.keys - band.right) + band.right
    low = tl.where(band.bounded_left != 0, low, -shape.queries)
    high = tl.where(band.bounded_right != 0, high, shape.keys)
    return Sequence(
        query_length,
        key_start,
        key_length,
        _clamp(low, -shape.queries, shape.keys),
        _clamp(high, -shape.queries, shape.keys),
    )


@triton.jit
def load_sequence(
    key_lengths: PerBatch,
    query_lengths: PerBatch,
    key_starts: PerBatch,
    diagonal_offsets: PerBatch,
    band: Band,
    shape: Shape,
    batch: tl.tensor,
) -> Sequence:
    key_length = _clamp(_value_of(key_lengths, batch, shape.keys), 0, shape.keys)
    query_length = _clamp(_value_of(query_lengths, batch, shape.queries), 0, shape.queries)
    key_start = _clamp(_value_of(key_starts, batch, 0), 0, shape.keys)
    aligned_diagonal = tl.where(band.bottom_right != 0, key_length - query_length, 0)
    diagonal = _value_of(diagonal_offsets, batch, aligned_diagonal)
    return banded_sequence(query_length, key_start, key_length, diagonal, band, shape)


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


@triton.jit
def key_span(
    sequence: Sequence,
    first_row: tl.tensor,
    row_count: tl.tensor,
    TILE_N: tl.constexpr,
    KEY_ALIGNMENT: tl.constexpr,
) -> KeySpan:
    """Tiles start at the first visible key, rounded down to a multiple of `KEY_ALIGNMENT`."""
    last_row = tl.minimum(first_row + row_count, sequence.query_length) - 1
    first_key = tl.maximum(sequence.key_start, first_row + sequence.band_low)
    end = tl.minimum(sequence.key_length, last_row + sequence.band_high + 1)
    begin = first_key // KEY_ALIGNMENT * KEY_ALIGNMENT
    end = tl.where((first_row <= last_row) & (first_key < end), end, begin)

    seen_by_all_begin = tl.maximum(first_key, last_row + sequence.band_low)
    seen_by_all_end = tl.minimum(end, first_row + sequence.band_high + 1)
    interior_begin = begin + tl.cdiv(tl.minimum(seen_by_all_begin, end) - begin, TILE_N) * TILE_N
    interior_keys = tl.maximum(seen_by_all_end - interior_begin, 0) // TILE_N * TILE_N
    return KeySpan(first_key, begin, interior_begin, interior_begin + interior_keys, end)


@triton.jit
def row_span(sequence: Sequence, first_key: tl.tensor, C: tl.constexpr) -> KeySpan:
    """The rows that see a tile of keys."""
    first_kept = tl.maximum(first_key, sequence.key_start)
    kept = first_key + C.tile_rows - first_kept
    return key_span(transposed(sequence), first_kept, kept, C.tile_keys, C.key_alignment)


@triton.jit
def loop_limits(span: KeySpan, WHICH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Of a loop over the "interior" tiles, the "edge" ones on both sides of them, or "all"."""
    begin = span.interior_begin if WHICH == "interior" else span.begin
    if WHICH == "interior":
        end = span.interior_end
    elif WHICH == "edge":
        end = span.end - (span.interior_end - span.interior_begin)
    else:
        end = span.end
    return begin, end


@triton.jit
def tile_start(span: KeySpan, step: tl.tensor, WHICH: tl.constexpr) -> tl.tensor:
    if WHICH == "edge":
        step = tl.where(
            step < span.interior_begin, step, step + (span.interior_end - span.interior_begin)
        )
    return step

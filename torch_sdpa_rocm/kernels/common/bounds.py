"""The keys that a tile of rows has to visit."""

from typing import NamedTuple

import triton
import triton.language as tl

from .seqlens import Sequence, transposed


class KeySpan(NamedTuple):
    """The key tiles in `[begin, end)`; those in `[interior_begin, interior_end)` need no mask."""

    first: tl.tensor  # visible key; alignment may put `begin` before it
    begin: tl.tensor
    interior_begin: tl.tensor
    interior_end: tl.tensor
    end: tl.tensor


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

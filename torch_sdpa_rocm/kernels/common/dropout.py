"""Which weights dropout keeps. docs/operators.md gives the layout, which all backends share.

Each block of 16 rows and 16 keys draws one number, and each of its weights multiplies that by the
factor of its place. A lane's places are the same in every block, whichever way the scores lie, so a
weight costs one 24-bit multiply-add.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Dropout

STEP = tl.constexpr(0x9E3779B9)
# From here on, no two of the 256 factors are in a simple ratio, which would tie their places.
FIRST_PLACE = tl.constexpr(0x194000)


class HeadDropout(NamedTuple):
    row_key: tl.tensor
    column_key: tl.tensor
    threshold: tl.tensor
    rescale: tl.tensor


@triton.jit
def _mix(word: tl.tensor) -> tl.tensor:
    """MurmurHash3's finaliser."""
    word = (word ^ word >> 16) * 0x85EBCA6B
    word = (word ^ word >> 13) * 0xC2B2AE35
    return word ^ word >> 16


@triton.jit
def heads_later(dropout: HeadDropout, heads: tl.tensor) -> HeadDropout:
    return HeadDropout(dropout.row_key + heads.to(tl.uint32) * STEP, *dropout[1:])


@triton.jit
def dropout_of_head(
    dropout: Dropout, batch: tl.tensor, head: tl.tensor, C: tl.constexpr
) -> HeadDropout:
    row_key, column_key = batch.to(tl.uint32), batch.to(tl.uint32)
    if C.dropout:
        low, high = tl.load(dropout.seed).to(tl.uint32), tl.load(dropout.seed + 1).to(tl.uint32)
        row_key = _mix(low + _mix(high + (row_key + 1) * STEP))
        column_key = _mix(high + row_key)
    first = HeadDropout(row_key, column_key, dropout.threshold.to(tl.uint32), dropout.rescale)
    return heads_later(first, head)


@triton.jit
def place_words(own: tl.tensor, columns: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    """The low 24 bits are a place's factor."""
    own, columns = (own.to(tl.uint32) & 15)[:, None], (columns.to(tl.uint32) & 15)[None, :]
    mixed = _mix((columns * 16 + own if TRANSPOSED else own * 16 + columns) + FIRST_PLACE)
    return mixed << 24 | mixed >> 8 & 0xFFFF00 | 0x800100


@triton.jit
def are_kept(
    dropout: HeadDropout,
    own: tl.tensor,
    first: tl.tensor,
    columns: tl.tensor,
    TRANSPOSED: tl.constexpr,
    words: tl.tensor = None,
) -> tl.tensor:
    """Of the `own` rows and the keys `first + columns`, or the opposite. 16 divides `first`.

    A loop from which nothing is hoisted gives its `place_words` ready made.
    """
    if words is None:
        words = place_words(own, columns, TRANSPOSED)
    own_key = dropout.column_key if TRANSPOSED else dropout.row_key
    other_key = dropout.row_key if TRANSPOSED else dropout.column_key
    down = _mix(own_key + (own.to(tl.uint32) >> 4)) | 1
    across = _mix(other_key + (first.to(tl.uint32) >> 4) + (columns.to(tl.uint32) >> 4)) | 1
    # Without the sum, a block that drew nearly 0 would lose all its weights.
    numbers = (down[:, None] * across[None, :] >> 8) * (words & 0xFFFFFF) + words
    return numbers >= dropout.threshold


@triton.jit
def through_dropout(
    tile: tl.tensor,
    dropout: HeadDropout,
    own: tl.tensor,
    first: tl.tensor,
    C: tl.constexpr,
    TRANSPOSED: tl.constexpr = False,
) -> tl.tensor:
    """Drops and rescales weights, or their gradients."""
    if C.dropout:
        kept = are_kept(dropout, own, first, tl.arange(0, tile.shape[1]), TRANSPOSED)
        tile = tl.where(kept, tile * dropout.rescale, 0.0)
    return tile

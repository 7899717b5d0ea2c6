"""Which weights dropout keeps. docs/operators.md gives the layout, which all backends share."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Dropout

PHILOX_MULTIPLIER = tl.constexpr(0xD256D193)
PHILOX_KEY_STEP = tl.constexpr(0x9E3779B9)


class HeadDropout(NamedTuple):
    key: tl.tensor
    salt: tl.tensor
    threshold: tl.tensor
    rescale: tl.tensor


@triton.jit
def _philox(low: tl.tensor, high: tl.tensor, key: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Philox2x32-10."""
    for _ in tl.static_range(10):
        product = low.to(tl.uint64) * PHILOX_MULTIPLIER
        low, high = (product >> 32).to(tl.uint32) ^ key ^ high, product.to(tl.uint32)
        key += PHILOX_KEY_STEP
    return low, high


@triton.jit
def dropout_of_head(
    dropout: Dropout, batch: tl.tensor, head: tl.tensor, C: tl.constexpr
) -> HeadDropout:
    key, salt = head.to(tl.uint32), batch.to(tl.uint32)
    if C.dropout:
        for word in tl.static_range(2):
            key, salt = _philox(key, salt, tl.load(dropout.seed + word).to(tl.uint32))
    return HeadDropout(key, salt, dropout.threshold.to(tl.uint32), dropout.rescale)


@triton.jit
def _twice_each(values: tl.tensor) -> tl.tensor:
    """Unlike with `& -2`, LLVM sees that the two are one value."""
    return tl.broadcast_to(values[:, None], values.shape[0], 2).reshape(2 * values.shape[0])


@triton.jit
def through_dropout(
    tile: tl.tensor,
    dropout: HeadDropout,
    first_row: tl.tensor,
    first_key: tl.tensor,
    C: tl.constexpr,
    TRANSPOSED: tl.constexpr = False,
) -> tl.tensor:
    """Drops and rescales weights, or their gradients. The first row and key must be even.

    One draw serves two rows and two keys. In every matrix layout a lane holds both columns of a
    pair, and the compiler then draws once for them.
    """
    if C.dropout:
        down, across = tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
        rows, keys = (across, down) if TRANSPOSED else (down, across)
        pairs_across = _twice_each(2 * tl.arange(0, tile.shape[1] // 2))[None, :]
        row_pairs = first_row + (pairs_across if TRANSPOSED else down & -2)
        key_pairs = first_key + (down & -2 if TRANSPOSED else pairs_across)
        low, high = tl.broadcast(key_pairs.to(tl.uint32), row_pairs.to(tl.uint32) ^ dropout.salt)
        low, high = _philox(low, high, dropout.key)
        number = tl.where(rows & 1 == 0, low, high)
        number = tl.where(keys & 1 == 0, number, (number << 16) | (number >> 16))
        tile = tl.where(number >= dropout.threshold, tile * dropout.rescale, 0.0)
    return tile

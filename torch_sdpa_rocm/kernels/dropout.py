"""Which weights dropout keeps. docs/operators.md gives the layout, which all backends share."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Dropout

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
def through_dropout(
    tile: tl.tensor, dropout: HeadDropout, rows: tl.tensor, keys: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Drops and rescales weights, or their gradients. `rows` and `keys` broadcast to the tile."""
    if C.dropout:
        low, high = tl.broadcast(keys.to(tl.uint32), rows.to(tl.uint32) ^ dropout.salt)
        number, _ = _philox(low, high, dropout.key)
        tile = tl.where(number >= dropout.threshold, tile * dropout.rescale, 0.0)
    return tile

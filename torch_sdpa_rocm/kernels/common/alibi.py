"""ALiBi: each score loses its head's slope times its distance from the diagonal."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Alibi, Batch
from .mask import ANY_LANE_BITS
from .seqlens import Sequence, diagonal_of

# Beyond every index, and small enough for their sums to stay within int32.
FARTHEST_EXACT = tl.constexpr(1 << 29)


class HeadAlibi(NamedTuple):
    slope: tl.tensor  # in the scores' own unit
    near: tl.tensor  # The diagonal is this integer plus the next float.
    far: tl.tensor


@triton.jit
def with_slope_of(
    diagonal: HeadAlibi,
    alibi: Alibi,
    number: tl.tensor,
    head: tl.tensor,
    scale: tl.tensor,
    C: tl.constexpr,
) -> HeadAlibi:
    """The softmax multiplies the scores by `scale`."""
    if C.alibi:
        slope = tl.load(alibi.slopes + (number * alibi.batch_stride + head * alibi.head_stride))
        diagonal = HeadAlibi(slope * (1.0 / scale), diagonal.near, diagonal.far)
    return diagonal


@triton.jit
def alibi_of_head(
    alibi: Alibi,
    batch: Batch,
    sequence: Sequence,
    number: tl.tensor,
    head: tl.tensor,
    scale: tl.tensor,
    C: tl.constexpr,
) -> HeadAlibi:
    diagonal = diagonal_of(batch, number, sequence.query_length, sequence.key_length)
    near = tl.minimum(tl.maximum(diagonal, -FARTHEST_EXACT), FARTHEST_EXACT)
    split = HeadAlibi(scale, near.to(tl.int32), (diagonal - near).to(tl.float32))
    return with_slope_of(split, alibi, number, head, scale, C)


@triton.jit
def add_alibi(
    scores: tl.tensor,
    alibi: HeadAlibi,
    own: tl.tensor,
    first: tl.tensor,
    columns: tl.tensor,
    C: tl.constexpr,
    TRANSPOSED: tl.constexpr = False,
    LANE_BITS: tl.constexpr = ANY_LANE_BITS,
) -> tl.tensor:
    """To the `own` rows and the keys `first + columns`, or the opposite."""
    if C.alibi:
        SIGN: tl.constexpr = -1 if TRANSPOSED else 1
        # As in `mask_columns`, what is left of a column is a constant.
        nearest = (own + (SIGN * alibi.near - first))[:, None] - (columns & LANE_BITS)[None, :]
        run = (columns & -1 - LANE_BITS).to(tl.float32)[None, :]
        distances = nearest.to(tl.float32) + SIGN * alibi.far - run
        scores = tl.fma(tl.abs(distances), -alibi.slope, scores)
    return scores

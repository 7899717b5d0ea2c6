"""The plan of a step, which is a call with packed queries over pages.

`decode/plan.py` writes five lists of `Shape.batch + 1` numbers, at the queries' offsets. All but
`SPLITS` are running sums over the runs of tokens.
"""

import triton
import triton.language as tl

from ..arguments import Batch
from .intrinsics import count_lanes, thread_number

TOKENS = tl.constexpr(0)
CHUNK_TILES = tl.constexpr(1)  # of one head
DECODE_SLOTS = tl.constexpr(2)  # tiles times splits, of one key head
RECORDS = tl.constexpr(3)  # rows times splits, of one head of the runs that are split
SPLITS = tl.constexpr(4)  # 0 for a chunk


@triton.jit
def planned(batch: Batch, LIST: tl.constexpr) -> tl.tensor:
    return batch.queries.offsets + LIST * (batch.shape.batch + 1)


@triton.jit
def total_of(batch: Batch, LIST: tl.constexpr) -> tl.tensor:
    return tl.load(planned(batch, LIST) + batch.shape.batch)


@triton.jit
def owner_in(
    batch: Batch, LIST: tl.constexpr, item: tl.tensor, LANES: tl.constexpr = 1
) -> tuple[tl.tensor, tl.tensor]:
    """The run that has this item, and which of its own that is. Past the total, the last run.

    Given the `LANES` of an AMD wave, it tries that many runs for each wait.
    """
    sums = planned(batch, LIST)
    low, high = item * 0, batch.shape.batch
    while high - low > 1:
        if LANES == 1:
            middle = (low + high) >> 1
            starts_by_then = tl.load(sums + middle) <= item
            low = tl.where(starts_by_then, middle, low)
            high = tl.where(starts_by_then, high, middle)
        else:
            stride = tl.cdiv(high - low, LANES)
            run = low + thread_number() % LANES * stride
            start = tl.load(sums + tl.minimum(run, high))
            low += (count_lanes((run < high) & (start <= item), LANES) - 1) * stride
            high = tl.minimum(low + stride, high)
    return low, item - tl.load(sums + low)

"""The kernel that runs before forward."""

import triton
import triton.language as tl

from ..arguments import Batch, BiasCells, Queue, symbol_of
from ..common.ordering import rank_sequence
from .dependent_launch import let_next_kernel_start


@triton.jit(repr=symbol_of)
def open_queue(batch: Batch, queue: Queue, bias_cells: BiasCells, C: tl.constexpr) -> None:
    let_next_kernel_start()
    tl.store(queue.taken, 0)
    if batch.grid.order.to(tl.int64) != 0:
        rank_sequence(batch, C, bias_cells)

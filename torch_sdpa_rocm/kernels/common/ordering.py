"""Ranks the sequences of a batch by their work, so that the longest can start first."""

import triton
import triton.language as tl

from ..arguments import Batch, BiasCells, symbol_of
from .bias_cells import shown_granules
from .seqlens import padded_info


@triton.jit
def _work_of(number: tl.tensor, batch: Batch, cells: "BiasCells | None") -> tl.tensor:
    """No two sequences get the same result, so their ranks are a permutation."""
    shape = batch.shape
    known = tl.minimum(number, shape.batch - 1).to(tl.int64)
    keys = padded_info(batch.keys, shape.keys, known, True)
    queries = padded_info(batch.queries, shape.queries, known, False)
    kept = tl.maximum(keys.length - keys.start, 0)
    scores = tl.minimum(kept.to(tl.int64) * queries.length, 1 << 40)
    if cells is not None:  # noqa: SIM102  (the outer test is at compile time)
        if cells.batch > 1:
            scores = scores * shown_granules(cells, known) >> 4
    return tl.where(number < shape.batch, (scores + 1) * shape.batch - number, 0)


@triton.jit
def rank_sequence(batch: Batch, C: tl.constexpr, cells: "BiasCells | None") -> None:
    """One workgroup finds one sequence's place in the grid's order."""
    number = tl.program_id(0)
    own = _work_of(number + tl.arange(0, 1), batch, cells)
    AT_ONCE: tl.constexpr = C.tile_rows
    longer = tl.zeros([AT_ONCE], tl.int32)
    for first in range(0, batch.shape.batch, AT_ONCE):
        longer += (_work_of(first + tl.arange(0, AT_ONCE), batch, cells) > own).to(tl.int32)
    tl.store(batch.grid.order + tl.sum(longer), number)


@triton.jit(repr=symbol_of)
def order_by_length(batch: Batch, bias_cells: BiasCells, C: tl.constexpr) -> None:
    rank_sequence(batch, C, bias_cells)

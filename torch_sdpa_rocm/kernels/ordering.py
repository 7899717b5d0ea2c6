"""Ranks the sequences of a batch by their work, so that the longest can start first."""

import triton
import triton.language as tl

from .arguments import Band, PerBatch, Queue, Shape, Slice, symbol_of
from .bounds import load_sequence
from .chaining import let_next_kernel_start


@triton.jit
def _work_of(
    batch: tl.tensor,
    key_lengths: PerBatch,
    query_lengths: PerBatch,
    key_starts: PerBatch,
    band: Band,
    shape: Shape,
) -> tl.tensor:
    """No two sequences get the same number, so their ranks are a permutation."""
    known = tl.minimum(batch, shape.batch - 1).to(tl.int64)
    no_offsets = PerBatch(key_lengths.data, 0, tl.full([], 0, tl.int32))
    sequence = load_sequence(key_lengths, query_lengths, key_starts, no_offsets, band, shape, known)
    keys = tl.maximum(sequence.key_length - sequence.key_start, 0)
    scores = tl.minimum(keys.to(tl.int64) * sequence.query_length, 1 << 40)
    return tl.where(batch < shape.batch, (scores + 1) * shape.batch - batch, 0)


@triton.jit
def rank_sequence(
    key_lengths: PerBatch,
    query_lengths: PerBatch,
    key_starts: PerBatch,
    band: Band,
    shape: Shape,
    work: Slice,
    C: tl.constexpr,
) -> None:
    """One workgroup finds one sequence's place in `work.order`."""
    batch = tl.program_id(0)
    own = _work_of(batch, key_lengths, query_lengths, key_starts, band, shape)
    AT_ONCE: tl.constexpr = C.tile_rows
    longer = tl.zeros([AT_ONCE], tl.int32)
    for first in range(0, shape.batch, AT_ONCE):
        others = first + tl.arange(0, AT_ONCE)
        theirs = _work_of(others, key_lengths, query_lengths, key_starts, band, shape)
        longer += (theirs > own).to(tl.int32)
    tl.store(work.order + tl.sum(longer), batch)


@triton.jit(repr=symbol_of)
def order_by_length(
    key_lengths: PerBatch,
    query_lengths: PerBatch,
    key_starts: PerBatch,
    band: Band,
    shape: Shape,
    work: Slice,
    C: tl.constexpr,
) -> None:
    rank_sequence(key_lengths, query_lengths, key_starts, band, shape, work, C)


@triton.jit(repr=symbol_of)
def open_queue(
    key_lengths: PerBatch,
    query_lengths: PerBatch,
    key_starts: PerBatch,
    band: Band,
    shape: Shape,
    work: Slice,
    queue: Queue,
    C: tl.constexpr,
) -> None:
    """Runs before Hopper's forward kernel."""
    let_next_kernel_start()
    tl.store(queue.taken, 0)
    if work.order.to(tl.int64) != 0:
        rank_sequence(key_lengths, query_lengths, key_starts, band, shape, work, C)

"""Divides a step's work by its true lengths, so that the grids need not depend on them."""

import triton
import triton.language as tl

from ..arguments import Batch, Step, symbol_of
from ..common.seqlens import load_int64, paged_info
from ..common.step import CHUNK_TILES, DECODE_SLOTS, RECORDS, SPLITS, TOKENS, planned

# csrc/hip/select/decode.cpp has the same two.
MOST_SPLITS, BALANCING_LENGTH = tl.constexpr(512), tl.constexpr(4)
BISECTIONS = tl.constexpr(4)


@triton.jit
def _larger(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second)


@triton.jit
def _given_start(runs: tl.tensor, batch: Batch, step: Step) -> tl.tensor:
    shape, offsets = batch.shape, step.offsets
    address = offsets.data + (runs - 1).to(tl.int64) * offsets.stride
    given = load_int64(address, offsets.words, (runs > 0) & (runs < shape.batch))
    start = tl.minimum(tl.maximum(given, 0), shape.queries).to(tl.int32)
    return tl.where(runs < shape.batch, start, shape.queries)


@triton.jit
def _measure(
    runs: tl.tensor, reached: tl.tensor, batch: Batch, step: Step
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Each run's end, its rows, its decode tiles and the keys that they see.

    An offset counts only where it passes all before it, so that no two runs share a token.
    """
    shape, band = batch.shape, batch.band
    starts = tl.maximum(tl.associative_scan(_given_start(runs, batch, step), 0, _larger), reached)
    ends = tl.maximum(_given_start(runs + 1, batch, step), starts)
    rows = ends - starts
    tiles = tl.cdiv(rows * shape.heads_per_key_head, step.decode_rows)
    keys = paged_info(
        batch.keys, shape.keys, runs - 1, (runs > 0) & (runs < shape.batch - 1)
    ).length
    window = tl.where(band.bounded_left != 0, tl.minimum(band.left, shape.keys), shape.keys)
    seen = tl.minimum(keys, window.to(tl.int32) + rows)
    return ends, rows, tl.where(rows <= step.most_decoded, tiles, 0), seen


@triton.jit
def _measure_from(
    first: tl.tensor, reached: tl.tensor, known: tl.tuple, batch: Batch, step: Step
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The first runs, which in most steps are all, are `known`."""
    ends, rows, tiles, seen = known
    if first > 0:
        ends, rows, tiles, seen = _measure(
            first + tl.arange(0, ends.shape[0]), reached, batch, step
        )
    return ends, rows, tiles, seen


@triton.jit
def _split_length(work: tl.tensor, splits: tl.tensor, shortest: tl.tensor) -> tl.tensor:
    """A little over the share, so that the splits of all runs are at most that many."""
    share = work / tl.maximum(splits, 1).to(tl.float32) * (1 + 2.0**-12) + 1
    length = tl.where(splits > 0, tl.minimum(share, 2.0**30), 2.0**30)
    return tl.maximum(length.to(tl.uint32).to(tl.int32), shortest)


@triton.jit
def _length_for_one_round(
    least: tl.tensor, known: tl.tuple, batch: Batch, step: Step, C: tl.constexpr
) -> tl.tensor:
    """The least limit on a split at which all start at once, or 0 if that is near twice `least`."""
    found, failed = least * 0, least * 0
    for bit in range(BISECTIONS):
        tried = failed + (1 << BISECTIONS - 1 - bit)
        length = least + (tried - 1) * (least >> BISECTIONS)
        per_key = (1 + 2.0**-16) / length.to(tl.float32)  # so that no count is too low
        reached, workgroups = least * 0, tl.full([C.tile_rows], 0.0, tl.float32)
        for first in range(0, batch.shape.batch, C.tile_rows):
            ends, _, tiles, seen = _measure_from(first, reached, known, batch, step)
            reached = tl.max(ends)
            splits = (seen.to(tl.float32) * per_key).to(tl.uint32) + 1
            workgroups += splits.to(tl.float32) * tiles.to(tl.float32)
        fits = tl.sum(workgroups) <= step.filling
        found, failed = tl.where(fits, length, found), tl.where(fits, failed, tried)
    return found


@triton.jit
def _store_sums(
    batch: Batch, LIST: tl.constexpr, runs: tl.tensor, counts: tl.tensor, earlier: tl.tensor
) -> tl.tensor:
    sums = earlier + tl.cumsum(counts, 0)
    tl.store(planned(batch, LIST) + runs, sums - counts, runs <= batch.shape.batch)
    return tl.max(sums)


@triton.jit(repr=symbol_of)
def plan_step(batch: Batch, step: Step, C: tl.constexpr) -> None:
    """One workgroup writes the lists of `common/step.py`. A run's splits follow its length."""
    count, lanes = batch.shape.batch, tl.arange(0, C.tile_rows)
    reached, work = count * 0, tl.full([C.tile_rows], 0.0, tl.float32)
    known = _measure(lanes, reached, batch, step)
    for first in range(0, count, C.tile_rows):
        ends, rows, tiles, seen = _measure_from(first, reached, known, batch, step)
        reached = tl.max(ends)
        work += tiles.to(tl.float32) * seen.to(tl.float32)
    length = tl.minimum(
        _split_length(tl.sum(work), step.filling, step.shortest),
        _split_length(tl.sum(work), step.balancing, BALANCING_LENGTH * step.shortest),
    )
    limit = length * 0
    if (step.balancing == 0) & (step.filling > 0):
        limit = _length_for_one_round(length, known, batch, step, C)
    length, rounds_up = tl.where(limit > 0, limit, length), (limit > 0).to(tl.int32)

    reached, chunk_tiles, slots, records = count * 0, count * 0, count * 0, count * 0
    for first in range(0, count + 1, C.tile_rows):
        runs = first + lanes
        ends, rows, tiles, seen = _measure_from(first, reached, known, batch, step)
        reached = tl.max(ends)
        splits = (seen - rounds_up) // length + rounds_up
        splits = tl.where(tiles > 0, tl.minimum(tl.maximum(splits, 1), MOST_SPLITS), 0)
        tl.store(planned(batch, TOKENS) + runs, ends - rows, runs <= count)
        tl.store(planned(batch, SPLITS) + runs, splits, runs <= count)
        of_chunks = tl.where(tiles > 0, 0, tl.cdiv(rows, step.chunk_rows))
        chunk_tiles = _store_sums(batch, CHUNK_TILES, runs, of_chunks, chunk_tiles)
        slots = _store_sums(batch, DECODE_SLOTS, runs, tiles * splits, slots)
        kept = tl.where(splits > 1, rows * splits, 0)
        records = _store_sums(batch, RECORDS, runs, kept, records)

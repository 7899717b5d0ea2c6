"""The LSE and delta of the one-pass backward kernels, and the check that those kernels can serve.

They take a whole logsumexp, and cannot correct a delta. The host never sees the data, so each
workgroup that writes deltas also writes a flag, and the portable kernels follow: they return at
once unless the flags say that the pass must be redone.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Batch, Bias, Dropout, FloatRows, RedoFlags, Rows, RowValues, Shape, Sinks
from ..constants import Constants
from .gradients import (
    LseDelta,
    Saved,
    largest_sound_logsumexp,
    load_live_rows,
    load_logsumexp_grads,
    load_logsumexps,
    load_residual,
    lse_delta_of_head,
    store_lse_delta,
)
from .residual import UNKNOWN, restored
from .schedule import WorkTile, query_rows, tiles_per_head, values_of_head
from .sinks import has_sinks, rows_with_keys, sink_of_head
from .softmax import LOG2_E
from .tiles import store_tile, zero_tile

# Each is a bit of its own, and a tile gets the highest of its rows'.
NO_GRADIENT = tl.constexpr(0)
# The true dQ may be 0, and fp32 noise all that remains: the output is one row of V, so rounding
# took nothing from it, or there are just two keys. That shows only if no other row has a gradient.
CANCELLING = tl.constexpr(1)
SOUND = tl.constexpr(2)
UNSOUND = tl.constexpr(4)
WORDS_AT_ONCE = tl.constexpr(2048)


class Extras(NamedTuple):
    """What a call may have beyond a plain one's arguments. `C.extras` means at least one."""

    query: Rows
    bias: Bias
    dropout: Dropout
    sinks: Sinks
    lse_delta: tl.tensor  # for the gradients of the bias and the sinks


@triton.constexpr_function
def sums_stride(C: Constants) -> int:
    """Of dQ's fp32 buffer, as `csrc/hip/backends/generated/passes.cpp` allocates it."""
    run = 16 if C.chip.is_amd else 32
    return -(-C.head_dim // run) * run


@triton.jit
def _is_one_value(exact: tl.tensor, dropout: Dropout, DTYPE: tl.constexpr) -> tl.tensor:
    """Whether a row of the output is one of V, which dropout has scaled."""
    values = exact * (1.0 / dropout.rescale)
    TOLERANCE: tl.constexpr = 2.0 ** -(DTYPE.fp_mantissa_width + 5)
    return tl.max(tl.abs(values - values.to(DTYPE)) - TOLERANCE * tl.abs(values), 1) <= 0.0


@triton.jit
def _would_leak(
    query: Rows, grads: tl.tensor, lacks_keys: tl.tensor, work: WorkTile, C: tl.constexpr
) -> tl.tensor:
    """A bias can leave any row without keys, and a zero weight stops no NaN or Inf."""
    leaks = tl.zeros_like(lacks_keys)
    if tl.max(lacks_keys.to(tl.int32)) != 0:
        queries = load_live_rows(query, work, C.head_dim, C).to(tl.float32)
        leaks = lacks_keys & ~(tl.sum(tl.abs(queries), 1) + tl.sum(tl.abs(grads), 1) < 2.0**60)
    return leaks


@triton.jit
def preprocess_rows(
    saved: Saved,
    exact: tl.tensor,
    shifts: RowValues,
    deltas: RowValues,
    work: WorkTile,
    shape: Shape,
    C: tl.constexpr,
    extras: "Extras | None" = None,
) -> tl.tensor:
    """Returns the tile's flag. `exact` has the deltas of `bwd_delta`, or is null."""
    rows = work.first + tl.arange(0, C.tile_rows)
    logsumexps = load_logsumexps(saved, work, shape, C.tile_rows)
    has_keys = logsumexps != float("-inf")
    outputs = load_live_rows(saved.output, work, C.value_dim, C)
    grads = load_live_rows(saved.grad_output, work, C.value_dim, C).to(tl.float32)
    steps = load_residual(saved, work, shape, C)
    direct = load_logsumexp_grads(saved.grad_logsumexp, work, C.tile_rows)

    products = outputs.to(tl.float32) * grads
    rounded, noise = tl.sum(products, 1), 2.0**-20 * tl.sum(tl.abs(products), 1)
    delta = tl.sum(restored(outputs, steps) * grads, 1) - direct
    is_unknown = tl.min(steps.to(tl.int32), 1) == UNKNOWN
    if exact is not None:
        is_exact = has_keys & (exact.to(tl.int64) != 0)
        head = lse_delta_of_head(exact, work.batch, work.head, shape) + work.query_origin
        delta = tl.where(is_exact, tl.load(head + 2 * shape.queries + rows, is_exact), delta)
    if not C.chip.rounds_to_bf16:  # Rounding by hand would carry out of some NaNs' payloads.
        delta = tl.where(delta == delta, delta, float("nan"))

    live = rows < work.sequence.query_length
    has_few_keys = work.sequence.key_length - work.sequence.key_start <= 2
    may_cancel = has_few_keys | (tl.abs(delta - rounded) <= noise)
    is_huge = tl.abs(logsumexps) > largest_sound_logsumexp(outputs.dtype)
    leaks = tl.zeros_like(live)
    if C.extras and extras is not None:
        has_bias = extras.bias.data.to(tl.int64) != 0
        has_dropout = extras.dropout.seed.to(tl.int64) != 0
        if has_dropout:
            may_cancel |= _is_one_value(restored(outputs, steps), extras.dropout, outputs.dtype)
        if has_sinks(extras.sinks):
            largest = tl.max(tl.abs(outputs.to(tl.float32)), 1)
            has_keys = rows_with_keys(logsumexps, sink_of_head(extras.sinks, work.head), largest)
        if has_bias:
            # Rows that a finite mask hides are huge, but a loss seldom reaches them.
            has_keys &= ~is_huge | (direct != 0.0) | (tl.sum(tl.abs(grads), 1) != 0.0)
        # Hopper's copies cannot leave out the rows before a span in dropout's first block.
        if has_bias | (has_dropout & (not C.chip.is_amd)):
            leaks = _would_leak(extras.query, grads, live & ~has_keys, work, C)
        if has_bias | has_sinks(extras.sinks):
            of_sinks = tl.where(logsumexps != float("-inf"), -direct, 0.0)
            found = LseDelta(
                tl.where(has_keys, logsumexps, float("inf")),
                tl.zeros_like(delta),
                tl.where(has_keys, delta, of_sinks),
            )
            store_lse_delta(found, extras.lse_delta, work, shape)

    shift = logsumexps * LOG2_E if C.fused_exponent else logsumexps
    shift = tl.where(has_keys, shift, float("inf"))
    tl.store(values_of_head(shifts, work, work.head) + rows, shift, live)
    tl.store(values_of_head(deltas, work, work.head) + rows, tl.where(has_keys, delta, 0.0), live)

    redo_flags = tl.where(noise != 0.0, tl.where(may_cancel, CANCELLING, SOUND), NO_GRADIENT)
    redo_flags = tl.where(direct != 0.0, SOUND, redo_flags)
    redo_flags = tl.where(is_huge | is_unknown, UNSOUND, redo_flags)
    return tl.max(tl.where(has_keys, redo_flags, tl.where(leaks, UNSOUND, NO_GRADIENT)))


@triton.jit
def preprocess_tile(
    saved: Saved,
    extras: Extras,
    shifts: RowValues,
    deltas: RowValues,
    dq_accum: FloatRows,
    clears: tl.tensor,
    work: WorkTile,
    shape: Shape,
    C: tl.constexpr,
) -> tl.tensor:
    """`preprocess_rows` for the live rows, a chunk at a time. It `clears` their sums of dQ."""
    flag = tl.full([], NO_GRADIENT, tl.int32)
    if work.first < work.sequence.query_length:
        CHUNK: tl.constexpr = C.in_chunks
        end = tl.minimum(work.first + C.tile_rows, work.sequence.query_length)
        for first in tl.range(work.first, end, CHUNK.tile_rows, disable_licm=True):
            rows = WorkTile(work.batch, work.number, work.head, first, *work[4:])
            found = preprocess_rows(saved, None, shifts, deltas, rows, shape, CHUNK, extras)
            flag = tl.maximum(flag, found)
            if clears:
                sums = query_rows(dq_accum, work, work.head, first, end)
                store_tile(sums, zero_tile(CHUNK.tile_rows, sums_stride(C)), sums_stride(C))
    return flag


@triton.jit
def negated(
    values: tl.tensor, are_shifts: tl.tensor, rescale: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Dropout's factor goes into the weights, and so out of the deltas."""
    if C.dropout:
        values = tl.where(are_shifts, values - tl.log2(rescale), values * (1.0 / rescale))
    return -values


@triton.jit
def weights_of(scores: tl.tensor, negated_shifts: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.exp2(tl.fma(scores, scale * LOG2_E, negated_shifts))


@triton.jit
def store_redo_flag(flag: tl.tensor, redo_flags: RedoFlags, batch: Batch, C: tl.constexpr) -> None:
    """Every workgroup stores its own, so that nothing has to be cleared first."""
    shape, grid = batch.shape, batch.grid
    earlier = (grid.first_batch * shape.heads + grid.first_head) * tiles_per_head(shape, False, C)
    tl.store(redo_flags.data + earlier + tl.program_id(0), flag.to(tl.int8))


@triton.jit
def _either(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return left | right


@triton.jit
def tiles_to_redo(
    redo_flags: RedoFlags, batch: Batch, OF_KEYS: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    """All of them, or none."""
    words = redo_flags.data.to(tl.pointer_type(tl.int32))
    seen = tl.zeros([WORDS_AT_ONCE], tl.int32)
    for first in range(0, redo_flags.count, 4 * WORDS_AT_ONCE):
        places = first // 4 + tl.arange(0, WORDS_AT_ONCE)
        # The buffer ends on a whole vector, whose last bytes may never have been written.
        found = tl.load(words + places, places < tl.cdiv(redo_flags.count, 16) * 4, 0)
        written = tl.minimum(tl.maximum(redo_flags.count - 4 * places, 0), 4)
        seen |= tl.where(written == 4, found, found & ((1 << 8 * (written & 3)) - 1))
    seen = tl.reduce(seen, 0, _either)
    seen |= seen >> 16
    seen = (seen | seen >> 8) & 0xFF
    is_due = ((seen & UNSOUND) != 0) | (seen == CANCELLING)
    return tl.where(is_due, batch.grid.pairs * tiles_per_head(batch.shape, OF_KEYS, C), 0)

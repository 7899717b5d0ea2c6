"""What the backward kernels share: from the saved logsumexp to the gradients of a tile's scores.

With weights P and their gradients dP, a score's gradient is `P * (dP - delta)`, where a row's
delta is `sum(P * dP) - dLSE`. The sum equals `sum(output * dO)`, except that the output is rounded.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Residual, Rows, Scoring, Shape, StridedValues
from .residual import UNKNOWN, is_given, residual_rows, restored, stored_at
from .schedule import WorkTile, logsumexps_of_tile, query_rows
from .scores import softmax_scale
from .sinks import rows_with_keys
from .slices import WIDEST, Held, from_column
from .softmax import LOG2_E
from .tiles import Matrix, load_tile


class Saved(NamedTuple):
    """What forward left, and the gradients of its results."""

    output: Rows
    residual: Residual
    logsumexp: tl.tensor
    grad_output: Rows
    grad_logsumexp: StridedValues


class LseDelta(NamedTuple):
    """The logsumexp in two parts, since a huge shift would absorb the other, and the delta.

    A row that is padded or saw no key has shift +inf, so its weights are 0. Its delta is 0 too,
    unless it has a sink.
    """

    shift: tl.tensor  # a score
    log2_sum: tl.tensor  # of the weights, once the scores are shifted
    delta: tl.tensor


@triton.constexpr_function
def largest_sound_logsumexp(dtype: tl.dtype) -> float:
    """Up to here, the rounding of an fp32 logsumexp does not show in the weights."""
    return 2.0 ** max(20 - dtype.fp_mantissa_width, 4)


@triton.jit
def load_logsumexps(saved: Saved, work: WorkTile, shape: Shape, ROWS: tl.constexpr) -> tl.tensor:
    offsets = tl.arange(0, ROWS)
    live = work.first + offsets < work.sequence.query_length
    return tl.load(logsumexps_of_tile(saved.logsumexp, work, shape) + offsets, live, float("-inf"))


@triton.jit
def load_logsumexp_grads(grads: StridedValues, work: WorkTile, ROWS: tl.constexpr) -> tl.tensor:
    rows = work.first + tl.arange(0, ROWS)
    head = grads.data + work.batch * grads.batch_stride + work.head * grads.head_stride
    exists = (rows < work.sequence.query_length) & (grads.is_given != 0)
    return tl.load(head + (work.query_origin + rows) * grads.row_stride, exists, 0.0)


@triton.jit
def live_rows(tensor: Rows, work: WorkTile) -> Matrix:
    return query_rows(tensor, work, work.head, work.first, work.sequence.query_length)


@triton.jit
def load_live_rows(tensor: Rows, work: WorkTile, WIDTH: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    return load_tile(live_rows(tensor, work), 0, C.tile_rows, WIDTH, True)


@triton.jit
def load_residual(saved: Saved, work: WorkTile, shape: Shape, C: tl.constexpr) -> tl.tensor:
    """Zeros if there is none."""
    rows = residual_rows(saved.residual, work, work.first, shape, C)
    count = tl.where(is_given(saved.residual), rows.rows, 0)
    offsets, places = tl.arange(0, C.tile_rows)[:, None], stored_at(C)[None, :]
    exists = offsets < count
    if places.shape[1] > C.value_dim:
        exists &= places < C.value_dim
    return tl.load(rows.data + (offsets * C.value_dim + places), exists, 0)


@triton.jit
def lse_delta_without_keys(saved: Saved, work: WorkTile, shape: Shape, C: tl.constexpr) -> LseDelta:
    has_sink = load_logsumexps(saved, work, shape, C.tile_rows) != float("-inf")
    delta = tl.where(has_sink, -load_logsumexp_grads(saved.grad_logsumexp, work, C.tile_rows), 0.0)
    return LseDelta(tl.full(delta.shape, float("inf"), tl.float32), tl.zeros_like(delta), delta)


@triton.jit
def _sum_outputs(
    saved: Saved, grads: Held, work: WorkTile, shape: Shape, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's `sum(output * dO)`, and its largest output."""
    if C.is_wide:
        sums, largest = (
            tl.full([C.tile_rows], 0.0, tl.float32),
            tl.full([C.tile_rows], 0.0, tl.float32),
        )
        WIDTH: tl.constexpr = C.value_dim
        for first in tl.static_range(0, WIDTH, WIDEST):
            rows = from_column(live_rows(saved.output, work), first)
            outputs = load_tile(rows, 0, C.tile_rows, min(WIDEST, C.value_dim - first), True)
            rows = from_column(grads, first)
            part = load_tile(rows, 0, C.tile_rows, min(WIDEST, C.value_dim - first), True)
            sums += tl.sum(outputs.to(tl.float32) * part, 1)
            largest = tl.maximum(largest, tl.max(tl.abs(outputs.to(tl.float32)), 1))
    else:
        outputs = load_live_rows(saved.output, work, C.value_dim, C)
        if C.has_residual:
            steps = load_residual(saved, work, shape, C)
            outputs = restored(outputs, tl.where(steps == UNKNOWN, 0, steps))
        outputs = outputs.to(tl.float32)
        sums, largest = tl.sum(outputs * grads, 1), tl.max(tl.abs(outputs), 1)
    return sums, largest


@triton.jit
def compute_lse_delta(
    saved: Saved,
    grads: Held,
    sink: tl.tensor,
    work: WorkTile,
    scoring: Scoring,
    shape: Shape,
    C: tl.constexpr,
) -> LseDelta:
    logsumexps = load_logsumexps(saved, work, shape, C.tile_rows)
    sums, largest = _sum_outputs(saved, grads, work, shape, C)
    has_keys = rows_with_keys(logsumexps, sink, largest)
    direct = load_logsumexp_grads(saved.grad_logsumexp, work, C.tile_rows)
    return LseDelta(
        tl.where(has_keys, tl.div_rn(logsumexps, softmax_scale(scoring, C)), float("inf")),
        tl.zeros_like(logsumexps),
        tl.where(logsumexps != float("-inf"), tl.where(has_keys, sums, 0.0) - direct, 0.0),
    )


@triton.jit
def lse_delta_of_head(
    lse_delta: tl.tensor, batch: tl.tensor, head: tl.tensor, shape: Shape
) -> tl.tensor:
    """They lie in a `[B, Hq, 3, Sq]` tensor."""
    return lse_delta + (batch * shape.heads + head) * 3 * shape.queries


@triton.jit
def store_lse_delta(lse_delta: LseDelta, data: tl.tensor, work: WorkTile, shape: Shape) -> None:
    rows = work.first + tl.arange(0, lse_delta.shift.shape[0])
    head = lse_delta_of_head(data, work.batch, work.head, shape) + work.query_origin
    for index in tl.static_range(3):
        tl.store(
            head + index * shape.queries + rows, lse_delta[index], rows < work.sequence.query_length
        )


@triton.jit
def load_lse_delta(
    head: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    shape: Shape,
    ROWS: tl.constexpr,
    CLIP: tl.constexpr,
) -> LseDelta:
    # With `first` in the scalar part of the addresses, the lanes' part is the same in every step.
    offsets, shifts = tl.arange(0, ROWS), head + first
    live = offsets < end - first if CLIP else tl.full([ROWS], True, tl.int1)
    return LseDelta(
        tl.load(shifts + offsets, live, float("inf")),
        tl.load(shifts + shape.queries + offsets, live, 0.0),
        tl.load(shifts + 2 * shape.queries + offsets, live, 0.0),
    )


@triton.jit
def recompute_weights(
    scores: tl.tensor,
    lse_delta: LseDelta,
    scoring: Scoring,
    KEY_AXIS: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    shifted = scores - tl.expand_dims(lse_delta.shift, KEY_AXIS)
    log2_sum = tl.expand_dims(lse_delta.log2_sum, KEY_AXIS)
    return tl.exp2(tl.fma(shifted, softmax_scale(scoring, C) * LOG2_E, -log2_sum))


@triton.jit
def through_soft_cap(
    score_grads: tl.tensor, capped: tl.tensor, scoring: Scoring, C: tl.constexpr
) -> tl.tensor:
    if C.scoring == "softcap":
        tanh = capped * (1.0 / scoring.softcap)
        score_grads *= 1.0 - tanh * tanh
    return score_grads

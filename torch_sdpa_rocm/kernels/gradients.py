"""What the backward kernels share: from the saved logsumexp to the gradients of a tile's scores.

With weights P and their gradients dP, a score's gradient is `P * (dP - delta)`, where a row's
delta is `sum(P * dP) - dLSE`. The sum equals `sum(output * dO)`, except that the output is rounded.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Residual, Rows, Scoring, Shape, StridedValues
from .residual import UNKNOWN, exchanged, is_given, residual_rows, restored
from .schedule import Place, logsumexps_of_tile, query_rows
from .scores import unit_of
from .softmax import LOG2_E
from .tiles import load_tile


class Saved(NamedTuple):
    """What forward left, and the gradients of its results."""

    output: Rows
    residual: Residual
    logsumexp: tl.tensor
    grad_output: Rows
    grad_logsumexp: StridedValues


class RowTerms(NamedTuple):
    """The logsumexp in two parts, since a huge shift would absorb the other, and the delta.

    A row that is padded or saw no key has shift +inf and delta 0, so its weights are 0.
    """

    shift: tl.tensor  # a score
    log2_sum: tl.tensor  # of the weights, once the scores are shifted
    delta: tl.tensor


@triton.constexpr_function
def largest_sound_logsumexp(dtype: tl.dtype) -> float:
    """Up to here, the rounding of an fp32 logsumexp does not show in the weights."""
    return 2.0 ** max(20 - dtype.fp_mantissa_width, 4)


@triton.jit
def load_logsumexps(saved: Saved, place: Place, shape: Shape, ROWS: tl.constexpr) -> tl.tensor:
    offsets = tl.arange(0, ROWS)
    live = place.first + offsets < place.sequence.query_length
    return tl.load(logsumexps_of_tile(saved.logsumexp, place, shape) + offsets, live, float("-inf"))


@triton.jit
def load_logsumexp_grads(grads: StridedValues, place: Place, ROWS: tl.constexpr) -> tl.tensor:
    rows = place.first + tl.arange(0, ROWS)
    head = grads.data + place.batch * grads.batch_stride + place.head * grads.head_stride
    exists = (rows < place.sequence.query_length) & (grads.is_given != 0)
    return tl.load(head + (place.query_origin + rows) * grads.row_stride, exists, 0.0)


@triton.jit
def load_live_rows(tensor: Rows, place: Place, WIDTH: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    rows = query_rows(tensor, place, place.head, place.first, place.sequence.query_length)
    return load_tile(rows, 0, C.tile_rows, WIDTH, True)


@triton.jit
def load_residual(saved: Saved, place: Place, shape: Shape, C: tl.constexpr) -> tl.tensor:
    """Zeros if there is none."""
    rows = residual_rows(saved.residual, place, place.first, shape, C)
    count = tl.where(is_given(saved.residual), rows.rows, 0)
    offsets = tl.arange(0, C.tile_rows)[:, None]
    addresses = rows.data + (offsets * C.value_dim + tl.arange(0, C.value_dim)[None, :])
    return exchanged(tl.load(addresses, offsets < count, 0), 4, C)


@triton.jit
def terms_without_keys(ROWS: tl.constexpr) -> RowTerms:
    zeros = tl.zeros([ROWS], tl.float32)
    return RowTerms(tl.full([ROWS], float("inf"), tl.float32), zeros, zeros)


@triton.jit
def compute_row_terms(
    saved: Saved, grads: tl.tensor, place: Place, scoring: Scoring, shape: Shape, C: tl.constexpr
) -> RowTerms:
    logsumexps = load_logsumexps(saved, place, shape, C.tile_rows)
    has_keys = logsumexps != float("-inf")
    outputs = load_live_rows(saved.output, place, C.value_dim, C)
    if C.has_residual:
        steps = load_residual(saved, place, shape, C)
        outputs = restored(outputs, tl.where(steps == UNKNOWN, 0, steps))
    direct = load_logsumexp_grads(saved.grad_logsumexp, place, C.tile_rows)
    return RowTerms(
        tl.where(has_keys, tl.div_rn(logsumexps, unit_of(scoring, C)), float("inf")),
        tl.zeros_like(logsumexps),
        tl.where(has_keys, tl.sum(outputs.to(tl.float32) * grads, 1) - direct, 0.0),
    )


@triton.jit
def terms_of_head(terms: tl.tensor, batch: tl.tensor, head: tl.tensor, shape: Shape) -> tl.tensor:
    """They lie in a `[B, Hq, 3, Sq]` tensor."""
    return terms + (batch * shape.heads + head) * 3 * shape.queries


@triton.jit
def store_row_terms(terms: RowTerms, data: tl.tensor, place: Place, shape: Shape) -> None:
    rows = place.first + tl.arange(0, terms.shift.shape[0])
    head = terms_of_head(data, place.batch, place.head, shape) + place.query_origin
    for index in tl.static_range(3):
        tl.store(
            head + index * shape.queries + rows, terms[index], rows < place.sequence.query_length
        )


@triton.jit
def load_row_terms(
    head: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    shape: Shape,
    ROWS: tl.constexpr,
    CLIP: tl.constexpr,
) -> RowTerms:
    # With `first` in the scalar part of the addresses, the lanes' part is the same in every step.
    offsets, shifts = tl.arange(0, ROWS), head + first
    live = offsets < end - first if CLIP else tl.full([ROWS], True, tl.int1)
    return RowTerms(
        tl.load(shifts + offsets, live, float("inf")),
        tl.load(shifts + shape.queries + offsets, live, 0.0),
        tl.load(shifts + 2 * shape.queries + offsets, live, 0.0),
    )


@triton.jit
def recompute_weights(
    scores: tl.tensor, terms: RowTerms, scoring: Scoring, KEY_AXIS: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    shifted = scores - tl.expand_dims(terms.shift, KEY_AXIS)
    log2_sum = tl.expand_dims(terms.log2_sum, KEY_AXIS)
    return tl.exp2(tl.fma(shifted, unit_of(scoring, C) * LOG2_E, -log2_sum))


@triton.jit
def through_soft_cap(
    score_grads: tl.tensor, capped: tl.tensor, scoring: Scoring, C: tl.constexpr
) -> tl.tensor:
    if C.scoring == "softcap":
        tanh = capped * (1.0 / scoring.softcap)
        score_grads *= 1.0 - tanh * tanh
    return score_grads

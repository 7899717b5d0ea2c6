"""What the backward kernels share: from the saved logsumexp to the gradients of a tile's scores.

With weights P and their gradients dP, a score's gradient is `P * (dP - delta)`, where a row's
delta is `sum(P * dP) - dLSE`. The sum equals `sum(output * dO)`, except that the output is rounded.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Rows, RowValues, Scoring, Shape, StridedValues
from .schedule import Place, logsumexps_of_tile, query_rows, values_of_head
from .softmax import LOG2_E
from .tiles import load_tile


class RowTerms(NamedTuple):
    """A row that is padded or saw no key has shift +inf and delta 0, so its weights are 0."""

    shift: tl.tensor  # the logsumexp, in base 2 where the exponent is fused
    delta: tl.tensor


@triton.jit
def terms_without_keys(ROWS: tl.constexpr) -> RowTerms:
    return RowTerms(tl.full([ROWS], float("inf"), tl.float32), tl.zeros([ROWS], tl.float32))


@triton.jit
def load_logsumexp_grads(grads: StridedValues, place: Place, ROWS: tl.constexpr) -> tl.tensor:
    rows = place.first + tl.arange(0, ROWS)
    head = grads.data + place.batch * grads.batch_stride + place.head * grads.head_stride
    exists = (rows < place.sequence.query_length) & (grads.is_given != 0)
    return tl.load(head + (place.query_origin + rows) * grads.row_stride, exists, 0.0)


@triton.jit
def compute_row_terms(
    output: Rows,
    grads: tl.tensor,
    logsumexp: tl.tensor,
    grad_logsumexp: StridedValues,
    place: Place,
    shape: Shape,
    C: tl.constexpr,
) -> RowTerms:
    offsets = tl.arange(0, C.tile_rows)
    live = place.first + offsets < place.sequence.query_length
    saved = tl.load(logsumexps_of_tile(logsumexp, place, shape) + offsets, live, float("-inf"))
    has_keys = saved != float("-inf")

    outputs = query_rows(output, place, place.head, place.first, place.sequence.query_length)
    products = load_tile(outputs, 0, C.tile_rows, C.value_dim, True).to(tl.float32) * grads
    direct = load_logsumexp_grads(grad_logsumexp, place, C.tile_rows)
    return RowTerms(
        tl.where(has_keys, saved * LOG2_E if C.fused_exponent else saved, float("inf")),
        tl.where(has_keys, tl.sum(products, 1) - direct, 0.0),
    )


@triton.jit
def store_row_terms(terms: RowTerms, shifts: RowValues, deltas: RowValues, place: Place) -> None:
    rows = place.first + tl.arange(0, terms.shift.shape[0])
    live = rows < place.sequence.query_length
    tl.store(values_of_head(shifts, place, place.head) + rows, terms.shift, live)
    tl.store(values_of_head(deltas, place, place.head) + rows, terms.delta, live)


@triton.jit
def write_row_terms(
    output: Rows,
    grad_output: Rows,
    logsumexp: tl.tensor,
    grad_logsumexp: StridedValues,
    shifts: RowValues,
    deltas: RowValues,
    place: Place,
    shape: Shape,
    C: tl.constexpr,
) -> None:
    grads = query_rows(grad_output, place, place.head, place.first, place.sequence.query_length)
    grad_tile = load_tile(grads, 0, C.tile_rows, C.value_dim, True)
    terms = compute_row_terms(output, grad_tile, logsumexp, grad_logsumexp, place, shape, C)
    store_row_terms(terms, shifts, deltas, place)


@triton.jit
def load_row_terms(
    shifts: tl.tensor, deltas: tl.tensor, rows: tl.tensor, end: tl.tensor, CLIP: tl.constexpr
) -> RowTerms:
    if CLIP:
        live = rows < end
        terms = RowTerms(
            tl.load(shifts + rows, live, float("inf")), tl.load(deltas + rows, live, 0.0)
        )
    else:
        terms = RowTerms(tl.load(shifts + rows), tl.load(deltas + rows))
    return terms


@triton.jit
def recompute_weights(
    scores: tl.tensor, shift: tl.tensor, scoring: Scoring, C: tl.constexpr
) -> tl.tensor:
    if C.fused_exponent:
        exponents = tl.fma(scores, scoring.scale * LOG2_E, -shift)
    elif C.scoring == "folded":
        exponents = (scores * scoring.scale - shift) * LOG2_E
    else:
        exponents = (scores - shift) * LOG2_E
    return tl.exp2(exponents)


@triton.jit
def through_soft_cap(
    score_grads: tl.tensor, capped: tl.tensor, scoring: Scoring, C: tl.constexpr
) -> tl.tensor:
    if C.scoring == "softcap":
        tanh = capped * (1.0 / scoring.softcap)
        score_grads *= 1.0 - tanh * tanh
    return score_grads

"""The parts of a step that the tuned forward kernels share."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .bounds import KeySpan
from .mask import ANY_LANE_BITS, mask_columns, visible_range
from .seqlens import Sequence


@gluon.jit
def masked(
    scores: gl.tensor,
    sequence: Sequence,
    span: KeySpan,
    rows: gl.tensor,
    first_key: gl.tensor,
    LANE_BITS: gl.constexpr = ANY_LANE_BITS,
) -> gl.tensor:
    """One side at a time: most edge tiles need only the right one, at half the comparisons."""
    HIDDEN: gl.constexpr = float("-inf")
    if (first_key < span.interior_begin) | (first_key >= span.interior_end):
        start, end = visible_range(sequence, rows)
        columns = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
        far = gl.full_like(rows, 2 * scores.shape[1])
        scores = mask_columns(scores, columns, -far, end - first_key, HIDDEN, LANE_BITS)
        if first_key < span.interior_begin:
            scores = mask_columns(scores, columns, start - first_key, far, HIDDEN, LANE_BITS)
    return scores


@gluon.jit
def runs_by_lane(tile: gl.tensor, LANES: gl.constexpr, RUN: gl.constexpr) -> gl.tensor:
    """The lanes that share a row take turns along it."""
    return tile.reshape([tile.shape[0], tile.shape[1] // (LANES * RUN), LANES, RUN])


@gluon.jit
def sums_by_lane(weights: gl.tensor, LANES: gl.constexpr, RUN: gl.constexpr) -> gl.tensor:
    """They are joined once, at the end."""
    return gl.sum(gl.sum(runs_by_lane(weights, LANES, RUN), 1), 2)

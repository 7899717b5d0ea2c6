"""The forward kernel's online softmax. Two lanes share a row, and seldom talk to each other.

Each keeps its own sum and its own highest score. A row's maximum moves only once it is outgrown,
and a wave in which none is skips all that work. A row's bits do not depend on its neighbours.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.gluon_softmax import runs_by_lane, sums_by_lane
from ..common.intrinsics import in_any_lane
from ..common.softmax import Rescale, Softmax, outgrows, rescale_to
from . import layouts


@gluon.jit
def lane_sums(weights: gl.tensor, C: gl.constexpr) -> gl.tensor:
    return sums_by_lane(weights, 2, layouts.run_length(C))


@gluon.jit
def raised_tops(tops: gl.tensor, scores: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Along one axis, since each chain of maxima starts by making its NaNs quiet."""
    runs = runs_by_lane(scores, 2, layouts.run_length(C)).permute([0, 2, 1, 3])
    maxima = gl.max(runs.reshape([C.tile_rows, 2, C.tile_keys // 2]), 2)
    return gl.maximum(tops, gl.convert_layout(maxima, tops.type.layout, assert_trivial=True))


@gluon.jit
def by_row(values: gl.tensor, C: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(values, layouts.along(0, C), assert_trivial=True)


@gluon.jit
def _for_each_lane(values: gl.tensor, like: gl.tensor) -> gl.tensor:
    BY_ROW: gl.constexpr = gl.SliceLayout(1, like.type.layout)
    return gl.convert_layout(values, BY_ROW, assert_trivial=True)[:, None]


@gluon.jit
def rescaled(
    state: Softmax, rescale: Rescale, tops: gl.tensor, scale: gl.tensor, C: gl.constexpr
) -> tuple[Softmax, Rescale]:
    gl.static_assert(C.tile_rows == 32 * C.waves, "a lane must hold at most two rows")
    if in_any_lane(outgrows(_for_each_lane(state.row_max, tops), tops, scale)):
        top = by_row(gl.max(tops, 1), C)
        moves = outgrows(state.row_max, top, scale)
        rescale = rescale_to(gl.where(moves, top, state.row_max), state.row_max, scale, True, True)
        alpha = gl.where(moves, rescale.alpha, 1.0)
        row_sum = state.row_sum * _for_each_lane(alpha, tops)
        state = Softmax(rescale.row_max, row_sum, state.weighted_values * alpha[:, None])
    return state, rescale

"""The MLA kernel's online softmax. Several lanes of several waves share a row, and seldom talk.

As in `fwd_softmax.py`, each lane keeps its own sum and its own highest score, and a row's maximum
moves only once it is outgrown. Here the whole workgroup must agree to that.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.softmax import Softmax, exp_scores, outgrows, rescale_to
from . import mla_layouts as layouts
from .products import narrow


@gluon.jit
def by_lane(tile: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """As `[rows, lanes that share one, what each holds]`."""
    D: gl.constexpr = layouts.score_columns(C)
    digits = tile.reshape([C.tile_rows, D[0], D[1], D[2], D[3], D[4]]).permute([0, 2, 4, 1, 3, 5])
    return digits.reshape([C.tile_rows, D[1] * D[3], D[0] * D[2] * D[4]])


@gluon.jit
def _by_row(values: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(values, gl.SliceLayout(1, LAYOUT))


@gluon.jit
def raised_tops(tops: gl.tensor, scores: gl.tensor, C: gl.constexpr) -> gl.tensor:
    return gl.maximum(tops, gl.max(by_lane(scores, C), 2))


@gluon.jit
def weigh(scores: gl.tensor, row_max: gl.tensor, scale: gl.tensor) -> gl.tensor:
    return exp_scores(rescale_to(row_max, row_max, scale, False), scores, False)


@gluon.jit
def open_poll(tops: gl.tensor) -> gl.shared_memory_descriptor:
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return gl.allocate_shared_memory(gl.float32, [tops.shape[0] * tops.shape[1]], PLAIN)


@gluon.jit
def post_growth(poll: gl.shared_memory_descriptor, tops: gl.tensor, row_max: gl.tensor) -> None:
    growth = tops - _by_row(row_max, tops.type.layout)[:, None]
    poll.store(growth.permute([1, 0]).reshape(poll.shape))


@gluon.jit
def read_growth(poll: gl.shared_memory_descriptor, C: gl.constexpr) -> gl.tensor:
    """Every wave reads what all have posted, so all vote alike."""
    SIZE: gl.constexpr = poll.shape[0]
    growth = poll.load(layouts.in_each_wave(SIZE, C))
    return gl.max(growth.reshape([C.chip.wave_size, SIZE // C.chip.wave_size]), 1)


@gluon.jit
def rescaled(state: Softmax, tops: gl.tensor, scale: gl.tensor, C: gl.constexpr) -> Softmax:
    """A row's bits do not depend on its neighbours."""
    top = _by_row(gl.max(tops, 1), layouts.scores(C))
    moves = outgrows(state.row_max, top, scale)
    rescale = rescale_to(gl.where(moves, top, state.row_max), state.row_max, scale, False)
    alpha = gl.where(moves, rescale.alpha, 1.0)
    row_sum = state.row_sum * _by_row(alpha, tops.type.layout)[:, None]
    total = state.weighted_values * _by_row(alpha, layouts.totals(C))[:, None]
    return Softmax(rescale.row_max, row_sum, total)


@gluon.jit
def joined(
    state: Softmax,
    tops: gl.tensor,
    scale: gl.tensor,
    factor: gl.tensor,
    DTYPE: gl.constexpr,
    C: gl.constexpr,
) -> Softmax:
    """As `store_decoded` takes it, with the values multiplied by `factor`.

    They also lose what rounding added to the largest weight, as in `finish_softmax`.
    """
    LAYOUT: gl.constexpr = layouts.outgoing(C)
    row_max, top = _by_row(state.row_max, LAYOUT), _by_row(gl.max(tops, 1), LAYOUT)
    row_sum = _by_row(gl.sum(state.row_sum, 1), LAYOUT)
    largest = weigh(top[:, None], row_max, scale)
    surplus = narrow(largest, DTYPE, C).to(gl.float32) - largest
    factors = row_sum[:, None] / (row_sum[:, None] + surplus) * factor
    total = state.weighted_values * factors
    return Softmax(row_max * scale, row_sum, total)

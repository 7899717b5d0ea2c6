"""What a group of the forward kernel writes at the end of a work tile."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..arguments import Residual, Rows, Shape, Sinks
from ..common.gluon_scores import Modifiers, softmax_scale
from ..common.mask import row_is_live
from ..common.residual import is_given, residual_of, residual_rows
from ..common.schedule import WorkTile, logsumexps_of_tile, query_rows
from ..common.sinks import has_sinks, sink_of_head
from ..common.softmax import Softmax, finish_softmax
from ..common.tiles import Matrix
from .fwd_loader import GROUP_ROWS
from .fwd_softmax import Running
from .products import by_row, memory_layout, packed, residual_layout, store_rows, unpacked


class Results(NamedTuple):
    output: Rows
    logsumexp: gl.tensor
    residual: Residual
    sinks: Sinks


@gluon.jit
def finish_rows(
    state: Running,
    work: WorkTile,
    results: Results,
    of: Modifiers,
    shape: Shape,
    GROUP: gl.constexpr,
    C: gl.constexpr,
) -> gl.tensor:
    """Stores the logsumexps, and gives the factors that normalise the rows: 0 for no result."""
    row_max = state.rescale.row_max
    BY_ROW: gl.constexpr = row_max.type.layout
    offsets = GROUP * GROUP_ROWS + gl.arange(0, GROUP_ROWS, BY_ROW)
    rows = work.first + offsets
    row_sum = gl.convert_layout(gl.sum(state.sums, 1), BY_ROW, assert_trivial=True)
    largest = gl.convert_layout(gl.max(state.largest, 1), BY_ROW, assert_trivial=True)
    surplus = largest.to(results.output.data.dtype.element_ty).to(gl.float32) - largest
    ones = gl.full_like(row_sum, 1.0)[:, None]
    of_ones = Softmax(row_max + 0.5 if C.lowers_tanh else row_max, row_sum, ones)
    live = row_is_live(rows, work.sequence.query_length)
    scale = softmax_scale(of.scoring, C)
    if has_sinks(results.sinks):
        sink = sink_of_head(results.sinks, work.head)
        factors, logsumexps = finish_softmax(of_ones, scale, live, surplus, sink)
    else:
        factors, logsumexps = finish_softmax(of_ones, scale, live, surplus)
    if C.dropout:
        factors *= of.dropout.rescale
    addresses = logsumexps_of_tile(results.logsumexp, work, shape) + offsets
    gl.store(addresses, logsumexps, rows < work.queries)
    return gl.convert_layout(factors.reshape([GROUP_ROWS]), BY_ROW, assert_trivial=True)


@gluon.jit
def _store_residual(steps: gl.tensor, kept: Matrix, C: gl.constexpr) -> None:
    layout: gl.constexpr = residual_layout(C.value_width)
    if C.interleaves_residual:
        runs = steps.reshape([GROUP_ROWS, C.value_dim // 64, 8, 4, 2]).permute([0, 1, 3, 2, 4])
        steps = runs.reshape([GROUP_ROWS, C.value_dim])
    tile = gl.convert_layout(steps, layout, assert_trivial=C.interleaves_residual)
    store_rows(kept, tile, C.value_dim)


@gluon.jit
def store_output(
    total: gl.tensor,
    has_result: gl.tensor,
    work: WorkTile,
    results: Results,
    shape: Shape,
    GROUP: gl.constexpr,
    C: gl.constexpr,
) -> None:
    output, first = results.output, work.first + GROUP * GROUP_ROWS
    DTYPE: gl.constexpr = output.data.dtype.element_ty
    OF_TOTAL: gl.constexpr = total.type.layout
    if is_given(results.residual):
        kept = residual_rows(results.residual, work, first, shape, C)
        _store_residual(residual_of(total, total.to(DTYPE)), kept, C)
    words = packed(total, DTYPE)
    words = gl.where(by_row(has_result, words)[:, None], words, 0)
    layout: gl.constexpr = memory_layout(total.shape[1], 4)
    tile = gl.convert_layout(unpacked(words, DTYPE, OF_TOTAL), layout)
    store_rows(query_rows(output, work, work.head, first, work.queries), tile, C.value_dim)

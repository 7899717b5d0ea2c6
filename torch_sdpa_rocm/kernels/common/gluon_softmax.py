"""The parts of a step that the tuned forward kernels share."""

from types import SimpleNamespace
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin

from .bounds import KeySpan
from .mask import ANY_LANE_BITS, mask_columns, visible_range
from .seqlens import Sequence
from .softmax import Rescale, outgrows, rescale_to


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


@builtin
def _map_packs(
    function: Any, *tensors: Any, pack: Any, _semantic: Any = None, _generator: Any = None
) -> Any:
    """`map_elementwise` with the scalars in one tuple, which Triton 3.7's Gluon cannot express."""

    def call(function: Any, scalars: list[Any], kwargs: Any) -> Any:
        return _generator.call_JitFunction(function, [gl.tuple(scalars)], kwargs)

    generator = SimpleNamespace(call_JitFunction=call)
    return gl.map_elementwise(
        function, *tensors, pack=pack, _semantic=_semantic, _generator=generator
    )


@gluon.jit
def _scale_if_needed(values_then_factors: gl.tuple) -> gl.tuple:
    COUNT: gl.constexpr = len(values_then_factors) // 2
    values, factors = values_then_factors[:COUNT], values_then_factors[COUNT:]
    if (factors[0] != 1.0) | (factors[COUNT - 1] != 1.0):
        scaled = gl.tuple([])
        for index in gl.static_range(COUNT):
            scaled += (values[index] * factors[index],)
        values = scaled
    return values


@gluon.jit
def scale_rows(tile: gl.tensor, factors: gl.tensor, HELD: gl.constexpr) -> gl.tensor:
    """A wave whose factors are all 1 skips it. A lane holds `HELD` values, of at most two rows."""
    (scaled,) = _map_packs(_scale_if_needed, tile, factors[:, None], pack=HELD)
    return scaled


@gluon.jit
def _moved_if_needed(
    row_max: gl.tensor,
    row_scale: gl.tensor,
    shift: gl.tensor,
    tile_max: gl.tensor,
    scale: gl.tensor,
) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
    alpha = gl.to_tensor(1.0)
    if outgrows(row_max, tile_max, scale):
        row_max, alpha, row_scale, shift = rescale_to(tile_max, row_max, scale, True, True)
    return row_max, alpha, row_scale, shift


@gluon.jit
def rescale_if_needed(last: Rescale, tile_max: gl.tensor, scale: gl.tensor) -> Rescale:
    """A row's maximum moves only once it is outgrown. A wave in which none does skips the work."""
    return Rescale(
        *gl.map_elementwise(_moved_if_needed, last.row_max, last.scale, last.shift, tile_max, scale)
    )

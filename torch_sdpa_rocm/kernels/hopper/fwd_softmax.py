"""The forward kernel's online softmax, which seldom looks for the maximum.

Finding it is a chain of instructions that nothing can overlap. So a step weighs its scores with the
shifts that it has. Only if a weight comes out too large does the warp look, and weigh them again.
Whether a row's maximum then moves depends on that row alone, and so do its results.
"""

from types import SimpleNamespace
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.language import condition

from ..common.gluon_softmax import runs_by_lane, sums_by_lane
from ..common.softmax import WEIGHT_LIMIT_LOG2, Rescale, exp_scores, rescale_to
from .products import by_row, packed

LIMIT = gl.constexpr(2.0**WEIGHT_LIMIT_LOG2.value)


class Running(NamedTuple):
    """The sums and the largest weights are those of each lane."""

    rescale: Rescale
    sums: gl.tensor
    largest: gl.tensor
    is_unsettled: gl.tensor  # Then the warp's next step looks at once.


@gluon.jit
def start_running(zeros: gl.tensor) -> Running:
    rows, lanes = gl.max(zeros, 1), sums_by_lane(zeros, 4, 2)
    return Running(Rescale(rows, rows, rows, rows), lanes, lanes, gl.to_tensor(True))


@gluon.jit
def _in_any_lane(flags: gl.tensor) -> gl.tensor:
    """Of this warp, with two rows to a lane.

    Triton makes a scalar only of all warps' values. So one block of PTX spans two calls.
    """
    OPEN: gl.constexpr = "{ .reg .pred any; or.b32 $0, $2, $3; setp.ne.b32 any, $0, 0;"
    CLOSE: gl.constexpr = "vote.sync.any.pred any, any, -1; selp.b32 $0, 1, 0, any; }"
    gl.inline_asm_elementwise(OPEN, "=r,=r,r,r", [flags.to(gl.int32)], gl.int32, False, 2)
    return gl.inline_asm_elementwise(CLOSE, "=r", [], gl.int32, False, 1) != 0


@gluon.jit
def _largest_by_lane(weights: gl.tensor) -> gl.tensor:
    """As integers, of which one instruction compares three. No weight is negative."""
    runs = runs_by_lane(weights.to(gl.int32, bitcast=True), 4, 2)
    return gl.max(gl.max(runs, 1), 2).to(gl.float32, bitcast=True)


@gluon.jit
def _look(
    last: Rescale, scores: gl.tensor, scale: gl.tensor, is_first: gl.tensor, C: gl.constexpr
) -> tuple[Rescale, gl.tensor]:
    """A maximum that has just moved may well move again, as under ALiBi."""
    tile_max = gl.max(scores, 1)
    old_max = gl.where(is_first, float("-inf"), last.row_max)
    outgrows = ~is_first & (gl.exp2(gl.fma(tile_max, last.scale, last.shift)) > LIMIT)
    row_max = gl.where(outgrows | (old_max == float("-inf")), tile_max, old_max)
    is_unsettled = _in_any_lane(outgrows | (row_max == float("-inf")))
    return rescale_to(row_max, old_max, scale, True, C.shifts_rows), is_unsettled


@gluon.jit
def weigh(
    state: Running,
    scores: gl.tensor,
    scale: gl.tensor,
    is_first: gl.tensor,
    DTYPE: gl.constexpr,
    C: gl.constexpr,
) -> tuple[gl.tensor, Running, gl.tensor]:
    """Gives the packed weights, the state of this step alone, and whether it looked."""
    rescale, sums, largest, is_unsettled = state
    looks, is_wanted = is_first | is_unsettled, gl.to_tensor(True)
    words = packed(gl.zeros_like(scores), DTYPE)
    while condition(is_wanted, disable_licm=True):
        if looks:
            rescale, is_unsettled = _look(rescale, scores, scale, is_first, C)
        weights = exp_scores(rescale, scores, True)
        sums, largest = sums_by_lane(weights, 4, 2), _largest_by_lane(weights)
        words = packed(weights, DTYPE)
        # No sum is the lesser. But unless it is needed here, it keeps all weights in registers.
        is_wanted = ~looks & _in_any_lane(gl.minimum(largest, sums) > LIMIT)
        looks |= is_wanted
    return words, Running(rescale, sums, largest, is_unsettled), looks


@gluon.jit
def carried_over(state: Running, alpha: gl.tensor, is_first: gl.tensor) -> Running:
    factors = by_row(alpha, state.sums)[:, None]
    sums = gl.where(is_first, 0.0, state.sums * factors)
    return Running(
        state.rescale, sums, gl.where(is_first, 0.0, state.largest * factors), state.is_unsettled
    )


@gluon.jit
def added(state: Running, own: Running) -> Running:
    largest = gl.maximum(state.largest, own.largest)
    return Running(own.rescale, state.sums + own.sums, largest, own.is_unsettled)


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

"""Online softmax. A logit is a score times a positive `scale`."""

from typing import NamedTuple

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
FLOAT32_EXPONENT_BITS = tl.constexpr(0x7F800000)
LARGEST_ROUNDED_SHIFT = tl.constexpr(2.0**22)
# Its rounding then scales a row's weights by up to 256, and the next score lies 16 below.
LARGEST_TRACKED_SHIFT = tl.constexpr(2.0**28)
# How far a weight may pass 1 before its row's maximum moves. More would narrow the range of V.
WEIGHT_LIMIT_LOG2 = tl.constexpr(8.0)


class Softmax(NamedTuple):
    """Running state of a tile of rows."""

    row_max: tl.tensor  # of the scores
    row_sum: tl.tensor
    weighted_values: tl.tensor


@triton.jit
def start_softmax(TILE_M: tl.constexpr, TILE_DV: tl.constexpr) -> Softmax:
    return Softmax(
        tl.full([TILE_M], float("-inf"), tl.float32),
        tl.zeros([TILE_M], tl.float32),
        tl.zeros([TILE_M, TILE_DV], tl.float32),
    )


class Rescale(NamedTuple):
    """How each row's scores become exponents, once its maximum has moved."""

    row_max: tl.tensor
    alpha: tl.tensor  # scales what it has summed so far
    scale: tl.tensor  # in base 2
    shift: tl.tensor


@triton.jit
def _fused_shift(
    row_max: tl.tensor, scale_log2: tl.tensor, LARGEST: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Gives each row's scale and shift."""
    scale_bits = scale_log2.to(tl.int32, bitcast=True)
    power_of_two = (scale_bits & FLOAT32_EXPONENT_BITS).to(tl.float32, bitcast=True)
    row_scale = tl.where(tl.abs(row_max) > LARGEST / scale_log2, power_of_two, scale_log2)
    return row_scale, -(row_max * row_scale)


@triton.jit
def _finite(row_max: tl.tensor) -> tl.tensor:
    """A row that has seen no key yet would subtract -inf from -inf."""
    return tl.where(row_max == float("-inf"), 0.0, row_max)


@triton.jit
def rescale_to(
    row_max: tl.tensor,
    old_max: tl.tensor,
    scale: tl.tensor,
    FUSED: tl.constexpr,
    TRACKED: tl.constexpr = False,
) -> Rescale:
    """A fused exponent takes one multiply-add per score, and the shift's rounding error with it.

    That would overflow a huge row. Such a row is one-hot, so it may use a power of two for its
    scale, which makes the shift exact. A bias can make a row huge that is not, so alpha must then
    keep track of the error.
    """
    scale_log2, finite_max = scale * LOG2_E, _finite(row_max)
    exponent = (old_max - finite_max) * scale_log2
    if TRACKED:
        row_scale, shift = _fused_shift(finite_max, scale_log2, LARGEST_TRACKED_SHIFT)
        old_error = tl.fma(
            _finite(old_max), *_fused_shift(_finite(old_max), scale_log2, LARGEST_TRACKED_SHIFT)
        )
        exponent += tl.fma(finite_max, row_scale, shift) - old_error
    elif FUSED:
        row_scale, shift = _fused_shift(finite_max, scale_log2, LARGEST_ROUNDED_SHIFT)
    else:
        row_scale, shift = scale_log2, finite_max
    return Rescale(row_max, tl.exp2(exponent), row_scale, shift)


@triton.jit
def outgrows(old_max: tl.tensor, tile_max: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Whether a weight would pass its limit."""
    return (tile_max - old_max) * (scale * LOG2_E) > WEIGHT_LIMIT_LOG2


@triton.jit
def exp_scores(rescale: Rescale, scores: tl.tensor, FUSED: tl.constexpr) -> tl.tensor:
    if FUSED:
        exponents = tl.fma(scores, rescale.scale[:, None], rescale.shift[:, None])
    else:
        exponents = (scores - rescale.shift[:, None]) * rescale.scale
    return tl.exp2(exponents)


@triton.jit
def online_softmax(
    state: Softmax, scores: tl.tensor, scale: tl.tensor, FUSED: tl.constexpr
) -> tuple[Softmax, tl.tensor]:
    """Returns the state, moved to the new maximum, and the tile's unnormalised weights."""
    rescale = rescale_to(tl.maximum(state.row_max, tl.max(scores, 1)), state.row_max, scale, FUSED)
    weighted_values = state.weighted_values * rescale.alpha[:, None]
    weights = exp_scores(rescale, scores, FUSED)
    return Softmax(rescale.row_max, state.row_sum * rescale.alpha, weighted_values), weights


@triton.jit
def add_values(state: Softmax, weights: tl.tensor, used: tl.tensor, values: tl.tensor) -> Softmax:
    """`used` is the weights after dropout."""
    total = tl.dot(used.to(values.dtype), values, state.weighted_values, input_precision="ieee")
    return Softmax(state.row_max, state.row_sum + tl.sum(weights, 1), total)


@triton.jit
def largest_weight(
    top: tl.tensor, row_max: tl.tensor, scale: tl.tensor, TRACKED: tl.constexpr = False
) -> tl.tensor:
    """Of a row's highest score, with the fused shift that it ended with. It is seldom exactly 1."""
    rescale = rescale_to(row_max, row_max, scale, True, TRACKED)
    return tl.exp2(tl.fma(top, rescale.scale, rescale.shift))


@triton.jit
def finish_softmax(
    state: Softmax,
    scale: tl.tensor,
    live: tl.tensor,
    surplus: tl.tensor = None,
    sink: tl.tensor = None,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns output and logsumexp: 0 and -inf for a row that is padded, or has no key or sink.

    `surplus` is what rounding added to the largest weight on its way into the product. Left out of
    the sum, it would scale the whole output of a row that one key dominates.
    """
    has_result = live & (state.row_sum != 0.0)
    row_sum = tl.where(has_result, state.row_sum, 1.0)
    total = row_sum if surplus is None else row_sum + surplus
    logsumexp = tl.where(has_result, state.row_max * scale + tl.log(row_sum), float("-inf"))
    if sink is not None:
        total += tl.where(
            sink == float("-inf"), 0.0, tl.exp2((sink - state.row_max * scale) * LOG2_E)
        )
        lesser = tl.exp2(-tl.abs(logsumexp - sink) * LOG2_E)
        both = tl.maximum(logsumexp, sink) + tl.log(1.0 + lesser)
        both = tl.where(has_result, both, sink)
        logsumexp = tl.where(live & (sink != float("-inf")), both, logsumexp)
    factor = 1.0 / total
    return tl.where(has_result[:, None], state.weighted_values * factor[:, None], 0.0), logsumexp

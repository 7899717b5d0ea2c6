"""Online softmax. A logit is a score times a positive `unit`."""

from typing import NamedTuple

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
FLOAT32_EXPONENT_BITS = tl.constexpr(0x7F800000)
LARGEST_ROUNDED_SHIFT = tl.constexpr(2.0**22)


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


@triton.jit
def _fused_exponents(scores: tl.tensor, row_max: tl.tensor, log2_unit: tl.tensor) -> tl.tensor:
    """`(scores - row_max) * log2_unit` in one multiply-add per score.

    The rounding error of the shift lands in the exponent, where a huge row would overflow. Such a
    row is one-hot, so it may use a power of two for its unit, which makes the shift exact.
    """
    unit_bits = log2_unit.to(tl.int32, bitcast=True)
    power_of_two = (unit_bits & FLOAT32_EXPONENT_BITS).to(tl.float32, bitcast=True)
    is_huge = tl.abs(row_max) > LARGEST_ROUNDED_SHIFT / log2_unit
    row_unit = tl.where(is_huge, power_of_two, log2_unit)
    return tl.fma(scores, row_unit[:, None], -(row_max * row_unit)[:, None])


@triton.jit
def weigh_scores(
    state: Softmax, scores: tl.tensor, unit: tl.tensor, FUSED: tl.constexpr
) -> tuple[Softmax, tl.tensor]:
    """Returns the state, moved to the new maximum, and the tile's unnormalised weights."""
    log2_unit = unit * LOG2_E
    row_max = tl.maximum(state.row_max, tl.max(scores, 1))
    # A row that has seen no key yet would subtract -inf from -inf.
    finite_max = tl.where(row_max == float("-inf"), 0.0, row_max)
    if FUSED:
        exponents = _fused_exponents(scores, finite_max, log2_unit)
    else:
        exponents = (scores - finite_max[:, None]) * log2_unit
    decay = tl.exp2((state.row_max - finite_max) * log2_unit)
    weighted_values = state.weighted_values * decay[:, None]
    weights = tl.exp2(exponents)
    return Softmax(row_max, state.row_sum * decay, weighted_values), weights


@triton.jit
def add_values(state: Softmax, weights: tl.tensor, used: tl.tensor, values: tl.tensor) -> Softmax:
    """`used` is the weights after dropout."""
    total = tl.dot(used.to(values.dtype), values, state.weighted_values, input_precision="ieee")
    return Softmax(state.row_max, state.row_sum + tl.sum(weights, 1), total)


@triton.jit
def finish_softmax(state: Softmax, unit: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns output and logsumexp: 0 and -inf for a row that is padded or saw no key."""
    has_result = live & (state.row_sum != 0.0)
    row_sum = tl.where(has_result, state.row_sum, 1.0)
    output = tl.where(has_result[:, None], state.weighted_values * (1.0 / row_sum)[:, None], 0.0)
    return output, tl.where(has_result, state.row_max * unit + tl.log(row_sum), float("-inf"))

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


class Frame(NamedTuple):
    """How each row's scores become exponents, once it has moved to a new maximum."""

    row_max: tl.tensor
    decay: tl.tensor  # of what it has summed so far
    unit: tl.tensor  # in base 2
    shift: tl.tensor


@triton.jit
def frame_at(row_max: tl.tensor, old_max: tl.tensor, unit: tl.tensor, FUSED: tl.constexpr) -> Frame:
    """A fused frame takes one multiply-add per score, and the shift's rounding error with it.

    That would overflow a huge row. Such a row is one-hot, so it may use a power of two for its
    unit, which makes the shift exact.
    """
    log2_unit = unit * LOG2_E
    # A row that has seen no key yet would subtract -inf from -inf.
    finite_max = tl.where(row_max == float("-inf"), 0.0, row_max)
    decay = tl.exp2((old_max - finite_max) * log2_unit)
    if FUSED:
        unit_bits = log2_unit.to(tl.int32, bitcast=True)
        power_of_two = (unit_bits & FLOAT32_EXPONENT_BITS).to(tl.float32, bitcast=True)
        is_huge = tl.abs(finite_max) > LARGEST_ROUNDED_SHIFT / log2_unit
        row_unit = tl.where(is_huge, power_of_two, log2_unit)
        frame = Frame(row_max, decay, row_unit, -(finite_max * row_unit))
    else:
        frame = Frame(row_max, decay, log2_unit, finite_max)
    return frame


@triton.jit
def lagging_frame(old_max: tl.tensor, tile_max: tl.tensor, unit: tl.tensor) -> Frame:
    """A fused frame that moves only once a weight would pass 256, so its decay is mostly 1."""
    row_max = tl.where((tile_max - old_max) * (unit * LOG2_E) > 8.0, tile_max, old_max)
    return frame_at(row_max, old_max, unit, True)


@triton.jit
def weights_in(frame: Frame, scores: tl.tensor, FUSED: tl.constexpr) -> tl.tensor:
    if FUSED:
        exponents = tl.fma(scores, frame.unit[:, None], frame.shift[:, None])
    else:
        exponents = (scores - frame.shift[:, None]) * frame.unit
    return tl.exp2(exponents)


@triton.jit
def weigh_scores(
    state: Softmax, scores: tl.tensor, unit: tl.tensor, FUSED: tl.constexpr
) -> tuple[Softmax, tl.tensor]:
    """Returns the state, moved to the new maximum, and the tile's unnormalised weights."""
    frame = frame_at(tl.maximum(state.row_max, tl.max(scores, 1)), state.row_max, unit, FUSED)
    weighted_values = state.weighted_values * frame.decay[:, None]
    weights = weights_in(frame, scores, FUSED)
    return Softmax(frame.row_max, state.row_sum * frame.decay, weighted_values), weights


@triton.jit
def add_values(state: Softmax, weights: tl.tensor, used: tl.tensor, values: tl.tensor) -> Softmax:
    """`used` is the weights after dropout."""
    total = tl.dot(used.to(values.dtype), values, state.weighted_values, input_precision="ieee")
    return Softmax(state.row_max, state.row_sum + tl.sum(weights, 1), total)


@triton.jit
def largest_weight(top: tl.tensor, row_max: tl.tensor, unit: tl.tensor) -> tl.tensor:
    """Of a row's highest score, in the fused frame that it ended in. It is seldom exactly 1."""
    frame = frame_at(row_max, row_max, unit, True)
    return tl.exp2(tl.fma(top, frame.unit, frame.shift))


@triton.jit
def finish_softmax(
    state: Softmax, unit: tl.tensor, live: tl.tensor, surplus: tl.tensor = None
) -> tuple[tl.tensor, tl.tensor]:
    """Returns output and logsumexp: 0 and -inf for a row that is padded or saw no key.

    `surplus` is what rounding added to the largest weight on its way into the product. Left out of
    the sum, it would scale the whole output of a row that one key dominates.
    """
    has_result = live & (state.row_sum != 0.0)
    row_sum = tl.where(has_result, state.row_sum, 1.0)
    factor = 1.0 / (row_sum if surplus is None else row_sum + surplus)
    output = tl.where(has_result[:, None], state.weighted_values * factor[:, None], 0.0)
    return output, tl.where(has_result, state.row_max * unit + tl.log(row_sum), float("-inf"))

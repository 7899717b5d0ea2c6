"""From the transposed scores of a backward step to its weights."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.alibi import add_alibi, with_slope_of
from ..common.bias_cells import is_changed, read_cells
from ..common.dropout import are_kept, heads_later
from ..common.gluon_scores import Modifiers, capped, softmax_scale, with_bias, without_bias
from ..common.mask import key_is_kept, mask_columns, visible_range
from ..common.one_pass import weights_of
from ..common.seqlens import transposed
from .bwd_order import GROUP_KEYS, Step
from .bwd_step import Weights
from .products import LANE_BITS
from .scheduler import QueuedTile


@gluon.jit
def first_masked_row(queued: QueuedTile, first_key: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """After the interior. The shifts clear the rows past the span, unless a bias is NaN there."""
    sequence, span = queued.work.sequence, queued.span
    is_whole = (sequence.key_start <= first_key) & (first_key + GROUP_KEYS <= sequence.key_length)
    is_seen_by_last_row = (span.end - 1 + sequence.band_low <= first_key) & (not C.adds_bias)
    end = gl.where(is_seen_by_last_row, span.end, span.interior_end)
    return gl.where(is_whole, end, span.interior_begin)


@gluon.jit
def _mask(
    tile: gl.tensor, queued: QueuedTile, keys: gl.tensor, row: gl.tensor, HIDDEN: gl.constexpr
) -> gl.tensor:
    """One side at a time, as in forward."""
    sequence = queued.work.sequence
    start, end = visible_range(transposed(sequence), keys)
    end = gl.where(key_is_kept(keys, sequence.key_start, sequence.key_length), end, 0)
    rows = gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))
    far = gl.full_like(keys, 2 * tile.shape[1])
    tile = mask_columns(tile, rows, -far, end - row, HIDDEN)
    if row < queued.span.interior_begin:
        tile = mask_columns(tile, rows, start - row, far, HIDDEN)
    return tile


@gluon.jit
def for_step(
    first: Modifiers,
    given: Modifiers,
    queued: QueuedTile,
    step: Step,
    heads: gl.tensor,
    C: gl.constexpr,
) -> Modifiers:
    """`first` are those of the group's first head."""
    scale = softmax_scale(first.scoring, C)
    alibi = with_slope_of(first.alibi, given.alibi, queued.work.number, step.head, scale, C)
    dropout = heads_later(first.dropout, step.head - queued.work.head * heads)
    return Modifiers(first.scoring, first.cells, alibi, dropout)


@gluon.jit
def start_bias(
    of: Modifiers,
    queued: QueuedTile,
    step: Step,
    LAYOUT: gl.constexpr,
    GROUP: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    """Reads a floating bias ahead of the products. A mask's few edge tiles do not repay that."""
    if C.adds_bias:
        own = GROUP * GROUP_KEYS + gl.arange(0, GROUP_KEYS, gl.SliceLayout(1, LAYOUT))
        rows = gl.arange(0, C.tile_keys, gl.SliceLayout(0, LAYOUT))
        is_read = is_changed(queued.granules, step.row)
        return read_cells(of.cells, queued.work, step.head, own, step.row, rows, C, is_read)
    else:
        return (step.row,)


@gluon.jit
def weigh(
    scores: gl.tensor,
    shifts: gl.tensor,
    bias: gl.tuple,
    places: gl.tensor,
    of: Modifiers,
    queued: QueuedTile,
    step: Step,
    first_key: gl.tensor,
    is_edge: gl.tensor,
    C: gl.constexpr,
) -> Weights:
    work, row = queued.work, step.row
    keys = first_key + gl.arange(0, GROUP_KEYS, gl.SliceLayout(1, scores.type.layout))
    rows = gl.arange(0, C.tile_keys, gl.SliceLayout(0, scores.type.layout))
    # In two columns of warps, a warp's number decides one more bit.
    BITS: gl.constexpr = LANE_BITS if gl.num_warps() == 4 else LANE_BITS | 32
    tanh = capped(scores, of.scoring, C)
    if not C.has_bias:
        scores = without_bias(tanh, of.scoring, C)
    elif is_changed(queued.granules, row):
        cells = (
            bias
            if C.adds_bias
            else read_cells(of.cells, work, step.head, keys - work.first, row, rows, C)
        )
        scores = with_bias(tanh, cells, row, of, LANE_BITS, C)
    else:
        scores = without_bias(tanh, of.scoring, C)
    # Masked before the weights are formed, a tanh needs no registers beside them.
    IS_CAPPED: gl.constexpr = C.scoring == "softcap"
    if IS_CAPPED:
        if is_edge:
            scores = _mask(scores, queued, keys, row, float("-inf"))
        tanh = tanh if C.adds_bias else scores
    scores = add_alibi(scores, of.alibi, keys, row, rows, C, True, BITS)
    weights = weights_of(scores, shifts, softmax_scale(of.scoring, C))
    if IS_CAPPED:
        factors = weights * gl.maximum(gl.fma(tanh, -tanh, 1.0), 0.0)
    else:
        if is_edge:
            weights = _mask(weights, queued, keys, row, 0.0)
        factors = weights
    if C.dropout:
        kept = are_kept(of.dropout, keys, row, rows, True, places)
        weights, factors = gl.where(kept, weights, 0.0), gl.where(kept, factors, -factors)
    return Weights(weights, factors)

"""The scores of a backward step, from their product to their gradients. Each part has its own."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.alibi import add_alibi
from ..common.bias_cells import is_changed, read_cells
from ..common.dropout import are_kept, heads_later
from ..common.gluon_scores import Modifiers, softmax_scale, with_bias, without_bias
from ..common.gluon_softmax import masked
from ..common.one_pass import weights_of
from ..common.schedule import WorkTile
from ..common.seqlens import transposed
from . import bwd_layouts as layouts
from .bwd_held import own_indices
from .bwd_walk import Step, Walk

# As the index of a padded key: no row sees it, and no sum with it overflows.
UNSEEN = gl.constexpr(-(1 << 30))


@gluon.jit
def _columns(C: gl.constexpr) -> gl.tensor:
    return gl.arange(0, C.tile_keys, layouts.along(1, C))


@gluon.jit
def _query_head(work: WorkTile, step: Step, C: gl.constexpr) -> gl.tensor:
    return step.head if C.is_over_keys else work.head


@gluon.jit
def biased(
    scores: gl.tuple, of: Modifiers, work: WorkTile, walk: Walk, step: Step, C: gl.constexpr
) -> gl.tuple:
    if not C.has_bias:
        scores = [without_bias(part, of.scoring, C) for part in scores]
    elif is_changed(walk.granules, step.first):
        head, changed = _query_head(work, step, C), gl.tuple([])
        for part in gl.static_range(layouts.parts(C)):
            own = own_indices(work, part, layouts.by_key(C), C)[0]
            cells = read_cells(of.cells, work, head, own, step.first, _columns(C), C)
            changed += (with_bias(scores[part], cells, step.first, of, layouts.lane_bits(C), C),)
        scores = changed
    else:
        scores = [without_bias(part, of.scoring, C) for part in scores]
    return scores


@gluon.jit
def visible(scores: gl.tuple, work: WorkTile, walk: Walk, step: Step, C: gl.constexpr) -> gl.tuple:
    span, sequence = walk.span, transposed(work.sequence) if C.is_over_keys else work.sequence
    # `masked` asks this too, but one branch for all the parts keeps the products in one block.
    if (step.first < span.interior_begin) | (step.first >= span.interior_end):
        parts = gl.tuple([])
        for part in gl.static_range(layouts.parts(C)):
            own, is_kept = own_indices(work, part, layouts.by_key(C), C)
            own = gl.where(is_kept, work.first + own, UNSEEN)
            parts += (masked(scores[part], sequence, span, own, step.first, layouts.lane_bits(C)),)
        scores = parts
    return scores


@gluon.jit
def weights_and_score_grads(
    scores: gl.tensor,
    tanh: gl.tensor,
    weight_grads: gl.tensor,
    shifts: gl.tensor,
    deltas: gl.tensor,
    of: Modifiers,
    work: WorkTile,
    walk: Walk,
    step: Step,
    PART: gl.constexpr,
    C: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """The shifts and deltas are negated, and `weight_grads` have started from the latter."""
    own = work.first + own_indices(work, PART, layouts.by_key(C), C)[0]
    LANE_BITS: gl.constexpr = layouts.lane_bits(C)
    scores = add_alibi(scores, of.alibi, own, step.first, _columns(C), C, C.is_over_keys, LANE_BITS)
    weights = weights_of(scores, shifts, softmax_scale(of.scoring, C))
    used = weights
    if C.dropout:
        dropout = heads_later(of.dropout, step.head - walk.first_head)
        kept = are_kept(dropout, own, step.first, _columns(C), C.is_over_keys)
        used, weight_grads = gl.where(kept, weights, 0.0), gl.where(kept, weight_grads, deltas)
    if C.scoring == "softcap":
        weights *= gl.fma(tanh, -tanh, 1.0)
    return used, weights * weight_grads

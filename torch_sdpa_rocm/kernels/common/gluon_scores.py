"""What happens to `q.k` in the tuned kernels. As much as can be is left to the softmax's scale."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..arguments import Batch, BiasCells, Scoring
from .alibi import alibi_of_head
from .bias_cells import hide_by_cells, widened
from .dropout import dropout_of_head
from .intrinsics import reciprocal
from .schedule import WorkTile
from .softmax import LOG2_E


class Modifiers(NamedTuple):
    """Until a head is known, the last two are the kernel's arguments."""

    scoring: Scoring
    cells: BiasCells
    alibi: gl.tuple  # Alibi, then HeadAlibi
    dropout: gl.tuple  # Dropout, then HeadDropout


@gluon.jit
def of_head(
    given: Modifiers, batch: Batch, work: WorkTile, head: gl.tensor, C: gl.constexpr
) -> Modifiers:
    scoring, number = given.scoring, gl.maximum(work.number, 0)
    scale = softmax_scale(scoring, C)
    alibi = alibi_of_head(given.alibi, batch, work.sequence, number, head, scale, C)
    return Modifiers(scoring, given.cells, alibi, dropout_of_head(given.dropout, number, head, C))


@gluon.jit
def _factor(scoring: Scoring, C: gl.constexpr) -> gl.tensor:
    """Which makes logits of what `capped` gives."""
    if C.lowers_tanh:
        factor = 2.0 * scoring.softcap
    else:
        factor = scoring.softcap if C.scoring == "softcap" else scoring.scale
    return factor


@gluon.jit
def softmax_scale(scoring: Scoring, C: gl.constexpr) -> gl.tensor:
    """Which makes logits of the finished scores."""
    return gl.to_tensor(1.0) if C.adds_bias or C.scoring == "scaled" else _factor(scoring, C)


@gluon.jit
def capped(products: gl.tensor, scoring: Scoring, C: gl.constexpr) -> gl.tensor:
    """The tanh, perhaps lowered. Its error is absolute, so the selector admits only small caps."""
    if C.scoring == "softcap":
        powers = gl.exp2(products * (2.0 * LOG2_E * scoring.scale / scoring.softcap))
        if C.lowers_tanh:
            products = reciprocal(-1.0 - powers, C)
        else:
            products = gl.fma(reciprocal(powers + 1.0, C), -2.0, 1.0)
    return products


@gluon.jit
def without_bias(scores: gl.tensor, scoring: Scoring, C: gl.constexpr) -> gl.tensor:
    if C.adds_bias or C.scoring == "scaled":
        scores *= _factor(scoring, C)
    return scores


@gluon.jit
def with_bias(
    scores: gl.tensor,
    cells: gl.tuple,
    first: gl.tensor,
    of: Modifiers,
    LANE_BITS: gl.constexpr,
    C: gl.constexpr,
) -> gl.tensor:
    columns = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
    if C.adds_bias:  # LLVM would share a product with `without_bias`, and not fuse it.
        scores = gl.fma(scores, _factor(of.scoring, C), widened(cells[0], columns, of.cells))
    else:
        scores = without_bias(scores, of.scoring, C)
        scores = hide_by_cells(scores, cells, first, columns, LANE_BITS)
    return scores

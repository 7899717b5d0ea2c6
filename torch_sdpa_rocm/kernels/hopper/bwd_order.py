"""The order of the backward kernel's work tiles, and of each work tile's steps."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..arguments import Batch, Rows
from ..common.bias_cells import last_shown
from ..common.schedule import query_rows, tiles_per_head
from ..common.tiles import Matrix
from .scheduler import QueuedTile

GROUP_KEYS = gl.constexpr(64)
FEWEST_LEADING_HEADS = gl.constexpr(4)
# So many tiles of one head, dealt in a row, share their reads of Q and dO through the cache.
RUN = gl.constexpr(16)


class Gradients(NamedTuple):
    query: Rows
    key: Rows
    value: Rows


class Step(NamedTuple):
    """A tile of rows of one of the heads that share the keys."""

    head: gl.tensor
    row: gl.tensor


@gluon.jit
def tile_scheduled_at(index: gl.tensor, batch: Batch, C: gl.constexpr) -> gl.tensor:
    """One head after another, so that dQ stays in cache, but with its first tile a few heads early.

    The other tiles then seldom wait for that one. The last few heads take turns, and end together.
    """
    pairs, tiles = batch.grid.pairs, tiles_per_head(batch.shape, True, C)
    lead = gl.maximum(gl.num_programs(0) // tiles, FEWEST_LEADING_HEADS)
    lead = gl.minimum(lead, pairs)
    later, last_heads = index - lead, (pairs - lead) * tiles
    if later < 0:
        tile = index * tiles
    elif later < last_heads:
        tile = later + gl.where(later % tiles == 0, lead * tiles, 0)
    else:
        first = (later - last_heads) // (lead * RUN) * RUN
        turn, run = later - last_heads - first * lead, gl.minimum(RUN, tiles - 1 - first)
        tile = last_heads + turn // run * tiles + 1 + first + turn % run
    return tile


@gluon.jit
def has_share(turn: gl.tensor, GROUP: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    """Two groups take 64 columns of a step's dQ each. If it has no more, they take turns."""
    return ((turn & 1) == GROUP) | (C.value_width > 64)


@gluon.jit
def share_phase(turn: gl.tensor, PART: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    """Of the barriers of the outlet that takes such a share. That of the rest is a second part."""
    return turn * 0 + PART if C.rest_width else (turn if C.value_width > 64 else turn >> 1) & 1


@gluon.jit
def first_step(queued: QueuedTile, heads: gl.tensor, C: gl.constexpr) -> Step:
    """From the last rows up: if causal, a head's work tiles then meet the same rows in cache."""
    span = queued.span
    last = span.begin + ((span.end - 1 - span.begin) & -C.tile_keys)
    return Step(queued.work.head * heads, last_shown(queued.granules, last, C))


@gluon.jit
def count_steps(queued: QueuedTile, heads: gl.tensor, C: gl.constexpr) -> gl.tensor:
    return heads * queued.steps


@gluon.jit
def step_after(step: Step, queued: QueuedTile, heads: gl.tensor, C: gl.constexpr) -> Step:
    first_head = queued.work.head * heads
    is_last = step.head + 1 == first_head + heads
    row = gl.where(is_last, last_shown(queued.granules, step.row - C.tile_keys, C), step.row)
    return Step(gl.where(is_last, first_head, step.head + 1), row)


@gluon.jit
def rows_of(tensor: Rows, step: Step, queued: QueuedTile) -> Matrix:
    return query_rows(tensor, queued.work, step.head, step.row, queued.span.end)

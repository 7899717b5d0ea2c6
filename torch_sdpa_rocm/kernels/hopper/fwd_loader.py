"""The warp of the forward kernel that loads the tiles, and the buffers that it fills."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..arguments import Rows, Shape
from ..common.bias_cells import next_shown
from ..common.schedule import key_rows, query_rows
from .channel import (
    Mailbox,
    Ring,
    await_empty,
    close_mailbox,
    close_ring,
    next_turn,
    open_mailbox,
    open_ring,
)
from .copy_engine import Described, allocate_tiles, describe, start_load
from .scheduler import QueuedTile, exists, message_words, receive_tile, request_tile

GROUP_ROWS = gl.constexpr(64)
# The next work tile is asked for when this many tiles of keys are left to load.
NOTICE = gl.constexpr(6)


class Feed(NamedTuple):
    ring: Ring
    tiles: gl.shared_memory_descriptor


class Buffers(NamedTuple):
    work_tiles: Mailbox
    query: Feed  # one slot, with a tile for each group
    key: Feed
    value: Feed


@gluon.jit
def open_buffers(DTYPE: gl.constexpr, C: gl.constexpr) -> Buffers:
    GROUPS: gl.constexpr = C.tile_rows // GROUP_ROWS
    return Buffers(
        open_mailbox(GROUPS + 1, message_words(C)),
        Feed(open_ring(1, GROUPS), allocate_tiles(GROUPS, GROUP_ROWS, C.head_width, DTYPE)),
        Feed(
            open_ring(C.stages, GROUPS), allocate_tiles(C.stages, C.tile_keys, C.head_width, DTYPE)
        ),
        Feed(
            open_ring(C.stages, GROUPS), allocate_tiles(C.stages, C.tile_keys, C.head_width, DTYPE)
        ),
    )


@gluon.jit
def close_buffers(buffers: Buffers) -> None:
    close_mailbox(buffers.work_tiles)
    close_ring(buffers.query.ring)
    close_ring(buffers.key.ring)
    close_ring(buffers.value.ring)


@gluon.jit
def _load_queries(
    source: Described, feed: Feed, turn: gl.tensor, queued: QueuedTile, C: gl.constexpr
) -> gl.tensor:
    GROUPS: gl.constexpr = C.tile_rows // GROUP_ROWS
    work, slot = queued.work, await_empty(feed.ring, turn)
    filled = feed.ring.filled.index(slot)
    mbarrier.expect(filled, GROUPS * source.descriptor.block_type.nbytes)
    for group in gl.static_range(GROUPS):
        first = work.first + group * GROUP_ROWS
        rows = query_rows(source.tensor, work, work.head, first, work.sequence.query_length)
        start_load(source, rows, filled, feed.tiles.index(group))
    return next_turn(feed.ring, turn)


@gluon.jit
def _load_keys(
    source: Described,
    feed: Feed,
    turn: gl.tensor,
    queued: QueuedTile,
    head: gl.tensor,
    first_key: gl.tensor,
) -> None:
    keys = key_rows(source.tensor, queued.work, head, first_key, queued.span.end)
    slot = await_empty(feed.ring, turn)
    mbarrier.expect(feed.ring.filled.index(slot), source.descriptor.block_type.nbytes)
    start_load(source, keys, feed.ring.filled.index(slot), feed.tiles.index(slot))


@gluon.jit
def load_tiles(
    buffers: Buffers, query: Rows, key: Rows, value: Rows, shape: Shape, C: gl.constexpr
) -> None:
    """Keys run one tile ahead of values, as the products do."""
    queries = describe(query, GROUP_ROWS, C.head_dim)
    keys, values = describe(key, C.tile_keys, C.head_dim), describe(value, C.tile_keys, C.head_dim)
    query_turn, turn = shape.heads * 0, shape.heads * 0
    queued, queue_turn = receive_tile(buffers.work_tiles, turn, C)
    while exists(queued):
        span, head = queued.span, queued.work.head // shape.heads_per_key_head
        notice, first_key = gl.maximum(queued.steps - NOTICE, 0), span.begin
        query_turn = _load_queries(queries, buffers.query, query_turn, queued, C)
        _load_keys(keys, buffers.key, turn, queued, head, first_key)
        for step in range(queued.steps):
            request_tile(buffers.work_tiles, step == notice)
            later_turn = next_turn(buffers.key.ring, turn)
            later_key = next_shown(queued.granules, first_key + C.tile_keys, span.end, C)
            if later_key < span.end:
                _load_keys(keys, buffers.key, later_turn, queued, head, later_key)
            _load_keys(values, buffers.value, turn, queued, head, first_key)
            first_key = later_key
            turn = later_turn
        queued, queue_turn = receive_tile(buffers.work_tiles, queue_turn, C)

"""The warp of the forward kernel that loads the tiles, and the buffers that it fills."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..arguments import BlockTable, Rows, Shape
from ..common.bias_cells import next_shown
from ..common.pages import PAGE_RUN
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
from .copy_engine import Described, allocate_rows, allocate_tiles, bytes_in, describe, start_loads
from .fwd_pages import COPIED, corners_of, find_runs, note_missing, open_notes, start_gathering
from .scheduler import QueuedTile, exists, message_words, receive_tile, request_tile

GROUP_ROWS = gl.constexpr(64)
# The next work tile is asked for when this many tiles of keys are left to load.
NOTICE = gl.constexpr(6)


class Feed(NamedTuple):
    ring: Ring
    tiles: gl.tuple  # as `allocate_rows` parts them


class Buffers(NamedTuple):
    work_tiles: Mailbox
    query: Feed  # one slot, with a tile for each group
    key: Feed
    value: Feed
    notes: gl.tuple  # one buffer if the keys are paged


@gluon.jit
def open_buffers(DTYPE: gl.constexpr, C: gl.constexpr) -> Buffers:
    GROUPS: gl.constexpr = C.tile_rows // GROUP_ROWS
    return Buffers(
        open_mailbox(GROUPS + 1 + C.paged, message_words(C)),
        Feed(open_ring(1, GROUPS), allocate_rows(GROUPS, GROUP_ROWS, DTYPE, C)),
        Feed(open_ring(C.stages, GROUPS), allocate_rows(C.stages, C.tile_keys, DTYPE, C)),
        Feed(
            open_ring(C.stages, GROUPS),
            (allocate_tiles(C.stages, C.tile_keys, C.value_width, DTYPE),),
        ),
        (open_notes(C),) if C.paged else gl.tuple([]),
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
    work, slot = queued.work, await_empty(feed.ring, turn)
    filled = feed.ring.filled.index(slot)
    mbarrier.expect(filled, bytes_in(feed.tiles))
    for group in gl.static_range(C.tile_rows // GROUP_ROWS):
        first = work.first + group * GROUP_ROWS
        rows = query_rows(source.tensor, work, work.head, first, work.sequence.query_length)
        start_loads(source, rows, filled, [tiles.index(group) for tiles in feed.tiles])
    return next_turn(feed.ring, turn)


@gluon.jit
def _load_keys(
    source: Described,
    feed: Feed,
    turn: gl.tensor,
    queued: QueuedTile,
    head: gl.tensor,
    first_key: gl.tensor,
    table: BlockTable,
    notes: gl.tuple,
    C: gl.constexpr,
) -> None:
    if C.paged:
        runs = find_runs(table, queued.work.number, first_key, queued.span.end, C)
        corners = corners_of(source, head, runs)
    else:
        keys = key_rows(source.tensor, queued.work, head, first_key, queued.span.end)
    slot = await_empty(feed.ring, turn)
    filled, tiles = feed.ring.filled.index(slot), [tiles.index(slot) for tiles in feed.tiles]
    if len(notes):
        note_missing(notes[0], turn, runs)
    mbarrier.expect(filled, bytes_in(tiles))
    if C.paged:
        start_gathering(source, corners, filled, feed.tiles, slot, C)
    else:
        start_loads(source, keys, filled, tiles)


@gluon.jit
def load_tiles(
    buffers: Buffers,
    query: Rows,
    key: Rows,
    value: Rows,
    table: BlockTable,
    shape: Shape,
    C: gl.constexpr,
) -> None:
    """Keys run one tile ahead of values, as the products do."""
    queries = describe(query, GROUP_ROWS, C.head_dim, C.value_width, C.rest_width)
    if C.paged:
        keys = describe(key, PAGE_RUN, C.head_dim, COPIED)
    else:
        keys = describe(key, C.tile_keys, C.head_dim, C.value_width, C.rest_width)
        values = describe(value, C.tile_keys, C.value_dim, C.value_width)
    notes = buffers.notes
    query_turn, turn = shape.heads * 0, shape.heads * 0
    queued, queue_turn = receive_tile(buffers.work_tiles, turn, C)
    while exists(queued):
        span, head = queued.span, queued.work.head // shape.heads_per_key_head
        notice, first_key = gl.maximum(queued.steps - NOTICE, 0), span.begin
        query_turn = _load_queries(queries, buffers.query, query_turn, queued, C)
        _load_keys(keys, buffers.key, turn, queued, head, first_key, table, notes, C)
        for step in range(queued.steps):
            request_tile(buffers.work_tiles, step == notice)
            later_turn = next_turn(buffers.key.ring, turn)
            later_key = next_shown(queued.granules, first_key + C.tile_keys, span.end, C)
            if later_key < span.end:
                _load_keys(keys, buffers.key, later_turn, queued, head, later_key, table, notes, C)
            if not C.paged:
                _load_keys(values, buffers.value, turn, queued, head, first_key, table, (), C)
            first_key = later_key
            turn = later_turn
        queued, queue_turn = receive_tile(buffers.work_tiles, queue_turn, C)


@gluon.jit
def load_paged_values(
    buffers: Buffers, value: Rows, table: BlockTable, shape: Shape, C: gl.constexpr
) -> None:
    """A tile from pages takes many copies, more than one warp can start for both K and V."""
    values, turn = describe(value, PAGE_RUN, C.value_dim, COPIED), shape.heads * 0
    queued, queue_turn = receive_tile(buffers.work_tiles, turn, C)
    while exists(queued):
        head = queued.work.head // shape.heads_per_key_head
        for first_key in range(queued.span.begin, queued.span.end, C.tile_keys):
            _load_keys(values, buffers.value, turn, queued, head, first_key, table, (), C)
            turn = next_turn(buffers.value.ring, turn)
        queued, queue_turn = receive_tile(buffers.work_tiles, queue_turn, C)

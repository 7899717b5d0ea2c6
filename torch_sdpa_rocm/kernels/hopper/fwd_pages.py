"""The forward kernel's tiles of keys, gathered from pages: one copy for each run of 64 columns.

Each lane of the loading warp finds one run of keys. To Triton its numbers are scalars, which the
copy engine wants, and a shuffle makes them so.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..arguments import BlockTable
from ..common.pages import PAGE_RUN, find_keys
from ..common.tiles import Matrix
from .channel import along_lanes, uniform
from .copy_engine import Described, as_tiles_of, corner_of, start_load_at

COPIED = gl.constexpr(64)  # columns: a tile is stored as slabs of this width


class Runs(NamedTuple):
    """They differ by lane."""

    page: gl.tensor  # -1 if it is missing, or past the end
    place: gl.tensor
    keys: gl.tensor


@gluon.jit
def _of_lane(value: gl.tensor, lane: gl.tensor) -> gl.tensor:
    SHUFFLE: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
    return gl.inline_asm_elementwise(SHUFFLE, "=r,r,r", [value, lane], gl.int32, False, 1)


@gluon.jit
def find_runs(
    table: BlockTable, number: gl.tensor, first_key: gl.tensor, end: gl.tensor, C: gl.constexpr
) -> Runs:
    lane = gl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], gl.int32, False, 1)
    key = first_key + lane % (C.tile_keys // PAGE_RUN) * PAGE_RUN
    page, place = find_keys(table, number, key, end)
    return Runs(page, place, end - key)


@gluon.jit
def open_notes(C: gl.constexpr) -> gl.shared_memory_descriptor:
    """For each turn of the keys' ring, a bit for each run whose page is missing."""
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return gl.allocate_shared_memory(gl.int32, [2 * C.stages, 1], layout)


@gluon.jit
def note_missing(notes: gl.shared_memory_descriptor, turn: gl.tensor, runs: Runs) -> None:
    VOTE: gl.constexpr = "{ .reg .pred p; setp.ne.s32 p, $1, 0; vote.sync.ballot.b32 $0, p, -1; }"
    is_missing = ((runs.page < 0) & (runs.keys > 0)).to(gl.int32)
    bits = gl.inline_asm_elementwise(VOTE, "=r,r", [is_missing], gl.int32, False, 1)
    notes.index(turn).store(gl.full([1], bits, gl.int32, along_lanes(1)))


@gluon.jit
def noted(notes: gl.shared_memory_descriptor, turn: gl.tensor) -> gl.tensor:
    return uniform(gl.max(notes.index(turn).load(along_lanes(gl.num_warps())), 0))


@gluon.jit
def hide_runs(scores: gl.tensor, bits: gl.tensor, columns: gl.tensor) -> gl.tensor:
    if bits != 0:
        is_hidden = bits >> (columns // PAGE_RUN) & 1
        scores = gl.where(is_hidden[None, :] != 0, float("-inf"), scores)
    return scores


@gluon.jit
def corners_of(source: Described, head: gl.tensor, runs: Runs) -> gl.tuple:
    """A copy stops at the end of the keys, and one from a missing page is all zeros."""
    cache = source.tensor
    offset = gl.maximum(runs.page, 0) * cache.batch_stride + head * cache.head_stride
    data = cache.data + (offset + runs.place.to(gl.int64) * cache.row_stride)
    return corner_of(
        source, Matrix(data, cache.row_stride, gl.where(runs.page < 0, 0, runs.keys)), 0
    )


@gluon.jit
def start_gathering(
    source: Described,
    corners: gl.tuple,
    filled: gl.shared_memory_descriptor,
    tiles: gl.tuple,
    slot: gl.tensor,
    C: gl.constexpr,
) -> None:
    RUNS: gl.constexpr = C.tile_keys // PAGE_RUN
    for run in range(RUNS):
        corner = _of_lane(corners[0], run), _of_lane(corners[1], run), _of_lane(corners[2], run)
        for part in gl.static_range(len(tiles)):
            pieces = as_tiles_of(tiles[part], PAGE_RUN, COPIED)
            for slab in gl.static_range(tiles[part].shape[4] // COPIED):
                index = (slot * (tiles[part].shape[4] // COPIED) + slab) * RUNS + run
                column = run * 0 + (part * tiles[0].shape[4] + slab * COPIED)
                start_load_at(source, corner + (column,), filled, pieces.index(index))  # noqa: RUF005

"""The shared memory of the backward kernel.

One ring carries a work tile's K, and then Q and dO for each of its steps. A slot stands for a pair
of tiles. K keeps its pair for the whole work tile and leaves the last work tile's to the slot, so
it loads while that work tile still runs. dK leaves through K's pair.

A slot is empty once the groups and one more warp have released it: the loader after a step, and
after K the writer, when the last work tile's dK has left.

All these tiles are as wide as V. The rest of a wider Q has a tile for each slot, and the rest of K
comes and goes with V.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from .bwd_order import GROUP_KEYS
from .channel import (
    Mailbox,
    Ring,
    along_lanes,
    close_mailbox,
    close_ring,
    open_barrier,
    open_mailbox,
    open_ring,
    slot_of,
)
from .copy_engine import allocate_tiles, as_tiles_of
from .scheduler import message_words


class Buffers(NamedTuple):
    work_tiles: Mailbox
    ring: Ring
    tiles: gl.shared_memory_descriptor  # two for each slot, and two for K
    shifts: gl.shared_memory_descriptor  # of each slot; negated, as the deltas are
    deltas: gl.shared_memory_descriptor
    value_ring: Ring
    value_tiles: gl.shared_memory_descriptor  # unused by a lone group, whose V is beside its K
    score_grad_tiles: gl.shared_memory_descriptor  # of the even steps, and of the odd ones
    step_done: gl.shared_memory_descriptor  # a barrier between the groups
    tile_done: gl.shared_memory_descriptor  # and another
    outlet_ring: Ring  # a slot for each group, for its share of a step's dQ
    outlet_tiles: gl.shared_memory_descriptor
    totals_ring: Ring  # filled with dK and dV, and empty when dV has left
    value_grad_tiles: gl.shared_memory_descriptor  # above D 64, in the score gradients' memory
    is_loading: gl.shared_memory_descriptor  # 0 once the last work tile's tiles are on their way
    rest_of_queries: gl.shared_memory_descriptor
    rest_of_keys: gl.shared_memory_descriptor


@gluon.jit
def open_buffers(DTYPE: gl.constexpr, C: gl.constexpr) -> Buffers:
    gl.static_assert(C.tile_keys == GROUP_KEYS and C.stages < 8)
    GROUPS: gl.constexpr = C.tile_rows // GROUP_KEYS
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    one_word: gl.constexpr = along_lanes(gl.num_warps())
    tiles = allocate_tiles(2 * C.stages + 2, GROUP_KEYS, C.value_width, DTYPE)
    value_grad_tiles = allocate_tiles(GROUPS, GROUP_KEYS, C.value_width, DTYPE)
    if C.value_width == 64:
        score_grad_tiles = allocate_tiles(2, C.tile_rows, C.tile_keys, DTYPE)
    else:
        score_grad_tiles = as_tiles_of(value_grad_tiles, C.tile_rows, C.tile_keys)
    return Buffers(
        open_mailbox(GROUPS + 2, message_words(C)),
        open_ring(C.stages, GROUPS + 1),
        tiles,
        gl.allocate_shared_memory(gl.float32, [C.stages, C.tile_keys], plain),
        gl.allocate_shared_memory(gl.float32, [C.stages, C.tile_keys], plain),
        open_ring(1, GROUPS),
        tiles if GROUPS == 1 else allocate_tiles(1, C.tile_rows, C.value_width, DTYPE),
        score_grad_tiles,
        open_barrier(GROUPS),
        open_barrier(GROUPS),
        open_ring(GROUPS, 1),
        allocate_tiles(GROUPS, C.tile_keys, C.value_width if GROUPS == 1 else 64, gl.float32),
        open_ring(1, 1, GROUPS),
        value_grad_tiles,
        gl.allocate_shared_memory(gl.int32, [1], plain, gl.full([1], 1, gl.int32, one_word)),
        allocate_tiles(C.stages, C.tile_keys, C.rest_width, DTYPE) if C.rest_width else tiles,
        allocate_tiles(1, C.tile_rows, C.rest_width, DTYPE) if C.rest_width else tiles,
    )


@gluon.jit
def close_buffers(buffers: Buffers) -> None:
    close_mailbox(buffers.work_tiles)
    close_ring(buffers.ring)
    close_ring(buffers.value_ring)
    close_ring(buffers.outlet_ring)
    close_ring(buffers.totals_ring)
    mbarrier.invalidate(buffers.step_done)
    mbarrier.invalidate(buffers.tile_done)


@gluon.jit
def first_pairs(zero: gl.tensor) -> gl.tensor:
    """Each warp follows by itself which pair a slot has, in four bits. K's comes after them."""
    return zero + 0x76543210


@gluon.jit
def pair_at(pairs: gl.tensor, slot: gl.tensor) -> gl.tensor:
    """The index of its first tile."""
    return (pairs >> 4 * slot & 7) * 2


@gluon.jit
def given_to_keys(pairs: gl.tensor, ring: Ring, turn: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Exchanges K's pair with that of the slot."""
    shift = 4 * slot_of(ring, turn)
    difference = (pairs >> shift ^ pairs >> 4 * C.stages) & 7
    return pairs ^ difference << shift ^ difference << 4 * C.stages


@gluon.jit
def keys_and_values(
    buffers: Buffers, pair: gl.tensor, zero: gl.tensor, C: gl.constexpr
) -> tuple[gl.shared_memory_descriptor, gl.shared_memory_descriptor]:
    """With two groups, K is one tile that fills its pair."""
    if C.tile_rows == GROUP_KEYS:
        tiles = buffers.tiles.index(pair + zero), buffers.tiles.index(pair + zero + 1)
    else:
        keys = as_tiles_of(buffers.tiles, C.tile_rows, C.value_width).index((pair >> 1) + zero)
        tiles = keys, buffers.value_tiles.index(zero)
    return tiles


@gluon.jit
def outlet_of(
    buffers: Buffers, GROUP: gl.constexpr, PART: gl.constexpr
) -> gl.shared_memory_descriptor:
    """A group's share of the rest is half as wide, and takes the same memory as its first."""
    tiles = buffers.outlet_tiles
    if PART == 1:
        return as_tiles_of(tiles, tiles.shape[3], tiles.shape[4] // 2).index(2 * GROUP)
    else:
        return tiles.index(GROUP)

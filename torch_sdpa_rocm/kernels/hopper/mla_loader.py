"""The group of the MLA kernel that gathers tiles of keys, and the buffers of all three."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from ..arguments import BlockTable, Cache
from ..common.pages import find_keys
from ..decode.cache import widen
from ..decode.work import DecodeTile
from .channel import Ring, await_empty, close_ring, next_turn, open_ring
from .copy_engine import barrier, swizzled

_start_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
# Four rows to a lane, so that it holds few addresses.
IN_FLIGHT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


class Buffers(NamedTuple):
    """Q and K are in three parts: each group's half of the values, and the rest."""

    queries: gl.tuple
    keys: gl.tuple
    hidden: gl.shared_memory_descriptor  # for each key: 0, or -inf if it was not read
    of_keys: Ring
    weights: gl.shared_memory_descriptor
    by_row: gl.shared_memory_descriptor  # a step's alpha; at the end, the maximum and the sum
    of_weights: Ring


@gluon.jit
def _allocate_parts(
    COUNT: gl.constexpr, ROWS: gl.constexpr, DTYPE: gl.constexpr, C: gl.constexpr
) -> gl.tuple:
    return (
        gl.allocate_shared_memory(DTYPE, [COUNT, ROWS, C.value_dim // 2], swizzled(DTYPE)),
        gl.allocate_shared_memory(DTYPE, [COUNT, ROWS, C.value_dim // 2], swizzled(DTYPE)),
        gl.allocate_shared_memory(DTYPE, [COUNT, ROWS, C.rest_width], swizzled(DTYPE)),
    )


@gluon.jit
def open_buffers(DTYPE: gl.constexpr, C: gl.constexpr) -> Buffers:
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return Buffers(
        _allocate_parts(1, C.tile_rows, DTYPE, C),
        _allocate_parts(C.stages, C.tile_keys, DTYPE, C),
        gl.allocate_shared_memory(gl.float32, [C.stages, C.tile_keys], PLAIN),
        open_ring(C.stages, 2),
        gl.allocate_shared_memory(DTYPE, [C.tile_rows, C.tile_keys], swizzled(DTYPE)),
        gl.allocate_shared_memory(gl.float32, [2, C.tile_rows], PLAIN),
        open_ring(1, 1),
    )


@gluon.jit
def close_buffers(buffers: Buffers) -> None:
    close_ring(buffers.of_keys)
    close_ring(buffers.of_weights)


@gluon.jit
def _addresses(rows: gl.tensor, parts: gl.tuple, PART: gl.constexpr) -> gl.tensor:
    columns = gl.arange(0, parts[PART].shape[2], gl.SliceLayout(0, IN_FLIGHT))
    return (rows + PART * parts[0].shape[2])[:, None] + columns[None, :]


@gluon.jit
def start_copies(parts: gl.tuple, slot: gl.tensor, rows: gl.tensor, exists: gl.tensor) -> None:
    """Rows that do not exist become zeros."""
    for part in gl.static_range(3):
        tile = parts[part].index(slot)
        _start_copy(tile, _addresses(rows, parts, part), exists[:, None])


@gluon.jit
def _widened(bits: gl.tensor, DTYPE: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    """Hopper widens to bf16 only through fp32, which is slow. So fp16's bits are moved instead.

    A product with 0 keeps just the sign, or the NaN.
    """
    if DTYPE.is_bf16() and C.fp8 == C.chip.native_fp8:
        MOVE: gl.constexpr = (
            "{ .reg .b32 zero, sign, moved, factor; mov.b32 zero, 0; mov.b32 factor, 0x77807780;"
            "mul.f16x2 sign, $1, zero; shr.b32 moved, $1, 3;"
            "lop3.b32 moved, moved, 0x0FF00FF0, sign, 0xEA; mul.bf16x2 $0, moved, factor; }"
        )
        halves = widen(bits, gl.float16, C)
        return gl.inline_asm_elementwise(MOVE, "=r,r", [halves], gl.bfloat16, True, 2)
    else:
        return widen(bits, DTYPE, C)


@gluon.jit
def load_keys(
    buffers: Buffers, cache: Cache, table: BlockTable, work: DecodeTile, C: gl.constexpr
) -> None:
    ring, parts, span = buffers.of_keys, buffers.keys, work.span
    offsets, turn = gl.arange(0, C.tile_keys, gl.SliceLayout(1, IN_FLIGHT)), work.begin * 0
    head = cache.data + work.key_head * cache.head_stride
    for first_key in range(work.begin, work.end, C.tile_keys):
        pages, places = find_keys(table, work.number, first_key + offsets, span.end)
        exists = (pages >= 0) & (first_key + offsets >= span.first)
        rows = head + (pages * cache.page_stride + places * cache.row_stride)
        if C.fp8 == "none":
            slot = await_empty(ring, turn)
            start_copies(parts, slot, rows, exists)
            async_copy.mbarrier_arrive(ring.filled.index(slot))
        else:
            held = gl.tuple([])
            for part in gl.static_range(3):
                held += (gl.load(_addresses(rows, parts, part), exists[:, None], 0),)
            slot = await_empty(ring, turn)
            for part in gl.static_range(3):
                parts[part].index(slot).store(_widened(held[part], parts[0].dtype, C))
        buffers.hidden.index(slot).store(gl.where(exists, 0.0, float("-inf")))
        # The readers fence. Here that would wait for the copies.
        barrier()
        mbarrier.arrive(ring.filled.index(slot))
        turn = next_turn(ring, turn)

"""The copy engine (TMA), under names that do not change between Triton's releases."""

import math
from typing import Any, NamedTuple

from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import _unwrap_if_constexpr, builtin
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..arguments import Rows
from ..common.tiles import Matrix
from .products import memory_layout

_start_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_start_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
# A byte offset is two coordinates: in steps of 2^34 bytes, and of 2^4.
COARSE, FINE = gl.constexpr(34), gl.constexpr(4)


@builtin
def _start_adding(descriptor: Any, corner: Any, tile: Any, _semantic: Any = None) -> None:
    """Gluon names this only from Triton 3.8 on."""
    corner = _semantic._convert_to_ir_values(corner, require_i64=False)
    _semantic.builder.create_async_tma_reduce(
        ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, corner, tile.handle
    )


@gluon.constexpr_function
def swizzled(dtype: Any, rank: int = 2) -> Any:
    return gl.NVMMASharedLayout(128, dtype.primitive_bitwidth, rank)


@gluon.jit
def allocate_tiles(
    COUNT: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr, DTYPE: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Each has the shape of a copy."""
    return gl.allocate_shared_memory(DTYPE, [COUNT, 1, 1, ROWS, WIDTH], swizzled(DTYPE, 4))


@builtin
def as_tiles_of(tiles: Any, rows: Any, width: Any, _semantic: Any = None) -> Any:
    """The same memory, as tiles of another shape."""
    rows, width = _unwrap_if_constexpr([rows, width])
    shape = [math.prod(tiles.shape) // (rows * width), 1, 1, rows, width]
    reinterpret = getattr(tiles, "reinterpret", None) or tiles._reinterpret
    return reinterpret(tiles.dtype, shape, swizzled.fn(tiles.dtype, 4), _semantic=_semantic)


@gluon.jit
def tile_in(tiles: gl.shared_memory_descriptor, slot: gl.tensor) -> gl.shared_memory_descriptor:
    return tiles.index(slot).reshape([tiles.shape[3], tiles.shape[4]])


@gluon.jit
def allocate_rows(
    COUNT: gl.constexpr, ROWS: gl.constexpr, DTYPE: gl.constexpr, C: gl.constexpr
) -> gl.tuple:
    """For Q or K: tiles as wide as V's, and then those of the rest if there is one."""
    tiles = (allocate_tiles(COUNT, ROWS, C.value_width, DTYPE),)  # type: gl.tuple
    if C.rest_width:
        tiles += (allocate_tiles(COUNT, ROWS, C.rest_width, DTYPE),)
    return tiles


@builtin
def bytes_in(tiles: Any, _semantic: Any = None) -> gl.constexpr:
    bits = sum(math.prod(tile.shape) * tile.dtype.primitive_bitwidth for tile in tiles)
    return gl.constexpr(bits // 8)


class Described(NamedTuple):
    tensor: Rows
    descriptors: gl.tuple  # for a tile, and perhaps for the rest


@gluon.jit
def describe(
    tensor: Rows,
    ROWS: gl.constexpr,
    WIDTH: gl.constexpr,
    COPIED: gl.constexpr,
    REST: gl.constexpr = 0,
) -> Described:
    """One descriptor for all tiles, though each copy stops at the end of its own matrix.

    It describes one tile, which the two outer dimensions move to any address. Its own address must
    be mapped: the engine goes there for rows that are out of bounds. A copy takes `COPIED` columns,
    or `REST`, and leaves out those from `WIDTH` on.
    """
    DTYPE: gl.constexpr = tensor.data.dtype.element_ty
    BYTES: gl.constexpr = DTYPE.primitive_bitwidth // 8
    STEPS: gl.constexpr = 1 << (COARSE - FINE)
    descriptors = gl.tuple([])
    for part in gl.static_range(2 if REST else 1):
        descriptor = tma.make_tensor_descriptor(
            tensor.data,
            [STEPS, STEPS, ROWS, WIDTH],
            [(1 << COARSE) // BYTES, (1 << FINE) // BYTES, tensor.row_stride, 1],
            [1, 1, ROWS, REST if part else COPIED],
            swizzled(DTYPE, 4),
        )
        descriptors += (descriptor,)
    return Described(tensor, descriptors)


@gluon.jit
def corner_of(described: Described, matrix: Matrix, column: gl.tensor) -> gl.tuple:
    """Puts the matrix's last row on the described tile's. An offset below 0 wraps round."""
    ROWS: gl.constexpr = described.descriptors[0].block_shape[2]
    row = ROWS - gl.minimum(gl.maximum(matrix.rows, 0), ROWS)
    start = matrix.data - row * matrix.row_stride
    offset = (start.to(gl.int64) - described.tensor.data.to(gl.int64)).to(gl.uint64)
    fine = (offset & ((1 << COARSE) - 1)) >> FINE
    return (offset >> COARSE).to(gl.int32), fine.to(gl.int32), row, row * 0 + column


@gluon.jit
def start_load(
    source: Described,
    matrix: Matrix,
    filled: gl.shared_memory_descriptor,
    tile: gl.shared_memory_descriptor,
    PART: gl.constexpr = 0,
) -> None:
    """Of the matrix's first rows, and of zeros for those that it lacks."""
    corner = corner_of(source, matrix, PART * source.descriptors[0].block_shape[3])
    _start_load(source.descriptors[PART], corner, filled, tile)


@gluon.jit
def start_load_at(
    source: Described,
    corner: gl.tuple,
    filled: gl.shared_memory_descriptor,
    tile: gl.shared_memory_descriptor,
) -> None:
    _start_load(source.descriptors[0], corner, filled, tile)


@gluon.jit
def start_loads(
    source: Described, matrix: Matrix, filled: gl.shared_memory_descriptor, tiles: gl.tuple
) -> None:
    for part in gl.static_range(len(tiles)):
        start_load(source, matrix, filled, tiles[part], part)


@gluon.jit
def start_store(
    target: Described,
    matrix: Matrix,
    tile: gl.shared_memory_descriptor,
    PART: gl.constexpr = 0,
    column: gl.tensor = 0,
) -> None:
    _start_store(target.descriptors[PART], corner_of(target, matrix, column), tile)


@gluon.jit
def start_adding(
    target: Described,
    matrix: Matrix,
    tile: gl.shared_memory_descriptor,
    PART: gl.constexpr,
    column: gl.tensor,
) -> None:
    _start_adding(target.descriptors[PART], corner_of(target, matrix, column), tile)


@gluon.jit
def await_writes() -> None:
    """`store_wait` says only that shared memory has been read."""
    WAIT: gl.constexpr = "cp.async.bulk.wait_group 0; fence.proxy.async.global; mov.b32 $0, 0;"
    gl.inline_asm_elementwise(WAIT, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def clear_rows_before(tile: gl.shared_memory_descriptor, end: gl.tensor) -> None:
    """A copy can stop at a matrix's end, or start at its beginning, but not both."""
    layout: gl.constexpr = memory_layout(tile.shape[1], gl.num_warps())
    rows = gl.arange(0, tile.shape[0], gl.SliceLayout(1, layout))[:, None]
    tile.store(gl.where(rows < end, 0.0, tile.load(layout)).to(tile.dtype))

"""Brings tiles of K or V into a ring of buffers in LDS, ahead of their use."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import cdna3
from triton.experimental.gluon.language.amd.cdna4 import async_copy
from triton.experimental.gluon.language.amd.gfx1250 import tdm

from ..common.tiles import Matrix
from ..constants import Constants
from . import layouts
from .builtins import copy_to_lds


class Feed(NamedTuple):
    matrix: Matrix
    ring: gl.shared_memory_descriptor


@gluon.jit
def open_feed(matrix: Matrix, NAME: gl.constexpr, C: gl.constexpr) -> Feed:
    shape: gl.constexpr = [C.stages, C.tile_keys, layouts.width_of(NAME, C)]
    element: gl.constexpr = matrix.data.dtype.element_ty
    return Feed(matrix, gl.allocate_shared_memory(element, shape, layouts.in_lds(NAME, C)))


@gluon.jit
def _buffer(feed: Feed, tile: gl.tensor, C: gl.constexpr) -> gl.shared_memory_descriptor:
    return feed.ring.index((gl.to_tensor(tile).to(gl.uint32) % C.stages).to(gl.int32))


@gluon.constexpr_function
def _dim_of(name: str, C: Constants) -> int:
    return C.head_dim if name == "keys" else C.value_dim


@gluon.jit
def _addresses(
    matrix: Matrix, first: gl.tensor, unseen: gl.tensor, NAME: gl.constexpr, C: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Rows and columns outside the matrix repeat the nearest, which costs less than a mask."""
    LAYOUT: gl.constexpr = layouts.in_flight(NAME, C)
    DIM: gl.constexpr = _dim_of(NAME, C)
    first = gl.minimum(first, matrix.rows - 1)
    last = gl.minimum(matrix.rows - 1 - first, C.tile_keys) * matrix.row_stride
    rows = gl.arange(0, C.tile_keys, gl.SliceLayout(1, LAYOUT))
    if unseen is not None:
        rows = gl.maximum(rows, unseen)
    columns = gl.arange(0, layouts.width_of(NAME, C), gl.SliceLayout(0, LAYOUT))
    if columns.shape[0] > DIM:
        columns = gl.minimum(columns & -8, DIM - 8) + (columns & 7)
        columns = gl.max_contiguous(gl.multiple_of(columns, 8), 8)
    offsets = gl.minimum(rows * matrix.row_stride, last)[:, None] + columns[None, :]
    return matrix.data + first.to(gl.int64) * matrix.row_stride, offsets


@gluon.jit
def start_copy(
    feed: Feed,
    tile: gl.tensor,
    first: gl.tensor,
    NAME: gl.constexpr,
    C: gl.constexpr,
    unseen: gl.tensor = None,
) -> gl.tensor:
    """Of the rows from `first` on, without reading the `unseen` first. Gives what `land` needs."""
    matrix, held = feed.matrix, gl.to_tensor(0)
    if C.chip.async_copies == "tensor" and unseen is None:  # It reads zeros past the ends.
        # Triton 3.7 would turn a first row into an address in 32 bits.
        source = tdm.make_tensor_descriptor(
            matrix.data + first.to(gl.int64) * matrix.row_stride,
            [gl.maximum(matrix.rows - first, 0), _dim_of(NAME, C)],
            [matrix.row_stride, 1],
            [C.tile_keys, layouts.width_of(NAME, C)],
            layouts.in_lds(NAME, C),
        )
        tdm.async_load(source, [0, 0], _buffer(feed, tile, C))
    elif C.chip.async_copies == "direct":
        copy_to_lds(_buffer(feed, tile, C), *_addresses(matrix, first, unseen, NAME, C))
        async_copy.commit_group()
    else:
        held = cdna3.buffer_load(*_addresses(matrix, first, unseen, NAME, C))
    return held


@gluon.jit
def land(feed: Feed, tile: gl.tensor, held: gl.tensor, C: gl.constexpr) -> None:
    if len(held.shape) == 2:
        _buffer(feed, tile, C).store(held)


@gluon.jit
def refill(
    feed: Feed,
    tile: gl.tensor,
    first: gl.tensor,
    held: gl.tensor,
    NAME: gl.constexpr,
    C: gl.constexpr,
) -> gl.tensor:
    land(feed, tile - 1, held, C)
    return start_copy(feed, tile, first, NAME, C)


@gluon.jit
def await_copies(LEFT: gl.constexpr, C: gl.constexpr) -> None:
    if C.chip.async_copies == "tensor":
        tdm.async_wait(LEFT)
    elif C.chip.async_copies == "direct":
        async_copy.wait_group(LEFT)


@gluon.jit
def read(feed: Feed, tile: gl.tensor, NAME: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    buffer = _buffer(feed, tile, C)
    source = buffer.permute([1, 0]) if NAME == "keys" else buffer
    if C.chip.async_copies != "none":  # Else the compiler would wait for every copy first.
        operand = async_copy.load_shared_relaxed(source, layouts.operand(NAME, C))
    else:
        operand = source.load(layouts.operand(NAME, C))
    return operand

"""Brings tiles of K or V into a ring of buffers in LDS, ahead of their use."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import cdna3
from triton.experimental.gluon.language.amd.cdna4 import async_copy
from triton.experimental.gluon.language.amd.gfx1250 import tdm

from ..common.tiles import Matrix
from . import layouts
from .builtins import copy_to_lds


class Feed(NamedTuple):
    matrix: Matrix
    ring: gl.shared_memory_descriptor


@gluon.jit
def open_feed(matrix: Matrix, NAME: gl.constexpr, C: gl.constexpr) -> Feed:
    gl.static_assert(C.stages == 4, "the kernel copies four tiles ahead")
    shape: gl.constexpr = [C.stages, C.tile_keys, C.head_dim]
    element: gl.constexpr = matrix.data.dtype.element_ty
    return Feed(matrix, gl.allocate_shared_memory(element, shape, layouts.in_lds(NAME, C)))


@gluon.jit
def _buffer(feed: Feed, tile: gl.tensor, C: gl.constexpr) -> gl.shared_memory_descriptor:
    return feed.ring.index((gl.to_tensor(tile).to(gl.uint32) % C.stages).to(gl.int32))


@gluon.jit
def _addresses(
    matrix: Matrix, tile: gl.tensor, NAME: gl.constexpr, C: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    LAYOUT: gl.constexpr = layouts.in_flight(NAME, C)
    # Rows past the end repeat the last one, which costs less than a mask and reads no padding.
    first = gl.minimum(tile * C.tile_keys, matrix.rows - 1)
    last = gl.minimum(matrix.rows - 1 - first, C.tile_keys) * matrix.row_stride
    rows = gl.arange(0, C.tile_keys, gl.SliceLayout(1, LAYOUT)) * matrix.row_stride
    columns = gl.arange(0, C.head_dim, gl.SliceLayout(0, LAYOUT))
    offsets = gl.minimum(rows, last)[:, None] + columns[None, :]
    return matrix.data + first.to(gl.int64) * matrix.row_stride, offsets


@gluon.jit
def start_copy(feed: Feed, tile: gl.tensor, NAME: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    """Returns what `land` needs."""
    matrix, held = feed.matrix, gl.to_tensor(0)
    if C.chip.async_copies == "tensor":  # It reads zeros past the end.
        # Triton 3.7 would turn a first row into an address in 32 bits.
        first = gl.to_tensor(tile * C.tile_keys)
        source = tdm.make_tensor_descriptor(
            matrix.data + first.to(gl.int64) * matrix.row_stride,
            [gl.maximum(matrix.rows - first, 0), C.head_dim],
            [matrix.row_stride, 1],
            [C.tile_keys, C.head_dim],
            layouts.in_lds(NAME, C),
        )
        tdm.async_load(source, [0, 0], _buffer(feed, tile, C))
    elif C.chip.async_copies == "direct":
        corner, offsets = _addresses(matrix, tile, NAME, C)
        copy_to_lds(_buffer(feed, tile, C), corner, offsets)
        async_copy.commit_group()
    else:
        corner, offsets = _addresses(matrix, tile, NAME, C)
        held = cdna3.buffer_load(corner, offsets)
    return held


@gluon.jit
def land(feed: Feed, tile: gl.tensor, held: gl.tensor, C: gl.constexpr) -> None:
    if C.chip.async_copies == "none":
        _buffer(feed, tile, C).store(held)


@gluon.jit
def refill(
    feed: Feed, tile: gl.tensor, held: gl.tensor, NAME: gl.constexpr, C: gl.constexpr
) -> gl.tensor:
    land(feed, tile - 1, held, C)
    return start_copy(feed, tile, NAME, C)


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

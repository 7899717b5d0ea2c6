"""Brings tiles of K or V into a ring of buffers in LDS, ahead of their use."""

from typing import NamedTuple, TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import cdna3
from triton.experimental.gluon.language.amd.cdna4 import async_copy
from triton.experimental.gluon.language.amd.gfx1250 import tdm

from ..arguments import Rows
from ..common.pages import PAGE_RUN
from ..common.schedule import WorkTile, key_rows
from ..common.tiles import Matrix
from ..constants import Constants
from ..decode.cache import widen
from . import layouts
from .builtins import copy_to_lds
from .paging import Run, in_register, own_keys

# A row of the matrix, or with pages a `Run`.
Origin: TypeAlias = gl.base_value


class Feed(NamedTuple):
    matrix: Matrix  # with pages, in page 0
    page_stride: gl.tensor
    ring: gl.shared_memory_descriptor


@gluon.jit
def open_feed(
    tensor: Rows,
    work: WorkTile,
    head: gl.tensor,
    end: gl.tensor,
    DTYPE: gl.constexpr,
    NAME: gl.constexpr,
    C: gl.constexpr,
) -> Feed:
    if C.paged:
        data = tensor.data + head * tensor.head_stride
        matrix = Matrix(data, in_register(tensor.row_stride), end)
    else:
        matrix = key_rows(tensor, work, head, end * 0, end)
    shape: gl.constexpr = [C.stages, C.tile_keys, layouts.width_of(NAME, C)]
    ring = gl.allocate_shared_memory(DTYPE, shape, layouts.in_lds(NAME, C))
    return Feed(matrix, in_register(tensor.batch_stride), ring)


@gluon.jit
def _buffer(feed: Feed, tile: gl.tensor, C: gl.constexpr) -> gl.shared_memory_descriptor:
    return feed.ring.index((gl.to_tensor(tile).to(gl.uint32) % C.stages).to(gl.int32))


@gluon.constexpr_function
def _dim_of(name: str, C: Constants) -> int:
    return C.head_dim if name == "keys" else C.value_dim


@gluon.jit
def _start_of(feed: Feed, run: Run) -> gl.tensor:
    in_page = run.place.to(gl.uint32).to(gl.int64) * feed.matrix.row_stride.to(gl.uint32)
    return feed.matrix.data + (run.page.to(gl.uint32).to(gl.int64) * feed.page_stride + in_page)


@gluon.jit
def _columns(NAME: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    DIM: gl.constexpr = _dim_of(NAME, C)
    columns = gl.arange(0, layouts.width_of(NAME, C), gl.SliceLayout(0, layouts.in_flight(NAME, C)))
    if columns.shape[0] > DIM:
        columns = gl.minimum(columns & -8, DIM - 8) + (columns & 7)
        columns = gl.max_contiguous(gl.multiple_of(columns, 8), 8)
    return columns[None, :]


@gluon.jit
def _addresses(
    feed: Feed, origin: Origin, unseen: gl.tensor, NAME: gl.constexpr, C: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Rows and columns outside the matrix repeat the nearest, which costs less than a mask."""
    LAYOUT: gl.constexpr = layouts.in_flight(NAME, C)
    matrix, rows = feed.matrix, gl.arange(0, C.tile_keys, gl.SliceLayout(1, LAYOUT))
    if unseen is not None:
        rows = gl.maximum(rows, unseen)
    if C.paged:
        # An offset of 2 GiB is how Triton masks a lane: nothing is read, and zeros arrive.
        NOWHERE: gl.constexpr = -(1 << 34) // matrix.data.dtype.element_ty.primitive_bitwidth
        last = gl.where(origin.keys > 0, (origin.keys - 1) * matrix.row_stride, NOWHERE)
        corner, rows = _start_of(feed, origin), rows % PAGE_RUN
    else:
        first = gl.minimum(origin, matrix.rows - 1)
        last = gl.minimum(matrix.rows - 1 - first, C.tile_keys) * matrix.row_stride
        corner = matrix.data + first.to(gl.int64) * matrix.row_stride
    starts, columns = rows * matrix.row_stride, _columns(NAME, C)
    if C.paged and NAME == "keys":
        # Repeating the last vector spares a register. In V it would move a NaN to other columns.
        SHIFT: gl.constexpr = 1 if C.fp8 == "none" else 0  # In bytes, it is one instruction.
        limit = last + (_dim_of(NAME, C) - 8) << SHIFT
        vectors = gl.minimum(starts[:, None] + (columns & -8) << SHIFT, limit) >> SHIFT
        offsets = gl.max_contiguous(gl.multiple_of(vectors + (columns & 7), [1, 8]), [1, 8])
    else:
        offsets = gl.minimum(starts, last)[:, None] + columns
    return corner, offsets


@gluon.jit
def _from_origin(feed: Feed, origin: Origin, C: gl.constexpr) -> Matrix:
    """For the tensor mover. Triton gives each wave an equal share of a tile's rows, in order."""
    matrix = feed.matrix
    if C.paged:  # So a wave is shown a matrix in which its share is its run.
        skipped = own_keys(C)
        data = _start_of(feed, origin) - skipped.to(gl.int64) * matrix.row_stride
        rows = skipped + origin.keys
    else:  # Triton 3.7 would turn a first row into an address in 32 bits.
        data = matrix.data + origin.to(gl.int64) * matrix.row_stride
        rows = matrix.rows - origin
    return Matrix(data, matrix.row_stride, gl.maximum(rows, 0))


@gluon.jit
def start_copy(
    feed: Feed,
    tile: gl.tensor,
    origin: Origin,
    NAME: gl.constexpr,
    C: gl.constexpr,
    unseen: gl.tensor = None,
) -> gl.tensor:
    """Of the rows from `origin` on, without reading the `unseen` first. Gives what `land` needs."""
    held = gl.to_tensor(0)
    if C.copies == "tensor" and unseen is None:  # It reads zeros past the ends.
        matrix = _from_origin(feed, origin, C)
        source = tdm.make_tensor_descriptor(
            matrix.data,
            [matrix.rows, _dim_of(NAME, C)],
            [matrix.row_stride, 1],
            [C.tile_keys, layouts.width_of(NAME, C)],
            layouts.in_lds(NAME, C),
        )
        tdm.async_load(source, [0, 0], _buffer(feed, tile, C))
    elif C.copies == "direct":
        copy_to_lds(_buffer(feed, tile, C), *_addresses(feed, origin, unseen, NAME, C))
        async_copy.commit_group()
    elif C.has_small_pages:
        held = gl.load(_start_of(feed, origin)[:, None] + _columns(NAME, C))
    else:
        held = cdna3.buffer_load(*_addresses(feed, origin, unseen, NAME, C))
    return held


@gluon.jit
def _widened(held: gl.tensor, DTYPE: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    if C.fp8 != "none" and DTYPE.is_bf16() and not C.chip.rounds_to_bf16:  # Nothing needs rounding.
        bits = widen(held, gl.float32, C).to(gl.uint32, bitcast=True) >> 16
        return bits.to(gl.uint16).to(DTYPE, bitcast=True)
    else:
        return widen(held, DTYPE, C)


@gluon.jit
def land(feed: Feed, tile: gl.tensor, held: gl.tensor, C: gl.constexpr) -> None:
    if len(held.shape) == 2:
        _buffer(feed, tile, C).store(_widened(held, feed.ring.dtype, C))


@gluon.jit
def refill(
    feed: Feed,
    tile: gl.tensor,
    origin: Origin,
    held: gl.tensor,
    NAME: gl.constexpr,
    C: gl.constexpr,
) -> gl.tensor:
    if not C.lands_early:
        land(feed, tile - 1, held, C)
    return start_copy(feed, tile, origin, NAME, C)


@gluon.jit
def await_copies(LEFT: gl.constexpr, C: gl.constexpr) -> None:
    if C.copies == "tensor":
        tdm.async_wait(LEFT)
    elif C.copies == "direct":
        async_copy.wait_group(LEFT)


@gluon.jit
def read(feed: Feed, tile: gl.tensor, NAME: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    buffer = _buffer(feed, tile, C)
    source = buffer.permute([1, 0]) if NAME == "keys" else buffer
    if C.copies != "none":  # Else the compiler would wait for every copy first.
        operand = async_copy.load_shared_relaxed(source, layouts.operand(NAME, C))
    else:
        operand = source.load(layouts.operand(NAME, C))
    return operand

"""Loads and stores of tiles. Nothing outside a matrix's rows and columns is touched."""

from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl

from ..arguments import Rows

# The dispatcher copies a tensor whose rows are further apart. Knowing that a tile spans under
# 2 GiB, the compiler uses AMD's buffer instructions, which mask without branching.
LARGEST_ROW_STRIDE = tl.constexpr(1 << 21)


# A Matrix, or with `C.descriptors` a descriptor for the copy engine, which clips loads itself.
Stream: TypeAlias = tl.core.base_value


class Matrix(NamedTuple):
    """A range of rows of one head."""

    data: tl.tensor
    row_stride: tl.tensor
    rows: tl.tensor


@triton.jit
def matrix_of(
    tensor: Rows, batch: tl.tensor, head: tl.tensor, begin: tl.tensor, end: tl.tensor
) -> Matrix:
    offset = batch * tensor.batch_stride + head * tensor.head_stride
    offset += begin.to(tl.int64) * tensor.row_stride
    return Matrix(tensor.data + offset, tensor.row_stride, end - begin)


@triton.constexpr_function
def tile_width(width: int) -> int:
    """gfx1250's matrix instruction is 32 deep, and 16 is known to miscompile on gfx950."""
    return max(32, 1 << (width - 1).bit_length())


@triton.jit
def zero_tile(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.zeros([ROWS, tile_width(WIDTH)], tl.float32)


@triton.jit
def within(mask: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """A mask of rows, narrowed to the first `WIDTH` of the `columns`."""
    if columns.shape[1] > WIDTH:
        mask &= columns < WIDTH
    return mask


@triton.jit
def _addresses_and_mask(
    matrix: Matrix,
    first_row: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    CLIP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    tl.assume(matrix.row_stride >= 0)
    tl.assume(matrix.row_stride <= LARGEST_ROW_STRIDE)
    rows = tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, tile_width(WIDTH))[None, :]
    mask = rows < matrix.rows - first_row if CLIP else tl.full([ROWS, 1], True, tl.int1)
    if tile_width(WIDTH) > WIDTH:
        mask &= columns < WIDTH
    corner = matrix.data + tl.cast(first_row, tl.int64) * matrix.row_stride
    return corner + (rows * matrix.row_stride + columns), mask


@triton.jit
def load_tile(
    matrix: Matrix,
    first_row: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    CLIP: tl.constexpr,
) -> tl.tensor:
    """Reads zeros outside the matrix. Without `CLIP`, all the rows must be inside it."""
    addresses, mask = _addresses_and_mask(matrix, first_row, ROWS, WIDTH, CLIP)
    return tl.load(addresses, mask=mask, other=0.0)


@triton.jit
def store_tile(matrix: Matrix, tile: tl.tensor, WIDTH: tl.constexpr) -> None:
    addresses, mask = _addresses_and_mask(matrix, 0, tile.shape[0], WIDTH, True)
    tl.store(addresses, tile.to(matrix.data.dtype.element_ty), mask=mask)


@triton.jit
def open_stream(matrix: Matrix, WIDTH: tl.constexpr, C: tl.constexpr) -> Stream:
    """Readies a matrix for a loop of loads."""
    if C.descriptors:
        stream = tl.make_tensor_descriptor(
            matrix.data,
            [matrix.rows, WIDTH],
            [matrix.row_stride, 1],
            [C.tile_keys, tile_width(WIDTH)],
        )
    else:
        stream = matrix
    return stream


@triton.jit
def read_stream(
    stream: Stream, first_row: tl.tensor, WIDTH: tl.constexpr, C: tl.constexpr, CLIP: tl.constexpr
) -> tl.tensor:
    if C.descriptors:
        tile = stream.load([first_row, 0])
    else:
        addresses, mask = _addresses_and_mask(stream, first_row, C.tile_keys, WIDTH, CLIP)
        if CLIP and C.key_alignment > 1:  # The first tile may begin before the matrix.
            mask &= tl.arange(0, C.tile_keys)[:, None] >= -first_row
        tile = tl.load(addresses, mask=mask, other=0.0)
    return tile

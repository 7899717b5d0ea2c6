"""Heads of over 256 in the portable kernels, whose rows do not fit a workgroup.

Scores are summed over runs of columns, both operands read anew for each. A result is formed one
slice of its columns at a time, each from scores of its own.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from .tiles import Matrix, Stream, load_tile, read_stream

WIDEST = tl.constexpr(256)
RUN = tl.constexpr(64)

# A tile, or with `C.is_wide` the Matrix that it is read from.
Held: TypeAlias = tl.core.base_value


@triton.constexpr_function
def slices(width: int) -> int:
    return -(-width // WIDEST.value)


@triton.constexpr_function
def slice_width(width: int) -> int:
    return min(width, -(-width // (8 * slices(width))) * 8)


@triton.jit
def from_column(matrix: Matrix, first: tl.tensor) -> Matrix:
    return Matrix(matrix.data + first, matrix.row_stride, matrix.rows)


@triton.jit
def slice_of(stream: Stream, number: tl.tensor, WIDTH: tl.constexpr) -> Stream:
    """The last one overlaps the one before, so that all are as wide."""
    if WIDTH > WIDEST:
        EACH: tl.constexpr = slice_width(WIDTH)
        stream = from_column(stream, tl.minimum(number * EACH, WIDTH - EACH))
    return stream


@triton.jit
def read_slice(
    stream: Stream,
    number: tl.tensor,
    first_row: tl.tensor,
    WIDTH: tl.constexpr,
    C: tl.constexpr,
    CLIP: tl.constexpr,
) -> tl.tensor:
    return read_stream(slice_of(stream, number, WIDTH), first_row, slice_width(WIDTH), C, CLIP)


@triton.jit
def hold(matrix: Matrix, WIDTH: tl.constexpr, C: tl.constexpr) -> Held:
    return matrix if C.is_wide else load_tile(matrix, 0, C.tile_rows, WIDTH, True)


@triton.jit
def _add_run(
    total: tl.tensor,
    held: Matrix,
    stream: Matrix,
    first_row: tl.tensor,
    first_column: tl.tensor,
    WIDTH: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    left = load_tile(from_column(held, first_column), 0, C.tile_rows, WIDTH, True)
    right = read_stream(from_column(stream, first_column), first_row, WIDTH, C, True)
    return tl.dot(left, tl.trans(right), total, input_precision="ieee")


@triton.jit
def row_products(
    held: Held,
    tile: tl.tensor,
    stream: Stream,
    first_row: tl.tensor,
    WIDTH: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """Of each held row with the stream's from `first_row` on. `tile` is a slice of those."""
    if C.is_wide:
        total = tl.full([C.tile_rows, C.tile_keys], 0.0, tl.float32)
        for first in tl.range(0, WIDTH // RUN * RUN, RUN, num_stages=1):
            total = _add_run(total, held, stream, first_row, first, RUN, C)
        if WIDTH % RUN:
            total = _add_run(total, held, stream, first_row, WIDTH // RUN * RUN, WIDTH % RUN, C)
    else:
        total = tl.dot(held, tl.trans(tile), input_precision="ieee")
    return total

"""A forward workgroup's own rows in memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import cdna3

from ..arguments import Rows, Shape
from ..common.schedule import WorkTile, logsumexps_of_tile, query_rows
from ..common.slices import from_column
from ..common.tiles import Matrix, within
from . import layouts
from .products import halves


@gluon.jit
def offsets_and_mask(
    matrix: Matrix, DIM: gl.constexpr, WIDTH: gl.constexpr, LAYOUT: gl.constexpr, C: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    rows = gl.arange(0, C.tile_rows, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
    return rows * matrix.row_stride + columns, within(rows < matrix.rows, columns, DIM)


@gluon.jit
def store_rows(matrix: Matrix, tile: gl.tensor, DIM: gl.constexpr, C: gl.constexpr) -> None:
    """It goes through LDS, of which gfx942 has room for 128 columns."""
    WIDTH: gl.constexpr = tile.shape[1]
    if WIDTH > 128:
        left, right = halves(tile, 1)
        store_rows(matrix, left, 128, C)
        store_rows(from_column(matrix, 128), right, DIM - 128, C)
    else:
        LAYOUT: gl.constexpr = layouts.in_rows(WIDTH, C)
        offsets, mask = offsets_and_mask(matrix, DIM, WIDTH, LAYOUT, C)
        cdna3.buffer_store(gl.convert_layout(tile, LAYOUT), matrix.data, offsets, mask)


@gluon.jit
def store_results(
    output: Rows,
    logsumexp: gl.tensor,
    rounded: gl.tensor,
    row_logsumexps: gl.tensor,
    work: WorkTile,
    shape: Shape,
    C: gl.constexpr,
) -> None:
    """With no `rounded` tile, zeros."""
    matrix = query_rows(output, work, work.head, work.first, work.queries)
    if rounded is None:
        LAYOUT: gl.constexpr = layouts.in_rows(C.value_width, C)
        offsets, mask = offsets_and_mask(matrix, C.value_dim, C.value_width, LAYOUT, C)
        zeros = gl.zeros(offsets.shape, output.data.dtype.element_ty, LAYOUT)
        cdna3.buffer_store(zeros, matrix.data, offsets, mask)
    else:
        store_rows(matrix, rounded, C.value_dim, C)
    rows = gl.arange(0, C.tile_rows, layouts.along(0, C))
    first = logsumexps_of_tile(logsumexp, work, shape)
    cdna3.buffer_store(row_logsumexps, first, rows, rows < matrix.rows)

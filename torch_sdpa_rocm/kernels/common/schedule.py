"""Which tile of which head a workgroup computes."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Batch, Grid, Rows, RowValues, Shape
from .seqlens import Sequence, bottom_right_sequence, packed_info, padded_sequence, paged_info
from .step import CHUNK_TILES, owner_in, total_of
from .tiles import Matrix, matrix_of


class WorkTile(NamedTuple):
    """A tile of rows or of keys. Indices count from the start of its sequence."""

    batch: tl.tensor  # 0 in a packed batch
    number: tl.tensor  # of the sequence
    head: tl.tensor
    first: tl.tensor
    sequence: Sequence
    # The sequence's share of the tensors, padding included.
    query_origin: tl.tensor
    queries: tl.tensor
    key_origin: tl.tensor
    keys: tl.tensor


@triton.jit
def _locate_tile(
    index: tl.tensor,
    grid: Grid,
    heads: tl.tensor,
    tiles: tl.tensor,
    LAST_FIRST: tl.constexpr,
    most_groups: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """AMD chips deal workgroups in turn to their XCDs, each with its own L2.

    With as many groups of heads on the fastest axis, all tiles of a group meet on one XCD. On other
    chips, few groups keep few heads' K and V in cache.
    """
    size = grid.heads_per_xcd
    first_group = index // (tiles * size * most_groups) * most_groups
    position = index - first_group * tiles * size
    groups = tl.minimum(most_groups, grid.pairs // size - first_group)
    turn = position // groups
    pair = grid.first_head + (first_group + position % groups) * size + turn % size
    batch = grid.first_batch + pair // heads
    is_ordered = grid.order.to(tl.int64) != 0
    batch = tl.where(is_ordered, tl.load(grid.order + batch, is_ordered, 0), batch)
    return batch, pair % heads, tiles - 1 - turn // size if LAST_FIRST else turn // size


@triton.jit
def _owner_of_slot(
    offsets: tl.tensor, count: tl.tensor, slot: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """Run n has the slots from `offsets[n] // TILE + n` on, which is enough for its tiles."""
    low, high = count * 0, count
    while high - low > 1:
        middle = (low + high) // 2
        starts_by_then = tl.load(offsets + middle) // TILE + middle <= slot
        low = tl.where(starts_by_then, middle, low)
        high = tl.where(starts_by_then, high, middle)
    return low


@triton.jit
def tiles_per_head(shape: Shape, OF_KEYS: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    extent = shape.keys if OF_KEYS else shape.queries
    return extent // C.tile_rows + shape.batch if C.packed else tl.cdiv(extent, C.tile_rows)


@triton.jit
def work_per_head(batch: Batch, OF_KEYS: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """A step has tiles only for its chunks. Its grid may be larger, and the rest has no tile."""
    if C.packed and C.paged:
        return total_of(batch, CHUNK_TILES)
    else:
        return tiles_per_head(batch.shape, OF_KEYS, C)


@triton.jit
def work_tile_at(
    index: tl.tensor, batch: Batch, grid: Grid, OF_KEYS: tl.constexpr, C: tl.constexpr
) -> WorkTile:
    """If causal, the last rows and the first keys take longest, so those go first."""
    shape = batch.shape
    heads = shape.heads // shape.heads_per_key_head if OF_KEYS else shape.heads
    tiles = work_per_head(batch, OF_KEYS, C)
    groups = grid.xcds if C.chip.is_amd else C.head_groups
    element, head, tile = _locate_tile(index, grid, heads, tiles, not OF_KEYS, groups)
    if C.packed:
        if C.paged:
            run, tile = owner_in(batch, CHUNK_TILES, tile)
        else:
            offsets = batch.keys.offsets if OF_KEYS else batch.queries.offsets
            run = _owner_of_slot(offsets, shape.batch, tile, C.tile_rows)
        number, is_live = run - 1, (run > 0) & (run < shape.batch - 1)
        queries = packed_info(batch.queries, run, is_live)
        if C.paged:
            keys = paged_info(batch.keys, shape.keys, number, is_live)
        else:
            keys = packed_info(batch.keys, run, True)
            tile -= (keys.offset if OF_KEYS else queries.offset) // C.tile_rows + run
        sequence = bottom_right_sequence(queries, keys, batch)
        extents = queries.offset, queries.size, keys.offset, keys.size
    else:
        number, sequence = element, padded_sequence(batch, element)
        extents = head * 0, shape.queries, head * 0, shape.keys
    return WorkTile(element, number, head, tile * C.tile_rows, sequence, *extents)


@triton.jit
def query_rows(
    tensor: Rows, work: WorkTile, head: tl.tensor, begin: tl.tensor, end: tl.tensor
) -> Matrix:
    origin = work.query_origin
    return matrix_of(tensor, work.batch, head, origin + begin, origin + end)


@triton.jit
def key_rows(
    tensor: Rows, work: WorkTile, head: tl.tensor, begin: tl.tensor, end: tl.tensor
) -> Matrix:
    return matrix_of(tensor, work.batch, head, work.key_origin + begin, work.key_origin + end)


@triton.jit
def values_of_head(values: RowValues, work: WorkTile, head: tl.tensor) -> tl.tensor:
    offset = work.batch * values.batch_stride + head * values.head_stride
    return values.data + (offset + work.query_origin)


@triton.jit
def row_number(work: WorkTile, row: tl.tensor, shape: Shape) -> tl.tensor:
    """In a contiguous `[B, Hq, Sq]` tensor."""
    return (work.batch * shape.heads + work.head) * shape.queries + (work.query_origin + row)


@triton.jit
def logsumexps_of_tile(logsumexp: tl.tensor, work: WorkTile, shape: Shape) -> tl.tensor:
    return logsumexp + row_number(work, work.first, shape)

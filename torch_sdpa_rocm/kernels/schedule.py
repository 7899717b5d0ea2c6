"""Which tile of which head a workgroup computes."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Band, PerBatch, Rows, RowValues, Shape, Slice
from .bounds import Sequence, banded_sequence, load_sequence
from .tiles import Matrix, matrix_of

# AMD chips deal workgroups in turn to their dies, each with its own L2. With as many teams of heads
# on the fastest axis, all tiles of a team meet on one die. Other chips take this many teams, which
# keeps few heads' K and V in cache.
TEAMS_WITHOUT_DIES = tl.constexpr(8)


class Place(NamedTuple):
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


class Batch(NamedTuple):
    """All that places a tile."""

    key_lengths: PerBatch
    query_lengths: PerBatch
    key_starts: PerBatch
    diagonal_offsets: PerBatch
    band: Band
    shape: Shape
    work: Slice


@triton.jit
def _locate_tile(
    index: tl.tensor,
    work: Slice,
    heads: tl.tensor,
    tiles: tl.tensor,
    LAST_FIRST: tl.constexpr,
    most_teams: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    size = work.heads_per_die
    first_team = index // (tiles * size * most_teams) * most_teams
    place = index - first_team * tiles * size
    teams = tl.minimum(most_teams, work.pairs // size - first_team)
    turn = place // teams
    pair = work.first_head + (first_team + place % teams) * size + turn % size
    batch = work.first_batch + pair // heads
    is_ordered = work.order.to(tl.int64) != 0
    batch = tl.where(is_ordered, tl.load(work.order + batch, is_ordered, 0), batch)
    return batch, pair % heads, tiles - 1 - turn // size if LAST_FIRST else turn // size


@triton.jit
def _owner_of_slot(
    offsets: tl.tensor, count: tl.tensor, slot: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """Sequence n has the slots from `offsets[n] // TILE + n` on, which is enough for its tiles."""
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
def place_in(
    index: tl.tensor, given: Batch, work: Slice, OF_KEYS: tl.constexpr, C: tl.constexpr
) -> Place:
    """If causal, the last rows and the first keys take longest, so those go first.

    In a packed batch the two lengths hold rising offsets, and the first and last of the sequences
    that they delimit are padding.
    """
    key_lengths, query_lengths, key_starts, diagonal_offsets, band, shape, _ = given
    heads = shape.heads // shape.heads_per_key_head if OF_KEYS else shape.heads
    tiles = tiles_per_head(shape, OF_KEYS, C)
    # These keep dQ in cache too, in fp32. They share its rounding, so must count its tiles alike.
    ADDS: tl.constexpr = C.kind == "backward_hopper" or C.kind == "backward_end"
    teams = work.dies if C.is_amd else 1 if ADDS else TEAMS_WITHOUT_DIES
    batch, head, tile = _locate_tile(index, work, heads, tiles, not OF_KEYS, teams)
    zero = head * 0
    if C.packed:
        offsets = key_lengths.data if OF_KEYS else query_lengths.data
        owner = _owner_of_slot(offsets, shape.batch, tile, C.tile_rows)
        query_origin = tl.load(query_lengths.data + owner)
        queries = tl.load(query_lengths.data + owner + 1) - query_origin
        key_origin = tl.load(key_lengths.data + owner)
        keys = tl.load(key_lengths.data + owner + 1) - key_origin
        tile -= (key_origin if OF_KEYS else query_origin) // C.tile_rows + owner
        live_rows = tl.where((owner > 0) & (owner < shape.batch - 1), queries, 0)
        sequence = banded_sequence(
            live_rows, zero, keys, (keys - queries).to(tl.int64), band, shape
        )
        first = tile * C.tile_rows
        place = Place(
            batch, owner - 1, head, first, sequence, query_origin, queries, key_origin, keys
        )
    else:
        sequence = load_sequence(
            key_lengths, query_lengths, key_starts, diagonal_offsets, band, shape, batch
        )
        first = tile * C.tile_rows
        place = Place(batch, batch, head, first, sequence, zero, shape.queries, zero, shape.keys)
    return place


@triton.jit
def find_place(
    key_lengths: PerBatch,
    query_lengths: PerBatch,
    key_starts: PerBatch,
    diagonal_offsets: PerBatch,
    band: Band,
    shape: Shape,
    work: Slice,
    OF_KEYS: tl.constexpr,
    C: tl.constexpr,
) -> Place:
    """Of this workgroup, in a grid that has one for each tile."""
    batch = Batch(key_lengths, query_lengths, key_starts, diagonal_offsets, band, shape, work)
    return place_in(tl.program_id(0), batch, work, OF_KEYS, C)


@triton.jit
def query_rows(
    tensor: Rows, place: Place, head: tl.tensor, begin: tl.tensor, end: tl.tensor
) -> Matrix:
    origin = place.query_origin
    return matrix_of(tensor, place.batch, head, origin + begin, origin + end)


@triton.jit
def key_rows(
    tensor: Rows, place: Place, head: tl.tensor, begin: tl.tensor, end: tl.tensor
) -> Matrix:
    return matrix_of(tensor, place.batch, head, place.key_origin + begin, place.key_origin + end)


@triton.jit
def values_of_head(values: RowValues, place: Place, head: tl.tensor) -> tl.tensor:
    offset = place.batch * values.batch_stride + head * values.head_stride
    return values.data + (offset + place.query_origin)


@triton.jit
def row_number(place: Place, row: tl.tensor, shape: Shape) -> tl.tensor:
    """In a contiguous `[B, Hq, Sq]` tensor."""
    return (place.batch * shape.heads + place.head) * shape.queries + (place.query_origin + row)


@triton.jit
def logsumexps_of_tile(logsumexp: tl.tensor, place: Place, shape: Shape) -> tl.tensor:
    return logsumexp + row_number(place, place.first, shape)

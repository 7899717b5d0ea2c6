"""Reads a tile of a decode call's keys or values, from pages or not, in fp8 or not."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import BlockTable, Cache, HeadScale
from ..common.bounds import KeySpan
from ..common.pages import find_keys
from ..common.tiles import tile_width

FLOAT32_BIAS = tl.constexpr(127)


class Places(NamedTuple):
    """Where each key of a tile is stored. Without pages, a batch element is one page."""

    page: tl.tensor
    # The two parts of its row. The second is the same in every tile.
    run_start: tl.tensor
    in_run: tl.tensor
    exists: tl.tensor


@triton.jit
def find_places(
    table: BlockTable, batch: tl.tensor, first_key: tl.tensor, span: KeySpan, C: tl.constexpr
) -> Places:
    """Each run of `C.key_alignment` keys lies in one page, and needs one look at the table."""
    offsets, end = tl.arange(0, C.tile_keys), span.end
    if C.key_alignment == 1:
        exists = offsets < end - first_key
    else:
        # The first run may begin behind the window. Unsigned, one comparison tests both ends.
        from_first = (offsets + (first_key - span.first)).to(tl.uint32)
        exists = from_first < (end - span.first).to(tl.uint32)
    if not C.paged:
        places = Places(batch, first_key, offsets, exists)
    elif C.key_alignment == 1:
        pages, in_page = find_keys(table, batch, first_key + offsets, end)
        places = Places(pages, in_page, offsets * 0, pages >= 0)
    else:
        pages, starts = offsets * 0, offsets * 0
        for run in tl.static_range(offsets.shape[0] // C.key_alignment):
            page, start = find_keys(table, batch, first_key + run * C.key_alignment, end)
            is_this_run = offsets // C.key_alignment == run
            pages = tl.where(is_this_run, page, pages)
            starts = tl.where(is_this_run, start, starts)
        places = Places(pages, starts, offsets % C.key_alignment, exists & (pages >= 0))
    return places


@triton.jit
def _widen_by_bits(bits: tl.tensor, IS_FNUZ: tl.constexpr) -> tl.tensor:
    """An e4m3 number's bits, moved into fp16, are that number over a power of two."""
    moved = (bits.to(tl.int16) << 7) & -0x4080
    magnitude = moved & 0x3F80
    if IS_FNUZ:
        moved |= ((magnitude - 1) & moved) >> 15  # -0 is NaN
    else:
        moved |= (magnitude + 0x80) & 0x4000  # The largest magnitude is NaN.
    return moved.to(tl.float16, bitcast=True) * (128 if IS_FNUZ else 256)


@triton.jit
def widen(tile: tl.tensor, DTYPE: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Every dtype holds fp8 exactly."""
    if C.fp8 != "none":
        if not C.casts_fp8:
            tile = _widen_by_bits(tile, C.fp8 == "e4m3fnuz")
        elif C.fp8 == "e4m3fnuz":
            tile = tile.to(tl.float8e4b8, bitcast=True)
        else:
            tile = tile.to(tl.float8e4nv, bitcast=True)
    return tile.to(DTYPE)


@triton.jit
def _row_addresses(cache: Cache, head: tl.tensor, places: Places) -> tl.tensor:
    offsets = places.page * cache.page_stride + places.run_start * cache.row_stride
    return cache.data + (head * cache.head_stride + places.in_run * cache.row_stride) + offsets


@triton.jit
def _load_rows(
    rows: tl.tensor, places: Places, first: tl.tensor, COLUMNS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    columns = first + tl.arange(0, COLUMNS)[None, :]
    mask = places.exists[:, None]
    if WIDTH % COLUMNS != 0:
        mask &= columns < WIDTH
    return tl.load(rows[:, None] + columns, mask, 0)


@triton.jit
def read_rows(
    cache: Cache,
    head: tl.tensor,
    places: Places,
    first_column: tl.tensor,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """Keys that do not exist read as zeros."""
    rows = _row_addresses(cache, head, places)
    return widen(_load_rows(rows, places, first_column, COLUMNS, WIDTH), DTYPE, C)


@triton.jit
def read_value_pairs(
    cache: Cache, head: tl.tensor, places: Places, DTYPE: tl.constexpr, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The even and the odd columns of fp8 values.

    Values are transposed on their way to the matrix unit, which is fast only for 16-bit elements.
    """
    rows = tl.multiple_of(_row_addresses(cache, head, places).to(tl.pointer_type(tl.int16)), 16)
    pairs = _load_rows(rows, places, 0, tile_width(C.value_dim) // 2, C.value_dim // 2)
    return widen(pairs.to(tl.int8), DTYPE, C), widen((pairs >> 8).to(tl.int8), DTYPE, C)


@triton.jit
def fit_to_fp16(queries: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Scales bf16 rows by powers of two into fp16's range, and returns what undoes that.

    NVIDIA's chips widen fp8 to fp16 several times as fast as to bf16.
    """
    wide = queries.to(tl.float32)
    exponent = tl.max(tl.abs(wide), 1).to(tl.int32, bitcast=True) >> 23
    exponent = tl.maximum(exponent - 14, 1)
    factor = ((2 * FLOAT32_BIAS - exponent) << 23).to(tl.float32, bitcast=True)
    return (wide * factor[:, None]).to(tl.float16), (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def scale_of_head(scale: HeadScale, head: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.load(scale.data + head * scale.stride, scale.is_given != 0, 1.0) if C.paged else 1.0

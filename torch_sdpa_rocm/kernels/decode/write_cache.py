"""Stores a step's keys and values in their pages."""

import triton
import triton.language as tl

from ..arguments import Cache, HeadScale, Rows, Slots, symbol_of
from ..common.pages import page_and_place
from ..common.seqlens import load_int64
from ..common.tiles import tile_width
from .cache import FLOAT32_BIAS


@triton.jit
def _to_e4m3(numbers: tl.tensor, IS_FNUZ: tl.constexpr) -> tl.tensor:
    """The bits of the nearest, saturated. No chip has an instruction for both formats."""
    BIAS: tl.constexpr = 8 if IS_FNUZ else 7
    size = tl.minimum(tl.abs(numbers), 240.0 if IS_FNUZ else 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((FLOAT32_BIAS - BIAS) << 3)
    # Beside this power of two, fp32 counts in e4m3's smallest steps.
    subnormal = (size + 2.0 ** (21 - BIAS)).to(tl.int32, bitcast=True) & 15
    magnitude = tl.where(size < 2.0 ** (1 - BIAS), subnormal, normal)
    signed = magnitude | (numbers.to(tl.int32, bitcast=True) >> 24 & 0x80)
    if IS_FNUZ:  # -0 is NaN.
        signed = tl.where(magnitude == 0, 0, signed)
    return tl.where(numbers != numbers, 0x80 if IS_FNUZ else 0x7F, signed).to(tl.int8)


@triton.jit
def _store(
    source: Rows,
    cache: Cache,
    scale: HeadScale,
    where: tl.tuple,
    WIDTH: tl.constexpr,
    C: tl.constexpr,
) -> None:
    tokens, heads, pages, places, is_kept = where
    rows = source.data + (tokens.to(tl.int64) * source.row_stride + heads * source.head_stride)
    offsets = pages * cache.page_stride + heads * cache.head_stride + places * cache.row_stride
    divisors = tl.load(scale.data + heads * scale.stride, is_kept & (scale.is_given != 0), 1.0)
    COLUMNS: tl.constexpr = min(tile_width(WIDTH), 128)
    for first in tl.static_range(0, WIDTH, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        mask = is_kept[:, None] & (columns < WIDTH)
        tile = tl.load(rows[:, None] + columns, mask, 0.0).to(tl.float32)
        if scale.is_given != 0:
            tile = tl.math.div_rn(tile, divisors[:, None])
        if C.fp8 != "none":
            tile = _to_e4m3(tile, C.fp8 == "e4m3fnuz")
        tl.store(
            cache.data + offsets[:, None] + columns, tile.to(cache.data.dtype.element_ty), mask
        )


@triton.jit(repr=symbol_of)
def write_cache(
    key: Rows,
    value: Rows,
    key_cache: Cache,
    value_cache: Cache,
    key_scale: HeadScale,
    value_scale: HeadScale,
    slots: Slots,
    C: tl.constexpr,
) -> None:
    """A tile's rows are the heads of neighbouring tokens."""
    stacked = tl.program_id(0) * C.tile_rows + tl.arange(0, C.tile_rows)
    tokens, heads, pool = stacked // slots.heads, stacked % slots.heads, slots.pool
    address = slots.numbers.data + tokens.to(tl.int64) * slots.numbers.stride
    numbers = load_int64(address, slots.numbers.words, tokens < slots.tokens)
    is_kept = (tokens < slots.tokens) & (numbers >= 0) & (numbers < pool.pages * pool.page_size)
    pages, places = page_and_place(pool, numbers.to(tl.int32))
    where = tokens, heads, pages, places, is_kept
    _store(key, key_cache, key_scale, where, C.head_dim, C)
    if C.value_dim > 0:
        _store(value, value_cache, value_scale, where, C.value_dim, C)

"""The bias as the tuned kernels read it, and the tiles that it lets them skip.

A kernel holds its own rows, or keys, and steps across the others. `bias_packing.py` cuts the bias
into cells of 64 of each, which lie as `[batch, head, step, run]`. A cell is `[64 / n, 64 own, n]`,
so that neighbouring lanes read neighbouring words in every matrix layout. n is 4 elements, or for a
bool mask the 32 bits of a word.

Each run also has two 64-bit words, with a bit for each granule of steps. The first says whether
the granule shows any score, and the second whether it changes any.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import BiasCells
from .bounds import KeySpan
from .intrinsics import count_ones, reversed_bits
from .schedule import WorkTile

SIDE = tl.constexpr(64)  # as in csrc/hip/select/bias_cells.h


class Granules(NamedTuple):
    shown: tl.tensor
    changed: tl.tensor
    shift: tl.tensor


@triton.jit
def _pair_of(cells: BiasCells, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    return tl.minimum(batch, cells.batch - 1) * cells.heads + tl.minimum(head, cells.heads - 1)


@triton.jit
def granules_of(
    cells: BiasCells, work: WorkTile, first_head: tl.tensor, heads: tl.tensor, C: tl.constexpr
) -> Granules:
    """Of all the tile's runs together, in all these heads."""
    shown, changed = tl.cast(0, tl.uint64), tl.cast(0, tl.uint64)
    if C.has_bias:
        tl.static_assert(
            C.tile_rows % SIDE == 0
            and C.tile_keys <= (SIDE if C.chip.is_amd or C.adds_bias else 2 * SIDE)
        )
        words = cells.granules.to(tl.pointer_type(tl.uint64))
        for head in range(first_head, first_head + tl.minimum(heads, cells.heads)):
            first_run = _pair_of(cells, work.batch, head) * cells.runs
            for number in tl.static_range(C.tile_rows // SIDE):
                run = first_run + tl.minimum(work.first // SIDE + number, cells.runs - 1)
                shown |= tl.load(words + 2 * run)
                changed |= tl.load(words + 2 * run + 1)
    return Granules(shown, changed, cells.shift)


@triton.jit
def shown_granules(cells: BiasCells, elements: tl.tensor) -> tl.tensor:
    """Of each batch element's first head, in a sample of its runs."""
    SAMPLES: tl.constexpr = 16
    words = cells.granules.to(tl.pointer_type(tl.uint64)) + 2 * elements * cells.heads * cells.runs
    count = count_ones(tl.load(words))
    if cells.runs > 1:
        for sample in tl.static_range(1, SAMPLES):
            count += count_ones(tl.load(words + 2 * (sample * cells.runs // SAMPLES)))
    return count


@triton.jit
def _from_granule_of(bits: tl.tensor, position: tl.tensor, granules: Granules) -> tl.tensor:
    return bits >> (position >> granules.shift & 63).to(tl.uint64)


@triton.jit
def _up_to(granule: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """With that granule's bit at the top."""
    return bits << (63 - granule & 63).to(tl.uint64)


@triton.jit
def _trailing_zeros(bits: tl.tensor) -> tl.tensor:
    return count_ones((bits - 1) & ((bits - 1) ^ bits))


@triton.jit
def is_changed(granules: Granules, position: tl.tensor) -> tl.tensor:
    return _from_granule_of(granules.changed, position, granules) & 1 != 0


@triton.jit
def next_shown(
    granules: Granules, position: tl.tensor, end: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Where the first step from `position` on lies. It is not below `end` if there is none."""
    if C.has_bias:
        rest = _from_granule_of(granules.shown, position, granules)
        granule = (position >> granules.shift) + _trailing_zeros(rest)
        position = tl.maximum(position, tl.where(rest == 0, end, granule << granules.shift))
    return position


@triton.jit
def last_shown(granules: Granules, position: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Where the last step up to `position` lies, if there is one."""
    if C.has_bias:
        own = position >> granules.shift
        rest = reversed_bits(_up_to(own, granules.shown))
        end = (own + 1 - _trailing_zeros(rest)) << granules.shift
        position = tl.minimum(position, end - C.tile_keys)
    return position


@triton.jit
def shown_part(span: KeySpan, granules: Granules, C: tl.constexpr) -> tuple[KeySpan, tl.tensor]:
    """The span from its first step that shows a score, and how many such steps it has."""
    length = span.end - span.begin
    if C.has_bias:
        begin = tl.minimum(next_shown(granules, span.begin, span.end, C), span.end)
        first, last = begin >> granules.shift, (span.end - 1) >> granules.shift
        within = _up_to(last, granules.shown)
        within >>= (63 - last + first & 63).to(tl.uint64)
        past_end = ((last + 1) << granules.shift) - span.end
        length = (count_ones(within) << granules.shift) - (begin - (first << granules.shift))
        length -= tl.where(
            _from_granule_of(granules.shown, span.end - 1, granules) & 1 != 0, past_end, 0
        )
        length = tl.where(begin < span.end, length, 0)
        span = KeySpan(span.first, begin, *span[2:])
    return span, tl.cdiv(length, C.tile_keys)


@triton.jit
def read_cells(
    cells: BiasCells,
    work: WorkTile,
    head: tl.tensor,
    own: tl.tensor,
    first: tl.tensor,
    columns: tl.tensor,
    C: tl.constexpr,
    is_wanted: tl.tensor = None,
) -> tl.tuple:
    """For the tile's `own` indices and `first + columns`: for `widened`, or a mask's words."""
    first_run = tl.minimum(work.first // SIDE, cells.runs - 1)
    own = tl.minimum(own, cells.runs * SIDE - 1 - first_run * SIDE).to(tl.uint32)
    first_step = _pair_of(cells, work.batch, head) * cells.steps
    if C.adds_bias:
        cell = (first_step + tl.minimum(first >> 6, cells.steps - 1)) * cells.runs + first_run
        corner = cells.data + (cell * SIDE + (first & SIDE - C.tile_keys)) * SIDE
        down = (own // SIDE * SIDE * SIDE + own % SIDE * 4).to(tl.int32)
        if C.chip.is_amd and cells.data.dtype.element_ty.primitive_bitwidth == 16:
            # Each four as one word. LLVM would wait for a load at once, to take it apart.
            corner, down = corner.to(tl.pointer_type(tl.int64)), down >> 2
            # What is left of a column is a constant, which the instruction adds for nothing.
            corner += down[:, None] + (columns // 4 % 4 * SIDE)[None, :]
            places = corner + (columns // 16 * (4 * SIDE))[None, :]
        else:
            across = columns // 4 * (4 * SIDE) + columns % 4
            places = corner + down[:, None] + across[None, :]
        found = (tl.load(places, is_wanted),)  # type: tl.tuple
    else:
        found, down = (), (own // SIDE * 2 * SIDE + own % SIDE).to(tl.int32)
        LENGTH: tl.constexpr = C.tile_keys
        for offset in tl.static_range(0, LENGTH, 32):
            step = first_step + tl.minimum((first >> 6) + offset // SIDE, cells.steps - 1)
            half = (first + offset) >> 5 & 1
            corner = (step * cells.runs + first_run) * 2 + half
            found += (tl.load(cells.data.to(tl.pointer_type(tl.int32)) + corner * SIDE + down),)
    return found


@triton.jit
def widened(tile: tl.tensor, columns: tl.tensor, cells: BiasCells) -> tl.tensor:
    """The floating bias that `read_cells` gave, in fp32."""
    DTYPE: tl.constexpr = cells.data.dtype.element_ty
    if tile.dtype.is_int64():
        tile = tl.where((columns & 2 != 0)[None, :], tile >> 32, tile).to(tl.int32)
        is_high = (columns & 1 != 0)[None, :]
        if DTYPE.is_bf16():
            tile = tl.where(is_high, tile & -0x10000, tile << 16).to(tl.float32, bitcast=True)
        else:
            tile = tl.where(is_high, tile >> 16, tile).to(tl.int16).to(DTYPE, bitcast=True)
    return tile.to(tl.float32)


@triton.jit
def hide_by_cells(
    scores: tl.tensor,
    words: tl.tuple,
    first: tl.tensor,
    columns: tl.tensor,
    LANE_BITS: tl.constexpr,
) -> tl.tensor:
    # As in `mask_columns`, what is left of a column is a constant.
    run = (columns & -1 - LANE_BITS)[None, :]
    word = words[0][:, None]
    for index in tl.static_range(1, len(words)):
        word = tl.where(run < 32 * index, word, words[index][:, None])
    word >>= (first & 31) + (columns & LANE_BITS)[None, :]
    return tl.where(word & 1 << (run & 31) != 0, scores, float("-inf"))

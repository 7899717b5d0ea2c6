"""Brings a wave's keys and values from the cache to its registers, a step ahead of their use.

They travel as 32-bit words. LLVM would unpack smaller elements at once, and so wait for them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import cdna3

from ..arguments import Cache
from ..common.intrinsics import intrinsic
from ..common.pages import PAGE_RUN
from ..decode.cache import widen
from . import decode_layouts as layouts
from .decode_layouts import BLOCK
from .decode_runs import WHOLE_RUN


@gluon.jit
def start_loads(cache: Cache, runs: gl.tuple, NAME: gl.constexpr, C: gl.constexpr) -> gl.tuple:
    """What is not read comes as zeros.

    Only the masks are behind a branch. If the loads were, LLVM would wait for all of them at once.
    """
    LAYOUT: gl.constexpr = layouts.in_flight(NAME, C)
    PER_WORD: gl.constexpr = layouts.per_word(C)
    WORDS: gl.constexpr = (C.head_dim if NAME == "keys" else C.value_dim) // PER_WORD
    LANE_BITS: gl.constexpr = layouts.lane_bits(NAME, C)
    keys = gl.arange(0, C.waves * PAGE_RUN, gl.SliceLayout(1, LAYOUT))[:, None] % PAGE_RUN
    words = gl.arange(0, layouts.words_of(NAME, C), gl.SliceLayout(0, LAYOUT))[None, :]
    offsets = keys * (cache.row_stride.to(gl.int32) // PER_WORD) + words
    held: gl.tuple = ()
    for number in gl.static_range(len(runs)):
        run = runs[number]
        corner = cache.data + (run.key_offset if NAME == "keys" else run.value_offset)
        is_read = gl.full(keys.shape, True, gl.int1, LAYOUT)
        if run.wanted != WHOLE_RUN:
            # As in `mask_columns`, what is left of a key is a constant.
            is_read = (run.wanted >> (keys & LANE_BITS)) & (1 << (keys & -1 - LANE_BITS)) != 0
        mask = is_read & (words < WORDS)
        held += (cdna3.buffer_load(corner.to(gl.pointer_type(gl.int32)), offsets, mask),)
    return held


@gluon.jit
def _elements(words: gl.tensor, DTYPE: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    """Of the cache's own type."""
    if C.fp8 == "none":
        parts = gl.join(words.to(gl.int16), (words >> 16).to(gl.int16)).to(DTYPE, bitcast=True)
    else:
        evens = gl.join(words.to(gl.int8), (words >> 16).to(gl.int8))
        parts = gl.join(evens, gl.join((words >> 8).to(gl.int8), (words >> 24).to(gl.int8)))
    return parts.reshape([words.shape[0], words.shape[1], words.shape[2] * layouts.per_word(C)])


@gluon.jit
def _by_wave(held: gl.tuple, C: gl.constexpr) -> gl.tensor:
    """`[waves, keys, words]`"""
    WORDS: gl.constexpr = held[0].shape[1]
    if len(held) == 1:
        tile = held[0].reshape([C.waves, PAGE_RUN, WORDS])
    else:
        both = gl.join(_by_wave(held[: len(held) // 2], C), _by_wave(held[len(held) // 2 :], C))
        tile = both.permute([0, 3, 1, 2]).reshape([C.waves, len(held) * PAGE_RUN, WORDS])
    return tile


@gluon.jit
def key_operand(held: gl.tuple, DTYPE: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    """MFMA takes K as it was loaded. For WMMA it crosses LDS."""
    keys = _elements(_by_wave(held, C), DTYPE, C).permute([0, 2, 1])
    keys = gl.convert_layout(keys, layouts.operand("keys", C), C.chip.matrix == "mfma")
    return widen(keys, DTYPE, C)


@gluon.jit
def _interleaved(words: gl.tensor, LOW: gl.constexpr, HIGH: gl.constexpr) -> gl.tensor:
    """Makes one row of each two. The constants pick bytes, from 0 to 3 of the first row's word."""
    WAVES: gl.constexpr = words.shape[0]
    PAIRS: gl.constexpr = words.shape[1] // 2
    first, second = words.reshape([WAVES, PAIRS, 2, words.shape[2]]).permute([0, 1, 3, 2]).split()
    low = intrinsic("llvm.amdgcn.perm", gl.int32, second, first, LOW)
    high = intrinsic("llvm.amdgcn.perm", gl.int32, second, first, HIGH)
    return gl.join(low, high).reshape([WAVES, PAIRS, 2 * words.shape[2]])


@gluon.jit
def value_operand(held: gl.tuple, DTYPE: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    """A lane keeps the columns that it loaded, so V is transposed within its registers.

    The product's columns are then in another order, which `columns_in_order` undoes.
    """
    RUN: gl.constexpr = layouts.value_run(C)
    words = _by_wave(held, C)
    WIDENS_FIRST: gl.constexpr = C.fp8 != "none" and not C.chip.rounds_to_bf16
    if WIDENS_FIRST:  # That goes by way of fp32, and packing those in pairs transposes them too.
        values = widen(_elements(words, DTYPE, C), DTYPE, C).permute([0, 2, 1])
    else:
        if C.fp8 != "none":
            words = _interleaved(words, 0x05010400, 0x07030602)
        words = _interleaved(words, 0x05040100, 0x07060302).permute([0, 2, 1])
        values = _elements(words, DTYPE, C)
    values = values.reshape([C.waves, C.value_width // (BLOCK * RUN), BLOCK, RUN, C.tile_keys])
    values = values.permute([0, 4, 1, 3, 2]).reshape([C.waves, C.tile_keys, C.value_width])
    values = gl.convert_layout(values, layouts.operand("values", C), assert_trivial=True)
    return values if WIDENS_FIRST else widen(values, DTYPE, C)


@gluon.jit
def columns_in_order(total: gl.tensor, C: gl.constexpr) -> gl.tensor:
    RUN: gl.constexpr = layouts.value_run(C)
    total = total.reshape([C.waves, C.tile_rows, C.value_width // (BLOCK * RUN), RUN, BLOCK])
    return total.permute([0, 1, 2, 4, 3]).reshape([C.waves, C.tile_rows, C.value_width])

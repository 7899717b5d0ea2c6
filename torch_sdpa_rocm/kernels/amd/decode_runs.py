"""Finds a wave's keys in the cache. One look at the table serves many steps: a lane takes a run.

Triton takes a scalar to be the same in all threads, and these are not. LLVM knows better, and puts
each in the right kind of register. So what follows from them may enter only a wave's own part of a
tensor, and may guard no barrier.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..arguments import BlockTable, Cache
from ..common.intrinsics import intrinsic, thread_number, uniform
from ..common.pages import PAGE_RUN, find_keys
from ..constants import Constants
from ..decode.work import DecodeTile

WHOLE_RUN = gl.constexpr((1 << PAGE_RUN.value) - 1)


class Run(NamedTuple):
    """`PAGE_RUN` keys that lie in one page. Without pages, a batch element is one."""

    key_offset: gl.tensor  # of its first row, in the cache
    value_offset: gl.tensor
    wanted: gl.tensor  # a bit for each key that is read


@gluon.constexpr_function
def steps_per_look(C: Constants) -> int:
    return C.chip.wave_size * PAGE_RUN.value // C.tile_keys


@gluon.jit
def wave_number(C: gl.constexpr) -> gl.tensor:
    return uniform(thread_number() // C.chip.wave_size)


@gluon.jit
def _offset(cache: Cache, head: gl.tensor, page: gl.tensor, place: gl.tensor) -> gl.tensor:
    return head * cache.head_stride + page * cache.page_stride + place * cache.row_stride


@gluon.jit
def _bits_below(count: gl.tensor) -> gl.tensor:
    return (1 << gl.minimum(gl.maximum(count, 0), PAGE_RUN)) - 1


@gluon.jit
def look_ahead(
    key_cache: Cache,
    value_cache: Cache,
    table: BlockTable,
    work: DecodeTile,
    first_key: gl.tensor,
    C: gl.constexpr,
) -> Run:
    """Each lane's run, of the wave's steps from that key on."""
    RUNS: gl.constexpr = C.tile_keys // PAGE_RUN
    lane = thread_number() % C.chip.wave_size
    first = first_key + (lane // RUNS * C.waves * RUNS + lane % RUNS) * PAGE_RUN
    end = gl.minimum(work.end, work.span.end)
    wanted = _bits_below(end - first)
    if C.paged:
        page, place = find_keys(table, work.number, first, end)
        wanted = gl.where(page < 0, 0, wanted & ~_bits_below(work.span.first - first))
    else:
        page, place = work.number, first
    keys = _offset(key_cache, work.key_head, page, place)
    return Run(keys, _offset(value_cache, work.key_head, page, place), wanted)


@gluon.jit
def runs_of_step(ahead: Run, step: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """Steps count from the look. Rows are whole vectors, so their offsets are too."""
    RUNS: gl.constexpr = C.tile_keys // PAGE_RUN
    VECTOR: gl.constexpr = 8 if C.fp8 == "none" else 16
    runs: gl.tuple = ()
    for number in gl.static_range(RUNS):
        lane = step * RUNS + number
        keys = intrinsic("llvm.amdgcn.readlane.i64", gl.int64, ahead.key_offset, lane)
        values = intrinsic("llvm.amdgcn.readlane.i64", gl.int64, ahead.value_offset, lane)
        wanted = intrinsic("llvm.amdgcn.readlane.i32", gl.int32, ahead.wanted, lane)
        runs += (Run(gl.multiple_of(keys, VECTOR), gl.multiple_of(values, VECTOR), wanted),)
    return runs


@gluon.jit
def are_whole(runs: gl.tuple) -> gl.tensor:
    wanted = runs[0].wanted
    for number in gl.static_range(1, len(runs)):
        wanted &= runs[number].wanted
    return wanted == WHOLE_RUN

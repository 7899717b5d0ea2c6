"""Finds a tile's keys in pages. No load is masked, since that would take a branch.

A wave copies neighbouring keys, which lie in one run and so in one page. It reads one entry of the
table in a step, and its scalars differ from the other waves'. With small pages each key is a run,
and the same numbers are tensors, of which a lane holds one or two.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..arguments import BlockTable, Pool
from ..common.bounds import KeySpan
from ..common.intrinsics import thread_number, uniform
from ..common.pages import PAGE_RUN, page_and_place
from . import layouts

_MISSING = gl.constexpr(1 << 30)  # beyond every key


class Lookup(NamedTuple):
    """Of a run of keys, until its entry has been read."""

    entry: gl.tensor  # in words from the start of the table's row
    place: gl.tensor  # in the page
    keys: gl.tensor  # from there to the span's end


class Run(NamedTuple):
    page: gl.tensor
    place: gl.tensor
    keys: gl.tensor  # that may be read. Not above 0 in a missing page, or past the span.


class Pages(NamedTuple):
    table: BlockTable  # from the sequence's row on
    end: gl.tensor  # of the span
    # Where a missing run points. Small pages are read there, so for them it is a key of the span.
    spare_page: gl.tensor
    spare_place: gl.tensor


@gluon.jit
def in_register(argument: gl.tensor) -> gl.tensor:
    """Plus a 0 that LLVM cannot see. Short of registers, it would load it again in each step."""
    return argument + uniform(thread_number()) % 32 * 16


@gluon.jit
def own_keys(C: gl.constexpr) -> gl.tensor:
    """Where in a tile the runs begin that this wave copies from."""
    if C.has_small_pages:
        return gl.arange(0, C.tile_keys, gl.SliceLayout(1, layouts.in_flight("keys", C)))
    else:
        gl.static_assert(C.tile_keys <= PAGE_RUN * C.waves, "a wave's keys must lie in one run")
        wave = uniform(thread_number()) // C.chip.wave_size
        return wave * (C.tile_keys // C.waves) & -PAGE_RUN


@gluon.jit
def _aim(table: BlockTable, key: gl.tensor, end: gl.tensor) -> Lookup:
    """From the end on, at the last key."""
    entry, place = page_and_place(table.pool, gl.minimum(key, end - 1))
    return Lookup(entry * table.stride, place, end - key)


@gluon.jit
def aim(pages: Pages, first_key: gl.tensor, C: gl.constexpr) -> Lookup:
    return _aim(pages.table, first_key + own_keys(C), pages.end)


@gluon.jit
def read_entry(table: BlockTable, entry: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Its first and its last word."""
    address = table.data + entry.to(gl.uint32)
    return gl.load(address), gl.load(address + (table.words - 1))


@gluon.jit
def _exists(table: BlockTable, words: gl.tuple) -> gl.tensor:
    page = gl.where(words[1] & 1 - table.words == 0, words[0], -1)
    return page.to(gl.uint32) < table.pool.pages.to(gl.uint32)


@gluon.jit
def run_at(pages: Pages, lookup: Lookup, words: gl.tuple, C: gl.constexpr) -> Run:
    exists = _exists(pages.table, words)
    page, place = gl.where(exists, words[0], pages.spare_page), lookup.place
    if C.has_small_pages:
        place = gl.where(exists, place, pages.spare_place)
    return Run(page, place, gl.where(exists, gl.minimum(lookup.keys, C.key_alignment), 0))


@gluon.jit
def find_runs(pages: Pages, first_key: gl.tensor, C: gl.constexpr) -> Run:
    lookup = aim(pages, first_key, C)
    return run_at(pages, lookup, read_entry(pages.table, lookup.entry), C)


@gluon.jit
def _survey(table: BlockTable, span: KeySpan, C: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Whether the span lacks a page, and the last entry that has one, or -1.

    Each wave looks at all the entries by itself, which takes no barrier.
    """
    lanes = gl.arange(0, 512 if C.has_small_pages else 128, layouts.in_each_wave(C))
    first, _ = page_and_place(table.pool, span.first)
    last, _ = page_and_place(table.pool, gl.maximum(span.end - 1, 0))
    lacks, found = gl.full_like(lanes, 0), gl.full_like(lanes, -1)
    for begin in range(first, gl.where(span.begin == span.end, first, last + 1), lanes.shape[0]):
        entries = gl.minimum(begin + lanes, last)
        exists = _exists(table, read_entry(table, entries * table.stride))
        lacks, found = gl.where(exists, lacks, 1), gl.where(exists, entries, found)
    return uniform(gl.max(lacks, 0)) != 0, uniform(gl.max(found, 0))


@gluon.jit
def open_pages(
    given: BlockTable, number: gl.tensor, span: KeySpan, C: gl.constexpr
) -> tuple[Pages, KeySpan]:
    """If the span lacks a page, none of its tiles is interior any more."""
    row = given.data + number * given.batch_stride
    pool = Pool(*[in_register(field) for field in given.pool])
    table = BlockTable(row, 0, in_register(given.stride), in_register(given.words), pool)
    lacks, found = _survey(table, span, C)
    end, page, place = span.end, found * 0, found * 0
    if C.has_small_pages:
        end = gl.where(found < 0, span.begin, end)
        page = gl.load(row + found * table.stride, found >= 0, 0)
        place = gl.maximum(span.first - found * pool.page_size, 0)
    interior_begin = gl.where(lacks, _MISSING, span.interior_begin)
    span = KeySpan(span.first, span.begin, interior_begin, span.interior_end, end)
    return Pages(table, end, page, place), span


@gluon.jit
def hide_missing(
    scores: gl.tensor,
    pages: Pages,
    span: KeySpan,
    first_key: gl.tensor,
    columns: gl.tensor,
    C: gl.constexpr,
) -> gl.tensor:
    """Under the span from `open_pages`. It seldom runs, so it is written to be small."""
    if span.interior_begin == _MISSING:
        # As in `mask_columns`, what is left of a column is a constant.
        runs = columns[None, :] & -C.key_alignment
        of_lane, rest = runs & layouts.lane_bits(C), runs & -1 - layouts.lane_bits(C)
        for key in range(0, gl.minimum(span.end - first_key, C.tile_keys), C.key_alignment):
            words = read_entry(pages.table, _aim(pages.table, first_key + key, span.end).entry)
            hidden = gl.where(_exists(pages.table, words), -1, key)
            scores = gl.where(rest == hidden - of_lane, float("-inf"), scores)
    return scores

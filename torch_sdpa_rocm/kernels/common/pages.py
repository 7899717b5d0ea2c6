"""Finds keys in pages. The keys of a page whose id is out of range are hidden, and never read."""

import triton
import triton.language as tl

from ..arguments import BlockTable, Pool
from .bounds import KeySpan
from .seqlens import load_int64

# Unless pages are small, each aligned run of this many keys lies in one. As in generator/spec.py.
PAGE_RUN = tl.constexpr(16)
_MISSING = tl.constexpr(1 << 30)  # beyond every key


@triton.jit
def page_and_place(pool: Pool, slots: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Quotient and remainder by the page size, of numbers from 0 to below 2^31."""
    doubled = (slots << 1).to(tl.uint32).to(tl.uint64)
    high = (doubled * pool.reciprocal.to(tl.uint32).to(tl.uint64) >> 32).to(tl.uint32)
    pages = (high >> pool.shift.to(tl.uint32)).to(tl.int32)
    return pages, slots - pages * pool.page_size


@triton.jit
def page_at(
    table: BlockTable, number: tl.tensor, entries: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """From a sequence's row of the table. -1 if it is out of range, or not wanted."""
    address = table.data + number * table.batch_stride + entries * table.stride
    ids = load_int64(address, table.words, wanted)
    return tl.where(wanted & (ids >= 0) & (ids < table.pool.pages), ids, -1).to(tl.int32)


@triton.jit
def find_keys(
    table: BlockTable, number: tl.tensor, keys: tl.tensor, end: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Each key's page and its place there. The page is -1 for a key from `end` on."""
    entries, places = page_and_place(table.pool, keys)
    return page_at(table, number, entries, keys < end), places


@triton.jit
def flag_missing_pages(
    span: KeySpan, table: BlockTable, number: tl.tensor, lanes: tl.tensor
) -> KeySpan:
    """Looks at all of a span's entries, `lanes` at a time, so that its steps need not."""
    first, _ = page_and_place(table.pool, span.first)
    last, _ = page_and_place(table.pool, tl.maximum(span.end - 1, 0))
    lowest = lanes * 0
    for entry in range(first, tl.where(span.begin == span.end, first, last + 1), lanes.shape[0]):
        entries = tl.minimum(entry + lanes, last)
        lowest = tl.minimum(lowest, page_at(table, number, entries, entries >= 0))
    interior_begin = tl.where(tl.min(lowest, 0) < 0, _MISSING, span.interior_begin)
    return KeySpan(span.first, span.begin, interior_begin, span.interior_end, span.end)


@triton.jit
def hide_missing_pages(
    scores: tl.tensor,
    span: KeySpan,
    table: BlockTable,
    number: tl.tensor,
    first_key: tl.tensor,
    columns: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """Under a span from `flag_missing_pages`. It seldom runs, so it is written to be small."""
    if span.interior_begin == _MISSING:
        for run in range(C.tile_keys // C.key_alignment):
            page, _ = find_keys(table, number, first_key + run * C.key_alignment, span.end)
            hidden = tl.where(page < 0, run, -1)
            scores = tl.where(columns[None, :] // C.key_alignment == hidden, float("-inf"), scores)
    return scores

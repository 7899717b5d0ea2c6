"""Brings tiles of a latent cache from their pages into LDS, through registers.

Each lane has 64-bit addresses of its own, so pages and pools may have any size, and fp8 is widened
once for both products. No load is masked, which would split the loop: a key outside the span
repeats the nearest inside, and one of a missing page is taken from the pool's last and cleared.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..arguments import BlockTable, Cache
from ..common.bounds import KeySpan
from ..common.pages import find_keys, page_and_place
from ..decode.cache import widen
from . import mla_layouts as layouts


class Source(NamedTuple):
    cache: Cache
    head: gl.tensor
    table: BlockTable
    number: gl.tensor  # of the sequence
    span: KeySpan  # of this split; not empty


class Lookup(NamedTuple):
    """For each key of a tile, of its run of `C.key_alignment`."""

    ids: gl.tensor  # the low words of the table's entries
    places: gl.tensor


class Parts(NamedTuple):
    """A row of Q or K, whose width is no power of two."""

    latent: gl.tensor  # the columns that are also V
    rest: gl.tensor


@gluon.jit
def as_words(tile: gl.tensor) -> gl.tensor:
    """From step to step, LLVM would give some of the narrow elements a register each."""
    BITS: gl.constexpr = tile.dtype.primitive_bitwidth
    if BITS < 32:
        NARROW: gl.constexpr = gl.uint8 if BITS == 8 else gl.uint16
        WIDE: gl.constexpr = gl.uint16 if BITS == 8 else gl.uint32
        pairs = tile.to(NARROW, bitcast=True).reshape([tile.shape[0], tile.shape[1] // 2, 2])
        low, high = pairs.split()
        words = as_words(low.to(WIDE) | high.to(WIDE) << BITS)
    else:
        words = tile
    return words


@gluon.jit
def _from_words(words: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    BITS: gl.constexpr = words.dtype.primitive_bitwidth // 2
    if DTYPE.primitive_bitwidth <= BITS:
        NARROW: gl.constexpr = gl.uint8 if BITS == 8 else gl.uint16
        pairs = gl.join(words.to(NARROW), (words >> BITS).to(NARROW))
        tile = _from_words(pairs.reshape([words.shape[0], 2 * words.shape[1]]), DTYPE)
    else:
        tile = words.to(DTYPE, bitcast=True)
    return tile


@gluon.jit
def converted(tile: gl.tensor, LAYOUT: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    """At once, where LDS has room. `convert_layout` takes many turns, with two barriers each."""
    BYTES: gl.constexpr = tile.dtype.primitive_bitwidth // 8
    if tile.shape[0] * (tile.shape[1] * BYTES + 16) <= C.chip.shared_bytes:
        PADDED: gl.constexpr = layouts.padded(tile.shape[0], tile.shape[1], 16 // BYTES)
        result = gl.allocate_shared_memory(tile.dtype, tile.shape, PADDED, tile).load(LAYOUT)
    else:
        result = gl.convert_layout(tile, LAYOUT)
    return result


@gluon.jit
def _offsets(C: gl.constexpr) -> gl.tensor:
    return gl.arange(0, C.tile_keys, gl.SliceLayout(1, layouts.in_flight(C.tile_keys, C)))


@gluon.jit
def _keys(span: KeySpan, first_key: gl.tensor, RUN: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    """Rounded down to their runs, in a way that shows LLVM which are equal."""
    keys = first_key + (_offsets(C) & -RUN)
    return gl.minimum(gl.maximum(keys, span.first & -RUN), (span.end - 1) & -RUN)


@gluon.jit
def look_up(source: Source, first_key: gl.tensor, C: gl.constexpr) -> Lookup:
    table = source.table
    entries, places = page_and_place(table.pool, _keys(source.span, first_key, C.key_alignment, C))
    row = table.data + source.number * table.batch_stride
    return Lookup(gl.load(row + entries * table.stride), places)


@gluon.jit
def load_rows(rows: gl.tensor, C: gl.constexpr) -> Parts:
    COLUMNS: gl.constexpr = gl.SliceLayout(0, rows.type.layout.parent)
    latent = gl.load(rows[:, None] + gl.arange(0, C.value_dim, COLUMNS)[None, :])
    rest = gl.load(rows[:, None] + gl.arange(C.value_dim, C.head_dim, COLUMNS)[None, :])
    return Parts(latent, rest)


@gluon.jit
def fetch(source: Source, lookup: Lookup, first_key: gl.tensor, C: gl.constexpr) -> Parts:
    cache, last_page = source.cache, (source.table.pool.pages - 1).to(gl.uint32)
    pages = gl.minimum(lookup.ids.to(gl.uint32), last_page).to(gl.int64)
    row_stride = cache.row_stride.to(gl.uint32)
    runs = pages * cache.page_stride + lookup.places.to(gl.uint32).to(gl.int64) * row_stride
    in_run = (_keys(source.span, first_key, 1, C) & (C.key_alignment - 1)).to(gl.uint32)
    # The selector admits no larger stride, and this makes the product one of 24 bits.
    inside = gl.multiple_of(in_run * (row_stride & 0xFFFFFF), 8).to(gl.int64)
    tile = load_rows(cache.data + source.head * cache.head_stride + runs + inside, C)
    return Parts(as_words(tile.latent), as_words(tile.rest))


@gluon.jit
def _cleared(words: gl.tensor, pages: gl.tensor) -> gl.tensor:
    pages = gl.convert_layout(pages, gl.SliceLayout(1, words.type.layout), assert_trivial=True)
    return gl.where(pages[:, None] >= 0, words, 0)


@gluon.jit
def without_missing(tile: Parts, source: Source, first_key: gl.tensor, C: gl.constexpr) -> Parts:
    keys = _keys(source.span, first_key, C.key_alignment, C)
    pages, _ = find_keys(source.table, source.number, keys, source.span.end)
    return Parts(_cleared(tile.latent, pages), _cleared(tile.rest, pages))


@gluon.jit
def open_ring(DTYPE: gl.constexpr, C: gl.constexpr) -> Parts:
    LATENT: gl.constexpr = layouts.keys_in_lds(C.value_dim, C)
    REST: gl.constexpr = layouts.keys_in_lds(C.rest_width, C)
    return Parts(
        gl.allocate_shared_memory(DTYPE, [C.stages, C.tile_keys, C.value_dim], LATENT),
        gl.allocate_shared_memory(DTYPE, [C.tile_keys, C.rest_width], REST),
    )


@gluon.jit
def next_slot(slot: gl.tensor, C: gl.constexpr) -> gl.tensor:
    return gl.where(slot == C.stages - 1, 0, slot + 1) if C.stages > 1 else slot


@gluon.jit
def land(ring: Parts, slot: gl.tensor, tile: Parts, C: gl.constexpr) -> None:
    DTYPE: gl.constexpr = ring.latent.dtype
    STORED: gl.constexpr = DTYPE if C.fp8 == "none" else gl.int8
    ring.latent.index(slot).store(widen(_from_words(tile.latent, STORED), DTYPE, C))
    ring.rest.store(widen(_from_words(tile.rest, STORED), DTYPE, C))


@gluon.jit
def read_keys(buffer: gl.shared_memory_descriptor, C: gl.constexpr) -> gl.tensor:
    return buffer.permute([1, 0]).load(layouts.operand("keys", C))


@gluon.jit
def read_rests(queries: gl.shared_memory_descriptor, ring: Parts, C: gl.constexpr) -> gl.tuple:
    """Of Q and K, for the next step to start with."""
    keys = read_keys(ring.rest, C).permute([1, 0])
    return as_words(queries.load(layouts.operand("queries", C))), as_words(keys)


@gluon.jit
def as_operands(rests: gl.tuple, DTYPE: gl.constexpr, C: gl.constexpr) -> gl.tuple:
    queries, keys = _from_words(rests[0], DTYPE), _from_words(rests[1], DTYPE).permute([1, 0])
    return (
        gl.convert_layout(queries, layouts.operand("queries", C), assert_trivial=True),
        gl.convert_layout(keys, layouts.operand("keys", C), assert_trivial=True),
    )


@gluon.jit
def read_values(ring: Parts, slot: gl.tensor, C: gl.constexpr) -> gl.tensor:
    buffer = ring.latent.index(slot)
    if C.chip.transposes_reads:
        values = buffer.load(layouts.operand("values", C))
    else:
        values = as_words(buffer.load(layouts.values_by_rows(C)))
    return values


@gluon.jit
def as_operand(values: gl.tensor, DTYPE: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    """In the order of columns that `in_column_order` undoes."""
    if not C.chip.transposes_reads:
        vectors = _from_words(values, DTYPE).reshape([C.tile_keys, C.value_dim // 8, 8])
        values = vectors.permute([0, 2, 1]).reshape([C.tile_keys, C.value_dim])
        values = gl.convert_layout(values, layouts.operand("values", C), assert_trivial=True)
    return values


@gluon.jit
def in_column_order(total: gl.tensor, C: gl.constexpr) -> gl.tensor:
    if not C.chip.transposes_reads:
        total = total.reshape([C.tile_rows, 8, C.value_dim // 8]).permute([0, 2, 1])
        total = total.reshape([C.tile_rows, C.value_dim])
    return total

"""Copies a bias into the cells of `bias_cells.py`, and notes what each granule does."""

import triton
import triton.language as tl

from ..arguments import Batch, Bias, BiasCells, symbol_of
from .bias_cells import SIDE
from .scores import bias_of_head

EIGHTHS = tl.constexpr(8)  # A workgroup writes one byte of each of a run's words.
STEPS = tl.constexpr(4)  # at a time, which gives a product its least width
LENGTH = STEPS * SIDE


@triton.jit
def _either(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return left | right


@triton.jit
def _counts(bias: Bias, batch: Batch) -> tuple[tl.tensor, tl.tensor]:
    """Of the rows and the keys. A dimension that is broadcast fills its one cell."""
    rows = tl.where(bias.row_stride == 0, SIDE, batch.shape.queries)
    return rows, tl.where(bias.key_stride == 0, SIDE, batch.shape.keys)


@triton.jit
def _load(
    bias: Bias,
    batch: Batch,
    run: tl.tensor,
    first_step: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The cells of some steps, as rows by keys, with zeros outside; and which elements exist."""
    own, across = run * SIDE + tl.arange(0, SIDE), first_step * SIDE + tl.arange(0, LENGTH)
    rows, keys = (
        (across[:, None], own[None, :]) if C.is_over_keys else (own[:, None], across[None, :])
    )
    row_count, key_count = _counts(bias, batch)
    if C.bias_layout == "aligned":
        VECTOR: tl.constexpr = 128 // bias.data.dtype.element_ty.primitive_bitwidth
        key_count, offsets = key_count // VECTOR * VECTOR, keys
    else:
        offsets = keys * bias.key_stride
    exists = (rows < row_count) & (keys < key_count)
    if C.bias_layout == "keys":
        tile = tl.load(bias.data + offsets, keys < key_count, 0).broadcast_to(exists.shape)
    elif C.bias_layout == "aligned":
        tile = tl.load(bias.data + rows * bias.row_stride + offsets, exists, 0)
    else:  # Knowing no stride, Triton spreads the lanes along the first axis.
        places = tl.trans(offsets) + tl.trans(rows) * bias.row_stride
        tile = tl.trans(tl.load(bias.data + places, tl.trans(exists), 0))
    return tile, exists


@triton.jit
def _bits_of(cells: BiasCells, steps: tl.tensor, shows: tl.tensor, changes: tl.tensor) -> tl.tensor:
    """One for each granule of an eighth that shows a score, and 8 higher if it changes any."""
    bit = 1 << (steps >> cells.shift - 6 & 7)
    return tl.reduce(tl.where(shows, bit, 0) | tl.where(changes, bit << 8, 0), None, _either)


@triton.jit
def _cell_at(cells: BiasCells, pair: tl.tensor, run: tl.tensor, steps: tl.tensor) -> tl.tensor:
    return (pair * cells.steps + steps) * cells.runs + run


@triton.jit
def _pack_floats(
    bias: Bias,
    cells: BiasCells,
    batch: Batch,
    pair: tl.tensor,
    run: tl.tensor,
    first_step: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    tile, exists = _load(bias, batch, run, first_step, C)
    across = first_step + tl.arange(0, LENGTH) // SIDE
    if C.is_over_keys:
        packed, across = tile.reshape(LENGTH // 4, 4, SIDE).permute(0, 2, 1), across[:, None]
    else:
        packed, across = tile.reshape(SIDE, LENGTH // 4, 4).permute(1, 0, 2), across[None, :]
    steps = first_step + tl.arange(0, STEPS)[:, None]
    corners = cells.data + _cell_at(cells, pair, run, steps) * (SIDE * SIDE)
    places = corners + tl.arange(0, SIDE * SIDE)[None, :]
    tl.store(places, packed.reshape(STEPS, SIDE * SIDE), steps < cells.steps)
    return _bits_of(cells, across, exists & (tile != float("-inf")), tile != 0.0)


@triton.jit
def _gathered(tile: tl.tensor, halves: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A product with powers of two gathers each 16 bits, whichever lanes hold them."""
    ones, across = tl.where(tile != 0, 1.0, 0.0).to(tl.float16), tl.arange(0, LENGTH)[:, None]
    exponents = tl.where(across >> 4 == halves, (across & 15) + 15 << 10, 0)
    powers = exponents.to(tl.int16).to(tl.float16, bitcast=True)
    # From 2^23 on, an fp32's low bits count the ones.
    total = tl.full([SIDE, 4 * STEPS], 2.0**23, tl.float32)
    total = tl.dot(tl.trans(ones) if C.is_over_keys else ones, powers, total)
    return total.to(tl.int32, bitcast=True) & 0xFFFF


@triton.jit
def _pack_bits(
    bias: Bias,
    cells: BiasCells,
    batch: Batch,
    pair: tl.tensor,
    run: tl.tensor,
    first_step: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    halves = tl.arange(0, 4 * STEPS)[None, :]
    rows, keys = _counts(bias, batch)
    if C.bias_layout == "keys" and not C.is_over_keys:
        bits = tl.arange(0, 16)[:, None]
        across = first_step * SIDE + halves * 16 + bits
        is_kept = tl.load(bias.data + across * bias.key_stride, across < keys, 0) != 0
        packed = tl.sum(tl.where(is_kept, 1 << bits, 0), 0, keep_dims=True)
    else:
        packed = _gathered(_load(bias, batch, run, first_step, C)[0], halves, C)

    own, steps = tl.arange(0, SIDE)[:, None], first_step + halves // 4
    words = (_cell_at(cells, pair, run, steps) * 2 + halves // 2 % 2) * SIDE + own
    places = cells.data.to(tl.pointer_type(tl.int16)) + (words * 2 + halves % 2)
    tl.store(places, packed.to(tl.int16), steps < cells.steps)

    own_count, length = (keys, rows) if C.is_over_keys else (rows, keys)
    count = tl.minimum(tl.maximum(length - first_step * SIDE - halves * 16, 0), 16)
    possible = tl.where(run * SIDE + own < own_count, (1 << count) - 1, 0)
    return _bits_of(cells, steps, packed & possible != 0, packed & possible != possible)


@triton.jit(repr=symbol_of)
def pack_bias(bias: Bias, bias_cells: BiasCells, batch: Batch, C: tl.constexpr) -> None:
    cells, index = bias_cells, (bias_cells.first_workgroup + tl.program_id(0)).to(tl.uint32)
    # Of a short bias only the first eighths have work, and every XCD should get some of those.
    runs = (cells.batch * cells.heads * cells.runs).to(tl.uint32)
    eighth, number = (index // runs).to(tl.int32), (index % runs).to(tl.int32)
    pair, run = number // cells.runs, number % cells.runs
    head = bias_of_head(bias, pair // cells.heads, pair % cells.heads)
    pair, number = pair.to(tl.int64), number.to(tl.int64)
    begin = eighth << cells.shift - 3
    end = tl.minimum(eighth + 1 << cells.shift - 3, cells.steps)
    flags = begin * 0
    for step in range(begin, end, STEPS):
        if C.adds_bias:
            flags |= _pack_floats(head, cells, batch, pair, run, step, C)
        else:
            flags |= _pack_bits(head, cells, batch, pair, run, step, C)
    words = tl.arange(0, 2)
    tl.store(cells.granules + (number * 2 + words) * EIGHTHS + eighth, flags >> 8 * words)

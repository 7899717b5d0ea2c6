"""Copies a bias into the cells of `bias_cells.py`, and notes what each granule does."""

import triton
import triton.language as tl

from ..arguments import Batch, Bias, BiasCells, symbol_of
from .bias_cells import SIDE
from .scores import bias_of_head

EIGHTHS = tl.constexpr(8)  # A workgroup writes one byte of each of a run's words.


@triton.jit
def _either(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return left | right


@triton.jit
def _load(
    bias: Bias, batch: Batch, rows: tl.tensor, keys: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Also gives which elements exist. A dimension that is broadcast fills its one cell.

    If the rows are all alike, these have one.
    """
    row_count = tl.where(bias.row_stride == 0, SIDE, batch.shape.queries)
    key_count = tl.where(bias.key_stride == 0, SIDE, batch.shape.keys)
    # In vectors, a lane would hold many keys of one row, and a word would cross the lanes.
    if C.bias_layout == "aligned" and (C.adds_bias or not C.is_over_keys):
        VECTOR: tl.constexpr = 128 // bias.data.dtype.element_ty.primitive_bitwidth
        key_count, offsets = key_count // VECTOR * VECTOR, keys
    else:
        offsets = keys * bias.key_stride
    exists = keys < key_count
    if C.bias_layout != "keys":
        exists, offsets = exists & (rows < row_count), offsets + rows * bias.row_stride
    return tl.load(bias.data + offsets, exists, 0), exists


@triton.jit
def _pack_steps(
    bias: Bias,
    cells: BiasCells,
    batch: Batch,
    pair: tl.tensor,
    run: tl.tensor,
    first_step: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """Gives a bit for each granule that shows a score, and 8 bits higher one if it changes any."""
    N: tl.constexpr = 4 if C.adds_bias else 32
    GROUPS: tl.constexpr = C.tile_keys // N
    WITHIN: tl.constexpr = 0 if C.is_over_keys else 2  # The keys lie along the last axis.
    groups = tl.arange(0, GROUPS)
    own, within = run * SIDE + tl.arange(0, SIDE), tl.arange(0, N)
    own = own[None, None, :] if C.is_over_keys else own[:, None, None]
    within = within[:, None, None] if C.is_over_keys else within[None, None, :]
    across = first_step * SIDE + groups[None, :, None] * N + within
    if C.is_over_keys:
        tile, exists = _load(bias, batch, across, own, C)
    else:
        tile, exists = _load(bias, batch, own, across, C)

    steps = first_step + groups // (SIDE // N)
    starts = ((pair * cells.steps + steps) * cells.runs + run) * (SIDE // N) + groups % (SIDE // N)
    bits = 1 << (steps >> cells.shift - 6 & 7)
    if C.adds_bias:
        found = tl.where(exists & (tile != float("-inf")), 1, 0) | tl.where(tile != 0.0, 256, 0)
        found = tl.reduce(found, WITHIN, _either)
        packed = tile.permute(1, 2, 0) if C.is_over_keys else tile.permute(1, 0, 2)
        packed, data = packed.broadcast_to(GROUPS, SIDE, N).reshape(GROUPS, SIDE * N), cells.data
    else:
        ones = 1 << within if tile.shape[WITHIN] > 1 else -1
        packed = tl.sum(tl.where(tile != 0, ones, 0), WITHIN)
        possible = tl.sum(tl.where(exists, ones, 0), WITHIN)
        found = tl.where(packed != 0, 1, 0) | tl.where(packed != possible, 256, 0)
        packed = (packed if C.is_over_keys else tl.trans(packed)).broadcast_to(GROUPS, SIDE)
        data = cells.data.to(tl.pointer_type(tl.int32))
    places = starts[:, None] * packed.shape[1] + tl.arange(0, packed.shape[1])[None, :]
    tl.store(data + places, packed, (steps < cells.steps)[:, None])
    return found * (bits[:, None] if C.is_over_keys else bits[None, :])


@triton.jit(repr=symbol_of)
def pack_bias(bias: Bias, bias_cells: BiasCells, batch: Batch, C: tl.constexpr) -> None:
    cells, index = bias_cells, bias_cells.first_workgroup + tl.program_id(0)
    # Of a short bias only the first eighths have work, and every XCD should get some of those.
    runs = cells.batch.to(tl.int64) * cells.heads * cells.runs
    eighth, number = (index // runs).to(tl.int32), index % runs
    pair, run = number // cells.runs, (number % cells.runs).to(tl.int32)
    head = bias_of_head(bias, pair // cells.heads, pair % cells.heads)
    begin = eighth << cells.shift - 3
    end = tl.minimum(eighth + 1 << cells.shift - 3, cells.steps)
    flags = begin * 0
    if begin < end:
        found = _pack_steps(head, cells, batch, pair, run, begin, C)
        for step in range(begin + C.tile_keys // SIDE, end, C.tile_keys // SIDE):
            found |= _pack_steps(head, cells, batch, pair, run, step, C)
        flags = tl.reduce(found, None, _either)
    words = tl.arange(0, 2)
    tl.store(cells.granules + (number * 2 + words) * EIGHTHS + eighth, flags >> 8 * words)

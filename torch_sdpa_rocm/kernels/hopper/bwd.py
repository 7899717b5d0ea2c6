"""All three gradients in one pass, with five matrix products, in persistent workgroups.

A work tile is one tile of keys over all rows that see it. Its share of dQ is added to an fp32
buffer, in whatever order the work tiles run. Beside the warps that compute, one each schedules,
loads, writes and finishes the tiles that no work tile does.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..arguments import (
    Alibi,
    Batch,
    BiasCells,
    Dropout,
    FloatRows,
    Progress,
    Queue,
    Rows,
    RowValues,
    Scoring,
    symbol_of,
)
from ..common.gluon_scores import Modifiers
from .bwd_buffers import close_buffers, open_buffers
from .bwd_finisher import finish_tiles
from .bwd_keys import compute_keys
from .bwd_loader import load_tiles
from .bwd_order import GROUP_KEYS, Gradients, tile_scheduled_at
from .bwd_writer import empty_outlets
from .scheduler import GROUP_REGISTERS, HELPER_REGISTERS, schedule_tiles


@gluon.jit(repr=symbol_of)
def bwd_hopper(
    query: Rows,
    key: Rows,
    value: Rows,
    grad_output: Rows,
    dq_accum: FloatRows,
    grad_query: Rows,
    grad_key: Rows,
    grad_value: Rows,
    shifts: RowValues,
    deltas: RowValues,
    batch: Batch,
    scoring: Scoring,
    queue: Queue,
    progress: Progress,
    bias_cells: BiasCells,
    dropout: Dropout,
    alibi: Alibi,
    C: gl.constexpr,
) -> None:
    """`dq_accum` gets dQ without its scale."""
    ORDER: gl.constexpr = tile_scheduled_at
    HELPER: gl.constexpr = HELPER_REGISTERS
    buffers = open_buffers(query.data.dtype.element_ty, C)
    gradients = Gradients(grad_query, grad_key, grad_value)
    shape, of = batch.shape, Modifiers(scoring, bias_cells, alibi, dropout)
    if C.tile_rows == GROUP_KEYS:
        gl.warp_specialize(
            [
                (compute_keys, (buffers, batch, of, grad_key, 0, C)),
                (
                    load_tiles,
                    (buffers, query, key, value, grad_output, shifts, deltas, shape, of, C),
                ),
                (schedule_tiles, (buffers.work_tiles, batch, bias_cells, queue, ORDER, True, C)),
                (empty_outlets, (buffers, dq_accum, gradients, progress, shape, C)),
                (finish_tiles, (buffers, batch, dq_accum, gradients, progress, of, C)),
            ],
            [1, 1, 1, 1],
            [HELPER, HELPER, HELPER, HELPER],
        )
    else:
        gl.warp_specialize(
            [
                (compute_keys, (buffers, batch, of, grad_key, 0, C)),
                (compute_keys, (buffers, batch, of, grad_key, 1, C)),
                (
                    load_tiles,
                    (buffers, query, key, value, grad_output, shifts, deltas, shape, of, C),
                ),
                (schedule_tiles, (buffers.work_tiles, batch, bias_cells, queue, ORDER, True, C)),
                (empty_outlets, (buffers, dq_accum, gradients, progress, shape, C)),
                (finish_tiles, (buffers, batch, dq_accum, gradients, progress, of, C)),
            ],
            [4, 1, 1, 1, 1],
            [GROUP_REGISTERS, HELPER, HELPER, HELPER, HELPER],
        )
    close_buffers(buffers)

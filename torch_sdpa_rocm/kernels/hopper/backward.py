"""All three gradients in one pass, with five matrix products, in workgroups that stay resident.

A job is one tile of keys over all rows that see it. Its share of dQ is added to an fp32 buffer, in
whatever order the jobs run. Beside the warps that compute, one each deals jobs, loads, writes and
finishes the tiles that no job does.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..arguments import (
    Band,
    FloatRows,
    PerBatch,
    Queue,
    Rows,
    RowValues,
    Scoring,
    Shape,
    Slice,
    Tally,
    symbol_of,
)
from ..schedule import Batch
from .backward_buffers import close_buffers, open_buffers
from .backward_finisher import finish_tiles
from .backward_jobs import GROUP_KEYS, Gradients, tile_dealt_at
from .backward_keys import compute_keys
from .backward_loader import load_jobs
from .backward_writer import empty_outlets
from .jobs import GROUP_REGISTERS, HELPER_REGISTERS, deal_jobs


@gluon.jit(repr=symbol_of)
def backward_hopper(
    query: Rows,
    key: Rows,
    value: Rows,
    grad_output: Rows,
    accumulator: FloatRows,
    grad_query: Rows,
    grad_key: Rows,
    grad_value: Rows,
    shifts: RowValues,
    deltas: RowValues,
    key_lengths: PerBatch,
    query_lengths: PerBatch,
    key_starts: PerBatch,
    diagonal_offsets: PerBatch,
    band: Band,
    scoring: Scoring,
    shape: Shape,
    work: Slice,
    queue: Queue,
    tally: Tally,
    C: gl.constexpr,
) -> None:
    """`accumulator` gets dQ without its scale."""
    ORDER: gl.constexpr = tile_dealt_at
    HELPER: gl.constexpr = HELPER_REGISTERS
    buffers = open_buffers(query.data.dtype.element_ty, C)
    gradients = Gradients(grad_query, grad_key, grad_value)
    batch = Batch(key_lengths, query_lengths, key_starts, diagonal_offsets, band, shape, work)
    heads = shape.heads_per_key_head
    if C.tile_rows == GROUP_KEYS:
        gl.warp_specialize(
            [
                (compute_keys, (buffers, heads, scoring, 0, C)),
                (load_jobs, (buffers, query, key, value, grad_output, shifts, deltas, shape, C)),
                (deal_jobs, (buffers.jobs, batch, queue, ORDER, True, C)),
                (empty_outlets, (buffers, accumulator, gradients, tally, shape, C)),
                (finish_tiles, (buffers, batch, accumulator, gradients, tally, scoring, C)),
            ],
            [1, 1, 1, 1],
            [HELPER, HELPER, HELPER, HELPER],
        )
    else:
        gl.warp_specialize(
            [
                (compute_keys, (buffers, heads, scoring, 0, C)),
                (compute_keys, (buffers, heads, scoring, 1, C)),
                (load_jobs, (buffers, query, key, value, grad_output, shifts, deltas, shape, C)),
                (deal_jobs, (buffers.jobs, batch, queue, ORDER, True, C)),
                (empty_outlets, (buffers, accumulator, gradients, tally, shape, C)),
                (finish_tiles, (buffers, batch, accumulator, gradients, tally, scoring, C)),
            ],
            [4, 1, 1, 1, 1],
            [GROUP_REGISTERS, HELPER, HELPER, HELPER, HELPER],
        )
    close_buffers(buffers)

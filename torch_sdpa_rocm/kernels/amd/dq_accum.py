"""The kernels around `bwd_one_pass`, which adds dQ up in an fp32 buffer."""

import triton
import triton.language as tl

from ..arguments import (
    Batch,
    Bias,
    Dropout,
    FloatRows,
    RedoFlags,
    Residual,
    Rows,
    RowValues,
    Scoring,
    Sinks,
    StridedValues,
    symbol_of,
)
from ..common.gradients import Saved, load_logsumexps
from ..common.one_pass import Extras, preprocess_tile, store_redo_flag
from ..common.schedule import query_rows, work_tile_at
from ..common.sinks import has_sinks
from ..common.tiles import load_tile, store_tile, zero_tile


@triton.jit(repr=symbol_of)
def bwd_prepare(
    output: Rows,
    residual: Residual,
    grad_output: Rows,
    dq_accum: FloatRows,
    grad_query: Rows,
    logsumexp: tl.tensor,
    grad_logsumexp: StridedValues,
    shifts: RowValues,
    deltas: RowValues,
    redo_flags: RedoFlags,
    query: Rows,
    bias: Bias,
    dropout: Dropout,
    sinks: Sinks,
    lse_delta: tl.tensor,
    batch: Batch,
    C: tl.constexpr,
) -> None:
    """Writes each live row's LSE and delta, and clears its sums.

    Where there are none, it clears dQ in each tile with a row that may have no key.
    """
    work = work_tile_at(tl.program_id(0), batch, batch.grid, False, C)
    saved = Saved(output, residual, logsumexp, grad_output, grad_logsumexp)
    has_sums = dq_accum.data.to(tl.int64) != 0
    extras = Extras(query, bias, dropout, sinks, lse_delta)
    flag = preprocess_tile(saved, extras, shifts, deltas, dq_accum, has_sums, work, batch.shape, C)
    store_redo_flag(flag, redo_flags, batch, C)
    if not has_sums:
        logsumexps = load_logsumexps(saved, work, batch.shape, C.tile_rows)
        lacks_keys = (logsumexps == float("-inf")) | has_sinks(sinks)
        grads = query_rows(grad_query, work, work.head, work.first, work.queries)
        if tl.max((lacks_keys & (tl.arange(0, C.tile_rows) < grads.rows)).to(tl.int32)) != 0:
            store_tile(grads, zero_tile(C.tile_rows, C.head_dim), C.head_dim)


@triton.jit(repr=symbol_of)
def bwd_round_dq(
    dq_accum: FloatRows, grad_query: Rows, batch: Batch, scoring: Scoring, C: tl.constexpr
) -> None:
    """Scales and rounds the sums, and writes zeros to the padded rows."""
    work = work_tile_at(tl.program_id(0), batch, batch.grid, False, C)
    sums = query_rows(dq_accum, work, work.head, work.first, work.sequence.query_length)
    tile = load_tile(sums, 0, C.tile_rows, C.head_dim, True) * scoring.scale
    store_tile(query_rows(grad_query, work, work.head, work.first, work.queries), tile, C.head_dim)

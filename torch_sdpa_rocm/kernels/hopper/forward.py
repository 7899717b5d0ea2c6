"""Forward, in workgroups that stay resident: a warp each deals, loads and clears the padding."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..arguments import Band, PerBatch, Queue, Residual, Rows, Scoring, Shape, Slice, symbol_of
from ..chaining import await_earlier_kernel
from ..schedule import Batch, logsumexps_of_tile, query_rows, tiles_per_head
from .channel import along_lanes
from .forward_loader import GROUP_ROWS, close_buffers, load_jobs, open_buffers
from .forward_rows import Results, compute_rows
from .jobs import GROUP_REGISTERS, HELPER_REGISTERS, clear_tile, deal_jobs, is_empty, job_at


@gluon.jit
def _clear_padding(batch: Batch, results: Results, C: gl.constexpr) -> None:
    await_earlier_kernel()
    tiles = tiles_per_head(batch.shape, False, C)
    for index in range(gl.program_id(0), batch.work.pairs * tiles, gl.num_programs(0)):
        job = job_at(index, batch, False, C)
        if is_empty(job):
            place = job.place
            clear_tile(query_rows(results.output, place, place.head, place.first, place.queries), C)
            rows = gl.arange(0, C.tile_rows, along_lanes(1))
            logsumexps = logsumexps_of_tile(results.logsumexp, place, batch.shape) + rows
            gl.store(logsumexps, float("-inf"), place.first + rows < place.queries)


@gluon.jit
def _in_order(index: gl.tensor, batch: Batch, C: gl.constexpr) -> gl.tensor:
    return index


@gluon.jit(repr=symbol_of)
def forward_hopper(
    query: Rows,
    key: Rows,
    value: Rows,
    output: Rows,
    logsumexp: gl.tensor,
    residual: Residual,
    key_lengths: PerBatch,
    query_lengths: PerBatch,
    key_starts: PerBatch,
    diagonal_offsets: PerBatch,
    band: Band,
    scoring: Scoring,
    shape: Shape,
    work: Slice,
    queue: Queue,
    C: gl.constexpr,
) -> None:
    ORDER: gl.constexpr = _in_order
    buffers = open_buffers(query.data.dtype.element_ty, C)
    results = Results(output, logsumexp, residual)
    batch = Batch(key_lengths, query_lengths, key_starts, diagonal_offsets, band, shape, work)
    if C.tile_rows == GROUP_ROWS:
        gl.warp_specialize(
            [
                (compute_rows, (buffers, results, scoring, shape, 0, C)),
                (load_jobs, (buffers, query, key, value, shape, C)),
                (deal_jobs, (buffers.jobs, batch, queue, ORDER, False, C)),
                (_clear_padding, (batch, results, C)),
            ],
            [1, 1, 1],
            [HELPER_REGISTERS, HELPER_REGISTERS, HELPER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (compute_rows, (buffers, results, scoring, shape, 0, C)),
                (compute_rows, (buffers, results, scoring, shape, 1, C)),
                (load_jobs, (buffers, query, key, value, shape, C)),
                (deal_jobs, (buffers.jobs, batch, queue, ORDER, False, C)),
                (_clear_padding, (batch, results, C)),
            ],
            [4, 1, 1, 1],
            [GROUP_REGISTERS, HELPER_REGISTERS, HELPER_REGISTERS, HELPER_REGISTERS],
        )
    close_buffers(buffers)

"""Forward, in workgroups that stay resident: one warp deals jobs, one loads, the rest compute."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..arguments import Band, PerBatch, Queue, Rows, Scoring, Shape, Slice, symbol_of
from ..schedule import Batch, Place, logsumexps_of_tile, query_rows
from .channel import along_lanes
from .forward_loader import GROUP_ROWS, load_jobs, open_buffers
from .forward_rows import Results, compute_rows
from .jobs import GROUP_REGISTERS, HELPER_REGISTERS, clear_tile, deal_jobs


@gluon.jit
def _clear_rows(results: Results, place: Place, shape: Shape, C: gl.constexpr) -> None:
    clear_tile(query_rows(results.output, place, place.head, place.first, place.queries), C)
    rows = gl.arange(0, C.tile_rows, along_lanes(1))
    logsumexps = logsumexps_of_tile(results.logsumexp, place, shape) + rows
    gl.store(logsumexps, float("-inf"), place.first + rows < place.queries)


@gluon.jit(repr=symbol_of)
def forward_hopper(
    query: Rows,
    key: Rows,
    value: Rows,
    output: Rows,
    logsumexp: gl.tensor,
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
    CLEAR: gl.constexpr = _clear_rows
    buffers = open_buffers(query.data.dtype.element_ty, C)
    results = Results(output, logsumexp)
    batch = Batch(key_lengths, query_lengths, key_starts, diagonal_offsets, band, shape, work)
    if C.tile_rows == GROUP_ROWS:
        gl.warp_specialize(
            [
                (compute_rows, (buffers, results, scoring, shape, 0, C)),
                (load_jobs, (buffers, query, key, value, shape, C)),
                (deal_jobs, (buffers.jobs, batch, queue, results, CLEAR, False, C)),
            ],
            [1, 1],
            [HELPER_REGISTERS, HELPER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (compute_rows, (buffers, results, scoring, shape, 0, C)),
                (compute_rows, (buffers, results, scoring, shape, 1, C)),
                (load_jobs, (buffers, query, key, value, shape, C)),
                (deal_jobs, (buffers.jobs, batch, queue, results, CLEAR, False, C)),
            ],
            [4, 1, 1],
            [GROUP_REGISTERS, HELPER_REGISTERS, HELPER_REGISTERS],
        )

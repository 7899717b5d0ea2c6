"""All three gradients in one pass, with five matrix products.

A job is one tile of keys over all rows that see it, on the transposed scores as in `backward_keys`.
Its share of dQ is added to an fp32 buffer, in whatever order the jobs run. Each product is started
before the arithmetic that does not need it, so that the two overlap.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.language import condition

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
    symbol_of,
)
from ..bounds import transposed
from ..gradients import recompute_weights
from ..mask import key_is_kept, mask_columns, visible_range
from ..schedule import Place, key_rows
from .backward_jobs import (
    Buffers,
    Job,
    corner_of,
    first_step,
    from_message,
    is_part_of,
    open_buffers,
    step_after,
)
from .backward_loader import Sources, load_jobs
from .channel import await_filled, next_turn, receive
from .copy_engine import barrier, describe, start_adding, swizzled

LOADER_REGISTERS = gl.constexpr(24)


@gluon.constexpr_function
def _product_layout(warps_down: int, warps_across: int, columns: int) -> Any:
    shape = [16, columns // warps_across, 16]
    return gl.NVMMADistributedLayout([3, 0], [warps_down, warps_across], shape)


@gluon.constexpr_function
def _memory_layout(width: int, warps: int) -> Any:
    return gl.BlockedLayout([1, 8], [256 // width, width // 8], [warps, 1], [1, 0])


@gluon.jit
def _zeros(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, COLUMNS], gl.float32, LAYOUT)


@gluon.jit
def _tile(tiles: gl.shared_memory_descriptor, slot: gl.tensor) -> gl.shared_memory_descriptor:
    return tiles.index(slot).reshape([tiles.shape[4], tiles.shape[5]])


@gluon.jit
def _store(gradient: Rows, place: Place, tile: gl.tensor) -> None:
    layout: gl.constexpr = _memory_layout(tile.shape[1], gl.num_warps())
    rows = gl.arange(0, tile.shape[0], gl.SliceLayout(1, layout))[:, None]
    columns = gl.arange(0, tile.shape[1], gl.SliceLayout(0, layout))[None, :]
    matrix = key_rows(gradient, place, place.head, place.first, place.keys)
    rounded = gl.convert_layout(tile.to(matrix.data.dtype.element_ty), layout)
    gl.store(matrix.data + (rows * matrix.row_stride + columns), rounded, rows < matrix.rows)


@gluon.jit
def _clear_rows_before(tile: gl.shared_memory_descriptor, end: gl.tensor) -> None:
    layout: gl.constexpr = _memory_layout(tile.shape[1], gl.num_warps())
    rows = gl.arange(0, tile.shape[0], gl.SliceLayout(1, layout))[:, None]
    tile.store(gl.where(rows < end, 0.0, tile.load(layout)).to(tile.dtype))


@gluon.jit
def _mask(weights: gl.tensor, place: Place, first_key: gl.tensor, row: gl.tensor) -> gl.tensor:
    sequence = place.sequence
    keys = first_key + gl.arange(0, weights.shape[0], gl.SliceLayout(1, weights.type.layout))
    start, end = visible_range(transposed(sequence), keys)
    end = gl.where(key_is_kept(keys, sequence.key_start, sequence.key_length), end, 0)
    rows = gl.arange(0, weights.shape[1], gl.SliceLayout(0, weights.type.layout))
    return mask_columns(weights, rows, start - row, end - row, 0.0)


@gluon.jit
def _as_left_operand(tile: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(tile, gl.DotOperandLayout(0, like.type.layout, 2), assert_trivial=True)


@gluon.jit
def _start_product(
    left: gl.shared_memory_descriptor, right: gl.shared_memory_descriptor, LAYOUT: gl.constexpr
) -> gl.base_value:
    unused = _zeros(left.shape[0], right.shape[1], LAYOUT)
    return warpgroup_mma(left, right, unused, use_acc=False, is_async=True)


@gluon.jit
def _visit_rows(
    job: Job,
    turn: gl.tensor,
    buffers: Buffers,
    accumulator: tma.tensor_descriptor,
    query_grad_tiles: gl.shared_memory_descriptor,
    heads: gl.tensor,
    scoring: Scoring,
    C: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    KEYS: gl.constexpr = C.tile_rows
    ROWS: gl.constexpr = C.tile_keys
    WIDTH: gl.constexpr = C.head_dim
    dtype: gl.constexpr = buffers.key_tiles.dtype
    of_scores: gl.constexpr = _product_layout(gl.num_warps(), 1, ROWS)
    of_query_grads: gl.constexpr = _product_layout(ROWS // 16, gl.num_warps() * 16 // ROWS, WIDTH)
    score_grad_tiles = gl.allocate_shared_memory(dtype, [1, KEYS, ROWS], swizzled(dtype))

    # dQ mixes the keys, so padded ones must be zeros, and their tile is masked throughout.
    sequence, first_key, span = job.place.sequence, job.place.first, job.span
    if first_key < sequence.key_start:
        _clear_rows_before(_tile(buffers.key_tiles, 0), sequence.key_start - first_key)
        _clear_rows_before(_tile(buffers.value_tiles, 0), sequence.key_start - first_key)
        fence_async_shared()
        barrier()
    is_whole = (sequence.key_start <= first_key) & (first_key + KEYS <= sequence.key_length)
    interior_end = gl.where(is_whole, span.interior_end, span.interior_begin)

    key_total = _zeros(KEYS, WIDTH, _product_layout(gl.num_warps(), 1, WIDTH))
    value_total = key_total
    step, earlier_slot = first_step(job, heads), turn * 0 - 1
    while is_part_of(step, job, heads):
        # Were it plainly 0, each operand's address would hold two registers for the whole loop.
        zero = (step.head < 0).to(gl.int32)
        key_tile, score_grad_tile = _tile(buffers.key_tiles, zero), score_grad_tiles.index(zero)
        slot = await_filled(buffers.step_ring, turn)
        query_tile, grad_tile = _tile(buffers.query_tiles, slot), _tile(buffers.grad_tiles, slot)
        scores = _start_product(key_tile, query_tile.permute([1, 0]), of_scores)
        weight_grads = _start_product(
            _tile(buffers.value_tiles, zero), grad_tile.permute([1, 0]), of_scores
        )

        shift = buffers.shifts.index(slot).load(gl.SliceLayout(0, of_scores))[None, :]
        weights = recompute_weights(warpgroup_mma_wait(1, deps=[scores]), shift, scoring, C)
        if (step.row < span.interior_begin) | (step.row >= interior_end):
            weights = _mask(weights, job.place, first_key + zero, step.row)
        rounded = _as_left_operand(weights.to(dtype), value_total)
        value_sum = warpgroup_mma(rounded, grad_tile, value_total, is_async=True)

        delta = buffers.deltas.index(slot).load(gl.SliceLayout(0, of_scores))[None, :]
        score_grads = (weights * (warpgroup_mma_wait(1, deps=[weight_grads]) - delta)).to(dtype)
        score_grad_tile.store(score_grads)
        fence_async_shared()
        tma.store_wait(0)
        barrier()
        # Past the barrier, no warp still reads the step before this one.
        mbarrier.arrive(buffers.step_ring.emptied.index(earlier_slot), pred=earlier_slot >= 0)
        query_grads = _start_product(score_grad_tile.permute([1, 0]), key_tile, of_query_grads)
        score_grads = _as_left_operand(score_grads, key_total)
        key_sum = warpgroup_mma(score_grads, query_tile, key_total, is_async=True)

        query_grads, value_total, _ = warpgroup_mma_wait(1, deps=[query_grads, value_sum, rounded])
        _tile(query_grad_tiles, 0).store(query_grads)
        fence_async_shared()
        barrier()
        start_adding(accumulator, corner_of(step, job, accumulator), query_grad_tiles.index(0))
        key_total, _ = warpgroup_mma_wait(0, deps=[key_sum, score_grads])
        step, earlier_slot = step_after(step, job, C), slot
        turn = next_turn(buffers.step_ring, turn)

    mbarrier.arrive(buffers.job_ring.emptied.index(0))
    barrier()
    mbarrier.arrive(buffers.step_ring.emptied.index(earlier_slot))
    return key_total, value_total, turn


@gluon.jit
def _do_jobs(
    buffers: Buffers,
    accumulator: tma.tensor_descriptor,
    grad_key: Rows,
    grad_value: Rows,
    heads: gl.tensor,
    scoring: Scoring,
    C: gl.constexpr,
) -> None:
    shape: gl.constexpr = [1, 1, 1, 1, C.tile_keys, C.head_dim]
    query_grad_tiles = gl.allocate_shared_memory(gl.float32, shape, accumulator.layout)
    job_turn, step_turn = heads * 0, heads * 0
    message, message_turn = receive(buffers.jobs, heads * 0)
    # Addresses hoisted out of this loop would be spilled.
    while condition(message[0] >= 0, disable_licm=True):
        job = from_message(message)
        if job.span.begin == job.span.end:
            zeros = _zeros(C.tile_rows, C.head_dim, _memory_layout(C.head_dim, gl.num_warps()))
            _store(grad_key, job.place, zeros)
            _store(grad_value, job.place, zeros)
        else:
            await_filled(buffers.job_ring, job_turn)
            job_turn = next_turn(buffers.job_ring, job_turn)
            key_total, value_total, step_turn = _visit_rows(
                job, step_turn, buffers, accumulator, query_grad_tiles, heads, scoring, C
            )
            _store(grad_key, job.place, key_total * scoring.scale)
            _store(grad_value, job.place, value_total)
        message, message_turn = receive(buffers.jobs, message_turn)
    tma.store_wait(0)
    query_grad_tiles._keep_alive()


@gluon.jit(repr=symbol_of)
def backward_hopper(
    query: Rows,
    key: Rows,
    value: Rows,
    grad_output: Rows,
    accumulator: FloatRows,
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
    C: gl.constexpr,
) -> None:
    """`accumulator` gets dQ without its scale. Workgroups take jobs until the queue is empty."""
    batch, key_heads = 1 if C.packed else shape.batch, shape.heads // shape.heads_per_key_head
    sources = Sources(
        describe(query, batch, shape.heads, shape.queries, C.tile_keys, C.head_dim),
        describe(key, batch, key_heads, shape.keys, C.tile_rows, C.head_dim),
        describe(value, batch, key_heads, shape.keys, C.tile_rows, C.head_dim),
        describe(grad_output, batch, shape.heads, shape.queries, C.tile_keys, C.head_dim),
        shifts,
        deltas,
    )
    sums = describe(accumulator, batch, shape.heads, shape.queries, C.tile_keys, C.head_dim)
    buffers = open_buffers(sources.query, sources.key, C)
    gl.warp_specialize(
        [
            (_do_jobs, (buffers, sums, grad_key, grad_value, shape.heads_per_key_head, scoring, C)),
            (
                load_jobs,
                (
                    sources,
                    buffers,
                    key_lengths,
                    query_lengths,
                    key_starts,
                    diagonal_offsets,
                    band,
                    shape,
                    work,
                    queue,
                    C,
                ),
            ),
        ],
        [1],
        [LOADER_REGISTERS],
    )

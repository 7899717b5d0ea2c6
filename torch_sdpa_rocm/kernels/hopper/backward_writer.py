"""The warp of the backward kernel that sends the groups' results to memory."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..accumulator import jobs_done
from ..arguments import FloatRows, Rows, Shape, Tally
from ..schedule import Place, key_rows
from ..tiles import Matrix
from .backward_jobs import GROUP_KEYS, count_steps, first_step, has_share, rows_of, step_after
from .channel import Mailbox, await_filled, release
from .copy_engine import as_tiles_of, await_writes, describe, start_adding, start_store
from .jobs import clear_tile, exists, receive_job


class Results(NamedTuple):
    grad_key: Rows
    grad_value: Rows
    tally: Tally


@gluon.jit
def clear_keys(results: Results, place: Place, shape: Shape, C: gl.constexpr) -> None:
    gl.atomic_add(jobs_done(results.tally, place.batch, place.head, shape), 1, sem="relaxed")
    clear_tile(key_rows(results.grad_key, place, place.head, place.first, place.keys), C)
    clear_tile(key_rows(results.grad_value, place, place.head, place.first, place.keys), C)


@gluon.jit
def empty_outlets(
    jobs: Mailbox,
    outlets: gl.tuple,
    accumulator: FloatRows,
    results: Results,
    shape: Shape,
    C: gl.constexpr,
) -> None:
    GROUPS: gl.constexpr = len(outlets)
    COLUMNS: gl.constexpr = outlets[0].tiles.shape[4]
    DTYPE: gl.constexpr = results.grad_key.data.dtype.element_ty
    AT_ONCE: gl.constexpr = 2 * COLUMNS // C.head_dim  # of dV and dK, in an outlet
    sums = describe(accumulator, C.tile_keys, COLUMNS)
    gradients = (
        describe(results.grad_value, GROUP_KEYS, C.head_dim),
        describe(results.grad_key, GROUP_KEYS, C.head_dim),
    )
    heads = shape.heads_per_key_head
    # Bit g of `turns` is that of group g's outlet.
    step_turn, turns = heads * 0, heads * 0
    job, job_turn = receive_job(jobs, heads * 0)
    while exists(job):
        place, step = job.place, first_step(job, heads)
        for _ in range(count_steps(job, heads, C)):
            rows = rows_of(accumulator, step, job)
            for group in gl.static_range(GROUPS):
                if has_share(step_turn, group, C):
                    corner = rows.data + group * COLUMNS % C.head_dim
                    share = Matrix(corner, rows.row_stride, rows.rows)
                    await_filled(outlets[group].ring, turns >> group & 1)
                    start_adding(sums, share, outlets[group].tiles.index(0))
                    tma.store_wait(0)
                    release(outlets[group].ring, 0)
                    turns ^= 1 << group
            step, step_turn = step_after(step, job, C), step_turn ^ 1
        for first in gl.static_range(0, 2, AT_ONCE):
            for group in gl.static_range(GROUPS):
                tiles = as_tiles_of(outlets[group].tiles, C.head_dim, DTYPE)
                first_key = place.first + group * GROUP_KEYS
                await_filled(outlets[group].ring, turns >> group & 1)
                for slot in gl.static_range(AT_ONCE):
                    target = gradients[first + slot]
                    keys = key_rows(target.tensor, place, place.head, first_key, place.keys)
                    start_store(target, keys, tiles.index(slot))
                tma.store_wait(0)
                release(outlets[group].ring, 0)
                turns ^= 1 << group
        await_writes()
        gl.atomic_add(jobs_done(results.tally, place.batch, place.head, shape), 1, sem="release")
        job, job_turn = receive_job(jobs, job_turn)

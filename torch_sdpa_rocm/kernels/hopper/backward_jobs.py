"""What the warps of the backward kernel agree on: a job's steps, and the buffers."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..arguments import Rows
from ..schedule import query_rows
from ..tiles import Matrix
from .channel import Mailbox, Ring, along_lanes, open_mailbox, open_ring
from .copy_engine import allocate_tiles, swizzled
from .jobs import Job

GROUP_KEYS = gl.constexpr(64)


class Step(NamedTuple):
    """A tile of rows of one of the heads that share the keys."""

    head: gl.tensor
    row: gl.tensor


class Outlet(NamedTuple):
    """Takes a group's share of each step's dQ, then its dV, then its dK."""

    ring: Ring
    tiles: gl.shared_memory_descriptor


class Buffers(NamedTuple):
    jobs: Mailbox
    key_ring: Ring
    key_tiles: gl.shared_memory_descriptor
    value_tiles: gl.shared_memory_descriptor
    step_ring: Ring
    query_tiles: gl.shared_memory_descriptor
    grad_tiles: gl.shared_memory_descriptor
    shifts: gl.shared_memory_descriptor  # negated
    deltas: gl.shared_memory_descriptor
    score_grad_tiles: gl.shared_memory_descriptor  # of the even steps, and of the odd ones
    step_done: gl.shared_memory_descriptor  # a barrier between the groups
    is_loading: gl.shared_memory_descriptor  # 0 once the last job's tiles are on their way


@gluon.jit
def open_buffers(DTYPE: gl.constexpr, C: gl.constexpr) -> Buffers:
    GROUPS: gl.constexpr = C.tile_rows // GROUP_KEYS
    KEY_SLOTS: gl.constexpr = 2 if C.head_dim == 64 else 1
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    one_word: gl.constexpr = along_lanes(gl.num_warps())
    step_done = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(step_done, count=GROUPS)
    return Buffers(
        open_mailbox(GROUPS + 2),
        open_ring(KEY_SLOTS, GROUPS),
        allocate_tiles(KEY_SLOTS, C.tile_rows, C.head_dim, DTYPE),
        allocate_tiles(KEY_SLOTS, C.tile_rows, C.head_dim, DTYPE),
        open_ring(C.stages, GROUPS),
        allocate_tiles(C.stages, C.tile_keys, C.head_dim, DTYPE),
        allocate_tiles(C.stages, C.tile_keys, C.head_dim, DTYPE),
        gl.allocate_shared_memory(gl.float32, [C.stages, C.tile_keys], plain),
        gl.allocate_shared_memory(gl.float32, [C.stages, C.tile_keys], plain),
        gl.allocate_shared_memory(DTYPE, [2, C.tile_rows, C.tile_keys], swizzled(DTYPE)),
        step_done,
        gl.allocate_shared_memory(gl.int32, [1], plain, gl.full([1], 1, gl.int32, one_word)),
    )


@gluon.jit
def open_outlet(C: gl.constexpr) -> Outlet:
    COLUMNS: gl.constexpr = C.head_dim if C.tile_rows == GROUP_KEYS else 64
    return Outlet(open_ring(1, 1), allocate_tiles(1, C.tile_keys, COLUMNS, gl.float32))


@gluon.jit
def has_share(turn: gl.tensor, GROUP: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    """Two groups take 64 columns of a step's dQ each. If it has no more, they take turns."""
    return ((turn & 1) == GROUP) | (C.head_dim > 64)


@gluon.jit
def first_step(job: Job, heads: gl.tensor) -> Step:
    return Step(job.place.head * heads, job.span.begin)


@gluon.jit
def count_steps(job: Job, heads: gl.tensor, C: gl.constexpr) -> gl.tensor:
    return heads * gl.cdiv(job.span.end - job.span.begin, C.tile_keys)


@gluon.jit
def step_after(step: Step, job: Job, C: gl.constexpr) -> Step:
    is_last = step.row + C.tile_keys >= job.span.end
    row = gl.where(is_last, job.span.begin, step.row + C.tile_keys)
    return Step(step.head + is_last.to(gl.int32), row)


@gluon.jit
def rows_of(tensor: Rows, step: Step, job: Job) -> Matrix:
    return query_rows(tensor, job.place, step.head, step.row, job.span.end)

"""What the two sides of the backward kernel agree on: the jobs, their steps and the buffers."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..bounds import KeySpan, Sequence
from ..schedule import Place
from .channel import Mailbox, Ring, open_mailbox, open_ring
from .copy_engine import corner

JOBS_AHEAD = gl.constexpr(4)


class Job(NamedTuple):
    """A tile of keys, and the rows that see it."""

    place: Place
    span: KeySpan


class Step(NamedTuple):
    """A tile of rows of one of the heads that share the keys."""

    head: gl.tensor
    row: gl.tensor


class Buffers(NamedTuple):
    jobs: Mailbox
    job_ring: Ring
    key_tiles: gl.shared_memory_descriptor
    value_tiles: gl.shared_memory_descriptor
    step_ring: Ring
    query_tiles: gl.shared_memory_descriptor
    grad_tiles: gl.shared_memory_descriptor
    shifts: gl.shared_memory_descriptor
    deltas: gl.shared_memory_descriptor


@gluon.jit
def _tiles_for(source: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    shape: gl.constexpr = [COUNT, 1, 1, 1, source.block_shape[3], source.block_shape[4]]
    return gl.allocate_shared_memory(source.dtype, shape, source.layout)


@gluon.jit
def open_buffers(
    queries: tma.tensor_descriptor, keys: tma.tensor_descriptor, C: gl.constexpr
) -> Buffers:
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return Buffers(
        open_mailbox(JOBS_AHEAD),
        open_ring(1),
        _tiles_for(keys, 1),
        _tiles_for(keys, 1),
        open_ring(C.stages),
        _tiles_for(queries, C.stages),
        _tiles_for(queries, C.stages),
        gl.allocate_shared_memory(gl.float32, [C.stages, C.tile_keys], plain),
        gl.allocate_shared_memory(gl.float32, [C.stages, C.tile_keys], plain),
    )


@gluon.jit
def to_message(job: Job) -> gl.tuple:
    place = job.place
    own = place.batch, place.head, place.first, place.query_origin, place.key_origin, place.keys
    return own + place.sequence + job.span


@gluon.jit
def from_message(words: gl.tuple) -> Job:
    sequence = Sequence(words[6], words[7], words[8], words[9], words[10])
    batch = words[0].to(gl.int64)
    place = Place(
        batch, batch, words[1], words[2], sequence, words[3], words[6], words[4], words[5]
    )
    return Job(place, KeySpan(words[11], words[12], words[13], words[14], words[15]))


@gluon.jit
def first_step(job: Job, heads: gl.tensor) -> Step:
    return Step(job.place.head * heads, job.span.begin)


@gluon.jit
def is_part_of(step: Step, job: Job, heads: gl.tensor) -> gl.tensor:
    return (step.head < (job.place.head + 1) * heads) & (job.span.begin != job.span.end)


@gluon.jit
def step_after(step: Step, job: Job, C: gl.constexpr) -> Step:
    is_last = step.row + C.tile_keys >= job.span.end
    row = gl.where(is_last, job.span.begin, step.row + C.tile_keys)
    return Step(step.head + is_last.to(gl.int32), row)


@gluon.jit
def corner_of(step: Step, job: Job, descriptor: tma.tensor_descriptor) -> gl.tuple:
    origin = job.place.query_origin
    return corner(descriptor, job.place.batch, step.head, origin + step.row, origin + job.span.end)

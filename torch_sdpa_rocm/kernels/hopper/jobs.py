"""The warp that takes jobs from the queue, and what it hands to the others."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..arguments import Queue
from ..bounds import KeySpan, Sequence, key_span, row_span
from ..chaining import await_earlier_kernel
from ..schedule import Batch, Place, place_in, tiles_per_head
from ..tiles import Matrix
from .channel import MESSAGE_WORDS, Mailbox, receive, send, uniform
from .products import memory_layout

# Two groups that compute and four helping warps share a multiprocessor's registers.
GROUP_REGISTERS, HELPER_REGISTERS = gl.constexpr(240), gl.constexpr(24)


class Job(NamedTuple):
    """A tile of rows and the keys that it sees, or a tile of keys and the rows that see it."""

    place: Place
    span: KeySpan


@gluon.jit
def job_at(index: gl.tensor, batch: Batch, OF_KEYS: gl.constexpr, C: gl.constexpr) -> Job:
    place = place_in(index, batch, batch.work, OF_KEYS, C)
    if OF_KEYS:
        span = row_span(place.sequence, place.first, C)
    else:
        span = key_span(place.sequence, place.first, C.tile_rows, C.tile_keys, 1)
    return Job(place, span)


@gluon.jit
def is_empty(job: Job) -> gl.tensor:
    """Such a job is never dealt. Another warp writes its zeros, which holds no job up."""
    return job.span.begin == job.span.end


@gluon.jit
def _to_message(job: Job, OF_KEYS: gl.constexpr) -> gl.tuple:
    place = job.place
    extent = place.keys if OF_KEYS else place.queries
    own = place.batch, place.head, place.first, place.query_origin, place.key_origin, extent
    return own + place.sequence + job.span


@gluon.jit
def _from_message(words: gl.tuple) -> Job:
    sequence = Sequence(words[6], words[7], words[8], words[9], words[10])
    batch = words[0].to(gl.int64)
    place = Place(
        batch, batch, words[1], words[2], sequence, words[3], words[5], words[4], words[5]
    )
    return Job(place, KeySpan(words[11], words[12], words[13], words[14], words[15]))


@gluon.jit
def receive_job(mailbox: Mailbox, turn: gl.tensor) -> tuple[Job, gl.tensor]:
    words, turn = receive(mailbox, turn)
    return _from_message(words), turn


@gluon.jit
def no_job(zero: gl.tensor) -> Job:
    return _from_message((zero - 1,) * MESSAGE_WORDS)


@gluon.jit
def exists(job: Job) -> gl.tensor:
    """One that does not says that the queue is empty. Its span is empty too."""
    return job.place.head >= 0


@gluon.jit
def ask_for_job(mailbox: Mailbox, pred: gl.tensor) -> None:
    """Once during each job. The later, the more evenly the workgroups end."""
    mbarrier.arrive(mailbox.wanted, pred=pred)


@gluon.jit
def clear_tile(matrix: Matrix, C: gl.constexpr) -> None:
    layout: gl.constexpr = memory_layout(C.head_dim, 1)
    AT_ONCE: gl.constexpr = 1024 // C.head_dim
    rows = gl.arange(0, AT_ONCE, gl.SliceLayout(1, layout))[:, None]
    columns = gl.arange(0, C.head_dim, gl.SliceLayout(0, layout))[None, :]
    for first in range(0, gl.minimum(C.tile_rows, matrix.rows), AT_ONCE):
        offsets = (first + rows) * matrix.row_stride + columns
        gl.store(matrix.data + offsets, 0.0, first + rows < matrix.rows)


@gluon.jit
def _take(queue: Queue) -> gl.tensor:
    return uniform(gl.atomic_add(queue.taken, 1, sem="relaxed"))


@gluon.jit
def deal_jobs(
    mailbox: Mailbox,
    batch: Batch,
    queue: Queue,
    ORDER: gl.constexpr,
    OF_KEYS: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """`ORDER` gives the tile at a place in the queue."""
    await_earlier_kernel()
    # Backward's jobs wait for earlier ones, so none may belong to a workgroup that has not started.
    index = _take(queue) if OF_KEYS else gl.program_id(0)
    turn = index * 0
    while index < batch.work.pairs * tiles_per_head(batch.shape, OF_KEYS, C):
        job = job_at(ORDER(index, batch, C), batch, OF_KEYS, C)
        if not is_empty(job):
            phase = turn & 1
            turn = send(mailbox, turn, _to_message(job, OF_KEYS))
            mbarrier.wait(mailbox.wanted, phase)
        index = _take(queue) + (0 if OF_KEYS else gl.num_programs(0))
    send(mailbox, turn, _to_message(no_job(turn * 0), OF_KEYS))

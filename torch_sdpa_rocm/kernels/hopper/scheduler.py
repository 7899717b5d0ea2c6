"""The warp that takes work tiles from the queue, and what it hands to the others."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..arguments import Batch, BiasCells, Queue
from ..common.bias_cells import Granules, granules_of, shown_part
from ..common.bounds import KeySpan, key_span, row_span
from ..common.schedule import WorkTile, work_per_head, work_tile_at
from ..common.seqlens import Sequence
from ..common.tiles import Matrix
from ..constants import Constants
from .channel import Mailbox, receive, send, uniform
from .dependent_launch import await_earlier_kernel
from .products import memory_layout, store_rows

# Two groups that compute and four helping warps share a multiprocessor's registers.
GROUP_REGISTERS, HELPER_REGISTERS = gl.constexpr(240), gl.constexpr(24)


class QueuedTile(NamedTuple):
    """A tile of rows and the keys that it sees, or a tile of keys and the rows that see it."""

    work: WorkTile
    span: KeySpan
    granules: Granules
    steps: gl.tensor  # for each head


@gluon.jit
def queued_tile_at(
    index: gl.tensor, batch: Batch, cells: BiasCells, OF_KEYS: gl.constexpr, C: gl.constexpr
) -> QueuedTile:
    work = work_tile_at(index, batch, batch.grid, OF_KEYS, C)
    if OF_KEYS:
        span, heads = row_span(work.sequence, work.first, C), batch.shape.heads_per_key_head
    else:
        span, heads = (
            key_span(work.sequence, work.first, C.tile_rows, C.tile_keys, C.key_alignment),
            1,
        )
    granules = granules_of(cells, work, work.head * heads, heads, C)
    span, steps = shown_part(span, granules, C)
    return QueuedTile(work, span, granules, steps)


@gluon.jit
def is_empty(queued: QueuedTile) -> gl.tensor:
    """Such a tile is never handed out. Another warp writes its zeros, which holds nothing up."""
    return queued.span.begin == queued.span.end


@gluon.constexpr_function
def message_words(C: Constants) -> int:
    return 21 if C.has_bias else 16


@gluon.jit
def _to_message(queued: QueuedTile, C: gl.constexpr) -> gl.tuple:
    work = queued.work
    extent = work.keys if C.is_over_keys else work.queries
    own = work.number, work.head, work.first, work.query_origin, work.key_origin, extent
    message = own + work.sequence + queued.span  # type: gl.tuple
    if C.has_bias:
        shown, changed, shift = queued.granules
        message += (shown, shown >> 32, changed, changed >> 32, queued.steps << 5 | shift)
    return message


@gluon.jit
def _joined(low: gl.tensor, high: gl.tensor) -> gl.tensor:
    return high.to(gl.uint32).to(gl.uint64) << 32 | low.to(gl.uint32).to(gl.uint64)


@gluon.jit
def _from_message(words: gl.tuple, C: gl.constexpr) -> QueuedTile:
    sequence = Sequence(words[6], words[7], words[8], words[9], words[10])
    number = words[0].to(gl.int64)
    batch = number * 0 if C.packed else number
    work = WorkTile(
        batch, number, words[1], words[2], sequence, words[3], words[5], words[4], words[5]
    )
    span = KeySpan(words[11], words[12], words[13], words[14], words[15])
    if C.has_bias:
        granules = Granules(
            _joined(words[16], words[17]), _joined(words[18], words[19]), words[20] & 31
        )
        return QueuedTile(work, span, granules, words[20] >> 5)
    else:
        zero = words[0] * 0
        steps = gl.cdiv(span.end - span.begin, C.tile_keys)
        return QueuedTile(work, span, Granules(zero, zero, zero), steps)


@gluon.jit
def receive_tile(
    mailbox: Mailbox, turn: gl.tensor, C: gl.constexpr
) -> tuple[QueuedTile, gl.tensor]:
    words, turn = receive(mailbox, turn)
    return _from_message(words, C), turn


@gluon.jit
def no_tile(zero: gl.tensor, C: gl.constexpr) -> QueuedTile:
    return _from_message((zero - 1,) * message_words(C), C)


@gluon.jit
def exists(queued: QueuedTile) -> gl.tensor:
    """One that does not says that the queue is empty. Its span is empty too."""
    return queued.work.head >= 0


@gluon.jit
def request_tile(mailbox: Mailbox, pred: gl.tensor) -> None:
    """Once during each work tile. The later, the more evenly the workgroups end."""
    mbarrier.arrive(mailbox.wanted, pred=pred)


@gluon.jit
def clear_tile(matrix: Matrix, WIDTH: gl.constexpr, C: gl.constexpr) -> None:
    AT_ONCE: gl.constexpr = 1024 // C.head_width
    DTYPE: gl.constexpr = matrix.data.dtype.element_ty
    layout: gl.constexpr = memory_layout(C.head_width, 1)
    nothing = gl.full([AT_ONCE, C.head_width], 0.0, DTYPE, layout)
    for first in range(0, gl.minimum(C.tile_rows, matrix.rows), AT_ONCE):
        data = matrix.data + first * matrix.row_stride
        store_rows(Matrix(data, matrix.row_stride, matrix.rows - first), nothing, WIDTH)


@gluon.jit
def _take(queue: Queue) -> gl.tensor:
    return uniform(gl.atomic_add(queue.taken, 1, sem="relaxed"))


@gluon.jit
def schedule_tiles(
    mailbox: Mailbox,
    batch: Batch,
    cells: BiasCells,
    queue: Queue,
    ORDER: gl.constexpr,
    OF_KEYS: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """`ORDER` gives the tile at a position in the queue."""
    await_earlier_kernel()
    # Backward's tiles wait for earlier ones, so none may belong to a workgroup yet to start.
    index = _take(queue) if OF_KEYS else gl.program_id(0)
    turn = index * 0
    while index < batch.grid.pairs * work_per_head(batch, OF_KEYS, C):
        queued = queued_tile_at(ORDER(index, batch, C), batch, cells, OF_KEYS, C)
        if not is_empty(queued):
            phase = turn & 1
            turn = send(mailbox, turn, _to_message(queued, C))
            mbarrier.wait(mailbox.wanted, phase)
        index = _take(queue) + (0 if OF_KEYS else gl.num_programs(0))
    send(mailbox, turn, _to_message(no_tile(turn * 0, C), C))

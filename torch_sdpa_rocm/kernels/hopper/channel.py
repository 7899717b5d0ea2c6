"""How one group of warps hands slots of shared memory to another."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from .copy_engine import barrier

MESSAGES = gl.constexpr(4)


class Ring(NamedTuple):
    """Slots that are used in turn. Each side counts its turns, modulo twice the slots."""

    filled: gl.shared_memory_descriptor
    emptied: gl.shared_memory_descriptor


@gluon.jit
def open_barrier(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    arrivals = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(arrivals, count=COUNT)
    return arrivals


@gluon.jit
def open_ring(SLOTS: gl.constexpr, READERS: gl.constexpr, WRITERS: gl.constexpr = 1) -> Ring:
    ring = Ring(
        gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout()),
    )
    for slot in gl.static_range(SLOTS):
        mbarrier.init(ring.filled.index(slot), count=WRITERS)
        mbarrier.init(ring.emptied.index(slot), count=READERS)
    return ring


@gluon.jit
def close_ring(ring: Ring) -> None:
    """A barrier that is never closed may lose its memory to a tile, as soon as it is unused.

    The chip then writes the barrier over that tile when it switches to another process.
    """
    SLOTS: gl.constexpr = ring.filled.shape[0]
    for slot in gl.static_range(SLOTS):
        mbarrier.invalidate(ring.filled.index(slot))
        mbarrier.invalidate(ring.emptied.index(slot))


@gluon.jit
def next_turn(ring: Ring, turn: gl.tensor) -> gl.tensor:
    return gl.where(turn == 2 * ring.filled.shape[0] - 1, 0, turn + 1)


@gluon.jit
def slot_of(ring: Ring, turn: gl.tensor) -> gl.tensor:
    return gl.where(turn < ring.filled.shape[0], turn, turn - ring.filled.shape[0])


@gluon.jit
def await_empty(ring: Ring, turn: gl.tensor) -> gl.tensor:
    slot = slot_of(ring, turn)
    mbarrier.wait(ring.emptied.index(slot), (slot == turn).to(gl.int32))
    return slot


@gluon.jit
def await_filled(ring: Ring, turn: gl.tensor, pred: gl.tensor = True) -> gl.tensor:
    slot = slot_of(ring, turn)
    mbarrier.wait(ring.filled.index(slot), (slot != turn).to(gl.int32), pred)
    return slot


@gluon.jit
def release(ring: Ring, slot: gl.tensor, pred: gl.tensor = True) -> None:
    """One thread does so for its whole group, so it waits for the others first."""
    barrier()
    mbarrier.arrive(ring.emptied.index(slot), pred=pred)


@gluon.jit
def hand_over(ring: Ring, slot: gl.tensor) -> None:
    """Of a slot that the group has written, to the copy engine."""
    fence_async_shared()
    barrier()
    mbarrier.arrive(ring.filled.index(slot))


@gluon.jit
def uniform(value: gl.tensor) -> gl.tensor:
    """The shuffle changes nothing, but lets all that follows from it live in uniform registers."""
    shuffle: gl.constexpr = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;"
    return gl.inline_asm_elementwise(shuffle, "=r,r", [value], gl.int32, is_pure=False, pack=1)


class Mailbox(NamedTuple):
    """Carries messages of a few int32."""

    ring: Ring
    words: gl.shared_memory_descriptor
    wanted: gl.shared_memory_descriptor  # a barrier, with which a reader asks for the next one


@gluon.constexpr_function
def along_lanes(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [warps], [0])


@gluon.jit
def open_mailbox(READERS: gl.constexpr, WORDS: gl.constexpr) -> Mailbox:
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    words = gl.allocate_shared_memory(gl.int32, [MESSAGES * WORDS, 1], layout)
    return Mailbox(open_ring(MESSAGES, READERS), words, open_barrier(1))


@gluon.jit
def close_mailbox(mailbox: Mailbox) -> None:
    close_ring(mailbox.ring)
    mbarrier.invalidate(mailbox.wanted)


@gluon.jit
def send(mailbox: Mailbox, turn: gl.tensor, message: gl.tuple) -> gl.tensor:
    slot = await_empty(mailbox.ring, turn)
    for index in gl.static_range(len(message)):
        word = gl.full([1], message[index].to(gl.int32), gl.int32, along_lanes(gl.num_warps()))
        mailbox.words.index(slot * len(message) + index).store(word)
    barrier()
    mbarrier.arrive(mailbox.ring.filled.index(slot))
    return next_turn(mailbox.ring, turn)


@gluon.jit
def receive(mailbox: Mailbox, turn: gl.tensor) -> tuple[gl.tuple, gl.tensor]:
    slot = await_filled(mailbox.ring, turn)
    message = gl.tuple([])
    WORDS: gl.constexpr = mailbox.words.shape[0] // MESSAGES
    for index in gl.static_range(WORDS):
        word = mailbox.words.index(slot * WORDS + index).load(along_lanes(gl.num_warps()))
        message += (uniform(gl.max(word, 0)),)
    release(mailbox.ring, slot)
    return message, next_turn(mailbox.ring, turn)

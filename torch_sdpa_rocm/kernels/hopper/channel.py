"""How one group of warps hands slots of shared memory to another."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from .copy_engine import barrier

MESSAGE_WORDS = gl.constexpr(16)


class Ring(NamedTuple):
    """Slots that are used in turn. Each side counts its turns, modulo twice the slots."""

    filled: gl.shared_memory_descriptor
    emptied: gl.shared_memory_descriptor


@gluon.jit
def open_ring(SLOTS: gl.constexpr) -> Ring:
    ring = Ring(
        gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout()),
    )
    for slot in gl.static_range(SLOTS):
        mbarrier.init(ring.filled.index(slot), count=1)
        mbarrier.init(ring.emptied.index(slot), count=1)
    return ring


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
def await_filled(ring: Ring, turn: gl.tensor) -> gl.tensor:
    slot = slot_of(ring, turn)
    mbarrier.wait(ring.filled.index(slot), (slot != turn).to(gl.int32))
    return slot


@gluon.jit
def uniform(value: gl.tensor) -> gl.tensor:
    """The shuffle changes nothing, but lets all that follows from it live in uniform registers."""
    shuffle: gl.constexpr = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;"
    return gl.inline_asm_elementwise(shuffle, "=r,r", [value], gl.int32, is_pure=False, pack=1)


class Mailbox(NamedTuple):
    """Carries messages of a few int32."""

    ring: Ring
    words: gl.shared_memory_descriptor


@gluon.constexpr_function
def along_lanes(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [warps], [0])


@gluon.jit
def open_mailbox(SLOTS: gl.constexpr) -> Mailbox:
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    words = gl.allocate_shared_memory(gl.int32, [SLOTS * MESSAGE_WORDS, 1], layout)
    return Mailbox(open_ring(SLOTS), words)


@gluon.jit
def send(mailbox: Mailbox, turn: gl.tensor, message: gl.tuple) -> gl.tensor:
    slot = await_empty(mailbox.ring, turn)
    for index in gl.static_range(len(message)):
        word = gl.full([1], message[index].to(gl.int32), gl.int32, along_lanes(gl.num_warps()))
        mailbox.words.index(slot * MESSAGE_WORDS + index).store(word)
    barrier()
    mbarrier.arrive(mailbox.ring.filled.index(slot))
    return next_turn(mailbox.ring, turn)


@gluon.jit
def receive(mailbox: Mailbox, turn: gl.tensor) -> tuple[gl.tuple, gl.tensor]:
    slot = await_filled(mailbox.ring, turn)
    message = gl.tuple([])
    for index in gl.static_range(MESSAGE_WORDS):
        word = mailbox.words.index(slot * MESSAGE_WORDS + index).load(along_lanes(gl.num_warps()))
        message += (uniform(gl.max(word, 0)),)
    barrier()
    mbarrier.arrive(mailbox.ring.emptied.index(slot))
    return message, next_turn(mailbox.ring, turn)

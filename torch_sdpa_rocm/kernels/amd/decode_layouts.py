"""Where each element of a decode step lives. Each wave has all the rows, and keys of its own.

Products are batched over the waves. Elsewhere the waves' tiles are stacked along the first axis.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.pages import PAGE_RUN
from ..constants import Constants
from .layouts import powers, run_length, width_of

BLOCK = gl.constexpr(16)  # rows and columns of a matrix instruction's result
VECTOR_WORDS = 4


@gluon.constexpr_function
def results(C: Constants, is_batched: bool = False) -> gl.constexpr:
    """Transposed, so that a lane holds one row of each block, and weights can stay in registers."""
    version, rank = C.chip.matrix_version, 2 + is_batched
    if C.chip.matrix == "wmma":
        bases = [[step] + [0] * (rank - 1) for step in powers(C.waves)]
        return gl.amd.AMDWMMALayout(version, True, bases, [], list(C.chip.matrix_shape), rank=rank)
    shape = [BLOCK.value, BLOCK.value, 2 * C.chip.matrix_shape[2]]
    return gl.amd.AMDMFMALayout(version, shape, True, [C.waves] + [1] * (rank - 1))


@gluon.constexpr_function
def per_word(C: Constants) -> int:
    """Elements of the cache."""
    return 2 if C.fp8 == "none" else 4


@gluon.constexpr_function
def operand(name: str, C: Constants, is_batched: bool = True) -> gl.constexpr:
    """The first product sums over a head's columns in the runs in which a lane loads them."""
    run = VECTOR_WORDS * per_word(C) if name in ("queries", "keys") else run_length(C)
    return gl.DotOperandLayout(int(name in ("keys", "values")), results(C, is_batched), run)


@gluon.constexpr_function
def words_of(name: str, C: Constants) -> int:
    return width_of(name, C) // per_word(C)


@gluon.constexpr_function
def value_run(C: Constants) -> int:
    """How many neighbouring columns of V a lane loads."""
    return min(VECTOR_WORDS * per_word(C), C.value_width // BLOCK.value)


@gluon.constexpr_function
def in_flight(name: str, C: Constants) -> gl.constexpr:
    """Of the words of a run of keys, on their way from memory. Each load takes whole sectors.

    Lanes hold the keys that the products want of them. Only WMMA's K differs: it has two lanes to
    a key, which would load half a sector.
    """
    keys = [[step, 0] for step in powers(PAGE_RUN.value)]
    words = [[0, step] for step in powers(words_of(name, C))]
    vector = len(powers(VECTOR_WORDS))
    if name == "values":
        vector, held = len(powers(value_run(C) // per_word(C))), len(powers(run_length(C)))
        lanes = words[vector : vector + len(powers(BLOCK.value))] + keys[held:]
    elif C.chip.matrix == "mfma":
        lanes = keys + words[vector : vector + 2]
    else:
        lanes = (words[vector:] + keys)[: len(powers(C.chip.wave_size))]
    registers = [base for base in words + keys if base not in lanes]
    waves = [[step * PAGE_RUN.value, 0] for step in powers(C.waves)]
    shape = [C.waves * PAGE_RUN.value, words_of(name, C)]
    return gl.DistributedLinearLayout(registers, lanes, waves, [], shape)


@gluon.constexpr_function
def lane_bits(name: str, C: Constants) -> int:
    """Of a key's place in its run, that a lane's number decides."""
    return sum(key for key, _ in in_flight(name, C).lane_bases)


@gluon.constexpr_function
def merging(C: Constants) -> gl.constexpr:
    """Of `[waves, rows, Dv]` at the end, when a lane gets what every wave has of its columns."""
    down = C.tile_rows // C.waves
    across = C.chip.wave_size // down
    held = [C.waves, 1, C.value_width // across]
    return gl.BlockedLayout(held, [1, down, across], [1, C.waves, 1], [2, 1, 0])

"""Where the MLA kernel's tiles live, in registers and in LDS.

Waves divide the scores by rows and keys, and the output by columns. So no wave reads all of a tile
of keys, and what it needs of the values fits its registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..constants import Constants
from .layouts import powers

VECTOR = 8  # 16-bit elements that a lane moves at once
SEGMENT = 32768  # of gfx1250's LDS, in such elements. Each serves one pair of SIMDs at a time.


@gluon.constexpr_function
def block(C: Constants) -> int:
    """The side of a matrix instruction. The larger leaves more issue slots beside it."""
    return 32 if C.chip.matrix == "mfma" and min(C.tile_rows, C.tile_keys) >= 64 else 16


@gluon.constexpr_function
def _row_groups(C: Constants) -> int:
    """Registers hold 32 rows of Q, and the fewer the groups, the less often K is read."""
    left_by_keys = C.waves * block(C) // C.tile_keys
    return max(C.tile_rows // 32, min(left_by_keys, C.tile_rows // block(C)), 1)


@gluon.constexpr_function
def _blocks_together(row_groups: int, C: Constants) -> int:
    """Of a wave's columns. On gfx1250, each pair of SIMDs keeps to one half of the keys."""
    if C.chip.matrix != "wmma":
        return 1
    return max(C.tile_keys * row_groups // (C.waves * block(C)), 1)


@gluon.constexpr_function
def _results(row_groups: int, C: Constants) -> gl.constexpr:
    version, side, across = C.chip.matrix_version, block(C), C.waves // row_groups
    shape = [side, side, C.chip.matrix_shape[2] * C.chip.matrix_shape[0] // side]
    if C.chip.matrix == "wmma":
        held = _blocks_together(row_groups, C)
        waves = [[step, 0] for step in powers(row_groups)]
        waves += [[0, held * step] for step in powers(across)]
        registers = [[0, step] for step in powers(held)]
        return gl.amd.AMDWMMALayout(version, True, waves, registers, instr_shape=shape)
    return gl.amd.AMDMFMALayout(version, shape, True, [row_groups, across])


@gluon.constexpr_function
def scores(C: Constants) -> gl.constexpr:
    return _results(_row_groups(C), C)


@gluon.constexpr_function
def totals(C: Constants) -> gl.constexpr:
    return _results(1, C)


@gluon.constexpr_function
def operand(name: str, C: Constants) -> gl.constexpr:
    result = scores(C) if name in ("queries", "keys") else totals(C)
    return gl.DotOperandLayout(int(name in ("keys", "values")), result, VECTOR)


@gluon.constexpr_function
def score_columns(C: Constants) -> list[int]:
    """A column as five digits, of which the second is a wave's and the fourth a lane's."""
    waves = min(C.waves // _row_groups(C), C.tile_keys // block(C))
    lanes, run = C.chip.wave_size // block(C), 8 if C.chip.matrix == "wmma" else 4
    own = block(C) * _blocks_together(_row_groups(C), C)
    return [C.tile_keys // (waves * own), waves, own // (lanes * run), lanes, run]


@gluon.constexpr_function
def lane_bits(C: Constants) -> int:
    """Of a score's column, that the numbers of its lane and its wave decide."""
    _, waves, runs, lanes, run = score_columns(C)
    return ((waves - 1) * runs * lanes + lanes - 1) * run


@gluon.constexpr_function
def _padding(C: Constants) -> int:
    """It moves each row by as many banks as the lanes that LDS serves together read of one."""
    return 2 * VECTOR if C.chip.matrix == "mfma" and block(C) == 16 else VECTOR


@gluon.constexpr_function
def keys_in_lds(width: int, C: Constants) -> gl.constexpr:
    """The keys are in an order in which a transposing read, too, meets each bank once."""
    if not C.chip.transposes_reads:
        order = [1, 2, 4, 8]
    elif C.chip.matrix == "wmma":
        order = [8, 1, 2, 4]
    else:
        order = [4, 8, 1, 2] if block(C) == 32 else [1, 2, 8, 4]
    bases = [[0, step] for step in powers(width)]
    bases += [[step, 0] for step in order + powers(C.tile_keys)[len(order) :]]
    paddings, half = [[width, _padding(C)]], C.tile_keys * width // 2
    if C.chip.matrix == "wmma" and width == C.value_dim:  # The halves are parted, as room allows.
        paddings.append([half, (SEGMENT - half) // (C.stages - 1)])
    return gl.PaddedSharedLayout(paddings, bases, [], [C.tile_keys, width])


@gluon.constexpr_function
def padded(rows: int, width: int, padding: int) -> gl.constexpr:
    return gl.PaddedSharedLayout.with_identity_for([[width, padding]], [rows, width], [1, 0])


@gluon.constexpr_function
def rows_in_lds(width: int, C: Constants) -> gl.constexpr:
    return padded(C.tile_rows, width, _padding(C))


@gluon.constexpr_function
def in_flight(rows: int, C: Constants) -> gl.constexpr:
    """Eight lanes take a row. A lane's rows are neighbours, so that they share a page."""
    down = C.chip.wave_size // 8
    held = max(rows // (down * C.waves), 1)
    return gl.BlockedLayout([held, VECTOR], [down, 8], [C.waves, 1], [1, 0])


@gluon.constexpr_function
def values_by_rows(C: Constants) -> gl.constexpr:
    """With no transposing read, a lane takes eight columns of eight keys, and transposes those."""
    columns = [[0, step] for step in powers(C.value_dim)]
    keys = [[step, 0] for step in powers(C.tile_keys)]
    waves_end = 7 + len(powers(C.waves))
    return gl.DistributedLinearLayout(
        columns[:3] + keys[:3] + keys[5:] + columns[waves_end:],
        columns[3:7] + keys[3:5],
        columns[7:waves_end],
        [],
        [C.tile_keys, C.value_dim],
    )


@gluon.constexpr_function
def in_each_wave(size: int, C: Constants) -> gl.constexpr:
    bases = [[step] for step in powers(size)]
    held = len(powers(size // C.chip.wave_size))
    waves = [[0] for _ in powers(C.waves)]
    return gl.DistributedLinearLayout(bases[:held], bases[held:], waves, [], [size])


@gluon.constexpr_function
def outgoing(C: Constants) -> gl.constexpr:
    """Of the output on its way to memory."""
    return gl.BlockedLayout([1, 4], [C.chip.wave_size // 16, 16], [C.waves, 1], [1, 0])

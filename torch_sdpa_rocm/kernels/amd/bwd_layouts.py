"""Where the backward kernel's tiles live. In LDS, lanes that are served together share no bank.

The names are those of a kernel over keys: `C.tile_rows` counts keys and `C.tile_keys` counts rows.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..constants import Constants
from .layouts import powers

BLOCK = gl.constexpr(16)  # the side of a product's result
WAVES_ACROSS = gl.constexpr(4)  # dQ's columns
LINE = gl.constexpr(128)  # the elements in 64 banks


@gluon.constexpr_function
def parts(C: Constants) -> int:
    return C.tile_rows // C.part_rows


@gluon.constexpr_function
def _blocks(C: Constants, waves: list[int], is_transposed: bool) -> gl.constexpr:
    version = C.chip.matrix_version
    side, _, depth = C.chip.matrix_shape
    shape = [BLOCK.value, BLOCK.value, depth * side // BLOCK.value]
    if C.chip.matrix == "wmma":
        bases = [[0, step] for step in powers(waves[1])] + [[step, 0] for step in powers(waves[0])]
        return gl.amd.AMDWMMALayout(version, is_transposed, bases, instr_shape=shape)
    return gl.amd.AMDMFMALayout(version, shape, is_transposed, waves)


@gluon.constexpr_function
def by_key(C: Constants) -> gl.constexpr:
    """Of scores, dK and dV. A lane holds one key of each block, so its weights stay in place."""
    return _blocks(C, [C.waves, 1], True)


@gluon.constexpr_function
def by_column(C: Constants) -> gl.constexpr:
    """Of dQ. Neighbouring lanes hold neighbouring columns, so that each atomic fills a sector.

    For a store, each lane holds a run of them.
    """
    across = WAVES_ACROSS.value
    return _blocks(C, [C.waves // across, across], not C.adds_dq)


@gluon.constexpr_function
def along(AXIS: int, C: Constants) -> gl.constexpr:
    return gl.SliceLayout(1 - AXIS, by_key(C))


@gluon.constexpr_function
def _result_run(C: Constants) -> int:
    """How many neighbours a lane holds of a result. A transposing read takes as many."""
    return BLOCK.value * BLOCK.value // C.chip.wave_size


@gluon.constexpr_function
def lane_bits(C: Constants) -> int:
    """Those of a score's row that the lane's number decides."""
    return BLOCK.value - _result_run(C)


@gluon.constexpr_function
def operand(INDEX: int, summed: str, C: Constants) -> gl.constexpr:
    """Of a product that sums over "columns" (scores), "rows" (dK and dV) or "keys" (dQ)."""
    is_plain = summed == "columns" or (summed == "keys" and not C.chip.transposes_reads)
    result = by_column(C) if summed == "keys" else by_key(C)
    return gl.DotOperandLayout(INDEX, result, 8 if is_plain else _result_run(C))


@gluon.constexpr_function
def _bases(rows: int, width: int, C: Constants) -> tuple[list[list[int]], list[list[int]]]:
    """Down and across a tile. On gfx1250 two narrow rows, far apart, share a line of banks."""
    down, across = [[step, 0] for step in powers(rows)], [[0, step] for step in powers(width)]
    if C.chip.matrix == "wmma" and width < LINE.value:
        across.append(down.pop(4))
    return down, across


@gluon.constexpr_function
def in_lds(rows: int, width: int, summed: str, C: Constants) -> gl.constexpr:
    """Of a tile of Q, K or dO, for a product that sums over its "columns", or over the others."""
    down, across = _bases(rows, width, C)
    if summed == "columns" or C.chip.transposes_reads:
        padding = 8 if summed == "columns" and C.chip.matrix == "wmma" else 16
        return gl.PaddedSharedLayout(
            [[1 << len(across), padding]], across + down, [], [rows, width]
        )
    # Without a transposing read, it is transposed on its way in, four rows at a time.
    return gl.PaddedSharedLayout([[64, 8]], down[:2] + across + down[2:], [], [rows, width])


@gluon.constexpr_function
def _by_key_in_lds(width: int, C: Constants) -> gl.constexpr:
    """Of a part whose lanes each write a run for one key, and read it as it is or transposed."""
    keys, across = (
        [[step, 0] for step in powers(C.part_rows)],
        [[0, step] for step in powers(width)],
    )
    if not C.chip.transposes_reads:
        return gl.SharedLinearLayout([*keys[:3], *across[:3], [8, 1], *across[3:], *keys[4:]])
    run = len(powers(_result_run(C)))
    first = across[:run] + keys[:3] + across[run:4]
    return gl.SharedLinearLayout([*first, [8, _result_run(C)], *across[4:], *keys[4:]])


@gluon.constexpr_function
def score_grads_in_lds(C: Constants) -> gl.constexpr:
    return _by_key_in_lds(C.tile_keys, C)


@gluon.constexpr_function
def keys_in_lds(C: Constants) -> gl.constexpr:
    """One copy serves both of K's products."""
    if C.chip.matrix == "wmma":
        return _by_key_in_lds(C.head_width, C)
    return in_lds(C.part_rows, C.head_width, "keys", C)


@gluon.constexpr_function
def in_flight(rows: int, width: int, summed: str, C: Constants) -> gl.constexpr:
    """Of a tile on its way between memory and LDS. Only the order of its registers depends on the
    buffer that it goes to, so that each store takes a whole run."""
    each = rows * width // (C.waves * C.chip.wave_size)
    deep = 0 if C.chip.transposes_reads else 2
    wide = len(powers(min(each >> deep, 8)))
    down, across = _bases(rows, width, C)
    run = across[:wide] + down[:deep] if summed == "columns" else down[:deep] + across[:wide]
    rest = across[wide:] + down[deep:]
    lanes_end = len(powers(C.chip.wave_size))
    waves_end = lanes_end + len(powers(C.waves))
    return gl.DistributedLinearLayout(
        run + rest[waves_end:], rest[:lanes_end], rest[lanes_end:waves_end], [], [rows, width]
    )


@gluon.constexpr_function
def holds_keys_for(summed: str, C: Constants) -> bool:
    """Whether K stays in registers for that product. The totals and V always do."""
    registers = 512 * 1024 // 4  # of a compute unit, on each chip
    pair = C.tile_rows * -(-(C.head_dim + C.value_dim) // 64) * 64
    totals = pair if C.writes_dv else C.tile_rows * C.head_dim
    keys = C.tile_rows * C.head_width // 2
    copies = max(C.waves // 4, 1)
    needed = totals + pair // 2 + (keys * copies if summed == "keys" else 0)
    step = 2.5 * C.tile_rows * C.tile_keys  # scores, their gradients, and one of them rounded
    return needed + step <= 0.8 * registers

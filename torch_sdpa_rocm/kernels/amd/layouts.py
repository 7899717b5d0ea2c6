"""Where each element of a tile lives, in registers and in LDS. Every wave owns whole rows."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..constants import Constants


@gluon.constexpr_function
def powers(end: int) -> list[int]:
    return [1 << bit for bit in range(end.bit_length() - 1)]


@gluon.constexpr_function
def results(C: Constants) -> gl.constexpr:
    """Transposed, so that a lane holds one row of each block, and weights can stay in registers."""
    version, shape = C.chip.matrix_version, list(C.chip.matrix_shape)
    if C.chip.matrix == "wmma":
        bases = [[step, 0] for step in powers(C.waves)]
        return gl.amd.AMDWMMALayout(version, True, bases, instr_shape=shape)
    return gl.amd.AMDMFMALayout(version, shape, True, [C.waves, 1])


@gluon.constexpr_function
def along(AXIS: int, C: Constants) -> gl.constexpr:
    return gl.SliceLayout(1 - AXIS, results(C))


@gluon.constexpr_function
def run_length(C: Constants) -> int:
    """How many neighbouring columns of the scores a lane holds."""
    return 8 if C.chip.matrix == "wmma" else 4


@gluon.constexpr_function
def lane_bits(C: Constants) -> int:
    """Of a score's column, that a lane's number may decide. WMMA is slower with the exact ones."""
    return 15 if C.chip.matrix == "wmma" else 4


@gluon.constexpr_function
def operand(name: str, C: Constants) -> gl.constexpr:
    """The second product takes keys in the runs in which the first one leaves them."""
    run = 4 if name in ("weights", "values") and C.chip.matrix == "mfma" else 8
    return gl.DotOperandLayout(int(name in ("keys", "values")), results(C), run)


@gluon.constexpr_function
def width_of(name: str, C: Constants) -> int:
    return C.head_width if name == "keys" else C.value_width


@gluon.constexpr_function
def _in_direct_copies(name: str, C: Constants) -> list[list[int]]:
    """The offsets' bases. One copy fills 1 KiB with no gap, so its rows are not neighbours."""
    width = width_of(name, C)
    keys = [[step, 0] for step in powers(C.tile_keys)]
    columns = [[0, step] for step in powers(width)]
    far = 4 if C.paged else min(len(keys), 6)  # A copy reads from one page.
    near = far - len(powers(512 // width))
    if name == "keys" and C.paged:  # Bits 0, 1, 2 and 4 tell a read's 16 keys apart.
        inside = columns[: 4 + near] + keys[: 3 - near] + columns[4 + near :] + keys[3:4]
        return inside + keys[3 - near : 3] + keys[4:]
    inside = columns + keys[near:far]
    if name == "keys" and near < 4:  # The padding alone would not part a read's 16 keys.
        inside = columns[: 3 + near] + keys[near:4] + columns[3 + near :] + keys[4:far]
    return inside + keys[:near] + keys[far:]


@gluon.constexpr_function
def in_lds(name: str, C: Constants) -> gl.constexpr:
    """Of a `[keys, D]` tile, such that the lanes that LDS serves together use different banks."""
    width = width_of(name, C)
    padding = 8 if name == "keys" else C.chip.matrix_shape[0]
    if C.copies == "direct":
        bases = _in_direct_copies(name, C)
        return gl.PaddedSharedLayout([[512, padding]], bases, [], [C.tile_keys, width])
    if C.chip.transposes_reads:  # The tensor mover can pad, but not swizzle.
        return gl.PaddedSharedLayout.with_identity_for(
            [[width, padding]], [C.tile_keys, width], [1, 0]
        )
    if name == "keys":
        return gl.SwizzledSharedLayout(8, 1, 8, [1, 0])
    # Without a transposing read, V is transposed on its way in. Of the 16 places for four
    # keys, a read takes one for each of 16 columns, and a write one for each of 16 pairs of them.
    keys = [[step, 0] for step in powers(C.tile_keys)]
    bases = keys + [[0, step] for step in powers(width)]
    for bit in range(6, len(keys) + 5):
        bases[bit] = [a + b for a, b in zip(bases[bit], bases[2 + (bit - 2) % 4], strict=True)]
    return gl.SharedLinearLayout(bases)


@gluon.constexpr_function
def in_flight(name: str, C: Constants) -> gl.constexpr:
    """Of a `[keys, D]` tile on its way from memory. From pages, a wave takes keys of one run."""
    if C.copies == "direct":
        bases, lanes_end = _in_direct_copies(name, C), 9
        count, shape = len(powers(C.waves)), [C.tile_keys, width_of(name, C)]
        waves = bases[-count:] if C.paged else bases[lanes_end : lanes_end + count]
        registers = bases[:3] + [base for base in bases[lanes_end:] if base not in waves]
        return gl.DistributedLinearLayout(registers, bases[3:lanes_end], waves, [], shape)
    lanes = C.chip.wave_size
    held = [4, 2] if name == "values" and not (C.paged and C.chip.transposes_reads) else [1, 8]
    across = min(width_of(name, C) // held[1], lanes)
    if C.has_small_pages:  # A lane has few keys to find, and the same ones in K and V.
        held, across = [1, 8], 64 * C.waves // C.tile_keys
    if C.paged:
        held[0] = C.tile_keys // C.waves // (lanes // across)
    return gl.BlockedLayout(held, [lanes // across, across], [C.waves, 1], [1, 0])


@gluon.constexpr_function
def in_each_wave(C: Constants) -> gl.constexpr:
    """Of a list that every wave holds whole."""
    return gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, C.chip.wave_size], [C.waves, 1], [1, 0]))


@gluon.constexpr_function
def in_rows(width: int, C: Constants) -> gl.constexpr:
    """Of the output on its way to memory, which takes whole rows best."""
    lanes, across = C.chip.wave_size, width // 8
    return gl.BlockedLayout([1, 8], [lanes // across, across], [C.waves, 1], [1, 0])

"""The matrix instruction, and the rounding of its operands."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import cdna3, gfx1250


@gluon.jit
def product(left: gl.tensor, right: gl.tensor, total: gl.tensor, C: gl.constexpr) -> gl.tensor:
    if C.chip.matrix == "wmma":
        total = gfx1250.wmma(left, right, total)
    else:
        total = cdna3.mfma(left, right, total)
    return total


@gluon.jit
def _halves(operand: gl.tensor, AXIS: gl.constexpr) -> gl.tuple:
    ROWS: gl.constexpr = operand.shape[0]
    COLUMNS: gl.constexpr = operand.shape[1]
    if AXIS == 0:
        halves = operand.reshape([2, ROWS // 2, COLUMNS]).permute([1, 2, 0]).split()
    else:
        halves = operand.reshape([ROWS, 2, COLUMNS // 2]).permute([0, 2, 1]).split()
    return [gl.convert_layout(half, operand.type.layout, assert_trivial=True) for half in halves]


@gluon.jit
def product_to(
    DEPTH: gl.constexpr, left: gl.tensor, right: gl.tensor, total: gl.tensor, C: gl.constexpr
) -> gl.tensor:
    """Sums over the first `DEPTH` columns of `left`, in pieces whose widths are powers of two.

    The last piece may reach further, where `left` must be 0. LLVM drops the reads of all the rest.
    """
    WIDTH: gl.constexpr = left.shape[1]
    RESULT: gl.constexpr = total.type.layout
    LEAST: gl.constexpr = 8 * C.chip.wave_size // RESULT.instr_shape[0]  # 8 to a lane
    if DEPTH > WIDTH - LEAST:
        total = product(left, right, total, C)
    else:
        lefts, rights = _halves(left, 1), _halves(right, 0)
        total = product_to(DEPTH, lefts[0], rights[0], total, C)
        if DEPTH > WIDTH // 2:
            total = product_to(DEPTH - WIDTH // 2, lefts[1], rights[1], total, C)
    return total


@gluon.jit
def without_spare_columns(total: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    """LLVM then sees that they are unused, and drops their products and their registers."""
    if total.shape[1] > WIDTH:
        columns = gl.arange(0, total.shape[1], gl.SliceLayout(0, total.type.layout))
        total = gl.where((columns & -16 < WIDTH)[None, :], total, 0.0)
    return total


@gluon.jit
def within(mask: gl.tensor, columns: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    """A mask of rows, narrowed to the first `WIDTH` of the `columns`."""
    if columns.shape[1] > WIDTH:
        mask &= columns < WIDTH
    return mask


@gluon.jit
def narrow(values: gl.tensor, DTYPE: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    """Ties may round up. A NaN stays one unless its first eight bits of mantissa are all set."""
    if not C.chip.rounds_to_bf16 and DTYPE.is_bf16():
        bits = (values.to(gl.uint32, bitcast=True) + 0x8000) >> 16
        narrowed = bits.to(gl.uint16).to(DTYPE, bitcast=True)
    else:
        narrowed = values.to(DTYPE)
    return narrowed

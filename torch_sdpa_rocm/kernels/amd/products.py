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
def halves(operand: gl.tensor, AXIS: gl.constexpr) -> gl.tuple:
    ROWS: gl.constexpr = operand.shape[0]
    COLUMNS: gl.constexpr = operand.shape[1]
    if AXIS == 0:
        both = operand.reshape([2, ROWS // 2, COLUMNS]).permute([1, 2, 0]).split()
    else:
        both = operand.reshape([ROWS, 2, COLUMNS // 2]).permute([0, 2, 1]).split()
    return [gl.convert_layout(half, operand.type.layout, assert_trivial=True) for half in both]


@gluon.jit
def product_over(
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
        lefts, rights = halves(left, 1), halves(right, 0)
        total = product_over(DEPTH, lefts[0], rights[0], total, C)
        if DEPTH > WIDTH // 2:
            total = product_over(DEPTH - WIDTH // 2, lefts[1], rights[1], total, C)
    return total


@gluon.jit
def _without_spare_columns(total: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    ROWS: gl.constexpr = total.shape[0]
    COLUMNS: gl.constexpr = total.shape[1]
    if WIDTH <= 0:
        total = gl.zeros_like(total)
    elif COLUMNS - total.type.layout.instr_shape[1] >= WIDTH:
        left, right = halves(total, 1)
        both = gl.join(
            _without_spare_columns(left, WIDTH), _without_spare_columns(right, WIDTH - COLUMNS // 2)
        )
        both = both.permute([0, 2, 1]).reshape([ROWS, COLUMNS])
        total = gl.convert_layout(both, total.type.layout, assert_trivial=True)
    return total


@gluon.jit
def product_into(
    WIDTH: gl.constexpr, left: gl.tensor, right: gl.tensor, total: gl.tensor, C: gl.constexpr
) -> gl.tensor:
    """Gives zeros past `WIDTH` columns, so LLVM drops their products, reads and registers."""
    return _without_spare_columns(product(left, right, total, C), WIDTH)


@gluon.jit
def narrow(values: gl.tensor, DTYPE: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    """Ties may round up. A NaN stays one unless its first eight bits of mantissa are all set."""
    if not C.chip.rounds_to_bf16 and DTYPE.is_bf16():
        bits = (values.to(gl.uint32, bitcast=True) + 0x8000) >> 16
        narrowed = bits.to(gl.uint16).to(DTYPE, bitcast=True)
    else:
        narrowed = values.to(DTYPE)
    return narrowed

"""Asynchronous matrix products (wgmma), and the layouts around them."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from ..common.tiles import Matrix, within

LANE_BITS = gl.constexpr(6)  # of a result's column, that its lane decides


@gluon.constexpr_function
def product_layout(warps_down: int, warps_across: int, columns: int) -> Any:
    shape = [16, columns // warps_across, 16]
    return gl.NVMMADistributedLayout([3, 0], [warps_down, warps_across], shape)


@gluon.constexpr_function
def memory_layout(width: int, warps: int, element_bytes: int = 2) -> Any:
    """16 bytes to a lane, along the rows."""
    across = min(32, width * element_bytes // 16)
    return gl.BlockedLayout([1, 16 // element_bytes], [32 // across, across], [warps, 1], [1, 0])


@gluon.constexpr_function
def residual_layout(width: int) -> Any:
    """Of a product of four warps, once each lane's columns lie as `stored_at` has them."""
    registers = [[0, 1], [0, 2], [0, 4], [0, 8], [8, 0], [0, 64], [0, 128]][
        : width.bit_length() - 2
    ]
    lanes = [[0, 16], [0, 32], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, width])


@gluon.constexpr_function
def left_operand_layout(of_product: Any) -> Any:
    return gl.DotOperandLayout(0, of_product, 2)


@gluon.jit
def zeros(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, COLUMNS], gl.float32, LAYOUT)


@gluon.jit
def for_each_row(values: gl.tensor, ROWS: gl.constexpr) -> gl.tensor:
    """Copies them now. Between two products, ptxas would first wait for the earlier one."""
    tile = values[None, :].broadcast_to(ROWS, values.shape[0])
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tile], gl.float32, False, 1)


@gluon.jit
def by_row(values: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(values, gl.SliceLayout(1, like.type.layout), assert_trivial=True)


@gluon.jit
def packed(tile: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Rounded, two to a word. LLVM would carry the halves round a loop in swapped order."""
    BF16: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;"
    FP16: gl.constexpr = "cvt.rn.f16x2.f32 $0, $2, $1;"
    even, odd = tile.reshape([tile.shape[0], tile.shape[1] // 2, 2]).split()
    ROUND: gl.constexpr = BF16 if DTYPE.is_bf16() else FP16
    return gl.inline_asm_elementwise(ROUND, "=r,r,r", [even, odd], gl.int32, True, 1)


@gluon.jit
def only(words: gl.tensor, kept: gl.tensor) -> gl.tensor:
    """Clears the other halves of a packed tile."""
    even, odd = kept.reshape([words.shape[0], words.shape[1], 2]).split()
    words = gl.where(even, words, words & -0x10000)
    return gl.where(odd, words, words & 0xFFFF)


@gluon.jit
def unpacked(words: gl.tensor, DTYPE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    halves = gl.join(words.to(gl.int16), (words >> 16).to(gl.int16)).to(DTYPE, bitcast=True)
    tile = halves.reshape([words.shape[0], words.shape[1] * 2])
    return gl.convert_layout(tile, LAYOUT, assert_trivial=True)


@gluon.jit
def as_left_operand(tile: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(tile, left_operand_layout(like.type.layout), assert_trivial=True)


@gluon.jit
def start_product(
    left: gl.base_value, right: gl.shared_memory_descriptor, LAYOUT: gl.constexpr
) -> gl.base_value:
    unused = zeros(left.shape[0], right.shape[1], LAYOUT)
    return warpgroup_mma(left, right, unused, use_acc=False, is_async=True)


@gluon.jit
def store_rows(matrix: Matrix, tile: gl.tensor, WIDTH: gl.constexpr) -> None:
    rows = gl.arange(0, tile.shape[0], gl.SliceLayout(1, tile.type.layout))[:, None]
    columns = gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))[None, :]
    addresses = matrix.data + (rows * matrix.row_stride + columns)
    gl.store(addresses, tile, within(rows < matrix.rows, columns, WIDTH))


@gluon.jit
def in_pieces(tile: gl.shared_memory_descriptor, DEPTH: gl.constexpr) -> gl.tuple:
    """Leaves out the spare columns of a tile. Each piece is a power of two wide."""
    STEPS: gl.constexpr = max((DEPTH + 15) // 16, 4)
    if tile.shape[1] == STEPS * 16:
        return (tile,)
    else:
        pieces = gl.tuple([])
        for bit in gl.static_range(3, -1, -1):
            if STEPS >> bit & 1:
                pieces += (tile.slice(STEPS >> bit + 1 << bit + 5, 16 << bit, 1),)
        return pieces


@gluon.jit
def of_rows(tiles: gl.tuple, C: gl.constexpr) -> gl.tuple:
    """The pieces of Q or K, from their tile and perhaps its rest."""
    return in_pieces(tiles[0], C.value_dim) + tiles[1:]


@gluon.jit
def start_row_products(
    lefts: gl.tuple, rights: gl.tuple, total: gl.tensor, ADDS: gl.constexpr
) -> gl.base_value:
    """Of each left row with each right one. Each piece counts as a product in a wait."""
    for index in gl.static_range(len(lefts)):
        right = rights[index].permute([1, 0])
        total = warpgroup_mma(lefts[index], right, total, use_acc=ADDS or index > 0, is_async=True)
    return total

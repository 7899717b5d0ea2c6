"""The copy engine (TMA), under names that do not change between Triton's releases."""

from typing import Any

from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..arguments import Rows

start_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
barrier = getattr(gl, "barrier", None) or gl.thread_barrier


@builtin
def start_adding(descriptor: Any, corner: Any, tile: Any, _semantic: Any = None) -> None:
    """Adds a tile to global memory, atomically. Gluon names this only from Triton 3.8 on."""
    corner = _semantic._convert_to_ir_values(corner, require_i64=False)
    _semantic.builder.create_async_tma_reduce(
        ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, corner, tile.handle
    )


@gluon.constexpr_function
def swizzled(dtype: Any, rank: int = 2) -> Any:
    return gl.NVMMASharedLayout(128, dtype.primitive_bitwidth, rank)


@gluon.jit
def describe(
    tensor: Rows,
    batch: gl.tensor,
    heads: gl.tensor,
    rows: gl.tensor,
    ROWS: gl.constexpr,
    WIDTH: gl.constexpr,
) -> tma.tensor_descriptor:
    """One descriptor for all sequences, though each copy stops at its own sequence's end.

    Two dimensions step by a row. `corner` shifts the inner one so that the sequence ends where the
    dimension does, and the outer one shifts it back.
    """
    return tma.make_tensor_descriptor(
        tensor.data - rows.to(gl.int64) * tensor.row_stride,
        [batch, heads, rows + 1, rows, WIDTH],
        [tensor.batch_stride, tensor.head_stride, tensor.row_stride, tensor.row_stride, 1],
        [1, 1, 1, ROWS, WIDTH],
        swizzled(tensor.data.dtype.element_ty, 5),
    )


@gluon.jit
def corner(
    descriptor: tma.tensor_descriptor,
    batch: gl.tensor,
    head: gl.tensor,
    row: gl.tensor,
    end: gl.tensor,
) -> gl.tuple:
    """A copy at this corner reads zeros from row `end` on, and writes nothing there."""
    return batch.to(gl.int32), head, end, descriptor.shape[3] - end + row, row * 0

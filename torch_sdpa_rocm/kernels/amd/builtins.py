"""Operations that Triton 3.7 can compile, though its Gluon cannot express them."""

from typing import Any

from triton._C.libtriton import ir
from triton.experimental.gluon.language._core import builtin


@builtin
def copy_to_lds(buffer: Any, corner: Any, offsets: Any, _semantic: Any = None) -> None:
    """`buffer_load_to_shared`, with offsets in any layout."""
    no_mask = no_filler = no_stride = ir.value()
    handles = buffer.handle, corner.handle, offsets.handle
    _semantic.builder.create_buffer_load_to_local(
        *handles, no_mask, no_filler, no_stride, _semantic._str_to_load_cache_modifier("")
    )

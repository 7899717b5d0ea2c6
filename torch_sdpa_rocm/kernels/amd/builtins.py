"""Operations that Triton 3.7 can compile, though its Gluon cannot express them."""

from typing import Any

from triton._C.libtriton import ir
from triton.experimental.gluon.language._core import builtin
from triton.language import core


@builtin
def copy_to_lds(buffer: Any, corner: Any, offsets: Any, _semantic: Any = None) -> None:
    """`buffer_load_to_shared`, with offsets in any layout."""
    no_mask = no_filler = no_stride = ir.value()
    handles = buffer.handle, corner.handle, offsets.handle
    _semantic.builder.create_buffer_load_to_local(
        *handles, no_mask, no_filler, no_stride, _semantic._str_to_load_cache_modifier("")
    )


@builtin
def thread_number(_semantic: Any = None) -> Any:
    """In its workgroup, as a scalar, though Triton takes those to be the same in all threads."""
    overloads = {(): ("llvm.amdgcn.workitem.id.x", core.int32)}
    return core.extern_elementwise("", "", [], overloads, True, _semantic=_semantic)


@builtin
def of_first_lane(value: Any, _semantic: Any = None) -> Any:
    """Puts an int32 into a scalar register."""
    overloads = {(core.int32,): ("llvm.amdgcn.readfirstlane.i32", core.int32)}
    return core.extern_elementwise("", "", [value], overloads, True, _semantic=_semantic)

"""Two operations in forms that Triton 3.7 can compile, though its Gluon cannot express them."""

from types import SimpleNamespace
from typing import Any

from triton._C.libtriton import ir
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin


@builtin
def map_packs(
    function: Any, *tensors: Any, pack: Any, _semantic: Any = None, _generator: Any = None
) -> Any:
    """`map_elementwise`, with the scalars in one tuple."""

    def call(function: Any, scalars: list[Any], kwargs: Any) -> Any:
        return _generator.call_JitFunction(function, [gl.tuple(scalars)], kwargs)

    generator = SimpleNamespace(call_JitFunction=call)
    return gl.map_elementwise(
        function, *tensors, pack=pack, _semantic=_semantic, _generator=generator
    )


@builtin
def copy_to_lds(buffer: Any, corner: Any, offsets: Any, _semantic: Any = None) -> None:
    """`buffer_load_to_shared`, with offsets in any layout."""
    no_mask = no_filler = no_stride = ir.value()
    handles = buffer.handle, corner.handle, offsets.handle
    _semantic.builder.create_buffer_load_to_local(
        *handles, no_mask, no_filler, no_stride, _semantic._str_to_load_cache_modifier("")
    )

"""Makes compiled code follow `enable()` and `disable()`.

Dynamo's graph holds PyTorch's operator whatever the route is, and only its decomposition differs.
So neither Dynamo's guards nor the keys of the compilers' caches would tell two routes apart.
"""

import sys
import weakref
from typing import Any

import torch

from .._extension import native
from .._registration.tracing import current_translator

_TAG = " sdpa_rocm "
_guarded: weakref.WeakSet[Any] = weakref.WeakSet()
# Guards call these through this module.
routing_state, is_recording = native.routing_state, native.is_recording


def install() -> None:
    # Only `record()` puts it in a graph, where nothing reads a result of it.
    note = torch.ops._sdpa_rocm.note_stock.default
    torch.library.register_fake(note, lambda *arguments: None)
    torch.fx.has_side_effect(note)
    if "torch._dynamo" in sys.modules:  # What it has compiled so far has none of our guards.
        torch._dynamo.reset_code_caches()


def _guard(translator: Any, function: str) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource

    source = CallFunctionNoArgsSource(AttrSource(translator.import_source(__name__), function))
    install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))


def _tag_caches() -> None:
    tag = torch.compiler.config.cache_key_tag.partition(_TAG)[0]
    if state := routing_state():
        release = sys.modules[__name__.partition(".")[0]].__version__
        tag += f"{_TAG}{release} {state} {is_recording()}"
    torch.compiler.config.cache_key_tag = tag


def on_trace(stays: bool) -> bool:
    """Called from C++ for each traced call, and again if it `stays` with PyTorch.

    Returns:
        Whether the trace may hold our operators.
    """
    if torch.compiler.is_exporting():  # An exported program runs where we are not installed.
        return False
    translator = current_translator()
    if translator is None:
        return True
    if not translator.output.should_exit:
        _guard(translator, "is_recording" if stays else "routing_state")
        _tag_caches()
        _guarded.add(translator)
    # Inductor also makes such calls out of matrix products, once the cache's key is fixed.
    return translator in _guarded

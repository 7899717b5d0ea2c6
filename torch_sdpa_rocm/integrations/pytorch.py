"""Sends PyTorch's own `scaled_dot_product_attention` to us, and all that is built on it."""

import threading

from .._extension import native

__all__ = ["disable", "enable"]

_lock = threading.Lock()
_is_installed = False
# Routing is on while there is any. The `with` blocks of several threads may end in any order.
_holds: set["_Hold"] = set()


class _Hold:
    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        with _lock:
            _holds.discard(self)
            native.set_routing(bool(_holds))


def enable() -> _Hold:
    """Routes `F.scaled_dot_product_attention` on GPU tensors to our kernels, in the whole process.

    A call that we cannot serve, or that PyTorch is expected to run faster, stays with PyTorch, and
    `record()` says why. As a context manager, it takes this call back at the end.
    """
    global _is_installed
    with _lock:
        if not _is_installed:
            from . import _pytorch_compile, _pytorch_jagged

            native.install_routing(_pytorch_compile.on_trace)
            _pytorch_compile.install()
            _pytorch_jagged.install()
            _is_installed = True
        _holds.add(hold := _Hold())
        native.set_routing(True)
    return hold


def disable() -> None:
    """Gives every call back to PyTorch, in compiled code too."""
    with _lock:
        _holds.clear()
        native.set_routing(False)

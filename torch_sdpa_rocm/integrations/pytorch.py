"""Sends PyTorch's own `scaled_dot_product_attention` to us, and all that is built on it."""

import threading

from .._extension import native

__all__ = ["disable", "enable"]

_installing = threading.Lock()
_is_installed = False


class _Enabled:
    def __init__(self, was_on: bool) -> None:
        self._was_on = was_on

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        native.exchange_routing(self._was_on)


def enable() -> _Enabled:
    """Routes `F.scaled_dot_product_attention` on GPU tensors to our kernels, in the whole process.

    A call that we cannot serve, or that PyTorch is expected to run faster, stays with PyTorch, and
    `record()` says why. As a context manager, it restores the earlier setting at the end.
    """
    global _is_installed
    with _installing:
        if not _is_installed:
            from . import _pytorch_compile, _pytorch_jagged

            native.install_routing(_pytorch_compile.on_trace)
            _pytorch_compile.install()
            _pytorch_jagged.install()
            _is_installed = True
    return _Enabled(native.exchange_routing(True))


def disable() -> None:
    """Gives every call back to PyTorch, in compiled code too."""
    native.exchange_routing(False)

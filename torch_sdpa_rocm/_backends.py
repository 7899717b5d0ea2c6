"""Forcing the selector's choice."""

import contextlib
from collections.abc import Iterator

import torch

from ._extension import native


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Forces "asm", "generated" or "reference" on this thread, over `SDPA_ROCM_BACKEND`.

    A call that the backend cannot serve raises with the reason.
    """
    previous = native.exchange_forced_backend(name)
    try:
        # A reentrant checkpoint makes new nodes in backward, which another thread would not log.
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        native.exchange_forced_backend(previous)

"""Moves the line between the portable kernels and the tuned ones."""

import contextlib

from torch_sdpa_rocm._extension import native

NEVER = 2**62


@contextlib.contextmanager
def tuned_from(rows):
    before = native.exchange_fewest_tuned_rows(rows)
    try:
        yield
    finally:
        native.exchange_fewest_tuned_rows(before)

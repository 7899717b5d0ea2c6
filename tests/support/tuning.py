"""Moves the line between the portable forward kernel and the tuned one."""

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

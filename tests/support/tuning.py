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


@contextlib.contextmanager
def without_redoing(emulation):
    """The portable kernels that follow a tuned backward would hide its faults, so they must idle."""
    yield
    redoing = [run for run in emulation._stream.launches if run.kernel.startswith("bwd_redo_")]
    assert redoing and not any(run.matrix_instructions for run in redoing)

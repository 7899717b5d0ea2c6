"""Folders that cannot be entered, even by root."""

import contextlib
import ctypes

import pytest

CAPABILITIES_VERSION = 0x20080522
OVERRIDE_PERMISSIONS = 0b110  # CAP_DAC_OVERRIDE and CAP_DAC_READ_SEARCH


@contextlib.contextmanager
def locked(folder):
    """For this thread, which gives up root's right to ignore permissions meanwhile."""
    libc = ctypes.CDLL(None)
    header, sets = (ctypes.c_uint32 * 2)(CAPABILITIES_VERSION, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    effective = sets[0]
    sets[0] &= ~OVERRIDE_PERMISSIONS
    assert libc.capset(header, sets) == 0
    folder.chmod(0)
    try:
        with pytest.raises(PermissionError):
            (folder / "anything").stat()
        yield
    finally:
        folder.chmod(0o700)
        sets[0] = effective
        assert libc.capset(header, sets) == 0

"""Runs the AMD kernels on the CPU, so that a chip can be tried without having it."""

from ._emulation import emulate

__all__ = ["emulate"]

"""Runs a test's own Triton kernel on the emulator."""

from unittest import mock

from torch_sdpa_rocm.generator import compiler
from torch_sdpa_rocm.kernels.chips import find_chip
from torch_sdpa_rocm.testing._raw_launch import launch


def launch_probe(function, spec, tiles, values, **options):
    """A test's own kernel on gfx942, built as `spec` would be. Arguments not in `values` are 0."""
    built = spec, find_chip("gfx942"), tiles
    with mock.patch.object(compiler, "source_of", lambda _: function):
        kernel = compiler.to_kernel(compiler.run_triton(*built), *built)
    arguments = [values.get(name, 0).to_bytes(size, "little") for name, size in kernel.parameters]
    launch("gfx942", kernel.code, kernel.symbol, arguments, **options)

"""Loads the C++ extension, which registers the operators."""

import sys
from collections.abc import Iterable
from pathlib import Path

import torch

from .asm.costs import COSTS, Cost
from .generator.store import expect, kernel_for_dispatcher, why_missing
from .kernels.aiter_families import ASM_KERNELS, AsmKernel
from .kernels.chips import CHIPS, OLDEST_NVIDIA
from .kernels.registry import KINDS

_REBUILD = "pip install --force-reinstall --no-deps --no-cache-dir <the checkout or its git URL>"


def _check_build() -> None:
    """PyTorch's C++ interface changes with each release, but not between CPU, CUDA and ROCm."""
    record = Path(__file__).with_name(f"_built_with.{sys.implementation.cache_tag}.txt")
    if not record.exists():
        raise ImportError(
            f"torch_sdpa_rocm in {record.parent} has not been built. Run `pip install -e .` in "
            "that checkout, or leave it to import an installed copy."
        )
    built_with = record.read_text(encoding="utf-8")
    if built_with.partition("+")[0] != torch.__version__.partition("+")[0]:
        raise ImportError(
            f"torch_sdpa_rocm was built against PyTorch {built_with}, but {torch.__version__} is "
            f"installed. Rebuild it: {_REBUILD}"
        )


_check_build()

from . import _C as native  # noqa: E402
from .asm.files import file_for_dispatcher  # noqa: E402
from .asm.timings import timings_for_dispatcher  # noqa: E402


def set_tables(asm: Iterable[AsmKernel] = ASM_KERNELS, costs: Iterable[Cost] = COSTS) -> None:
    native.set_tables(CHIPS, OLDEST_NVIDIA, KINDS.values(), asm, costs)


set_tables()
native.set_kernel_source(kernel_for_dispatcher)
native.set_kernel_check(why_missing)
native.set_kernel_notice(expect)
native.set_asm_source(file_for_dispatcher)
native.set_timings_source(timings_for_dispatcher)

__all__ = ["native", "set_tables"]

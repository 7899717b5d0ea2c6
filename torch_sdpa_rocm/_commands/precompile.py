"""Build a bundle of kernels for SDPA_ROCM_BUNDLE_DIR. Needs Triton, but no GPU."""

import argparse
from pathlib import Path
from typing import Any

from ..generator.installed_triton import has_triton
from ..generator.kernel import write_kernel
from ..generator.store import build_kernel
from ..kernels.chips import AMD_ARCHITECTURES, find_chip
from .kernel_batch import add_kernel_arguments, for_each_kernel


def _architecture(text: str) -> str:
    try:
        return find_chip(text).architecture
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--arch",
        nargs="+",
        action="extend",
        help=f"{', '.join(AMD_ARCHITECTURES)}, or an NVIDIA one such as sm_90",
        type=_architecture,
        required=True,
    )
    parser.add_argument(
        "--output", type=Path, required=True, metavar="DIR", help="created, or added to"
    )
    add_kernel_arguments(parser)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    if not has_triton():
        raise RuntimeError("sdpa_rocm: precompile needs Triton, which is not installed")
    arguments.output.mkdir(parents=True, exist_ok=True)
    kernels = for_each_kernel(build_kernel, arguments.arch, arguments)
    files = [str(write_kernel(arguments.output, kernel)) for kernel in kernels]
    return {"ok": True, "bundle": str(arguments.output.resolve()), "kernels": files}


def describe(report: dict[str, Any]) -> str:
    count = len(report["kernels"])
    return (
        f"Built {count} kernel{'s' * (count != 1)}. To use the bundle, set "
        f"SDPA_ROCM_BUNDLE_DIR={report['bundle']}"
    )

"""Build a bundle of kernels for SDPA_ROCM_BUNDLE_DIR. Needs Triton, but no GPU."""

import argparse
from pathlib import Path
from typing import Any

from ..generator.installed_triton import has_triton
from ..generator.kernel import write_kernel
from ..generator.kernel_list import Job, read_kernel_list
from ..generator.store import build_kernel
from ..kernels.chips import AMD_ARCHITECTURES, find_chip
from .kernel_batch import add_kernel_arguments, chosen_kernels, for_each_kernel


def _architecture(text: str) -> str:
    try:
        return find_chip(text).architecture
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "--arch",
        nargs="+",
        action="extend",
        help=f"{', '.join(AMD_ARCHITECTURES)}, or an NVIDIA one such as sm_90",
        type=_architecture,
    )
    source.add_argument(
        "--recording",
        nargs="+",
        action="extend",
        help="files from record()'s save(): build the kernels that ran, for the chips they ran on",
        type=Path,
        metavar="FILE",
    )
    parser.add_argument(
        "--output", type=Path, required=True, metavar="DIR", help="created, or added to"
    )
    add_kernel_arguments(parser)


def _recorded_kernels(arguments: argparse.Namespace) -> list[Job]:
    parser = argparse.ArgumentParser()
    add_kernel_arguments(parser)
    for name in vars(parser.parse_args([])):
        if name != "jobs" and getattr(arguments, name):
            raise RuntimeError(
                f"sdpa_rocm: --{name.replace('_', '-')} goes with --arch; a recording names its "
                "kernels itself"
            )
    jobs = [job for path in arguments.recording for job in read_kernel_list(path)]
    if not jobs:
        raise RuntimeError(
            "sdpa_rocm: no generated kernel ran in the recording; record on a GPU, or under "
            "testing.emulate"
        )
    return jobs


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    if not has_triton():
        raise RuntimeError("sdpa_rocm: precompile needs Triton, which is not installed")
    if arguments.recording:
        jobs = _recorded_kernels(arguments)
    else:
        jobs = chosen_kernels(arguments.arch, arguments)
    arguments.output.mkdir(parents=True, exist_ok=True)
    kernels = for_each_kernel(build_kernel, jobs, arguments.jobs)
    files = [str(write_kernel(arguments.output, kernel)) for kernel in kernels]
    return {"ok": True, "bundle": str(arguments.output.resolve()), "kernels": files}


def describe(report: dict[str, Any]) -> str:
    count = len(report["kernels"])
    return (
        f"Built {count} kernel{'s' * (count != 1)}. To use the bundle, set "
        f"SDPA_ROCM_BUNDLE_DIR={report['bundle']}"
    )

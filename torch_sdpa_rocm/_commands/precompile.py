"""Build a bundle of kernels for SDPA_ROCM_BUNDLE_DIR. Needs Triton, but no GPU."""

import argparse
import itertools
import multiprocessing
import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from ..generator.kernel import write_kernel
from ..generator.spec import BIAS_LAYOUTS, DTYPES, LARGEST_HEAD_DIM, SCORINGS, KernelSpec
from ..generator.store import build_kernel, has_triton
from ..generator.targets import AMD_ARCHITECTURES, find_target

BAR_WIDTH = 30
MOST_DEFAULT_JOBS = 8


def _architecture(text: str) -> str:
    try:
        return find_target(text).architecture
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _head_dims(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)(?:/(\d+))?", text)
    dims = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not all(1 <= dim <= LARGEST_HEAD_DIM for dim in dims):
        raise argparse.ArgumentTypeError(
            f"expected D or D/DV, each from 1 to {LARGEST_HEAD_DIM}, got {text!r}"
        )
    return dims


def _jobs(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, got {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add_list(flag: str, text: str, **options: Any) -> None:
        parser.add_argument(flag, nargs="+", action="extend", help=text, **options)

    add_list(
        "--arch",
        f"{', '.join(AMD_ARCHITECTURES)}, or an NVIDIA one such as sm_90",
        type=_architecture,
        required=True,
    )
    parser.add_argument(
        "--output", type=Path, required=True, metavar="DIR", help="created, or added to"
    )
    add_list("--dtype", "default: bf16 fp16", choices=DTYPES)
    add_list("--head-dim", "default: 64 128", type=_head_dims, metavar="D[/DV]")
    add_list(
        "--scoring",
        "folded serves a positive scale, scaled any other (default: folded)",
        choices=SCORINGS,
    )
    add_list("--bias", "its dtype (default: none)", choices=("none", "bool", "query", "fp32"))
    parser.add_argument(
        "--jobs",
        type=_jobs,
        default=min(len(os.sched_getaffinity(0)), MOST_DEFAULT_JOBS),
        help="compilers to run at once (default: %(default)s)",
    )


def _requested_specs(arguments: argparse.Namespace) -> list[KernelSpec]:
    specs = []
    for dtype, (head_dim, value_dim), scoring, bias in itertools.product(
        arguments.dtype or ["bf16", "fp16"],
        arguments.head_dim or [(64, 64), (128, 128)],
        arguments.scoring or ["folded"],
        arguments.bias or ["none"],
    ):
        if scoring == "folded" and bias in ("query", "fp32"):
            scoring = "scaled"
        bias_dtype = bias.replace("query", dtype)
        for layout in ("none",) if bias == "none" else BIAS_LAYOUTS:
            specs.append(KernelSpec(dtype, head_dim, value_dim, scoring, bias_dtype, layout))
    return specs


def _show_progress(done: int, total: int) -> None:
    bar = "#" * (BAR_WIDTH * done // total)
    end = "\r" if sys.stderr.isatty() and done < total else "\n"
    print(f"[{bar:<{BAR_WIDTH}}] {done}/{total} kernels", end=end, file=sys.stderr, flush=True)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    if not has_triton():
        raise RuntimeError("sdpa_rocm: precompile needs Triton, which is not installed")
    jobs = list(dict.fromkeys(itertools.product(arguments.arch, _requested_specs(arguments))))
    arguments.output.mkdir(parents=True, exist_ok=True)

    files = []
    _show_progress(0, len(jobs))
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        for kernel in pool.map(build_kernel, *zip(*jobs, strict=True)):
            files.append(str(write_kernel(arguments.output, kernel)))
            _show_progress(len(files), len(jobs))
    return {"ok": True, "bundle": str(arguments.output.resolve()), "kernels": files}


def describe(report: dict[str, Any]) -> str:
    count = len(report["kernels"])
    return (
        f"Built {count} kernel{'s' * (count != 1)}. To use the bundle, set "
        f"SDPA_ROCM_BUNDLE_DIR={report['bundle']}"
    )

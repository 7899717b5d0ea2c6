"""The options that choose a set of kernels, and working through that set in parallel."""

import argparse
import multiprocessing
import os
import re
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, TypeVar

from tqdm import tqdm

from ..generator.kernel_list import Job
from ..generator.spec import DTYPES, FP8_DTYPES, LARGEST_HEAD_DIM, KernelSpec
from ..generator.store import NoCompiler
from ..kernels.registry import SCORINGS
from .kernel_sets import specs_for

MOST_DEFAULT_JOBS = 8

Result = TypeVar("Result")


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


def add_kernel_arguments(parser: argparse.ArgumentParser) -> None:
    def add_list(flag: str, text: str, **options: Any) -> None:
        parser.add_argument(flag, nargs="+", action="extend", help=text, **options)

    add_list("--dtype", "default: bf16 fp16", choices=DTYPES)
    add_list("--head-dim", "default: 64 128", type=_head_dims, metavar="D[/DV]")
    add_list(
        "--scoring",
        "folded serves a positive scale, scaled any other (default: folded)",
        choices=SCORINGS,
    )
    add_list("--bias", "its dtype (default: none)", choices=("none", "bool", "query", "fp32"))
    add_list(
        "--paged",
        "also paged_attention and write_cache, with caches of these dtypes",
        choices=("query", *FP8_DTYPES),
    )
    for flag, text in {
        "--backward": "the backward kernels",
        "--dropout": "the variants with dropout",
        "--alibi": "the variants with ALiBi",
        "--sinks": "the kernel for the gradient of sinks",
        "--varlen": "the variants for varlen_attention",
        "--small-pages": "the paged variants for page sizes that are no multiple of 16",
    }.items():
        parser.add_argument(flag, action="store_true", help=f"also {text}")
    parser.add_argument(
        "--jobs",
        type=_jobs,
        default=min(len(os.sched_getaffinity(0)), MOST_DEFAULT_JOBS),
        help="compilers to run at once (default: %(default)s)",
    )


def _unless_it_yields(
    work: Callable[[str, KernelSpec], Result], architecture: str, spec: KernelSpec
) -> Result | None:
    try:
        return work(architecture, spec)
    except NoCompiler as reason:
        if not spec.is_tuned:
            raise
        tqdm.write(f"Left out for {architecture}: {reason}", file=sys.stderr)
        return None


def chosen_kernels(architectures: list[str], arguments: argparse.Namespace) -> list[Job]:
    os.environ.pop("SDPA_ROCM_BACKEND", None)  # It would narrow the selector's answers.
    return [(name, spec) for name in architectures for spec in specs_for(name, arguments)]


def for_each_kernel(
    work: Callable[[str, KernelSpec], Result], wanted: list[Job], processes: int
) -> Iterator[Result]:
    jobs = list(dict.fromkeys(wanted))
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        results = pool.map(partial(_unless_it_yields, work), *zip(*jobs, strict=True))
        progress = tqdm(results, total=len(jobs), unit="kernel")
        yield from (result for result in progress if result is not None)

"""The options that choose a set of kernels, and working through that set in parallel."""

import argparse
import itertools
import multiprocessing
import os
import re
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from ..generator.spec import (
    BIAS_LAYOUTS,
    DTYPES,
    FP8_DTYPES,
    LARGEST_HEAD_DIM,
    ORDERING,
    SCORINGS,
    TUNED_KINDS,
    KernelSpec,
    asm_helper_specs,
    backward_specs,
    decode_specs,
    tuned_backward_specs,
    tuned_forward_specs,
)
from ..generator.store import NoCompiler
from ..generator.targets import AMD_ARCHITECTURES

BAR_WIDTH = 30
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
        "also paged_attention, with caches of these dtypes",
        choices=("query", *FP8_DTYPES),
    )
    for flag, text in {
        "--backward": "the backward kernels",
        "--dropout": "the variants with dropout",
        "--varlen": "the variants for varlen_attention",
        "--small-pages": "the paged variants for pages of under 16 keys",
    }.items():
        parser.add_argument(flag, action="store_true", help=f"also {text}")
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
    paged = [
        replace(spec, pages=cache.replace("query", spec.dtype), small_pages=is_small)
        for spec, cache in itertools.product(specs, arguments.paged or [])
        for is_small in {False, arguments.small_pages}
        if spec.bias_dtype == "none"
    ]
    decode = [kernel for spec in specs + paged for kernel in decode_specs(spec)]
    if arguments.dropout:
        specs += [replace(spec, dropout=True) for spec in specs]
    if arguments.varlen:
        specs += [replace(spec, packed=True) for spec in specs if spec.bias_dtype == "none"]
    if arguments.backward:
        specs += [backward for spec in specs for backward in backward_specs(spec)]
    return specs + decode


def specs_for(architecture: str, arguments: argparse.Namespace) -> list[KernelSpec]:
    specs = _requested_specs(arguments)
    trained = specs if arguments.backward else []
    # AITER's backward kernels serve only this head dimension.
    dtypes = [spec.dtype for spec in trained if spec.head_dim == spec.value_dim == 128]
    tuned = [spec for forward in trained for spec in tuned_backward_specs(architecture, forward)]
    tuned += [spec for forward in specs for spec in tuned_forward_specs(architecture, forward)]
    ordering = [ORDERING] * (architecture in AMD_ARCHITECTURES)
    return [*specs, *ordering, *asm_helper_specs(architecture, dtypes), *tuned]


def _show_progress(done: int, total: int) -> None:
    bar = "#" * (BAR_WIDTH * done // total)
    end = "\r" if sys.stderr.isatty() and done < total else "\n"
    print(f"[{bar:<{BAR_WIDTH}}] {done}/{total} kernels", end=end, file=sys.stderr, flush=True)


def _unless_it_yields(
    work: Callable[[str, KernelSpec], Result], architecture: str, spec: KernelSpec
) -> Result | None:
    try:
        return work(architecture, spec)
    except NoCompiler as reason:
        if spec.kind not in TUNED_KINDS:
            raise
        print(f"Left out for {architecture}: {reason}", file=sys.stderr)
        return None


def for_each_kernel(
    work: Callable[[str, KernelSpec], Result],
    architectures: list[str],
    arguments: argparse.Namespace,
) -> Iterator[Result]:
    wanted = ((name, spec) for name in architectures for spec in specs_for(name, arguments))
    jobs = list(dict.fromkeys(wanted))
    _show_progress(0, len(jobs))
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        results = pool.map(partial(_unless_it_yields, work), *zip(*jobs, strict=True))
        for done, result in enumerate(results, 1):
            if result is not None:
                yield result
            _show_progress(done, len(jobs))

"""Models a prompt chunk over shuffled pages, beside the same call unpaged.

It needs no GPU. Nothing that it prints was measured.
"""

import argparse
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

import torch_sdpa_rocm
from torch_sdpa_rocm.kernels.chips import AMD_ARCHITECTURES, find_chip

from ..ours import ours_on_a_step, ours_paged
from ..runners import Runner
from ..serve import STEPS
from ..workloads import Inputs, Workload
from . import contenders
from .markdown import print_row
from .passes import Figure, Pass


class Case(NamedTuple):
    page_size: int = 16
    is_packed: bool = True
    fp8_is_native: bool | None = None  # None for a cache of the query's dtype


CASES = {
    "packed": Case(),
    "padded": Case(is_packed=False),
    "pages-of-1": Case(page_size=1),
    "native-fp8": Case(fp8_is_native=True),
    "other-fp8": Case(fp8_is_native=False),
}


def _unpaged(inputs: Inputs) -> Runner:
    attend = partial(torch_sdpa_rocm.attention, is_causal=True, alignment="bottom_right")
    return Runner(lambda: attend(*inputs.tensors)[0])


def paged(workload: Workload, case: Case, chip: str) -> Figure:
    dtype = workload.dtype
    if case.fp8_is_native is not None:
        is_fnuz = (find_chip(chip).native_fp8 == "e4m3fnuz") == case.fp8_is_native
        dtype = torch.float8_e4m3fnuz if is_fnuz else torch.float8_e4m3fn
    make_runner = partial(ours_on_a_step if case.is_packed else ours_paged, dtype)
    modelled = Pass(replace(workload, page_size=case.page_size), False, make_runner)
    return modelled.model(chip, contenders.ours)


def table(workload: Workload, chips: list[str], cases: Iterable[str]) -> Iterator[list[str]]:
    """A figure is TFLOP/s over the whole call, and then its share of the unpaged one."""
    yield [f"{workload.name}, modelled", *chips]
    yield ["---", *["--:"] * len(chips)]
    unpaged = Pass(workload, False, _unpaged)
    bars = {chip: unpaged.model(chip, contenders.ours).rate for chip in chips}
    yield ["unpaged", *(f"{bar:.0f}" for bar in bars.values())]
    for name in cases:
        rates = {chip: paged(workload, CASES[name], chip).rate for chip in chips}
        yield [name, *(f"{rate:.0f} ({rate / bars[chip]:.2f})" for chip, rate in rates.items())]


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("--arch", nargs="+", choices=AMD_ARCHITECTURES, default=AMD_ARCHITECTURES)
    parser.add_argument("--case", nargs="+", choices=CASES, default=CASES)
    arguments = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would log each start and stop.
    (workload,) = (step for step in STEPS if step.name == "serve-chunk-1k")
    for row in table(workload, list(arguments.arch), arguments.case):
        print_row(*row)


if __name__ == "__main__":
    main()

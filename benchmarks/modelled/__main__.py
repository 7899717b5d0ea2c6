"""Models the benchmarks' workloads on AMD chips, and writes modelled.json.

It needs no GPU. AITER's figures need its files. Nothing that it prints was measured.
"""

import argparse
import dataclasses
import json
import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from torch_sdpa_rocm.generator.installed_triton import compiler_identity
from torch_sdpa_rocm.kernels.chips import AMD_ARCHITECTURES
from torch_sdpa_rocm.testing._cycle_model import describe_timing

from ..layers import LAYERS
from ..serve import STEPS
from ..workloads import WORKLOADS, Workload
from . import contenders, validation
from .costs import write_costs
from .markdown import print_heading, print_row
from .passes import OUR_GUARDS, Pass
from .ratios import RATIOS

BY_NAME = {workload.name: workload for workload in (*WORKLOADS, *LAYERS, STEPS[0])}
CONTENDERS = {"aiter": contenders.aiter, "ours": contenders.ours, "portable": contenders.portable}
PASSES = ("forward", "backward")


def _checks(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    print_heading("Chip", "Case", "Kernel", "Published", "Modelled", "Ratio")
    for chip in arguments.arch:
        for check in validation.validate(chip, arguments.validate or validation.LENGTHS):
            *names, published, modelled = dataclasses.astuple(check)
            print_row(*names, published, f"{modelled:.0f}", f"{modelled / published:.2f}")
            yield dataclasses.asdict(check) | {"failure": check.failure}


def _figures_of(
    workload: Workload, direction: str, arguments: argparse.Namespace
) -> Iterator[dict[str, Any]]:
    modelled = Pass(workload, direction == "backward")
    for chip in arguments.arch:
        bar = None
        for name in sorted(arguments.contender):
            place = {"chip": chip, "workload": workload.name, "pass": direction, "contender": name}
            try:
                whole = modelled.model(chip, CONTENDERS[name])
            except contenders.NotServed:
                print_row(*place.values(), "not served", *[""] * 5)
                yield place | {"rate": None}
                continue
            figure = whole.without(*OUR_GUARDS) if name == "aiter" else whole
            bar = figure.rate if name == "aiter" else bar
            main, shares = figure.main, describe_timing(figure.main.timing)
            print_row(
                *place.values(),
                f"{figure.rate:.{2 * workload.decode}f} {workload.unit}",
                f"{figure.rate / bar:.2f}" if bar else "",
                max(main.seconds, key=main.seconds.__getitem__),
                f"{shares['matrix_utilisation']:.0%}",
                f"{shares['lds_conflict_share']:.1%}",
                f"{whole.peak_bytes / 2**20:.0f}",
            )
            yield place | whole.as_json() | {"rate": figure.rate, "unit": workload.unit}


def _figures(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    names = "Chip", "Workload", "Pass", "Contender", "Modelled", "Of AITER"
    print_heading(*names, "Limit", "Matrix pipe", "LDS conflicts", "Peak MiB")
    for workload in (BY_NAME[name] for name in arguments.workload):
        has_gradients = not workload.decode and workload.given_as != "pages"
        for direction in arguments.passes:
            if direction == "forward" or has_gradients:
                yield from _figures_of(workload, direction, arguments)


def _ratios(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    @cache
    def rates(workload: Workload, direction: str) -> list[float]:
        modelled = Pass(workload, direction == "backward")
        return [modelled.model(chip, contenders.ours).rate for chip in arguments.arch]

    print_heading("Chip", "Case", "Pass", "With", "Without", "Ratio")
    for name in arguments.ratios or RATIOS:
        for direction in arguments.passes:
            both = (rates(workload, direction) for workload in RATIOS[name])
            for chip, rate, baseline in zip(arguments.arch, *both, strict=True):
                place = {"chip": chip, "case": name, "pass": direction}
                print_row(
                    *place.values(), f"{rate:.0f}", f"{baseline:.0f}", f"{rate / baseline:.2f}"
                )
                yield place | {"rate": rate, "baseline": baseline}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.modelled", description=__doc__)
    parser.add_argument("--arch", nargs="+", choices=AMD_ARCHITECTURES, default=AMD_ARCHITECTURES)
    parser.add_argument("--workload", nargs="+", choices=BY_NAME, default=BY_NAME, metavar="NAME")
    parser.add_argument("--pass", dest="passes", nargs="+", choices=PASSES, default=PASSES)
    parser.add_argument("--contender", nargs="+", choices=CONTENDERS, default=["aiter", "ours"])
    parser.add_argument(
        "--validate",
        nargs="*",
        type=int,
        choices=validation.LENGTHS,
        help="instead, check the model against published figures, at these lengths or at all",
    )
    parser.add_argument(
        "--ratios",
        nargs="*",
        choices=RATIOS,
        help="instead, model what these head sizes and features cost, or all of them",
    )
    parser.add_argument(
        "--costs", action="store_true", help="instead, rewrite the selector's table of costs"
    )
    parser.add_argument("--output", type=Path, default=Path("benchmark-results"), metavar="DIR")
    arguments = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would log each start and stop.

    if arguments.validate is not None:
        name, model = "validation", _checks
    elif arguments.ratios is not None:
        name, model = "ratios", _ratios
    else:
        name, model = "modelled", _figures
    try:
        if arguments.costs:
            return write_costs()
        arguments.output.mkdir(parents=True, exist_ok=True)
        results = list(model(arguments))
    except contenders.NotServed:
        sys.exit("This needs AITER's files: set AITER_ASM_DIR to a checkout's hsa folder.")
    path = arguments.output / f"{name}.json"
    report = {"source": "modelled", "compiler": compiler_identity(), "results": results}
    path.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
    if failures := [result["failure"] for result in results if result.get("failure")]:
        sys.exit("\n".join(["The model fails its validation:", *failures]))


if __name__ == "__main__":
    main()

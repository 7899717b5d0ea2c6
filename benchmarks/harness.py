"""What the benchmarks share: the comparison and the command line."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch

from . import measure, report
from .peers import OURS
from .workloads import Workload

REPORTED_PACKAGES = ("triton", "cudnn", "aiter", "transformers")


def compare(
    workload: Workload,
    names: list[str],
    checked: Callable[[str], tuple[measure.Call, float]],
    work: float,
    result_bytes: int,
    device: torch.device,
    rounds: int,
) -> dict[str, Any]:
    """`checked` sets a contender up, and gives its call and its relative error."""
    calls: dict[str, measure.Call] = {}
    errors, not_run = {}, {}
    for name in names:
        try:
            call, errors[name] = checked(name)
            if not errors[name] <= measure.LARGEST_RELATIVE_ERROR:
                raise RuntimeError(f"wrong result, relative error {errors[name]:.3g}")
            calls[name] = call
        except Exception as error:
            if name.startswith(OURS):
                raise
            # A peer may be missing or refuse a shape. The table says so.
            not_run[name] = f"{type(error).__name__}: {error}".splitlines()[0]

    seconds = measure.median_seconds(calls, device, rounds)
    on_gpu = device.type != "cpu"
    return {
        "name": workload.name,
        "unit": workload.unit,
        "rates": {name: work / time / 1e12 for name, time in seconds.items()},
        "seconds": seconds,
        "relative_errors": errors,
        "workspace_bytes": measure.peak_bytes(calls[OURS]) - result_bytes if on_gpu else None,
        "not_run": not_run,
    }


def versions() -> dict[str, str]:
    found = {
        package.name: package.version
        for package in distributions()
        if any(word in package.name.lower() for word in REPORTED_PACKAGES)
    }
    return {"torch": str(torch.__version__), **dict(sorted(found.items()))}


def parse_command_line(
    name: str, description: str, workloads: list[str]
) -> tuple[argparse.Namespace, torch.device]:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=description)
    parser.add_argument("--output", type=Path, default=Path("benchmark-results"), metavar="DIR")
    parser.add_argument("--workload", nargs="+", choices=workloads, default=workloads)
    parser.add_argument("--rounds", type=int, default=5, help="turns that each contender takes")
    parser.add_argument(
        "--dry-run", action="store_true", help="tiny shapes on the CPU, to try the script itself"
    )
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {arguments.rounds}")
    if not arguments.dry_run and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; --dry-run tries the script without one")
    arguments.output.mkdir(parents=True, exist_ok=True)
    return arguments, torch.device("cpu" if arguments.dry_run else "cuda")


def heading(name: str, device: torch.device, contenders: Sequence[str]) -> dict[str, Any]:
    place = "the CPU, in a dry run" if device.type == "cpu" else torch.cuda.get_device_name()
    described = {"pass": name, "device": place, "versions": versions()}
    return described | {"contenders": contenders, "workloads": []}


def write(results: dict[str, Any], text: str, folder: Path) -> None:
    print(text)
    stem = folder / results["pass"]
    stem.with_suffix(".md").write_text(text, encoding="utf-8")
    stem.with_suffix(".json").write_text(json.dumps(results, indent=2), encoding="utf-8")


def main(
    name: str,
    description: str,
    workloads: Sequence[Workload],
    contenders: Callable[[torch.device], dict[str, Any]],
    benchmark: Callable[..., dict[str, Any]],
    more_results: Callable[[torch.device, int], dict[str, Any]] = lambda device, rounds: {},
) -> None:
    arguments, device = parse_command_line(name, description, [shape.name for shape in workloads])
    field = contenders(device)
    results = heading(name, device, list(field))
    results |= more_results(device, arguments.rounds)
    for workload in workloads:
        if workload.name in arguments.workload:
            print(workload.name, file=sys.stderr, flush=True)
            shape = workload.shrunk() if arguments.dry_run else workload
            results["workloads"].append(benchmark(shape, field, device, arguments.rounds))
    write(results, report.table(results), arguments.output)
    report.plot(results, arguments.output / f"{name}.png")

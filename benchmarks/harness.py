"""The command line that the benchmarks share."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch

from . import report, schedule
from .ours import OURS
from .workers import Failed, Job, Worker

REPORTED_PACKAGES = (
    "triton",
    "cudnn",
    "aiter",
    "transformers",
    "diffusers",
    "timm",
    "fa3",
    "flash",
)


def versions() -> dict[str, str]:
    found = {
        package.name: package.version
        for package in distributions()
        if any(word in package.name.lower() for word in REPORTED_PACKAGES)
    }
    return {"torch": str(torch.__version__), **dict(sorted(found.items()))}


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def make_parser(
    name: str, description: str, workloads: list[str] | None
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=description)
    parser.add_argument("--output", type=Path, default=Path("benchmark-results"), metavar="DIR")
    if workloads:
        parser.add_argument("--workload", nargs="+", choices=workloads, default=workloads)
    parser.add_argument("--rounds", type=_positive, default=5, help="turns of each contender")
    parser.add_argument(
        "--dry-run", action="store_true", help="tiny shapes on the CPU, to try the script itself"
    )
    return parser


def parse(parser: argparse.ArgumentParser) -> tuple[argparse.Namespace, torch.device]:
    arguments = parser.parse_args()
    if not arguments.dry_run and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; --dry-run tries the script without one")
    return arguments, torch.device("cpu" if arguments.dry_run else "cuda")


def heading(name: str, device: torch.device, contenders: Sequence[str]) -> report.Results:
    place = "the CPU, in a dry run" if device.type == "cpu" else torch.cuda.get_device_name()
    described = {"benchmark": name, "device": place, "versions": versions()}
    return described | {"contenders": contenders, "workloads": []}


def save(results: report.Results, folder: Path) -> None:
    """In one step, so that a run that is stopped leaves all that it has measured."""
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f"{results['benchmark']}.part"
    draft.write_text(json.dumps(results, indent=2), encoding="utf-8")
    draft.replace(draft.with_suffix(".json"))


def add_worker_options(parser: argparse.ArgumentParser, about_jobs: str) -> None:
    add = parser.add_argument
    add("--jobs", type=_positive, default=1, help=about_jobs)
    add("--timeout", type=_positive, default=3600, help="seconds for each step in a child process")
    add("--only-compile", action="store_true", help="fill the compilers' caches, and time nothing")


def _comparison_parser(name: str, description: str, jobs: Sequence[Job]) -> argparse.ArgumentParser:
    parser = make_parser(name, description, list({shape.name: 0 for _, shape in jobs}))
    add = parser.add_argument
    add("--without", nargs="+", default=[], metavar="PEER", help="peers to leave out")
    add_worker_options(parser, "processes that set workloads up side by side")
    return parser


def main(
    name: str,
    description: str,
    jobs: Sequence[Job],
    more_results: Callable[[torch.device, int], dict[str, Any]] | None = None,
) -> None:
    """A peer that fails is listed. So is a failure of ours, which also sets the exit status."""
    parser = _comparison_parser(name, description, jobs)
    arguments, device = parse(parser)
    field = jobs[0][0].contenders(device)
    peers = [contender for contender in field if not contender.startswith(OURS)]
    if unknown := [peer for peer in arguments.without if peer not in peers]:
        parser.error(f"--without takes some of {peers}, got {unknown}")
    names = [contender for contender in field if contender not in arguments.without]
    jobs = [
        (timed, shape.shrunk() if arguments.dry_run else shape)
        for timed, shape in jobs
        if shape.name in arguments.workload
    ]
    workers = [Worker(device, arguments.timeout) for _ in range(arguments.jobs)]
    if arguments.only_compile:
        schedule.compile_all(jobs, names, workers)
        return

    results, rows, failures = heading(name, device, names), {}, []
    save(results, arguments.output)
    for index, row in schedule.compare_all(jobs, names, workers, arguments.rounds):
        rows[index] = row
        results["workloads"] = [rows[index] for index in sorted(rows)]
        save(results, arguments.output)
    if more_results:
        try:
            results |= workers[0].call(more_results, device, arguments.rounds)
        except Failed as reason:
            failures.append(f"{more_results.__name__}: {reason}")
        save(results, arguments.output)
    schedule.on_each(Worker.close, workers)
    report.write(results, arguments.output)
    failures += [
        f"{contender}, {row['name']} {row['pass']}: {reason}"
        for row in rows.values()
        for contender, reason in row["not_run"].items()
        if contender.startswith(OURS)
    ]
    if failures:
        sys.exit("\n".join(["Our own calls failed:", *failures]))

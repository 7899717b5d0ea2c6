"""Times whole models with our attention and without, and writes models.md and .json."""

import argparse
import fnmatch
import gc
import queue
import sys
import time
from typing import Any

import torch

from . import harness, report, schedule
from .ours import OURS
from .whole_models import timing
from .whole_models.contenders import running_on
from .whole_models.jobs import JOBS
from .whole_models.networks import Scale
from .whole_models.tasks import Task
from .workers import Failed, Worker

_START = time.monotonic()


def _say(name: str, text: str) -> None:
    print(f"{time.monotonic() - _START:4.0f} s  {name}: {text}\n", end="", file=sys.stderr)


def _task(name: str, scale: Scale, device: torch.device) -> Task:
    torch.manual_seed(0)
    with device:
        return JOBS[name].build("tiny" if device.type == "cpu" else scale)


def _compile(name: str, contender: str, device: torch.device) -> None:
    # Our kernels are the same at any depth, but a compiled graph is not.
    task = _task(name, "real" if JOBS[name].is_compiled else "shallow", device)
    with running_on(contender, task.model):
        task.results()
        task.step()


def _measure(name: str, device: torch.device, rounds: int, seconds: float) -> dict[str, Any]:
    try:
        task = _task(name, "real", device)
        return timing.compare(task, JOBS[name].contenders, device, rounds, seconds)
    finally:
        if JOBS[name].is_compiled:  # Its graphs would count towards the next job's peak.
            torch.compiler.reset()


def _in_child(worker: Worker, *call: Any) -> Any:
    """Then frees the job's memory, which cycles and a failure's traceback still hold."""
    try:
        return worker.call(*call)
    finally:
        if worker.is_running:
            worker.call(gc.collect)


def compile_all(names: list[str], workers: list[Worker], device: torch.device) -> list[str]:
    """Gives the failures. A job that lacked memory in company comes again, alone."""
    waiting: queue.SimpleQueue[tuple[str, str] | None] = queue.SimpleQueue()
    for name in sorted(names, key=lambda name: not JOBS[name].is_compiled):  # the slowest first
        for contender in JOBS[name].contenders[: 2 if JOBS[name].is_compiled else 1]:
            waiting.put((name, contender))
    for _ in workers:
        waiting.put(None)
    crowded, failures = [], []

    def attempt(worker: Worker, name: str, contender: str, is_alone: bool) -> None:
        try:
            _in_child(worker, _compile, name, contender, device)
            _say(name, f"{contender} is ready")
        except Failed as reason:
            _say(name, f"{contender} failed: {reason}")
            if "out of memory" in str(reason) and not is_alone:
                crowded.append((worker, name, contender))
            else:
                failures.append(f"{name}: {reason}")

    def work(worker: Worker) -> None:
        for name, contender in iter(waiting.get, None):
            attempt(worker, name, contender, is_alone=len(workers) == 1)

    schedule.on_each(work, workers)
    for piece in crowded:
        attempt(*piece, is_alone=True)
    return failures


def measure_all(
    names: list[str], worker: Worker, device: torch.device, arguments: argparse.Namespace
) -> list[str]:
    """Gives the failures, each of which costs only its row."""
    results, failures = harness.heading("models", device, [OURS]), []
    seconds = 0 if arguments.dry_run else arguments.seconds
    for name in names:
        row: dict[str, Any] = {"name": name, "contenders": JOBS[name].contenders}
        try:
            row |= _in_child(worker, _measure, name, device, arguments.rounds, seconds)
            _say(name, f"{row['ratio']:.3f} times as fast, on {row['tiers']}")
        except Failed as reason:
            row["not_run"] = str(reason)
            failures.append(f"{name}: {reason}")
            _say(name, f"failed: {reason}")
        results["workloads"].append(row)
        harness.save(results, arguments.output)
    report.write(results, arguments.output)
    return failures


def _named(pattern: str) -> list[str]:
    if names := fnmatch.filter(JOBS, pattern):
        return names
    raise argparse.ArgumentTypeError(f"{pattern} matches none of {', '.join(JOBS)}")


def main() -> None:
    parser = harness.make_parser("models", __doc__, workloads=None)
    add = parser.add_argument
    add("--workload", nargs="+", type=_named, default=[JOBS], help="names, or such as 'packed-*'")
    add("--seconds", type=float, default=6, help="how long a job may take turns to resolve 1%%")
    harness.add_worker_options(parser, "processes that --only-compile uses")
    parser.set_defaults(rounds=timing.FEWEST_ROUNDS)
    arguments, device = harness.parse(parser)
    names = list(dict.fromkeys(name for matches in arguments.workload for name in matches))
    workers = [Worker(device, arguments.timeout) for _ in range(arguments.jobs)]
    if arguments.only_compile:
        failures = compile_all(names, workers, device)
    else:
        failures = measure_all(names, workers[0], device, arguments)
    schedule.on_each(Worker.close, workers)
    if failures:
        sys.exit("\n".join(["These jobs failed:", *failures]))


if __name__ == "__main__":
    main()

"""Shares jobs among workers. They set up side by side, and are timed while all others are idle."""

import contextlib
import queue
import random
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .runners import NotApplicable
from .workers import Failed, Job, Worker

Row = dict[str, Any]
_START = time.monotonic()


def _say(job: Job, text: str) -> None:
    line = f"{time.monotonic() - _START:4.0f} s  {job[1].name} {job[0].name}: {text}\n"
    print(line, end="", file=sys.stderr, flush=True)


def on_each(function: Callable[..., Any], workers: Sequence[Worker], *more: Any) -> list[Any]:
    with ThreadPoolExecutor(len(workers)) as threads:
        return list(threads.map(function, workers, *more))


def compile_all(jobs: Sequence[Job], names: list[str], workers: Sequence[Worker]) -> None:
    """Runs each contender once, which fills the compilers' caches on disk."""
    pieces = [(job, name) for job in jobs for name in names]
    random.Random(0).shuffle(pieces)  # Neighbours share kernels, and would both compile them.
    waiting: queue.SimpleQueue[tuple[Job, str] | None] = queue.SimpleQueue()
    for piece in (*pieces, *[None] * len(workers)):
        waiting.put(piece)

    def work(worker: Worker) -> None:
        for job, name in iter(waiting.get, None):
            try:
                with contextlib.suppress(NotApplicable):
                    worker.compile(job, name)
                    _say(job, f"{name} is ready")
            except Failed as reason:
                _say(job, f"{name} failed: {reason}")
        worker.close()

    on_each(work, workers)


def _wave(
    jobs: Sequence[Job], names: list[str], workers: Sequence[Worker], rounds: int
) -> Iterator[Row]:
    def clear(worker: Worker) -> None:
        with contextlib.suppress(Failed):  # A child that is lost holds nothing either.
            worker.clear()

    def set_up(worker: Worker, job: Job) -> Row:
        timed, shape = job
        row = {"name": shape.name, "pass": timed.name, "unit": shape.unit, "padded": shape.padded}
        row |= {"rates": {}, "workspace_bytes": None, "not_applicable": {}}
        try:
            return row | worker.set_up(job, names)
        except Failed as reason:
            return row | {"not_run": dict.fromkeys(names, str(reason))}

    on_each(clear, workers)
    for worker, job, row in zip(workers, jobs, on_each(set_up, workers, jobs), strict=False):
        left_out = row["not_run"] | row["not_applicable"]
        if ready := [name for name in names if name not in left_out]:
            try:
                row |= worker.time(rounds)
            except Failed as reason:
                row["not_run"] |= dict.fromkeys(ready, f"while timing: {reason}")
        _say(job, ", ".join(f"{name} {rate:.3g}" for name, rate in row["rates"].items()))
        yield row


def compare_all(
    jobs: Sequence[Job], names: list[str], workers: Sequence[Worker], rounds: int
) -> Iterator[tuple[int, Row]]:
    """Gives each job's index and result. One that lacked memory in company comes again, alone."""
    crowded = []
    for first in range(0, len(jobs), len(workers)):
        wave = jobs[first : first + len(workers)]
        for index, row in enumerate(_wave(wave, names, workers, rounds), first):
            yield index, row
            if len(wave) > 1 and any("out of memory" in why for why in row["not_run"].values()):
                crowded.append(index)
    for index in crowded:
        yield index, next(_wave([jobs[index]], names, workers, rounds))

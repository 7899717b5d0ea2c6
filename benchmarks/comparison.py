"""One pass over one workload: its contenders are set up and checked one by one, then timed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

from . import accuracy, measure
from .ours import OURS
from .runners import Contender
from .workloads import Workload


class Task(Protocol):
    work: float
    result_bytes: int

    def start(self, contender: Contender) -> tuple[measure.Call, Any]:
        """Sets a contender up and runs it. Gives its call and its results, as `[B, H, S, D]`."""

    def error(self, results: Any) -> float: ...


@dataclass(frozen=True)
class Pass:
    name: str
    task: Callable[[Workload, torch.device], Task]
    contenders: Callable[[torch.device], dict[str, Contender]]


class Comparison:
    def __init__(self, timed: Pass, workload: Workload, device: torch.device) -> None:
        self._dropout, self._device = workload.dropout, device
        self._is_packed = workload.given_as in ("packed", "pages")
        self._task = self._exact = timed.task(workload, device)
        if workload.dropout:  # Each contender draws its own mask, so it is checked without one too.
            self._exact = timed.task(replace(workload, dropout=0.0), device)
        self._calls: dict[str, measure.Call] = {}
        self._errors: dict[str, float] = {}

    def add(self, name: str, contender: Contender) -> None:
        """Raises if the contender cannot run, or is wrong. Then it is not timed."""
        call, results = self._exact.start(contender)
        error = self._exact.error(results)
        accuracy.require_exact(error)
        if self._dropout:
            call, results = self._task.start(contender)
            accuracy.require_dropout(self._task.error(results), self._dropout)
        self._calls[name], self._errors[name] = call, error

    def time(self, rounds: int) -> dict[str, Any]:
        seconds = measure.median_seconds(self._calls, self._device, rounds)
        workspace = None
        if self._device.type != "cpu" and OURS in self._calls and not self._is_packed:
            workspace = measure.peak_bytes(self._calls[OURS]) - self._task.result_bytes
        return {
            "rates": {name: self._task.work / time / 1e12 for name, time in seconds.items()},
            "seconds": seconds,
            "relative_errors": self._errors,
            "workspace_bytes": workspace,
        }

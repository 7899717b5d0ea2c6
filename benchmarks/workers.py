"""Contenders run in child processes, so that a crash, a hang or a GPU fault costs one figure."""

import gc
import multiprocessing
import signal
import traceback
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any

import torch

from .comparison import Comparison, Pass
from .runners import NotApplicable
from .workloads import Workload

Job = tuple[Pass, Workload]


class Failed(Exception):
    """Holds one line that says why."""


class Lost(Failed):
    """The process is gone too, with all that was set up in it."""


def _settle() -> None:
    """Waits for the GPU, so that a fault is blamed on its cause, and leaves it to the others."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def _guarded(seconds: int, function: Callable[..., Any], *arguments: Any) -> Any:
    signal.alarm(seconds)  # Unhandled, so it ends the process even inside a driver call.
    try:
        result = function(*arguments)
        _settle()
        return result
    except NotApplicable:
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        if not isinstance(error, ModuleNotFoundError):
            traceback.print_exc()
        try:
            _settle()
        except RuntimeError:
            raise Lost(reason) from None
        raise Failed(reason) from None
    finally:
        signal.alarm(0)


class _Child:
    """The state of one child process."""

    comparison: Comparison | None = None

    @classmethod
    def clear(cls) -> None:
        cls.comparison = None
        gc.collect()

    @classmethod
    def begin(cls, job: Job, device: torch.device) -> None:
        cls.comparison = Comparison(*job, device)

    @classmethod
    def add(cls, timed: Pass, name: str, device: torch.device) -> None:
        assert cls.comparison
        cls.comparison.add(name, timed.contenders(device)[name])

    @classmethod
    def time(cls, rounds: int) -> dict[str, Any]:
        assert cls.comparison
        return cls.comparison.time(rounds)

    @classmethod
    def compile(cls, job: Job, name: str, device: torch.device) -> None:
        timed, workload = job
        cls.clear()
        timed.task(workload, device).start(timed.contenders(device)[name])


class Worker:
    """One child at a time, started when it is needed. Each step in it gets `seconds`."""

    def __init__(self, device: torch.device, seconds: int) -> None:
        self._device, self._seconds = device, seconds
        self._child: ProcessPoolExecutor | None = None

    @property
    def is_running(self) -> bool:
        return self._child is not None

    def close(self) -> None:
        if self._child:
            self._child.shutdown()
        self._child = None

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self._child = self._child or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self._child.submit(_guarded, self._seconds, function, *arguments).result()
        except BrokenExecutor:
            self.close()
            raise Lost(f"its process crashed, or took over {self._seconds} s") from None
        except Lost:
            self.close()
            raise

    def clear(self) -> None:
        if self._child:
            self.call(_Child.clear)

    def compile(self, job: Job, name: str) -> None:
        self.call(_Child.compile, job, name, self._device)

    def set_up(self, job: Job, names: list[str]) -> dict[str, dict[str, str]]:
        """Gives the reason for each contender that will not be timed."""
        not_run: dict[str, str] = {}
        not_applicable: dict[str, str] = {}
        waiting = list(names)
        self.call(_Child.begin, job, self._device)
        while waiting:
            name = waiting.pop(0)
            try:
                self.call(_Child.add, job[0], name, self._device)
            except NotApplicable as reason:
                not_applicable[name] = str(reason)
            except Failed as reason:
                not_run[name] = str(reason)
                if isinstance(reason, Lost):
                    waiting = [other for other in names if other not in not_run]
                    self.call(_Child.begin, job, self._device)
        return {"not_run": not_run, "not_applicable": not_applicable}

    def time(self, rounds: int) -> dict[str, Any]:
        return dict(self.call(_Child.time, rounds))

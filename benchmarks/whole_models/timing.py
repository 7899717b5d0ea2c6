"""Checks that two contenders agree on a task, then times them in turns."""

import math
import statistics
import time
from collections import Counter
from typing import Any

import torch
from torch import Tensor

import torch_sdpa_rocm

from .contenders import Pair, running_on
from .tasks import Task

# Rounding in 32 bf16 layers moves the logits by a few percent; a wrong mask moves them wholly.
LARGEST_DISAGREEMENT = 0.15
WIDEST_INTERVAL = 0.01
FEWEST_ROUNDS = 6  # for a median to have a 95% interval


def _distance(found: list[Tensor], expected: list[Tensor]) -> float:
    pairs = [
        torch.stack([(ours.float() - theirs).norm(), theirs.float().norm()])
        for ours, theirs in zip(found, expected, strict=True)
    ]
    gap, size = torch.stack(pairs).norm(dim=0)
    return float(gap / size)


def _check(task: Task, contenders: Pair) -> dict[str, float]:
    results = []
    for name in contenders:
        with running_on(name, task.model):
            results.append(task.results())
    gaps = {part: _distance(results[0][part], results[1][part]) for part in results[1]}
    for part, gap in gaps.items():
        if not gap <= LARGEST_DISAGREEMENT:
            raise RuntimeError(f"wrong result, off by {gap:.3g} in the {part}")
    return gaps


def _seconds(task: Task, contender: str, device: torch.device) -> float:
    """On the host's clock, since the host is part of a model's time."""
    synchronize = torch.get_device_module(device).synchronize
    with running_on(contender, task.model):
        synchronize()
        start = time.perf_counter()
        task.step()
        synchronize()
        return (time.perf_counter() - start) / task.repeats


def median_interval(values: list[float]) -> tuple[float, float] | None:
    """Holds the true median 95 times in 100, whatever the distribution. None for too few values."""
    ordered, count = sorted(values), len(values)
    outside = ways = 0
    while 40 * (ways := ways + math.comb(count, outside)) <= 2**count:
        outside += 1
    return (ordered[outside - 1], ordered[-outside]) if outside else None


def _take_turns(
    task: Task, contenders: Pair, device: torch.device, rounds: int, seconds: float
) -> dict[str, Any]:
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    ratios: list[float] = []
    deadline = time.monotonic() + seconds
    while True:
        for name in contenders[:: -1 if len(ratios) % 2 else 1]:
            samples[name].append(_seconds(task, name, device))
        ours, theirs = (samples[name][-1] for name in contenders)
        ratios.append(theirs / ours)
        ratio, interval = statistics.median(ratios), median_interval(ratios)
        is_resolved = interval and interval[1] - interval[0] <= WIDEST_INTERVAL * ratio
        if len(ratios) >= rounds and (is_resolved or time.monotonic() >= deadline):
            medians = {name: statistics.median(times) for name, times in samples.items()}
            return {"seconds": medians, "ratio": ratio, "interval": interval, "samples": samples}


def compare(
    task: Task, contenders: Pair, device: torch.device, rounds: int, seconds: float
) -> dict[str, Any]:
    """Goes on past `rounds`, for up to `seconds` in all, until the ratio is known to 1%."""
    disagreement = _check(task, contenders)
    with torch_sdpa_rocm.record() as passes:
        _seconds(task, contenders[0], device)
    tiers = {
        direction: dict(Counter(run.tier for run in passes if run.direction == direction))
        for direction in ("forward", "backward")
    }
    peaks = {}  # of all that the job holds: weights, optimizer state and cache too
    if device.type != "cpu":
        for name in contenders:
            torch.cuda.reset_peak_memory_stats()
            _seconds(task, name, device)
            peaks[name] = torch.cuda.max_memory_allocated()
    row = {"disagreement": disagreement, "tiers": tiers, "calls": repr(passes), "peak_bytes": peaks}
    return row | _take_turns(task, contenders, device, rounds, seconds)

"""Times the forward pass beside its peers, and writes forward.md, forward.json and forward.png."""

from typing import Any

import torch

from . import harness, measure
from .peers import Contender, contenders
from .workloads import WORKLOADS, Inputs, Workload, make_inputs


def benchmark(
    workload: Workload, field: dict[str, Contender], device: torch.device, rounds: int
) -> dict[str, Any]:
    return compare_on(make_inputs(workload, device), field, device, rounds)


def compare_on(
    inputs: Inputs, field: dict[str, Contender], device: torch.device, rounds: int
) -> dict[str, Any]:
    def checked(name: str) -> tuple[measure.Call, float]:
        runner = field[name](inputs)
        return runner.run, measure.relative_error(inputs, runner.unpack(runner.run()))

    results = inputs.query.nbytes + 4 * inputs.query[..., 0].numel()
    return harness.compare(
        inputs.workload, list(field), checked, inputs.useful_work(), results, device, rounds
    )


def host_time(device: torch.device, rounds: int) -> dict[str, Any]:
    return {"host_microseconds": measure.host_microseconds(device, rounds)}


if __name__ == "__main__":
    prefill = [workload for workload in WORKLOADS if not workload.decode]
    harness.main("forward", __doc__, prefill, contenders, benchmark, host_time)

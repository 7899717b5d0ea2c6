"""Times the forward pass beside its peers, and writes forward.md, forward.json and forward.png."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from . import accuracy, harness, measure
from .comparison import Pass
from .peers import contenders
from .runners import Contender
from .workloads import PREFILL, Workload, make_inputs


class ForwardTask:
    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.inputs = inputs = make_inputs(workload, device)
        self.work = inputs.useful_work()
        self.result_bytes = inputs.query[..., 0].numel() * (inputs.value[0, 0, 0].nbytes + 4)

    def start(self, contender: Contender) -> tuple[measure.Call, Tensor]:
        runner = contender(self.inputs)
        return runner.run, runner.rows.unpack(runner.run())

    @cached_property
    def _expected(self) -> accuracy.Samples:
        return accuracy.sampled_output(self.inputs)

    def error(self, results: Tensor) -> float:
        return accuracy.relative_error([results], [self._expected])


FORWARD = Pass("forward", ForwardTask, contenders)


def host_time(device: torch.device, rounds: int) -> dict[str, Any]:
    return {"host_microseconds": measure.host_microseconds(device, rounds)}


if __name__ == "__main__":
    harness.main("forward", __doc__, [(FORWARD, workload) for workload in PREFILL], host_time)

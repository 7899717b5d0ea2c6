"""Times the backward pass beside its peers, and writes backward.md, .json and .png.

Each contender's forward pass is run beforehand, and is not timed.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor

from . import accuracy, harness, measure
from .comparison import Pass
from .cudnn_peer import cudnn_backward_given_lengths, cudnn_given_lengths
from .ours import ours
from .peers import contenders
from .runners import Contender
from .workloads import PREFILL, Workload, make_inputs

PRODUCTS_PER_FORWARD_PRODUCT = 2.5
MEMORY_LENGTHS = (6400, 64000)


class BackwardTask:
    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.inputs = inputs = make_inputs(workload, device)
        self.work = PRODUCTS_PER_FORWARD_PRODUCT * inputs.useful_work()
        self.result_bytes = sum(tensor.nbytes for tensor in inputs.tensors)
        self.grad_output = inputs.random_grad_output()
        self._sinks = [] if inputs.sinks is None else [inputs.sinks]
        for tensor in (*inputs.tensors, *self._sinks):
            tensor.requires_grad_()

    def start(self, contender: Contender) -> tuple[measure.Call, Sequence[Tensor]]:
        run: Callable[[], Sequence[Tensor]]
        if contender is cudnn_given_lengths:  # It has no autograd.
            run = cudnn_backward_given_lengths(self.inputs, self.grad_output)
            return run, run()
        # A compiled graph that gives its buffers away cannot be run twice.
        with torch._functorch.config.patch(donated_buffer=False):
            runner = contender(self.inputs)
            leaves = [*(runner.tensors or self.inputs.tensors), *self._sinks]
            grad_output = runner.rows.pack(self.grad_output)
            options: dict[str, Any] = {"retain_graph": True, "allow_unused": True}
            run = partial(torch.autograd.grad, runner.run(), leaves, grad_output, **options)
            query, key, value = run()[:3]
        return run, (runner.rows.unpack(query), runner.keys.unpack(key), runner.keys.unpack(value))

    @cached_property
    def _expected(self) -> list[accuracy.Samples]:
        return accuracy.sampled_gradients(self.inputs, self.grad_output)

    def error(self, results: Sequence[Tensor]) -> float:
        return accuracy.relative_error(results, self._expected)


BACKWARD = Pass("backward", BackwardTask, contenders)


def peak_memory(device: torch.device, rounds: int) -> dict[str, Any]:
    """Of a causal forward and backward pass, beyond their inputs, at two lengths."""
    if device.type == "cpu":
        return {}
    peaks = {}
    for length in MEMORY_LENGTHS:
        task = BackwardTask(replace(PREFILL[1], batch=1, length=length), device)
        peaks[length] = measure.peak_bytes(partial(task.start, ours))
    return {"peak_bytes": peaks}


if __name__ == "__main__":
    harness.main("backward", __doc__, [(BACKWARD, workload) for workload in PREFILL], peak_memory)

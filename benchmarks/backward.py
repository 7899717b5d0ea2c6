"""Times the backward pass beside its peers, and writes backward.md, .json and .png."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from . import harness, measure
from .backward_peers import BackwardContender, backward_contenders
from .peers import OURS, live_rows
from .workloads import WORKLOADS, Inputs, Workload, make_inputs

PRODUCTS_PER_FORWARD_PRODUCT = 2.5
MEMORY_LENGTHS = (6400, 64000)


def _training_inputs(workload: Workload, device: torch.device) -> tuple[Inputs, torch.Tensor]:
    """A loss ignores padded rows, so the gradient of the output is 0 there."""
    inputs = make_inputs(workload, device)
    is_padding = ~live_rows(inputs.query_lengths, workload.length)[:, None, :, None]
    grad_output = torch.randn_like(inputs.query).masked_fill_(is_padding, 0)
    for tensor in (inputs.query, inputs.key, inputs.value):
        tensor.requires_grad_()
    return inputs, grad_output


def benchmark(
    workload: Workload, field: dict[str, BackwardContender], device: torch.device, rounds: int
) -> dict[str, Any]:
    inputs, grad_output = _training_inputs(workload, device)
    expected = measure.sampled_gradients(inputs, grad_output)

    def checked(name: str) -> tuple[measure.Call, float]:
        runner = field[name](inputs, grad_output)
        gradients = [runner.unpack(gradient) for gradient in runner.run()]
        return runner.run, measure.gradient_error(inputs, gradients, expected)

    work = PRODUCTS_PER_FORWARD_PRODUCT * inputs.useful_work()
    results = inputs.query.nbytes + inputs.key.nbytes + inputs.value.nbytes
    return harness.compare(workload, list(field), checked, work, results, device, rounds)


def peak_memory(device: torch.device, rounds: int) -> dict[str, Any]:
    """Of a causal forward and backward pass, beyond their inputs, at two lengths."""
    if device.type == "cpu":
        return {}
    peaks = {}
    for length in MEMORY_LENGTHS:
        inputs, grad_output = _training_inputs(
            replace(WORKLOADS[1], batch=1, length=length), device
        )
        step = backward_contenders(device)[OURS]
        peaks[length] = measure.peak_bytes(partial(step, inputs, grad_output))
    return {"peak_bytes": peaks}


if __name__ == "__main__":
    training = [workload for workload in WORKLOADS if not workload.decode]
    harness.main("backward", __doc__, training, backward_contenders, benchmark, peak_memory)

"""The backward pass of each contender, with its forward pass run beforehand and not timed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch._functorch.config
from torch import Tensor

from .peers import Contender, contenders, cudnn_given_lengths, cudnn_graph, cudnn_inputs
from .workloads import Inputs


@dataclass(frozen=True)
class BackwardRunner:
    run: Callable[[], Sequence[Tensor]]  # gives the gradients of Q, K and V
    unpack: Callable[[Tensor], Tensor] = lambda gradient: gradient


BackwardContender = Callable[[Inputs, Tensor], BackwardRunner]


def by_autograd(forward: Contender, inputs: Inputs, grad_output: Tensor) -> BackwardRunner:
    runner = forward(inputs)
    leaves = runner.packed or (inputs.query, inputs.key, inputs.value)
    # A compiled graph that gives its buffers away cannot be run twice.
    with torch._functorch.config.patch(donated_buffer=False):
        run = partial(
            torch.autograd.grad, runner.run(), leaves, runner.pack(grad_output), retain_graph=True
        )
        run()
    return BackwardRunner(run, runner.unpack)


def cudnn_backward_given_lengths(inputs: Inputs, grad_output: Tensor) -> BackwardRunner:
    import cudnn

    tensors, options = cudnn_inputs(inputs)
    statistics = grad_output.new_zeros((*grad_output.shape[:3], 1), dtype=torch.float32)
    tensors |= {
        "o": cudnn_given_lengths(inputs, statistics).run(),
        "dO": grad_output,
        "stats": statistics,
    }
    gradients = [torch.zeros_like(tensor) for tensor in (inputs.query, inputs.key, inputs.value)]
    run = cudnn_graph(cudnn.pygraph.sdpa_backward, tensors, options, gradients)
    return BackwardRunner(run)


def backward_contenders(device: torch.device) -> dict[str, BackwardContender]:
    return {
        name: cudnn_backward_given_lengths
        if forward is cudnn_given_lengths
        else partial(by_autograd, forward)
        for name, forward in contenders(device).items()
    }

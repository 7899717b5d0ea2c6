"""Models one pass of a workload, and checks its results against the CPU backend's."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from torch_sdpa_rocm.testing._cycle_model import describe_timing
from torch_sdpa_rocm.testing._whole_chip import Modelled, Share, model_call

from ..accuracy import LARGEST_RELATIVE_ERROR
from ..backward import PRODUCTS_PER_FORWARD_PRODUCT
from ..ours import ours
from ..runners import Runner
from ..workloads import Inputs, Workload, make_inputs
from .contenders import Contender

# What we run around AITER's kernels, and AITER itself has nothing in the place of.
OUR_GUARDS = ("asm_prepare", "asm_finish", "bwd_redo_")


@dataclass(frozen=True)
class Figure:
    work: float  # FLOPs, or bytes for decode
    launches: list[Modelled]
    peak_bytes: int  # of results and workspace

    @property
    def seconds(self) -> float:
        return sum(sum(launch.seconds.values()) for launch in self.launches)

    @property
    def rate(self) -> float:
        return self.work / self.seconds / 1e12

    @property
    def main(self) -> Modelled:
        return max(self.launches, key=lambda launch: sum(launch.seconds.values()))

    def without(self, *kernels: str) -> "Figure":
        return replace(
            self, launches=[x for x in self.launches if not x.kernel.startswith(kernels)]
        )

    def as_json(self) -> dict[str, Any]:
        launches = [
            {"kernel": kernel, "seconds_by_limit": seconds} | describe_timing(timing)
            for kernel, seconds, timing in self.launches
        ]
        return {"seconds": self.seconds, "peak_bytes": self.peak_bytes, "launches": launches}


class _LastCall(TorchDispatchMode):
    """Keeps the last call of one of our operators, so that it can be run again on the emulator."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        results = func(*args, **(kwargs or {}))
        if func.namespace.endswith("sdpa_rocm"):
            # The CPU backend keeps no residual. With ones, backward runs as with a true one.
            args = [torch.ones_like(a) if getattr(a, "dtype", 0) == torch.int8 else a for a in args]
            self.again, self.results = partial(func, *args, **(kwargs or {})), results
        return results


def _peak_bytes(log: Any) -> int:
    events = sorted(log.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events))


class Pass:
    """It is run on one key head, and on one batch element if they are all alike."""

    def __init__(
        self, workload: Workload, is_backward: bool, make_runner: Callable[[Inputs], Runner] = ours
    ) -> None:
        batch, group = (
            workload.batch if workload.padded else 1,
            workload.heads // workload.key_heads,
        )
        elements = 1 if workload.given_as == "packed" else batch
        is_causal = workload.causal and workload.window_left is None and workload.given_as != "mask"
        bias_copies = workload.key_heads if workload.bias else workload.batch // batch
        self.share = Share(
            elements, workload.key_heads, workload.batch // batch, is_causal, bias_copies
        )
        shape = replace(workload, batch=batch, heads=group, key_heads=1)
        inputs = make_inputs(shape, torch.device("cpu"))
        self.work = inputs.useful_work() * workload.key_heads * self.share.batches
        for tensor in (*inputs.tensors, inputs.sinks):
            if tensor is not None:
                tensor.requires_grad_(is_backward)
        runner = make_runner(inputs)
        with _LastCall() as self._call:
            output = runner.run()
            if is_backward:
                output.backward(runner.rows.pack(inputs.random_grad_output()))
        self.work *= PRODUCTS_PER_FORWARD_PRODUCT if is_backward else 1
        self._checked = range(3 if is_backward else 1)

    @torch.no_grad()
    def model(self, chip: str, contender: Contender, checks_dq: bool = True) -> Figure:
        results: list[Tensor] = []
        with (
            contender(chip) as kernels,
            torch.autograd.profiler.profile(profile_memory=True) as log,
        ):
            launches = model_call(
                chip, self.share, lambda: results.extend(self._call.again()), kernels
            )
        if any(x.timing.matrix_cycles for x in launches if x.kernel.startswith("bwd_redo_")):
            raise RuntimeError(f"the pass was redone on {chip}, which hides its results")
        for index in self._checked[not checks_dq :]:
            expected = self._call.results[index].float()
            error = float((results[index] - expected).norm() / expected.norm())
            if not error <= LARGEST_RELATIVE_ERROR:
                raise RuntimeError(f"wrong result on {chip}, off by {error:.3g}")
        return Figure(self.work, launches, _peak_bytes(log) * self.share.parts)

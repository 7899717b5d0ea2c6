"""The selector's answers: what a call would run, and what a program did run."""

import contextlib
import dataclasses
import functools
import json
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ._extension import native
from .generator.kernel_list import Job, write_kernel_list
from .generator.spec import KernelSpec
from .kernels.registry import KINDS
from .ops import without_causal_bias

# The tiers whose reasons the table gives beside each.
FASTER = {"stock": ("sdpa_rocm",), "portable": ("asm", "tuned"), "tuned": ("asm", "tuned")}
OPERATORS = ("attention", "varlen_attention", "paged_attention")


@dataclasses.dataclass(frozen=True)
class Explanation:
    operator: str
    direction: str
    tier: str
    kernels: list[str]
    declined: dict[str, str]
    call: str  # its dtype, head sizes, heads, mask and features
    sizes: tuple[int, ...]  # B, Sq and Sk
    _jobs: tuple[Job, ...]  # the generated ones among `kernels`
    backward: "Explanation | None" = None

    @property
    def backend(self) -> str:
        return "generated" if self.tier in ("tuned", "portable") else self.tier

    def __repr__(self) -> str:
        lines = [
            f"backend:  {self.backend}",
            f"tier:     {self.tier}",
            f"kernels:  {', '.join(self.kernels) or 'none'}",
            *(f"declined: {name} ({reason})" for name, reason in self.declined.items()),
        ]
        if self.backward:
            lines += ["backward:", *(f"  {line}" for line in repr(self.backward).splitlines())]
        return "\n".join(lines)


@functools.cache
def spec_of(kernel: str) -> KernelSpec | None:
    """C++ gives a generated kernel as its spec, and one of AITER's by name."""
    return KernelSpec(**json.loads(kernel)) if kernel.startswith("{") else None


def _explanation(report: tuple[Any, ...], is_backward: bool) -> Explanation:
    operator, tier, kernels, declined, reasons, call, sizes, architecture = report
    names = [spec.name if (spec := spec_of(kernel)) else kernel for kernel in kernels]
    direction = "backward" if is_backward else "forward"
    others = dict(zip(declined, reasons, strict=True))
    jobs = tuple((architecture, spec) for kernel in kernels if (spec := spec_of(kernel)))
    return Explanation(operator, direction, tier, names, others, call, tuple(sizes), jobs)


def ask_selector(operator: str, *inputs: torch.Tensor, **arguments: Any) -> tuple[Any, ...]:
    """Gives a `Report`; csrc/hip/operators/report.cpp has the two arguments that it adds."""
    return tuple(getattr(torch.ops._sdpa_rocm, f"{operator}_explain")(*inputs, **arguments))


def specs_of_every_choice(
    operator: str, *inputs: torch.Tensor, **arguments: Any
) -> list[KernelSpec]:
    """The generated kernels that some installation would run for a pass."""
    kernels = ask_selector(operator, *inputs, **arguments, every_choice=True)[2]
    return [spec for kernel in kernels if (spec := spec_of(kernel))]


def explain(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    operator: str = "attention",
    **arguments: Any,
) -> Explanation:
    """Says what an operator would run for these arguments, without compiling or running it.

    A call that the operator would refuse raises the same error. Dropout needs no seed here.

    Args:
        operator: "attention", "varlen_attention", or "paged_attention" with the caches as `key`
            and `value`.

    Returns:
        An object with `.backend`, `.tier`, `.kernels` (their names, in order), `.declined` (why no
        other backend, and no tuned kernel, runs), `.operator` and `.direction`. Its `.backward` is
        the same for the backward pass, or None if no input wants a gradient.
    """
    if not isinstance(operator, str) or operator not in OPERATORS:
        raise ValueError(
            f"sdpa_rocm: operator must be one of {', '.join(OPERATORS)}, got {operator!r}"
        )
    arguments = without_causal_bias(query, key, arguments)
    lacks_seed = arguments.get("dropout_p", 0) > 0 and arguments.get("dropout_seed") is None
    if lacks_seed and query is not None:  # Drawing one would move PyTorch's generator on.
        arguments["dropout_seed"] = query.new_empty(1, dtype=torch.int64)
    inputs = query, key, value, arguments.get("bias"), arguments.get("sinks")
    wanted = [torch.is_grad_enabled() and getattr(x, "requires_grad", False) for x in inputs]
    ask = functools.partial(ask_selector, operator, query, key, value, **arguments)
    # `torch.func` runs the operator without gradients, so that forward keeps no residual.
    is_transformed = torch._C._are_functorch_transforms_active()
    with torch.no_grad() if is_transformed else contextlib.nullcontext():
        forward = _explanation(ask(), False)
        if not any(wanted):
            return forward
        report = ask(wanted=wanted)
    return dataclasses.replace(forward, backward=_explanation(report, True))


def _span(values: tuple[int, ...]) -> str:
    return str(min(values)) if min(values) == max(values) else f"{min(values)}-{max(values)}"


class Recording(list[Explanation]):
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes which kernels ran, for `python -m torch_sdpa_rocm precompile --recording`."""
        jobs = [job for run in list(self) for job in run._jobs]
        paged = ((chip, spec) for chip, spec in jobs if spec.pages != "none")
        writers = [(chip, writer) for chip, spec in paged for writer in spec.writers]
        # A server that drains to one sequence runs the decode kernels for padded queries.
        lone = [
            (chip, dataclasses.replace(spec, packed=False))
            for chip, spec in jobs
            if spec.rows or KINDS[spec.kind].grid == "output_columns"
        ]
        write_kernel_list(Path(path), jobs + writers + lone)

    def __repr__(self) -> str:
        """One row for each kind of call, whatever its B, Sq and Sk."""
        sizes: dict[tuple[str, ...], list[tuple[int, ...]]] = {}
        for run in list(self):
            faster = (name for name in FASTER.get(run.tier, ()) if name in run.declined)
            why = "".join(f"\n    not {name}: {run.declined[name]}" for name in faster)
            row = run.operator, run.direction, run.call, run.tier, why
            sizes.setdefault(row, []).append(run.sizes)
        rows = [("Count", "Operator", "Pass", "Call", "B", "Sq", "Sk", "Tier", "")]
        for (operator, direction, call, tier, why), seen in sizes.items():
            batch, queries, keys = map(_span, zip(*seen, strict=True))
            rows.append(
                (str(len(seen)), operator, direction, call, batch, queries, keys, tier, why)
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row[:-1], widths)).rstrip() + row[-1] for row in rows)
        return "\n".join(lines)


_recordings: dict[int, Recording] = {}
_lock = threading.Lock()


def _note(report: tuple[Any, ...], is_backward: bool) -> None:
    explanation = _explanation(report, is_backward)
    for recording in list(_recordings.values()):
        recording.append(explanation)


@contextlib.contextmanager
def record() -> Iterator[Recording]:
    """Yields a list that gains a result like `explain`'s for each pass that runs in the process.

    That includes other threads, compiled code and emulation, but not the replay of a captured
    graph. Printed, it is a table of the distinct calls, with counts, tiers and reasons.
    """
    recording = Recording()
    with _lock:
        _recordings[id(recording)] = recording
        native.set_recorder(_note)
    try:
        yield recording
    finally:
        with _lock:
            del _recordings[id(recording)]
            native.set_recorder(_note if _recordings else None)

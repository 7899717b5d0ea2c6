"""Seeing and forcing the dispatcher's choice."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ._extension import native
from .generator.spec import KernelSpec
from .generator.store import can_be_had
from .ops import without_causal_bias


@dataclass(frozen=True)
class Explanation:
    backend: str
    kernels: list[str]
    declined: dict[str, str]

    def __repr__(self) -> str:
        lines = [f"backend:  {self.backend}", f"kernels:  {', '.join(self.kernels) or 'none'}"]
        lines += [f"declined: {name} ({reason})" for name, reason in self.declined.items()]
        return "\n".join(lines)


def _names_of(kernel: str | dict[str, Any] | list[Any]) -> list[str]:
    """A list is a choice: a tuned kernel with those that run before it, or the portable one."""
    if isinstance(kernel, list):
        architecture, *tuned, portable = kernel
        chosen = tuned if can_be_had(architecture, KernelSpec(**tuned[-1])) else [portable]
        return [KernelSpec(**spec).name for spec in chosen]
    return [kernel if isinstance(kernel, str) else KernelSpec(**kernel).name]


def explain(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **arguments: Any
) -> Explanation:
    """Says what `attention` would run for these arguments, without compiling or running it.

    The result has `.backend`, `.kernels` (their names) and `.declined` (each other backend, with
    its reason). A call that `attention` would refuse raises the same error.
    """
    backend, kernels, declined, reasons = torch.ops._sdpa_rocm.explain(
        query, key, value, **without_causal_bias(query, key, arguments)
    )
    names = [name for kernel in kernels for name in _names_of(json.loads(kernel))]
    return Explanation(backend, names, dict(zip(declined, reasons, strict=True)))


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Forces "asm", "generated" or "reference" on this thread, over `SDPA_ROCM_BACKEND`.

    A call that the backend cannot serve raises with the reason.
    """
    previous = native.exchange_forced_backend(name)
    try:
        # A reentrant checkpoint makes new nodes in backward, which another thread would not log.
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        native.exchange_forced_backend(previous)

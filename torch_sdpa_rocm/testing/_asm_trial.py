"""Tries one of AITER's files against the oracle. `qualify` runs this in a process of its own.

It prints a line of JSON as the file starts and stops running, and one with the outcome.
"""

import contextlib
import dataclasses
import json
import math
import sys
from collections.abc import Iterator
from typing import Any

import torch

from .._backends import use_backend
from .._explanations import ask_selector, spec_of
from .._extension import native
from ..asm.files import AsmFile, computes, examine
from ..generator.store import find_kernel
from ..kernels.aiter_families import ASM_KERNELS, AsmKernel
from ._accuracy import gradient_inaccuracy, inaccuracy
from ._asm_cases import Case, allocate, arguments_of, cases_for, guarded
from ._emulation import emulate
from ._packing import Packing


def _say(**fields: str | None) -> None:
    print(json.dumps(fields), flush=True)


class _Fault(Exception):
    """The file could not be loaded, or faulted."""


@contextlib.contextmanager
def _running_the_file(case: Case) -> Iterator[None]:
    """Only what goes wrong in here is blamed on the file."""
    _say(running=case.name)
    try:
        yield
        torch.zeros(1).cpu()  # Waits for the GPU.
    except RuntimeError as error:
        message = str(error).partition("\n")[0]
        is_a_fault = any(word in message for word in ("aiter::", "hipModuleLoad", "HIP error"))
        if not is_a_fault or "not emulated" in message or "out of memory" in message:
            raise
        raise _Fault(message) from error
    finally:
        _say(running=None)


def _checked(operator: str, arguments: dict[str, Any], kernel: AsmKernel) -> dict[str, Any]:
    """Whatever is wrong with Triton shows here, before the file runs."""
    wanted = [True, True, True, False, False] if kernel.is_backward else None
    _, tier, kernels, _, reasons, *_ = ask_selector(operator, **arguments, wanted=wanted)
    # Backward falls back without an error, and the file must not pass on another's results.
    if tier != "asm":
        raise RuntimeError(f"the dispatcher chose {tier} kernels over the file: {reasons[0]}")
    for spec in filter(None, map(spec_of, kernels)):
        find_kernel(kernel.architecture, spec)
    return arguments


def _forward_failure(case: Case, kernel: AsmKernel) -> str | None:
    arguments = _checked("attention", arguments_of(case, kernel), kernel)
    rows = arguments["query"].shape[:3]
    output, output_memory = allocate(case, kernel, "o", *rows, kernel.value_dim)
    logsumexp, logsumexp_memory = guarded(rows, torch.float32)
    with _running_the_file(case):
        torch.ops.sdpa_rocm.attention.out(**arguments, output=output, logsumexp=logsumexp)

    for result, memory in ((output, output_memory), (logsumexp, logsumexp_memory)):
        if memory.isnan().sum() - result.isnan().sum() != memory.numel() - result.numel():
            return "it wrote outside its results"
    return inaccuracy((output, logsumexp), **arguments)


def _packed_failure(case: Case, kernel: AsmKernel) -> str | None:
    padded = arguments_of(case, kernel)
    rows = Packing(padded["query_lengths"].tolist(), 5, 30)
    keys = Packing(padded["key_lengths"].tolist(), 300, 7) if kernel.is_causal else rows
    packed = {name: keys.pack(padded[name]) for name in ("key", "value")}
    packed |= {"query": rows.pack(padded["query"])}
    packed |= {"cu_seqlens_q": rows.offsets, "cu_seqlens_k": keys.offsets}
    options = {"max_seqlen_q": case.queries, "max_seqlen_k": case.keys, "scale": case.scale}
    arguments = _checked(
        "varlen_attention", packed | options | {"is_causal": kernel.is_causal}, kernel
    )
    with _running_the_file(case):
        output, logsumexp = torch.ops.sdpa_rocm.varlen_attention(**arguments)
    return inaccuracy((rows.unpack(output), rows.unpack(logsumexp.T, -math.inf)), **padded)


def _backward_failure(case: Case, kernel: AsmKernel) -> str | None:
    arguments = _checked("attention", arguments_of(case, kernel), kernel)
    with use_backend("reference"):
        output, logsumexp = torch.ops.sdpa_rocm.attention(**arguments)
    is_empty = logsumexp.isneginf()
    grad_output = allocate(case, kernel, "o", *output.shape)[0].normal_()
    grads = (
        grad_output.masked_fill_(is_empty[..., None], math.nan),
        torch.randn_like(logsumexp).masked_fill_(is_empty, math.nan),
    )
    with _running_the_file(case):
        gradients = torch.ops._sdpa_rocm.attention_backward(
            *grads, output, logsumexp, [True, True, True, False, False], **arguments
        )
    named = dict(zip(("query", "key", "value"), gradients, strict=False))
    return gradient_inaccuracy(named, grads, **arguments)


def _failure_of(case: Case, kernel: AsmKernel) -> str | None:
    of_forward = _packed_failure if "packed" in kernel.traits else _forward_failure
    try:
        return (_backward_failure if kernel.is_backward else of_forward)(case, kernel)
    except _Fault as fault:
        return str(fault)


@contextlib.contextmanager
def _dispatching_to(file: AsmFile, device: str) -> Iterator[None]:
    def find(kernel: AsmKernel) -> AsmFile:
        if (kernel.function, computes(kernel)) == (file.kernel.function, file.computes):
            return dataclasses.replace(file, state="trusted")
        return AsmFile(kernel, "missing", "only one file is on trial")

    architecture = file.kernel.architecture
    native.set_asm_source(find)
    place = emulate(architecture, wave_order="paced") if device == "cpu" else torch.device(device)
    with place:
        with use_backend("generated"):  # Whatever is wrong with the runtime shows here.
            torch.ops.sdpa_rocm.attention(*torch.zeros(3, 1, 1, 1, 128, dtype=torch.bfloat16))
        with use_backend("asm"):
            yield


def first_failure(file: AsmFile, device: str) -> str | None:
    torch.manual_seed(0)
    with _dispatching_to(file, device):
        for case in cases_for(file):
            if failure := _failure_of(case, file.kernel):
                return f"{case.name}: {failure}"
    return None


def main(architecture: str, name: str, sha256: str, device: str) -> None:
    """`device` is "cpu" for the emulator. An exception means that nothing was learnt."""
    (kernel,) = (k for k in ASM_KERNELS if (k.architecture, k.file) == (architecture, name))
    file = examine(kernel)
    if file.sha256 != sha256:
        raise RuntimeError(f"{file.path} has changed meanwhile")
    _say(failure=first_failure(file, device))


if __name__ == "__main__":
    main(*sys.argv[1:])

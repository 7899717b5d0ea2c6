"""Tries one of AITER's files against the oracle. `qualify` runs this in a process of its own.

It prints a line of JSON as the file starts and stops running, and one with the outcome.
"""

import contextlib
import dataclasses
import json
import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .._backends import use_backend
from .._C import AsmKernel
from .._extension import native
from ..asm.files import AsmFile, computes, examine
from ..generator.spec import asm_helper_specs
from ..generator.store import find_kernel
from ._accuracy import fill_padding, inaccuracy
from ._emulation import emulate

GUARD_ELEMENTS = 1 << 16


class Case(NamedTuple):
    name: str
    heads: int
    key_heads: int
    queries: int
    keys: int
    by_row: str  # which of q, k, v and o are stored as BSHD
    query_lengths: list[int] | None = None
    key_lengths: list[int] | None = None
    key_starts: list[int] | None = None
    scale: float | None = None
    wide_rows: bool = False  # each tensor has a row stride of its own
    far_keys: bool = False  # the second element of K and V lies past 2 GiB


DENSE_CASES = [
    Case("whole tiles", 1, 1, 512, 512, ""),
    Case("odd tile counts", 1, 1, 641, 777, ""),
    Case("one key", 1, 1, 3, 1, ""),
    Case("grouped heads", 9, 3, 70, 131, "qkvo"),
    Case("eight heads", 8, 2, 520, 520, "qkvo"),
    Case("far more queries than keys", 2, 1, 900, 33, "qkvo"),
    Case("unlike strides", 4, 2, 70, 131, "qv", scale=0.3, wide_rows=True),
    Case("large offsets", 1, 1, 70, 131, "", far_keys=True),
]
GROUPED_CASES = [
    Case("NaN padding", 1, 1, 300, 300, "", [300, 1, 257], [129, 63, 300]),
    Case("NaN padding, stored by row", 9, 3, 70, 131, "qkvo", [33, 70], [131, 65]),
    Case("odd tile counts", 1, 1, 777, 777, "", [641, 513], [777, 600]),
    Case("zero lengths", 2, 2, 40, 40, "qkvo", [0, 40, 9], [40, 0, 9]),
    Case("left padding", 2, 1, 200, 260, "", key_starts=[0, 77, 259]),
    Case("far more queries than keys", 1, 1, 900, 64, "qkvo", key_lengths=[33, 2]),
    Case("unlike strides", 8, 2, 70, 131, "qo", [70, 9], [99, 131], scale=0.3, wide_rows=True),
    Case("large offsets", 1, 1, 70, 131, "", [70, 9], [99, 131], far_keys=True),
]


def _say(**fields: str | None) -> None:
    print(json.dumps(fields), flush=True)


def _guarded(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """A tensor with NaN in it and all around it, and the whole of that memory."""
    memory = torch.full([math.prod(shape) + 2 * GUARD_ELEMENTS], math.nan, dtype=dtype)
    return memory[GUARD_ELEMENTS:-GUARD_ELEMENTS].view(shape), memory


def _allocate(case: Case, name: str, *sizes: int) -> tuple[torch.Tensor, torch.Tensor]:
    batch, heads, rows, width = sizes
    middle = (rows, heads) if name in case.by_row else (heads, rows)
    spare = 8 * "qkvo".index(name) * case.wide_rows
    tensor, memory = _guarded((batch, *middle, width + spare), torch.bfloat16)
    return (tensor.transpose(1, 2) if name in case.by_row else tensor)[..., :width], memory


def _far_apart(tensor: torch.Tensor) -> torch.Tensor:
    rows_apart = 2**30 // min(tensor.stride(2), 128)  # alike for K and V, as groups need
    strides = (tensor.stride(2) * rows_apart, *tensor.stride()[1:])
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype).copy_(tensor)


def _run_file(case: Case, *inputs: torch.Tensor, **options: Any) -> str | None:
    """Only what goes wrong in here is blamed on the file."""
    _say(running=case.name)
    try:
        torch.ops.sdpa_rocm.attention.out(*inputs, **options)
        options["logsumexp"].cpu()  # Waits for the GPU.
    except RuntimeError as error:
        message = str(error).partition("\n")[0]
        is_a_fault = any(word in message for word in ("aiter::", "hipModuleLoad", "HIP error"))
        if not is_a_fault or "not emulated" in message or "out of memory" in message:
            raise
        return message
    finally:
        _say(running=None)
    return None


def _failure_of(case: Case, kernel: AsmKernel) -> str | None:
    options: dict[str, Any] = {
        name: torch.tensor(row) for name, row in case._asdict().items() if isinstance(row, list)
    }
    batch = max(map(len, options.values()), default=2)
    options["scale"] = case.scale
    if kernel.is_causal:
        options |= {"is_causal": True, "alignment": "bottom_right"}

    rows, keys = (batch, case.heads, case.queries), (batch, case.key_heads, case.keys)
    query = _allocate(case, "q", *rows, kernel.head_dim)[0].normal_()
    key = _allocate(case, "k", *keys, kernel.head_dim)[0].normal_()
    value = _allocate(case, "v", *keys, kernel.value_dim)[0].normal_()
    fill_padding(query, key, value, options)
    inputs = (query, _far_apart(key), _far_apart(value)) if case.far_keys else (query, key, value)
    output, output_memory = _allocate(case, "o", *rows, kernel.value_dim)
    logsumexp, logsumexp_memory = _guarded(rows, torch.float32)
    if fault := _run_file(case, *inputs, **options, output=output, logsumexp=logsumexp):
        return fault

    for result, memory in ((output, output_memory), (logsumexp, logsumexp_memory)):
        if memory.isnan().sum() - result.isnan().sum() != memory.numel() - result.numel():
            return "it wrote outside its results"
    return inaccuracy((output, logsumexp), query, key, value, **options)


@contextlib.contextmanager
def _dispatching_to(file: AsmFile, device: str) -> Iterator[None]:
    def find(kernel: AsmKernel) -> AsmFile:
        if computes(kernel) == computes(file.kernel):
            return dataclasses.replace(file, state="trusted")
        return AsmFile(kernel, "missing", "only one file is on trial")

    native.set_asm_source(find)
    place = emulate(file.kernel.architecture) if device == "cpu" else torch.device(device)
    with place:
        # Whatever is wrong with Triton or the runtime shows here, before the file runs.
        for spec in asm_helper_specs(file.kernel.architecture):
            find_kernel(file.kernel.architecture, spec)
        with use_backend("generated"):
            torch.ops.sdpa_rocm.attention(*torch.zeros(3, 1, 1, 1, 128, dtype=torch.bfloat16))
        with use_backend("asm"):
            yield


def main(kernel_index: str, sha256: str, device: str) -> None:
    """`device` is "cpu" for the emulator. An exception means that nothing was learnt."""
    file = examine(native.asm_catalog()[int(kernel_index)])
    if file.sha256 != sha256:
        raise RuntimeError(f"{file.path} has changed meanwhile")
    torch.manual_seed(0)
    with _dispatching_to(file, device):
        for case in GROUPED_CASES if file.kernel.is_grouped else DENSE_CASES:
            if failure := _failure_of(case, file.kernel):
                return _say(failure=f"{case.name}: {failure}")
    return _say(failure=None)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Tries one of AITER's files against the oracle. `qualify` runs this in a process of its own.

It prints a line of JSON before each case, and one with the outcome at the end.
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
from ._accuracy import fill_padding, inaccuracy
from ._emulation import emulate

GUARD_ELEMENTS = 1 << 16


class Case(NamedTuple):
    name: str
    heads: int
    key_heads: int
    queries: int
    keys: int
    heads_last: bool
    query_lengths: list[int] | None = None
    key_lengths: list[int] | None = None
    key_starts: list[int] | None = None


DENSE_CASES = [
    Case("whole tiles", 1, 1, 512, 512, False),
    Case("odd tile counts", 1, 1, 641, 777, False),
    Case("one key", 1, 1, 3, 1, False),
    Case("grouped heads", 9, 3, 70, 131, True),
    Case("far more queries than keys", 2, 1, 900, 33, True),
]
GROUPED_CASES = [
    Case("NaN padding", 1, 1, 300, 300, False, [300, 1, 257], [129, 63, 300]),
    Case("NaN padding, stored by row", 9, 3, 70, 131, True, [33, 70], [131, 65]),
    Case("odd tile counts", 1, 1, 777, 777, False, [641, 513], [777, 600]),
    Case("zero lengths", 2, 2, 40, 40, True, [0, 40, 9], [40, 0, 9]),
    Case("left padding", 2, 1, 200, 260, False, key_starts=[0, 77, 259]),
    Case("far more queries than keys", 1, 1, 900, 64, True, key_lengths=[33, 2]),
]


def _guarded(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """A tensor with NaN in it and all around it, and the whole of that memory."""
    memory = torch.full([math.prod(shape) + 2 * GUARD_ELEMENTS], math.nan, dtype=dtype)
    return memory[GUARD_ELEMENTS:-GUARD_ELEMENTS].view(shape), memory


def _failure_of(case: Case, kernel: AsmKernel) -> str | None:
    options: dict[str, Any] = {
        name: torch.tensor(row) for name, row in case._asdict().items() if isinstance(row, list)
    }
    batch = max(map(len, options.values()), default=2)
    if kernel.is_causal:
        options |= {"is_causal": True, "alignment": "bottom_right"}

    def allocate(heads: int, rows: int, width: int) -> tuple[torch.Tensor, torch.Tensor]:
        middle = (rows, heads) if case.heads_last else (heads, rows)
        tensor, memory = _guarded((batch, *middle, width), torch.bfloat16)
        return tensor.transpose(1, 2) if case.heads_last else tensor, memory

    query = allocate(case.heads, case.queries, kernel.head_dim)[0].normal_()
    key = allocate(case.key_heads, case.keys, kernel.head_dim)[0].normal_()
    value = allocate(case.key_heads, case.keys, kernel.value_dim)[0].normal_()
    fill_padding(query, key, value, options)
    output, output_memory = allocate(case.heads, case.queries, kernel.value_dim)
    logsumexp, logsumexp_memory = _guarded(query.shape[:3], torch.float32)
    torch.ops.sdpa_rocm.attention.out(
        query, key, value, **options, output=output, logsumexp=logsumexp
    )

    for memory in (output_memory, logsumexp_memory):
        if not (memory[:GUARD_ELEMENTS].isnan() & memory[-GUARD_ELEMENTS:].isnan()).all():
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
    with place, use_backend("asm"):
        yield


def _say(**fields: str | None) -> None:
    print(json.dumps(fields), flush=True)


def main(kernel_index: str, sha256: str, device: str) -> None:
    """`device` is "cpu" for the emulator. An exception means that nothing was learnt."""
    file = examine(native.asm_catalog()[int(kernel_index)])
    if file.sha256 != sha256:
        raise RuntimeError(f"{file.path} has changed meanwhile")
    torch.manual_seed(0)
    with _dispatching_to(file, device):
        for case in GROUPED_CASES if file.kernel.is_grouped else DENSE_CASES:
            _say(case=case.name)
            try:
                failure = _failure_of(case, file.kernel)
            except RuntimeError as error:
                failure = str(error).partition("\n")[0]
                is_the_files = any(word in failure for word in ("hipModule", "HIP error"))
                if not is_the_files or "not emulated" in failure:
                    raise
            if failure:
                return _say(failure=f"{case.name}: {failure}")
    return _say(failure=None)


if __name__ == "__main__":
    main(*sys.argv[1:])

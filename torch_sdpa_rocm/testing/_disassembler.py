"""Finds LLVM's disassembler, and gets a code object's listing from it."""

import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from ..kernels.chips import find_chip

OLDEST_LLVM = 22  # the first that decodes all of gfx1250
TENSOR_MOVES = (0xD0310000, 0xD0314000)


def _candidates() -> list[str]:
    return [
        f"{sys.prefix}/llvm/bin/llvm-objdump",  # where ./run puts it
        f"llvm-objdump-{OLDEST_LLVM}",
        "llvm-objdump",
        f"{os.environ.get('ROCM_PATH', '/opt/rocm')}/llvm/bin/llvm-objdump",
    ]


@functools.cache
def _is_suitable(program: str) -> bool:
    about = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    version = re.search(r"LLVM version (\d+)", about)
    return version is not None and int(version[1]) >= OLDEST_LLVM and "amdgcn" in about


def find_disassembler() -> Path:
    for candidate in _candidates():
        if (program := shutil.which(candidate)) and _is_suitable(program):
            return Path(program)
    raise RuntimeError(
        f"sdpa_rocm: the emulator and the audit need llvm-objdump from LLVM {OLDEST_LLVM} or "
        f"later, and none of these is one: {', '.join(_candidates())}. Install Debian's or "
        f"Ubuntu's llvm-{OLDEST_LLVM}, conda-forge's llvm-tools={OLDEST_LLVM}, or a recent ROCm."
    )


def _with_canonical_tensor_moves(image: bytes) -> bytes:
    """AITER leaves unused fields of these instructions at 0, where LLVM demands fixed bits."""
    words = np.frombuffer(image, "<u4", len(image) // 4).copy()
    found = np.flatnonzero(np.isin(words[:-1], TENSOR_MOVES) & (words[1:] == 0))
    words[found] |= 1 << 22 | 1
    words[found + 1] |= 0x7C << 24
    return words.tobytes() + image[words.nbytes :]


def disassemble(image: bytes, architecture: str) -> str:
    options = ["--disassemble", "--disassemble-zeroes", f"--mcpu={architecture}"]
    if find_chip(architecture).async_copies == "tensor":
        image = _with_canonical_tensor_moves(image)
        options.append("--mattr=+real-true16")  # or 16-bit register halves do not decode
    with tempfile.NamedTemporaryFile(suffix=".co") as file:
        file.write(image)
        file.flush()
        result = subprocess.run(
            [find_disassembler(), *options, file.name], capture_output=True, text=True
        )
    if result.returncode != 0:
        raise RuntimeError(f"sdpa_rocm: llvm-objdump failed: {result.stderr.strip()}")
    return result.stdout

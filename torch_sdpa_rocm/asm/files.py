"""Reads one of AITER's files, checks it, and says whether it may run."""

import csv
import dataclasses
import functools
import hashlib
import warnings
from pathlib import Path

from .._C import AsmKernel
from .locations import HOW_TO_GET_AITER, asm_directory
from .verdicts import read_verdict

# A file that is not in the table is tried, and then used, as if it had every known quirk.
ALL_QUIRKS = frozenset({"plain_order", "whole_key_tiles"})


@dataclasses.dataclass(frozen=True)
class AsmFile:
    kernel: AsmKernel
    state: str  # "missing", "outdated", "damaged", "unknown", "rejected" or "trusted"
    reason: str
    path: Path | None = None
    code: bytes = dataclasses.field(default=b"", repr=False)
    quirks: frozenset[str] = ALL_QUIRKS

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.code).hexdigest()

    @property
    def refusal(self) -> str | None:
        return None if self.state == "trusted" else self.reason


def dtype_of(kernel: AsmKernel) -> str:
    return "fp16" if kernel.is_fp16 else "bf16"


def computes(kernel: AsmKernel) -> str:
    mask = "top-left" if kernel.is_top_left else "causal" if kernel.is_causal else "plain"
    mode = "grouped" if kernel.is_grouped else "dense"
    what = f"{kernel.architecture} d{kernel.head_dim}/{kernel.value_dim} {mask} {mode}"
    return f"{what} {dtype_of(kernel)} backward" if kernel.is_backward else what


@functools.cache
def known_files() -> dict[str, dict[str, str]]:
    text = Path(__file__).with_name("known_files.csv").read_text(encoding="utf-8")
    lines = (line for line in text.splitlines() if line[:1] != "#")
    return {row["sha256"]: row for row in csv.DictReader(lines, skipinitialspace=True)}


def _judge(file: AsmFile) -> AsmFile:
    """A verdict from a GPU outranks the table, which outranks one from the emulator."""
    wanted = computes(file.kernel)
    verdict = read_verdict(file.sha256, wanted, on_gpu=True)
    row = known_files().get(file.sha256)
    if row and row["computes"] == wanted:
        quirks = frozenset(row["quirks"].split()) - {"none"}
        file = dataclasses.replace(file, state="trusted", reason=row["release"], quirks=quirks)
    else:
        verdict = verdict or read_verdict(file.sha256, wanted, on_gpu=False)
    if verdict is None:
        return file
    if verdict.failure is None:
        return dataclasses.replace(file, state="trusted", reason=f"qualified on {verdict.where}")
    reason = f"{file.path} failed to qualify on {verdict.where}: {verdict.failure}"
    reason += " (`qualify --all` tries it again)"
    return dataclasses.replace(file, state="rejected", reason=reason)


def examine(kernel: AsmKernel) -> AsmFile:
    directory = asm_directory(kernel.architecture)
    if directory is None:
        return AsmFile(kernel, "missing", f"AITER was not found; {HOW_TO_GET_AITER}")
    path = directory / kernel.file
    try:
        code = path.read_bytes()
    except FileNotFoundError:
        return AsmFile(kernel, "missing", f"there is no {path}", path)
    except OSError as problem:
        return AsmFile(kernel, "damaged", f"{path} cannot be read: {problem.strerror}", path)
    if kernel.has_older_arguments(code):
        reason = (
            f"the files in {path.parent} are of an older release, and take other arguments; "
            "a ROCm/aiter checkout has newer ones"
        )
        return AsmFile(kernel, "outdated", reason, path)
    if defect := kernel.defect_of(code):
        return AsmFile(kernel, "damaged", f"{path} is unusable: {defect}", path)
    reason = f"{path} is not a known file; run `python -m torch_sdpa_rocm qualify` to try it"
    return _judge(AsmFile(kernel, "unknown", reason, path, code))


def file_for_dispatcher(kernel: AsmKernel) -> AsmFile:
    """Called from C++, once for each kernel."""
    file = examine(kernel)
    if file.state not in ("trusted", "missing", "outdated"):
        warnings.warn(f"sdpa_rocm: not using an ASM kernel: {file.reason}", stacklevel=1)
    return file

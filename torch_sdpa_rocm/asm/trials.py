"""Tries a file in a child process, which a faulting kernel may end, and records the verdict."""

import datetime
import json
import os
import signal
import subprocess
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

from .verdicts import Verdict, write_verdict

if TYPE_CHECKING:
    from .files import AsmFile

SECONDS_PER_FILE = 600
# How a faulting kernel ends a process. Other signals come from outside.
FAULT_SIGNALS = (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)


class Place(NamedTuple):
    device: str  # "cpu" for the emulator
    name: str

    @property
    def is_gpu(self) -> bool:
        return self.device != "cpu"


def emulated(architecture: str) -> Place:
    return Place("cpu", f"emulated {architecture}")


class NoVerdict(Exception):
    """The trial broke for a reason that says nothing about the file."""


def _failure_in_trial(file: "AsmFile", place: Place) -> str | None:
    module, kernel = "torch_sdpa_rocm.testing._asm_trial", file.kernel
    arguments = kernel.architecture, kernel.file, file.sha256, place.device
    try:
        child = subprocess.run(
            [sys.executable, "-m", module, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=SECONDS_PER_FILE,
            # The child finds this package, and AITER, wherever the program did.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )
        stdout, ending = child.stdout, child.stderr.decode().strip().rpartition("\n")[2]
        if is_a_fault := -child.returncode in FAULT_SIGNALS:
            ending = f"the process died of {signal.Signals(-child.returncode).name}"
    except subprocess.TimeoutExpired as expired:
        stdout, ending = expired.stdout or b"", f"it did not finish in {SECONDS_PER_FILE} s"
        is_a_fault = True
    said: dict[str, Any] = {}
    for line in stdout.splitlines():
        if line.startswith(b"{"):
            said |= json.loads(line)
    if "failure" in said:
        return said["failure"]
    if is_a_fault and said.get("running"):
        return f"{said['running']}: {ending}"
    raise NoVerdict(ending or "the process was ended from outside")


def try_file(file: "AsmFile", place: Place) -> str | None:
    """Returns the failure. The emulator always applies its race and wait checks."""
    failure = _failure_in_trial(file, place)
    today = datetime.date.today().isoformat()
    verdict = Verdict(file.sha256, file.computes, place.is_gpu, place.name, today, failure)
    write_verdict(verdict)
    if not place.is_gpu:
        write_verdict(verdict, of_checks=True)
    return failure

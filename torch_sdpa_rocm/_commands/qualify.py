"""Try the AITER files that this release does not know, and record which may be used."""

import argparse
import datetime
import json
import signal
import subprocess
import sys
from typing import Any, NamedTuple

import torch

from .._extension import native
from ..asm.files import AsmFile, computes, examine, known_files
from ..asm.locations import HOW_TO_GET_AITER
from ..asm.verdicts import Verdict, read_verdict, write_verdict
from ..generator.store import cache_directory
from ..generator.targets import AMD_ARCHITECTURES
from ..testing._disassembler import find_disassembler

SECONDS_PER_FILE = 600
# How a faulting kernel ends a process. Other signals come from outside.
FAULT_SIGNALS = (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)


class Place(NamedTuple):
    device: str  # "cpu" for the emulator
    name: str

    @property
    def is_gpu(self) -> bool:
        return self.device != "cpu"


class NoVerdict(Exception):
    """The trial broke for a reason that says nothing about the file."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--emulate",
        nargs="+",
        action="extend",
        choices=AMD_ARCHITECTURES,
        help="try these chips' files on the emulator (default: the present GPUs' files, on them)",
    )
    parser.add_argument(
        "--all", action="store_true", help="also try files that are known or were tried before"
    )


def _places(emulated: list[str] | None) -> dict[str, Place]:
    if emulated:
        find_disassembler()
        return {name: Place("cpu", f"emulated {name}") for name in emulated}
    places: dict[str, Place] = {}
    for index in range(torch.cuda.device_count()):
        if (name := native.open_gpu(index).architecture) in AMD_ARCHITECTURES:
            places.setdefault(
                name, Place(f"cuda:{index}", f"{torch.cuda.get_device_name(index)} ({name})")
            )
    if not places:
        raise RuntimeError("sdpa_rocm: there is no supported AMD GPU here; pass --emulate ARCH")
    return places


def _failure_in_trial(index: int, file: AsmFile, place: Place) -> str | None:
    module = "torch_sdpa_rocm.testing._asm_trial"
    command = [sys.executable, "-m", module, str(index), file.sha256, place.device]
    try:
        child = subprocess.run(command, capture_output=True, timeout=SECONDS_PER_FILE)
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


def _qualify(index: int, file: AsmFile, place: Place) -> tuple[str, str]:
    """Returns "passed", "failed" or "undecided", and the details."""
    print(f"Trying {file.path} on {place.name}", file=sys.stderr, flush=True)
    try:
        failure = _failure_in_trial(index, file, place)
    except NoVerdict as reason:
        return "undecided", f"the trial could not finish: {reason}"
    today = datetime.date.today().isoformat()
    write_verdict(
        Verdict(file.sha256, computes(file.kernel), place.is_gpu, place.name, today, failure)
    )
    return ("failed", f"on {place.name}, {failure}") if failure else ("passed", f"on {place.name}")


def _is_untried(file: AsmFile, place: Place) -> bool:
    is_listed = file.state == "trusted" and file.sha256 in known_files()
    return file.state == "unknown" or (
        place.is_gpu
        and not is_listed
        and not read_verdict(file.sha256, computes(file.kernel), on_gpu=True)
    )


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    places = _places(arguments.emulate)
    found = [
        (index, examine(kernel))
        for index, kernel in enumerate(native.asm_catalog())
        if kernel.architecture in places
    ]
    found = [(index, file) for index, file in found if file.state not in ("missing", "outdated")]
    if not found:
        raise RuntimeError(
            f"sdpa_rocm: there are no AITER files for {', '.join(places)}; {HOW_TO_GET_AITER}"
        )
    cache_directory().mkdir(parents=True, exist_ok=True)

    files = []
    for index, file in found:
        place, trial, details = places[file.kernel.architecture], None, None
        if file.state != "damaged" and (arguments.all or _is_untried(file, place)):
            trial, details = _qualify(index, file, place)
        # The state is the dispatcher's view, in which another verdict may outrank this trial.
        now = examine(file.kernel)
        entry = {"path": str(now.path), "state": now.state, "reason": now.reason}
        files.append(entry | {"trial": trial, "details": details})
    is_ok = all(file["state"] == "trusted" and file["trial"] in (None, "passed") for file in files)
    return {"ok": is_ok, "files": files}


def describe(report: dict[str, Any]) -> str:
    lines = []
    for file in report["files"]:
        lines += [file["path"], f"  {file['state']}: {file['reason']}"]
        if file["trial"]:
            lines.append(f"  this trial {file['trial']}: {file['details']}")
    return "\n".join(lines)

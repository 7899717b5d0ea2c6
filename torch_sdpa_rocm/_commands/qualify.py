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
from ..asm.files import AsmFile, computes, examine
from ..asm.locations import HOW_TO_GET_AITER
from ..asm.verdicts import Verdict, write_verdict
from ..generator.store import cache_directory
from ..generator.targets import AMD_ARCHITECTURES
from ..testing._disassembler import find_disassembler

SECONDS_PER_FILE = 600
# How a faulting kernel ends a process. Other signals come from outside.
FAULT_SIGNALS = (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)


class Place(NamedTuple):
    device: str  # "cpu" for the emulator
    name: str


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
        child = subprocess.run(command, capture_output=True, text=True, timeout=SECONDS_PER_FILE)
    except subprocess.TimeoutExpired:
        return f"it did not finish in {SECONDS_PER_FILE} s"
    said: dict[str, Any] = {}
    for line in child.stdout.splitlines():
        if line.startswith("{"):
            said |= json.loads(line)
    if "failure" in said:
        return said["failure"]
    if "case" in said and -child.returncode in FAULT_SIGNALS:
        return f"{said['case']}: the process died of {signal.Signals(-child.returncode).name}"
    raise NoVerdict(child.stderr.strip().rpartition("\n")[2] or f"exit status {child.returncode}")


def _qualify(index: int, file: AsmFile, place: Place) -> tuple[str, str]:
    print(f"Trying {file.path} on {place.name}", file=sys.stderr, flush=True)
    try:
        failure = _failure_in_trial(index, file, place)
    except NoVerdict as reason:
        return "undecided", f"the trial could not finish: {reason}"
    today = datetime.date.today().isoformat()
    on_gpu = place.device != "cpu"
    write_verdict(Verdict(file.sha256, computes(file.kernel), on_gpu, place.name, today, failure))
    return (
        ("rejected", f"on {place.name}, {failure}")
        if failure
        else ("trusted", f"qualified on {place.name}")
    )


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    places = _places(arguments.emulate)
    found = [
        (index, examine(kernel))
        for index, kernel in enumerate(native.asm_catalog())
        if kernel.architecture in places
    ]
    found = [(index, file) for index, file in found if file.state != "missing"]
    if not found:
        raise RuntimeError(
            f"sdpa_rocm: there are no AITER files for {', '.join(places)}; {HOW_TO_GET_AITER}"
        )
    cache_directory().mkdir(parents=True, exist_ok=True)

    files = []
    for index, file in found:
        state, reason = file.state, file.reason
        if state == "unknown" or (arguments.all and state != "damaged"):
            state, reason = _qualify(index, file, places[file.kernel.architecture])
        files.append({"path": str(file.path), "state": state, "reason": reason})
    return {"ok": all(file["state"] == "trusted" for file in files), "files": files}


def describe(report: dict[str, Any]) -> str:
    return "\n".join(
        f"{file['state']:<9} {file['path']}\n          {file['reason']}" for file in report["files"]
    )

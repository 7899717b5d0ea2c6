"""Run each backend and family of kernels against the oracle, and print a report."""

import argparse
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import warnings
from multiprocessing.connection import Connection
from typing import Any

import torch

from ..generator.store import CANNOT_BUILD
from ..kernels.chips import AMD_ARCHITECTURES
from ..testing._disassembler import find_disassembler
from ..testing._self_checks import CHECKS, Skipped, run_check
from . import info

SECONDS_PER_CHECK = 300
LOG_LINES = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--emulate", choices=AMD_ARCHITECTURES, help="on the emulator, with no GPU")
    place.add_argument("--device", type=int, default=0, help="the GPU's index (default: 0)")
    parser.add_argument("--only", metavar="WORD", default="", help="only checks named with this")


def _check(name: str, device: str, emulated: str | None) -> tuple[str | None, list[str]]:
    """A right result from the kernel that stood in does not pass for the one that failed."""
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", CANNOT_BUILD)
            failure, kernels = run_check(name, device, emulated)
    finally:
        for warning in caught:
            print(warning.message, file=sys.stderr)
    unbuilt = [text for warning in caught if CANNOT_BUILD in (text := str(warning.message))]
    if unbuilt and not failure:
        failure = f"the result is right, but from a slower kernel. {unbuilt[0].splitlines()[0]}"
    return failure, kernels


def _in_child(name: str, device: str, emulated: str | None, log: str, pipe: Connection) -> None:
    # A GPU runtime explains a fault on stderr, just before it ends the process.
    with open(log, "w") as file:
        os.dup2(file.fileno(), sys.stderr.fileno())
    try:
        failure, kernels = _check(name, device, emulated)
        pipe.send(
            {"outcome": "failed" if failure else "passed", "details": failure, "kernels": kernels}
        )
    except Skipped as reason:
        pipe.send({"outcome": "skipped", "details": str(reason)})
    except Exception as error:
        pipe.send({"outcome": "failed", "details": f"{type(error).__name__}: {error}"})


def _try(name: str, device: str, emulated: str | None) -> dict[str, Any]:
    # The server has imported the package, but has started no GPU runtime.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    receiver, sender = context.Pipe(duplex=False)
    started = time.monotonic()
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        child = context.Process(target=_in_child, args=(name, device, emulated, log.name, sender))
        child.start()
        child.join(SECONDS_PER_CHECK)
        if child.exitcode is None:
            child.kill()
            result = {"outcome": "failed", "details": f"it did not end in {SECONDS_PER_CHECK} s"}
        elif child.exitcode == 0 and receiver.poll():
            result = receiver.recv()
        else:
            code = child.exitcode
            ending = signal.Signals(-code).name if code < 0 else f"status {code}"
            result = {"outcome": "failed", "details": f"the process ended with {ending}"}
        lines = log.read().splitlines()[-LOG_LINES:]
    seconds = round(time.monotonic() - started, 1)
    return {"name": name, "kernels": [], "seconds": seconds, "log": lines} | result


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    names = [name for name in CHECKS if arguments.only in name]
    if not names:
        raise RuntimeError(
            f"sdpa_rocm: no check is named with {arguments.only!r}; they are: {'; '.join(CHECKS)}"
        )
    if arguments.emulate:
        find_disassembler()
        device, place = "cpu", f"emulated {arguments.emulate}"
    elif 0 <= arguments.device < torch.cuda.device_count():
        device = f"cuda:{arguments.device}"
        place = f"{torch.cuda.get_device_name(device)} ({device})"
    else:
        raise RuntimeError(
            f"sdpa_rocm: PyTorch sees no GPU {arguments.device}; "
            "pass --emulate ARCH to test without one"
        )

    checks = []
    for number, name in enumerate(names, 1):
        print(f"[{number}/{len(names)}] {name} ... ", end="", file=sys.stderr, flush=True)
        checks.append(_try(name, device, arguments.emulate))
        print(checks[-1]["outcome"], file=sys.stderr, flush=True)
    outcomes = {check["outcome"] for check in checks}
    is_ok = "passed" in outcomes and "failed" not in outcomes
    return {"ok": is_ok, "place": place, "checks": checks, "info": info.run(arguments)}


def describe(report: dict[str, Any]) -> str:
    lines = [info.describe(report["info"]), "", f"Self-test on {report['place']}:"]
    width = max(len(check["name"]) for check in report["checks"])
    for check in report["checks"]:
        said = check["details"] or ", ".join(check["kernels"])
        lines.append(f"  {check['outcome']:<8} {check['name']:<{width}}  {said}".rstrip())
        if check["outcome"] == "failed":
            lines += [f"      {line}" for line in check["log"]]
    outcomes = [check["outcome"] for check in report["checks"]]
    counts = (f"{outcomes.count(word)} {word}" for word in ("passed", "failed", "skipped"))
    return "\n".join([*lines, "", ", ".join(counts) + "."])

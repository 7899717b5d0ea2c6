"""Reads a generated AMD kernel's code object without running it."""

import re
from collections import Counter
from typing import Any

from ..generator.kernel import Kernel
from ..kernels.chips import find_chip
from . import _emulator

# The first pattern that matches an instruction says how it moves values between lanes.
CROSS_LANE_STEPS = {
    "unfused DPP": r"v_mov_b\d+(_e64)?_dpp",
    "fused DPP": r"v_\w+_dpp",
    "permlane": r"v_permlane\w+",
    "LDS crossbar": r"ds_(b?permute|swizzle)\w+",
    "readlane": r"v_read(first)?lane\w+",
}


def _cross_lane_step(mnemonic: str) -> str | None:
    matches = (kind for kind, form in CROSS_LANE_STEPS.items() if re.fullmatch(form, mnemonic))
    return next(matches, None)


def audit_code(code: bytes, symbol: str, threads: int, lds_bytes: int) -> dict[str, Any]:
    report = _emulator.inspect_kernel(code, symbol, threads, lds_bytes)
    mnemonics = [text.split()[0] for text in report["instructions"]]
    problems = [f"WMMA hazard: {hazard}" for hazard in report["hazards"]]
    problems += [f"cannot be followed past {place}" for place in report.pop("unknown")]
    if report["waves_per_simd"] == 0:
        problems.append("a workgroup does not fit a compute unit")
    return report | {
        "instructions": len(mnemonics),
        "matrix_instructions": dict(
            Counter(name for name in mnemonics if name.startswith(("v_mfma", "v_wmma")))
        ),
        "cross_lane_steps": dict(Counter(filter(None, map(_cross_lane_step, mnemonics)))),
        "hazards": len(report["hazards"]),
        "problems": problems,
    }


def audit_kernel(kernel: Kernel) -> dict[str, Any]:
    report = audit_code(kernel.code, kernel.symbol, kernel.threads, kernel.shared_bytes)
    if kernel.has_inline_assembly:
        report["problems"].append("it holds inline assembly, whose hazards LLVM cannot guard")
    report["lds_reduction_steps"] = kernel.lds_reduction_steps
    is_wmma = find_chip(kernel.architecture).matrix == "wmma"
    if is_wmma and kernel.name.startswith("decode") and kernel.lds_reduction_steps:
        report["problems"].append("it reduces across lanes through LDS")
    identity = {"architecture": kernel.architecture, "name": kernel.name}
    return identity | {"compiler": kernel.compiler} | report

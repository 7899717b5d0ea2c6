"""Inspect the generated AMD kernels: resources, instructions and hazards. Needs no GPU."""

import argparse
from functools import partial
from typing import Any

from ..generator.spec import KernelSpec
from ..generator.store import find_kernel
from ..kernels.chips import AMD_ARCHITECTURES
from ..testing._audit import audit_kernel
from ..testing._cycle_model import describe_timing, time_kernel
from ..testing._disassembler import find_disassembler
from ..testing._trial_calls import has_trial
from .kernel_batch import add_kernel_arguments, chosen_kernels, for_each_kernel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--arch", nargs="+", action="extend", choices=AMD_ARCHITECTURES, help="default: all three"
    )
    parser.add_argument(
        "--model",
        action="store_true",
        help="also run each on the cycle model: matrix utilisation, stalls and missing waits",
    )
    add_kernel_arguments(parser)


def _audit(with_model: bool, architecture: str, spec: KernelSpec) -> dict[str, Any]:
    # The very code object that a call would load: from the bundle, the cache or the compiler.
    kernel = find_kernel(architecture, spec)
    report = audit_kernel(kernel)
    if with_model and not report["problems"]:
        try:
            timing = time_kernel(kernel, spec)[0] if has_trial(spec) else None
            report["model"] = timing and describe_timing(timing)
        except RuntimeError as fault:
            report["problems"].append(f"it fails on the emulator: {fault}")
    return report


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    find_disassembler()
    architectures = arguments.arch or list(AMD_ARCHITECTURES)
    jobs = chosen_kernels(architectures, arguments)
    kernels = list(for_each_kernel(partial(_audit, arguments.model), jobs, arguments.jobs))
    return {"ok": not any(kernel["problems"] for kernel in kernels), "kernels": kernels}


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items()) or "none"


def _describe_model(model: dict[str, Any] | None) -> list[tuple[str, str]]:
    if model is None:
        return [("Modelled", "no: it only moves memory")]
    activities = ", ".join(f"{share:.0%} {name}" for name, share in model["activities"].items())
    return [
        ("Modelled", f"the matrix pipe is busy in {model['matrix_utilisation']:.0%} of cycles"),
        ("Conflicts", f"{model['lds_conflict_share']:.0%} of LDS cycles"),
        ("Wave time", activities),
        *(("Stall", f"{share:.0%} before {place}") for place, share in model["stalls"].items()),
    ]


def _describe_kernel(kernel: dict[str, Any]) -> str:
    registers = (
        "{vector_registers} vector ({accumulator_registers} AGPRs), {scalar_registers} scalar"
    )
    spills = "{vector_spills} vector, {scalar_spills} scalar; {scratch_bytes} bytes of scratch"
    steps = kernel["lds_reduction_steps"]
    rows = [
        ("Registers", registers.format(**kernel)),
        ("Spills", spills.format(**kernel)),
        ("LDS", f"{kernel['lds_bytes']} bytes"),
        ("Occupancy", f"{kernel['waves_per_simd']:g} waves per SIMD"),
        ("Instructions", kernel["instructions"]),
        ("Matrix", _counts(kernel["matrix_instructions"])),
        ("Cross-lane", _counts(kernel["cross_lane_steps"])),
        ("Reductions", "unknown" if steps is None else f"{steps} LDS instructions"),
    ]
    if "model" in kernel:
        rows += _describe_model(kernel["model"])
    rows += [("PROBLEM", problem) for problem in kernel["problems"]]
    lines = [f"  {label:<13} {text}" for label, text in rows]
    return "\n".join([f"{kernel['architecture']} {kernel['name']}", *lines])


def describe(report: dict[str, Any]) -> str:
    kernels = report["kernels"]
    faulty = sum(bool(kernel["problems"]) for kernel in kernels)
    verdict = f"Kernels with problems: {faulty} of {len(kernels)}."
    return "\n\n".join([*map(_describe_kernel, kernels), verdict])

"""Inspect the generated AMD kernels: resources, instructions and hazards. Needs no GPU."""

import argparse
from typing import Any

from ..generator.spec import KernelSpec
from ..generator.store import find_kernel
from ..generator.targets import AMD_ARCHITECTURES
from ..testing._audit import audit_kernel
from ..testing._disassembler import find_disassembler
from .kernel_batch import add_kernel_arguments, for_each_kernel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--arch", nargs="+", action="extend", choices=AMD_ARCHITECTURES, help="default: all three"
    )
    add_kernel_arguments(parser)


def _audit(architecture: str, spec: KernelSpec) -> dict[str, Any]:
    # The very code object that a call would load: from the bundle, the cache or the compiler.
    return audit_kernel(find_kernel(architecture, spec))


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    find_disassembler()
    kernels = list(for_each_kernel(_audit, arguments.arch or list(AMD_ARCHITECTURES), arguments))
    return {"ok": not any(kernel["problems"] for kernel in kernels), "kernels": kernels}


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items()) or "none"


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
    rows += [("PROBLEM", problem) for problem in kernel["problems"]]
    lines = [f"  {label:<13} {text}" for label, text in rows]
    return "\n".join([f"{kernel['architecture']} {kernel['name']}", *lines])


def describe(report: dict[str, Any]) -> str:
    kernels = report["kernels"]
    faulty = sum(bool(kernel["problems"]) for kernel in kernels)
    verdict = f"Kernels with problems: {faulty} of {len(kernels)}."
    return "\n\n".join([*map(_describe_kernel, kernels), verdict])

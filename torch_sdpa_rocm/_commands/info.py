"""Show the versions, GPUs and settings, and whether each GPU can be served."""

import argparse
import glob
import os
import platform
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from .._extension import native
from ..asm.files import examine
from ..asm.locations import HOW_TO_GET_AITER, asm_directory, setting_problem
from ..generator.kernel import UnusableKernelFile, read_kernel
from ..generator.store import bundle_directory, cache_directory, has_triton, stale_caches
from ..kernels.aiter_families import ASM_KERNELS
from ..kernels.chips import AMD_ARCHITECTURES
from ..testing._disassembler import find_disassembler

# Ours, then those that decide which GPUs the runtime shows, and as what.
_SETTING_PREFIXES = (
    "SDPA_ROCM_",
    "AITER_ASM_DIR",
    "AITER_META_DIR",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "CUDA_VISIBLE_DEVICES",
    "HSA_OVERRIDE_GFX_VERSION",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def _triton_version() -> str | None:
    if not has_triton():
        return None
    import triton

    return str(triton.__version__)


def _disassembler() -> str | None:
    try:
        return str(find_disassembler())
    except RuntimeError:
        return None


def _gpu(index: int) -> dict[str, Any]:
    gpu = native.open_gpu(index)
    return {
        "index": index,
        "name": torch.cuda.get_device_name(index),
        "architecture": gpu.architecture,
        "refusal": gpu.refusal,
    }


def _gpus(problems: list[str]) -> list[dict[str, Any]]:
    gpus = []
    # This count comes from AMD SMI or NVML, which may see GPUs that the runtime does not.
    for index in range(torch.cuda.device_count()):
        try:
            gpus.append(_gpu(index))
        except RuntimeError as error:
            problems.append(f"PyTorch counts device {index}, which cannot be opened: {error}")
    return gpus


def _hip_libraries() -> list[str]:
    """A wheel and the system may each have one, and torch.version.hip is only the build's."""
    mappings = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    return sorted({line.split(maxsplit=5)[5] for line in mappings if "/libamdhip64" in line})


def _bundle(directory: Path, problems: list[str]) -> dict[str, Any]:
    kernels: Counter[str] = Counter()
    # Path.glob raises for a folder that cannot be entered.
    paths = sorted(directory / name for name in glob.glob("*/*.kernel", root_dir=directory))
    if not paths:
        problems.append(f"SDPA_ROCM_BUNDLE_DIR={directory} holds no kernels")
    for path in paths:
        try:
            kernels[read_kernel(path).architecture] += 1
        except (UnusableKernelFile, OSError) as problem:
            problems.append(str(problem))
    return {"directory": str(directory), "kernels": dict(kernels)}


def _asm_files(architecture: str) -> dict[str, Any]:
    files = [examine(k) for k in ASM_KERNELS if k.architecture == architecture]
    found = [file for file in files if file.state != "missing"]
    trusted = [file for file in found if file.state == "trusted"]
    return {
        "directory": str(asm_directory(architecture)) if found else None,
        "trusted": dict(Counter(file.reason for file in trusted if not file.kernel.is_backward)),
        "trusted_backward": dict(
            Counter(file.reason for file in trusted if file.kernel.is_backward)
        ),
        "unused": list(dict.fromkeys(file.reason for file in found if file.state != "trusted")),
    }


def _describe_asm(by_architecture: dict[str, Any]) -> list[tuple[str, str]]:
    if not any(files["directory"] for files in by_architecture.values()):
        return [("AITER", f"not found. For AMD's ASM kernels, {HOW_TO_GET_AITER}")]
    rows = []
    for name, files in by_architecture.items():
        forward, backward = (
            ", ".join(f"{count} ({why})" for why, count in files[key].items()) or "none"
            for key in ("trusted", "trusted_backward")
        )
        found = f"{files['directory']}; trusted files: {forward} forward, {backward} backward"
        rows.append((f"AITER {name}", found if files["directory"] else "no files"))
        rows += [("Unused file", reason) for reason in files["unused"]]
    return rows


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    problems: list[str] = []
    directory = bundle_directory()
    bundle = _bundle(directory, problems) if directory else None
    if problem := setting_problem():
        problems.append(problem)
    gpus = _gpus(problems)
    for gpu in gpus:
        if gpu["refusal"]:
            problems.append(gpu["refusal"])
        elif not has_triton() and not (bundle and gpu["architecture"] in bundle["kernels"]):
            problems.append(f"device {gpu['index']} needs Triton, or a bundle from `precompile`")

    rocm, cuda = torch.version.hip, torch.version.cuda
    return {
        "ok": not problems,
        "version": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "torch_build": f"ROCm {rocm}" if rocm else f"CUDA {cuda}" if cuda else "CPU",
        "hip_libraries": _hip_libraries(),
        "triton": _triton_version(),
        "disassembler": _disassembler(),
        "gpus": gpus,
        "asm": {name: _asm_files(name) for name in AMD_ARCHITECTURES},
        "cache": str(cache_directory()),
        "stale_caches": [str(path) for path in stale_caches()],
        "bundle": bundle,
        "settings": {
            name: value for name, value in os.environ.items() if name.startswith(_SETTING_PREFIXES)
        },
        "problems": problems,
    }


def describe(report: dict[str, Any]) -> str:
    rows = [
        ("torch_sdpa_rocm", report["version"]),
        ("Python", report["python"]),
        ("PyTorch", f"{report['torch']} ({report['torch_build']} build)"),
        *(("HIP runtime", path) for path in report["hip_libraries"]),
        ("Triton", report["triton"] or "not installed"),
        ("Disassembler", report["disassembler"] or "none; the emulator and audit need LLVM 22"),
    ]
    rows += [
        (f"GPU {gpu['index']}", f"{gpu['name']} ({gpu['architecture']})") for gpu in report["gpus"]
    ] or [("GPU", "none found; CPU tensors work")]
    rows += _describe_asm(report["asm"])
    rows.append(("Cache", report["cache"]))
    rows += [("Stale cache", f"{path} (unused; safe to delete)") for path in report["stale_caches"]]
    if bundle := report["bundle"]:
        counts = ", ".join(f"{count} for {name}" for name, count in bundle["kernels"].items())
        rows.append(("Bundle", f"{bundle['directory']} (kernels: {counts or 'none'})"))
    rows += [("Setting", f"{name}={value}") for name, value in report["settings"].items()]
    rows += [("Problem", problem) for problem in report["problems"]]
    return "\n".join(f"{label:<16} {text}" for label, text in rows)

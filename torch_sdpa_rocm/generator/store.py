"""Finds a kernel: in the bundle, else in the disk cache, else by compiling it."""

import json
import os
import shlex
import warnings
from importlib.util import find_spec
from pathlib import Path

from .kernel import (
    Kernel,
    UnusableKernelFile,
    kernel_path,
    read_kernel,
    source_digest,
    write_kernel,
)
from .spec import TUNED_KINDS, KernelSpec
from .targets import find_target
from .tile_table import choose_tiles


class NoCompiler(RuntimeError):
    """Triton is missing, or is a release that the kernel is not written for."""


# Tuned kernels that the installed Triton failed on.
_failed: set[tuple[str, KernelSpec]] = set()


def bundle_directory() -> Path | None:
    chosen = os.environ.get("SDPA_ROCM_BUNDLE_DIR")
    return Path(chosen) if chosen else None


def cache_directory() -> Path:
    if chosen := os.environ.get("SDPA_ROCM_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "torch_sdpa_rocm")


def _cache_of_these_sources() -> Path:
    return cache_directory() / "kernels" / source_digest()[:16]


def stale_caches() -> list[Path]:
    """Folders of kernels from other sources. They are kept: another installation may use them."""
    current = _cache_of_these_sources()
    return sorted(path for path in current.parent.glob("*") if path != current)


def has_triton() -> bool:
    return find_spec("triton") is not None


def build_kernel(architecture: str, spec: KernelSpec) -> Kernel:
    from .compiler import run_triton, to_kernel, why_not_buildable

    if reason := why_not_buildable(spec):
        raise NoCompiler(f"sdpa_rocm: {reason}.")
    target = find_target(architecture)
    tiles = choose_tiles(spec, target)
    try:
        return to_kernel(run_triton(spec, target, tiles), spec, target, tiles)
    except Exception as error:
        if spec.kind not in TUNED_KINDS:
            raise
        # Gluon is experimental, and vendors' builds of one release differ.
        _failed.add((architecture, spec))
        raise NoCompiler(f"sdpa_rocm: this Triton cannot build {spec.name}: {error}") from error


def _look_in(directory: Path, architecture: str, spec: KernelSpec) -> Kernel | None:
    try:
        return read_kernel(kernel_path(directory, architecture, spec.name))
    except FileNotFoundError:
        return None
    except (UnusableKernelFile, OSError) as problem:
        warnings.warn(f"sdpa_rocm: skipping a kernel file: {problem}", stacklevel=1)
        return None


def can_be_had(architecture: str, tuned: KernelSpec) -> bool:
    """As far as is known without compiling."""
    if (bundle := bundle_directory()) and _look_in(bundle, architecture, tuned):
        return True
    if not has_triton() or (architecture, tuned) in _failed:
        return False

    from .compiler import why_not_buildable

    return why_not_buildable(tuned) is None


def _precompile_command(architecture: str, spec: KernelSpec) -> str:
    bias = "query" if spec.bias_dtype == spec.dtype else spec.bias_dtype
    output = shlex.quote(str(bundle_directory() or "DIR"))
    command = f"python -m torch_sdpa_rocm precompile --arch {architecture} --output {output}"
    if spec.kind.startswith("asm_") or spec.head_dim == 0:
        return command
    extras = {
        "backward": spec.kind.startswith("backward"),
        "dropout": spec.dropout,
        "varlen": spec.packed,
        "small-pages": spec.small_pages,
    }
    if spec.pages != "none":
        command += f" --paged {spec.pages.replace(spec.dtype, 'query')}"
    command += "".join(f" --{flag}" for flag, is_needed in extras.items() if is_needed)
    return (
        f"{command} --dtype {spec.dtype} --head-dim {spec.head_dim}/{spec.value_dim} "
        f"--scoring {spec.scoring} --bias {bias}"
    )


def find_kernel(architecture: str, spec: KernelSpec) -> Kernel:
    if bundle := bundle_directory():
        if not bundle.is_dir():
            warnings.warn(f"sdpa_rocm: SDPA_ROCM_BUNDLE_DIR={bundle} is no folder", stacklevel=1)
        elif kernel := _look_in(bundle, architecture, spec):
            return kernel
    if not has_triton():
        raise NoCompiler(
            f"sdpa_rocm: no bundle holds {spec.name} for {architecture}, and Triton is not "
            "installed. Install it, or run this on any machine that has it and point "
            f"SDPA_ROCM_BUNDLE_DIR at the output:\n  {_precompile_command(architecture, spec)}"
        )

    from .compiler import compiler_identity

    cache = _cache_of_these_sources() / compiler_identity()
    if kernel := _look_in(cache, architecture, spec):
        return kernel
    kernel = build_kernel(architecture, spec)
    try:
        write_kernel(cache, kernel)
    except OSError as problem:
        warnings.warn(
            f"sdpa_rocm: cannot cache {spec.name} ({problem}); set SDPA_ROCM_CACHE_DIR to a "
            "writable folder",
            stacklevel=1,
        )
    return kernel


def kernel_for_dispatcher(architecture: str, spec_json: str) -> Kernel | None:
    """Called from C++ on a plan miss. None stands for a tuned kernel that cannot be had."""
    spec = KernelSpec(**json.loads(spec_json))
    try:
        return find_kernel(architecture, spec)
    except NoCompiler as reason:
        if spec.kind not in TUNED_KINDS:
            raise
        warnings.warn(f"{reason}\nThe slower, portable kernels run instead.", stacklevel=1)
        return None

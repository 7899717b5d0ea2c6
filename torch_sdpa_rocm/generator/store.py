"""Finds a kernel: in the bundle, else in the disk cache, else by compiling it."""

import glob
import json
import os
import shlex
import sys
import threading
import warnings
from dataclasses import replace
from pathlib import Path

from ..kernels.chips import find_chip
from ..kernels.registry import KINDS, MLA_DIMS
from .compiler_process import CompilerFailed, Request, compile_in_child, compile_side_by_side
from .installed_triton import (
    compiler_identity,
    has_triton,
    miscompiles_pipelines,
    triton_release,
    triton_version,
    why_not_buildable,
)
from .kernel import (
    Kernel,
    UnusableKernelFile,
    kernel_path,
    read_kernel,
    source_digest,
    write_kernel,
)
from .spec import KernelSpec
from .tile_table import choose_tiles


class NoCompiler(RuntimeError):
    """Triton is missing, is a release that the kernel is not written for, or fails on it."""


# How each report of a failure of the compiler begins. The tests and `selftest` fail on one.
CANNOT_BUILD = "sdpa_rocm: this Triton cannot build"


class _Pass(threading.local):
    """The kernels of the pass that this thread is loading."""

    def __init__(self) -> None:
        self.expected: list[tuple[str, KernelSpec]] = []
        # Those compiled beside another, until they are asked for. None where that failed.
        self.built: dict[tuple[str, KernelSpec], Kernel | None] = {}


_pass = _Pass()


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
    # Path.glob raises for a folder that cannot be entered.
    names = glob.glob("*", root_dir=current.parent)
    return sorted(current.with_name(name) for name in names if name != current.name)


def _request_for(architecture: str, spec: KernelSpec) -> Request:
    chip = find_chip(architecture)
    tiles = choose_tiles(spec, chip)
    if not spec.is_tuned and miscompiles_pipelines(chip):
        tiles = replace(tiles, stages=1)
    return spec, chip, tiles


def _compile(architecture: str, spec: KernelSpec) -> Kernel:
    _, chip, tiles = _request_for(architecture, spec)
    try:
        return compile_in_child(spec, chip, tiles)
    except CompilerFailed as failure:
        if spec.is_tuned or tiles.stages == 1:
            raise
        kernel = compile_in_child(spec, chip, replace(tiles, stages=1))
        return replace(kernel, pipelining_failure=str(failure))


def _announced(kernel: Kernel) -> Kernel:
    """On every load, so that a cache or a bundle does not hide the slower build."""
    if kernel.pipelining_failure:
        warnings.warn(
            f"{CANNOT_BUILD} {kernel.name} for {kernel.architecture} with pipelined loads "
            f"({kernel.compiler}): {kernel.pipelining_failure}\n"
            "A slower build without them runs instead.",
            stacklevel=1,
        )
    return kernel


def build_kernel(architecture: str, spec: KernelSpec) -> Kernel:
    if reason := why_not_buildable(spec):
        raise NoCompiler(f"sdpa_rocm: {reason}.")
    try:
        return _announced(_compile(architecture, spec))
    except CompilerFailed as failure:
        raise NoCompiler(f"{CANNOT_BUILD} {spec.name} for {architecture}: {failure}") from None


def _look_in(directory: Path, architecture: str, spec: KernelSpec) -> Kernel | None:
    try:
        return read_kernel(kernel_path(directory, architecture, spec.name))
    except FileNotFoundError:
        return None
    except (UnusableKernelFile, OSError) as problem:
        warnings.warn(f"sdpa_rocm: skipping a kernel file: {problem}", stacklevel=1)
        return None


def _look_in_bundle(architecture: str, spec: KernelSpec) -> Kernel | None:
    if not (bundle := bundle_directory()):
        return None
    if os.path.isdir(f"{bundle}/."):
        return _look_in(bundle, architecture, spec)
    warnings.warn(
        f"sdpa_rocm: SDPA_ROCM_BUNDLE_DIR={bundle} is no folder that can be entered", stacklevel=1
    )
    return None


def why_missing(architecture: str, spec_json: str) -> str | None:
    """Called from C++: why a kernel cannot be had, as far as is known beforehand."""
    spec = KernelSpec(**json.loads(spec_json))
    if _look_in_bundle(architecture, spec):
        return None
    if not has_triton():
        return f"no bundle holds {spec.name}, and Triton is not installed"
    if not spec.is_tuned and triton_version() < find_chip(architecture).oldest_triton:
        return f"Triton {triton_release()} is too old for {architecture}"
    return why_not_buildable(spec)


def _precompile_command(architecture: str, spec: KernelSpec) -> str:
    bias = "query" if spec.bias_dtype == spec.dtype else spec.bias_dtype
    output = shlex.quote(str(bundle_directory() or "DIR"))
    command = f"python -m torch_sdpa_rocm precompile --arch {architecture} --output {output}"
    kind = KINDS[spec.kind]
    if kind.depends_on == ("bias",):
        return f"{command} --backward --bias {bias if bias in ('bool', 'fp32') else 'query'}"
    command = f"{command}{' --backward' * kind.is_backward} {kind.bundled_by}".rstrip()
    if spec.head_dim == 0 or spec.kind == "asm_finish":
        return command
    extras = {
        "dropout": spec.dropout,
        "alibi": spec.alibi,
        "sinks": spec.extras,
        "varlen": spec.packed and spec.pages == "none",
        "small-pages": spec.small_pages,
    }
    if spec.kind == "write_cache" and spec.value_dim == 0:
        spec = replace(spec, value_dim=MLA_DIMS[1])
    # Only paged calls split packed queries or heads this wide.
    if kind.grid == "output_columns" and (spec.packed or spec.value_dim > 256):
        command += " --paged query"
    if spec.pages != "none":
        command += f" --paged {spec.pages.replace(spec.dtype, 'query')}"
    command += "".join(f" --{flag}" for flag, is_needed in extras.items() if is_needed)
    return (
        f"{command} --dtype {spec.dtype} --head-dim {spec.head_dim}/{spec.value_dim} "
        f"--scoring {spec.scoring} --bias {bias}"
    )


def expect(architecture: str, spec_jsons: list[str]) -> None:
    """Called from C++ before it asks for these, so that they can be compiled side by side."""
    _pass.expected = [(architecture, KernelSpec(**json.loads(text))) for text in spec_jsons]
    _pass.built = {key: kernel for key, kernel in _pass.built.items() if key in _pass.expected}


def _build_with_its_pass(architecture: str, spec: KernelSpec, cache: Path) -> Kernel:
    def is_needed(other: KernelSpec) -> bool:
        folders = filter(None, (bundle_directory(), cache))
        paths = (kernel_path(folder, architecture, other.name) for folder in folders)
        return not (why_not_buildable(other) or any(map(os.path.exists, paths)))

    key = architecture, spec
    if key not in _pass.built and not why_not_buildable(spec):
        others = _pass.expected if key in _pass.expected else []
        others = [each for each in others if each not in _pass.built and is_needed(each[1])]
        keys = list(dict.fromkeys([key, *others]))
        print(
            f"sdpa_rocm: compiling {', '.join(each.name for _, each in keys)} for {architecture}; "
            "this takes a few seconds, once",
            file=sys.stderr,
            flush=True,
        )
        if len(keys) > 1:
            answers = compile_side_by_side([_request_for(*each) for each in keys])
            for each, answer in zip(keys, answers, strict=True):
                _pass.built[each] = answer if isinstance(answer, Kernel) else None
    # One that failed is built again alone, which knows the ways round a failure and reports it.
    return _pass.built.pop(key, None) or build_kernel(architecture, spec)


def find_kernel(architecture: str, spec: KernelSpec) -> Kernel:
    if kernel := _look_in_bundle(architecture, spec):
        return _announced(kernel)
    if not has_triton():
        raise NoCompiler(
            f"sdpa_rocm: no bundle holds {spec.name} for {architecture}, and Triton is not "
            "installed. Install it, or run this on any machine that has it and point "
            f"SDPA_ROCM_BUNDLE_DIR at the output:\n  {_precompile_command(architecture, spec)}"
        )

    cache = _cache_of_these_sources() / compiler_identity()
    if kernel := _look_in(cache, architecture, spec):
        return _announced(kernel)
    kernel = _build_with_its_pass(architecture, spec, cache)
    try:
        write_kernel(cache, kernel)
    except OSError as problem:
        warnings.warn(
            f"sdpa_rocm: cannot cache {spec.name} ({problem}); set SDPA_ROCM_CACHE_DIR to a "
            "writable folder",
            stacklevel=1,
        )
    return kernel


def kernel_for_dispatcher(architecture: str, spec_json: str) -> Kernel | str:
    """Called from C++ on a plan miss. A tuned kernel that cannot be had gives the reason."""
    spec = KernelSpec(**json.loads(spec_json))
    try:
        return find_kernel(architecture, spec)
    except NoCompiler as reason:
        if not spec.is_tuned:
            raise
        warnings.warn(f"{reason}\nThe slower, portable kernels run instead.", stacklevel=1)
        return str(reason).removeprefix("sdpa_rocm: ").splitlines()[0]

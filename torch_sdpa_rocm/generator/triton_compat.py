"""All that the generator takes from Triton's private names.

Those that only Gluon kernels need are imported late, so that a release that moves one still builds
the portable kernels.
"""

import contextlib
import tempfile
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel, make_backend

from ..kernels.chips import Chip
from .installed_triton import triton_version


def compile_function(
    function: Any, arguments: tuple[Any, ...], chip: Chip, options: dict[str, Any]
) -> CompiledKernel:
    """`arguments` are the signature, the constants and the promises."""
    if not isinstance(function, triton.JITFunction):
        raise RuntimeError("sdpa_rocm: kernels cannot be compiled while TRITON_INTERPRET is set")
    source = ASTSource
    if function.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource

        source = GluonASTSource
    architecture = chip.architecture if chip.is_amd else int(chip.architecture.removeprefix("sm_"))
    target = GPUTarget("hip" if chip.is_amd else "cuda", architecture, chip.wave_size)
    # We have a cache of our own, and Triton's would hand back a truncated file unchecked.
    cache, compilation = triton.knobs.cache, triton.knobs.compilation
    with tempfile.TemporaryDirectory() as folder, cache.scope(), compilation.scope():
        cache.dir, compilation.always_compile = folder, True
        return triton.compile(source(function, *arguments), target=target, options=options)


def assemble(compiled: CompiledKernel, assembly: str) -> bytes:
    """For an AMD kernel."""
    backend = make_backend(compiled.metadata.target)
    return bytes(backend.make_hsaco(assembly, {}, compiled.metadata))


def scratch_bytes(compiled: CompiledKernel) -> int:
    """Older AMD backends have no scratch memory, and no such field."""
    return getattr(compiled.metadata, "global_scratch_size", None) or 0


def _lower(
    lower: Any, rewrite: Callable[[str], str], architecture: str, module: Any, metadata: Any
) -> str:
    if triton_version() == (3, 7):  # It would first make the wait into one that it refuses.
        from triton._C.libtriton import amd, ir

        passes = ir.pass_manager(module.context)
        amd.passes.ttgpuir.add_warp_pipeline_conversion(passes, architecture)
        passes.run(module, "stages")
    return rewrite(lower(module, metadata))


@contextlib.contextmanager
def without_pairs() -> Iterator[None]:
    """AMD's arithmetic on pairs needs them side by side, which costs moves between the products."""
    with triton.knobs.amd.scope():
        triton.knobs.amd.scalarize_packed_fops = True
        yield


def _lay_out(
    lay_out: Any, rewrite: Callable[[str], str], _: str, module: Any, metadata: Any
) -> Any:
    from triton._C.libtriton import ir

    with tempfile.NamedTemporaryFile("w", suffix=".ttgir", encoding="utf-8") as file:
        file.write(rewrite(str(lay_out(module, metadata))))
        file.flush()
        rewritten = ir.parse_mlir_module(file.name, module.context)
    rewritten.context = module.context
    return rewritten


def _emit(emit: Any, rewrite: Callable[[str], str], _: str, module: Any, metadata: Any) -> str:
    return rewrite(emit(module, metadata))


@contextlib.contextmanager
def rewriting(
    stage: Literal["ttgir", "llir", "ptx"], rewrite: Callable[[str], str]
) -> Iterator[None]:
    """The IR of the kernels that this thread compiles. Triton has one hook for the process."""
    knobs, thread = triton.knobs.runtime, threading.get_ident()
    earlier = knobs.add_stages_inspection_hook
    run = {"ttgir": _lay_out, "llir": _lower, "ptx": _emit}[stage]

    def hook(*given: Any) -> Any:
        if given and threading.get_ident() == thread:
            _, stages, options, *_ = given
            stages[stage] = partial(run, stages[stage], rewrite, options.arch)
        # With no arguments, it is asked what to add to a cache key.
        return earlier(*given) if earlier else ("", "")

    knobs.add_stages_inspection_hook = hook
    try:
        yield
    finally:
        knobs.add_stages_inspection_hook = earlier

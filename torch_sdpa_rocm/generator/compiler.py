"""Compiles a kernel with Triton. No GPU is needed."""

import contextlib
import math
import re
import uuid
from dataclasses import replace
from typing import Any, get_type_hints

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel, make_backend
from triton.experimental.gluon._runtime import GluonASTSource

from ..kernels.accumulator import backward_begin, backward_end
from ..kernels.arguments import Bias, BiasGradient, Cache, Constants, Rows
from ..kernels.asm_backward_helpers import backward_asm_keys, backward_asm_query, backward_asm_rows
from ..kernels.asm_helpers import asm_finish, asm_prepare
from ..kernels.backward_bias import backward_bias
from ..kernels.backward_keys import backward_keys
from ..kernels.backward_query import backward_query
from ..kernels.decode import decode_join, decode_segment
from ..kernels.forward import attention_forward
from ..kernels.ordering import open_queue, order_by_length
from . import llvm_hints
from .installed_triton import compiler_identity
from .kernel import Kernel, source_digest
from .spec import ELEMENT_BYTES, FP8_DTYPES, PAGE_RUN, TUNED_KINDS, KernelSpec
from .targets import Target
from .tile_table import TABLE_KERNELS, Tiles
from .wmma_spacing import with_wmma_spacing

SOURCES = {
    "forward": attention_forward,
    "order_by_length": order_by_length,
    "open_queue": open_queue,
    "decode": decode_segment,
    "decode_join": decode_join,
    "backward_rows": backward_query,
    "backward_query": backward_query,
    "backward_deltas": backward_query,
    "backward_redo_query": backward_query,
    "backward_redo_keys": backward_keys,
    "backward_begin": backward_begin,
    "backward_end": backward_end,
    "backward_keys": backward_keys,
    "backward_key": backward_keys,
    "backward_value": backward_keys,
    "backward_bias": backward_bias,
    "asm_prepare": asm_prepare,
    "asm_finish": asm_finish,
    "backward_asm_rows": backward_asm_rows,
    "backward_asm_query": backward_asm_query,
    "backward_asm_unshuffle": backward_asm_query,
    "backward_asm_keys": backward_asm_keys,
}
VECTOR_BYTES = 16
NVIDIA_REGISTERS_PER_LANE = 512


class _UncachedSource(ASTSource):
    """Never found in Triton's own cache, which would hand back a truncated file unchecked."""

    def hash(self) -> str:
        return uuid.uuid4().hex


class _UncachedGluonSource(_UncachedSource, GluonASTSource):
    pass


def source_of(spec: KernelSpec) -> Any:
    # These are imported late, since Gluon's names change between releases.
    if spec.kind == "forward_hopper":
        from ..kernels.hopper.forward import forward_hopper

        return forward_hopper
    if spec.kind == "backward_hopper":
        from ..kernels.hopper.backward import backward_hopper

        return backward_hopper
    if spec.kind == "forward_pingpong":
        from ..kernels.pingpong.forward import forward_pingpong

        return forward_pingpong
    return SOURCES[spec.kind]


def triton_version() -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", triton.__version__)[:2])


def _row_alignment(dtype: str, width: int) -> int:
    """In bytes: what dense rows of this width have. The dispatcher checks it on every call."""
    return math.gcd(VECTOR_BYTES, width * ELEMENT_BYTES[dtype])


def _key_alignment(spec: KernelSpec) -> int:
    loops_over_rows = TABLE_KERNELS.get(spec.kind) == "keys"
    if spec.bias_layout == "aligned" and not loops_over_rows:
        return VECTOR_BYTES // ELEMENT_BYTES[spec.bias_dtype]
    if spec.dropout:
        return 2
    return PAGE_RUN if spec.pages != "none" and not spec.small_pages else 1


def _pairs_values(spec: KernelSpec, target: Target) -> bool:
    if target.architecture == "gfx1250":  # It transposes bytes as it reads LDS.
        return False
    is_wide = spec.value_dim % VECTOR_BYTES == 0 and spec.value_dim > 32
    return spec.pages in FP8_DTYPES and spec.dtype != "fp32" and is_wide


def _has_residual(spec: KernelSpec, target: Target) -> bool:
    """Where a one-pass backward kernel exists, as in `csrc/hip/operators/training.cpp`."""
    if spec.kind == "backward_rows":  # It needs none, and LLVM would take minutes for gfx1250.
        return False
    has_one_pass = spec.head_dim == 128 if target.is_amd else target.architecture == "sm_90"
    return has_one_pass and replace(spec, kind="forward").is_plain_forward


def constants(spec: KernelSpec, target: Target, tiles: Tiles) -> Constants:
    rows_are_vectors = all(
        _row_alignment(spec.dtype, width) == VECTOR_BYTES
        for width in (spec.head_dim, spec.value_dim)
    )
    return Constants(
        name=spec.name,
        kind=spec.kind,
        chip=target.architecture,
        waves=tiles.warps,
        head_dim=spec.head_dim,
        value_dim=spec.value_dim,
        scoring=spec.scoring,
        # fp32 results are too exact for the rounding of a fused shift, and AITER's kernels take
        # theirs in base e.
        fused_exponent=spec.scoring == "folded"
        and spec.dtype != "fp32"
        and spec.kind != "backward_asm_rows",
        has_residual=_has_residual(spec, target),
        bias_layout=spec.bias_layout,
        dropout=spec.dropout,
        packed=spec.packed,
        paged=spec.pages != "none",
        fp8=spec.pages if spec.pages in FP8_DTYPES else "none",
        paired_values=_pairs_values(spec, target),
        queries_in_fp16=spec.pages in FP8_DTYPES and spec.dtype == "bf16" and not target.is_amd,
        fp8_is_native=spec.pages == target.native_fp8,
        key_alignment=_key_alignment(spec),
        tile_rows=tiles.rows,
        tile_keys=tiles.keys,
        stages=tiles.stages,
        loops=tiles.loops,
        descriptors=bool(tiles.descriptors) and rows_are_vectors,
    )


def signature(spec: KernelSpec) -> dict[str, Any]:
    """Each parameter's Triton type; a record's is the same record, holding its fields' types."""
    source = source_of(spec)
    annotations = get_type_hints(source.fn)
    bias_element = "i8" if spec.bias_dtype in ("bool", "none") else spec.bias_dtype
    cache_element = "i8" if spec.pages in FP8_DTYPES else spec.dtype
    elements = {Bias: bias_element, BiasGradient: bias_element, Cache: cache_element}
    types: dict[str, Any] = {"logsumexp": "*fp32", "terms": "*fp32", "C": "constexpr"}
    for name in set(source.arg_names) - set(types):
        record = annotations[name]
        element = elements.get(record, spec.dtype)
        fields = get_type_hints(record, include_extras=True).values()
        types[name] = record(*(f.__metadata__[0].replace("element", element) for f in fields))
    return {name: types[name] for name in source.arg_names}


def alignment_promises(spec: KernelSpec, target: Target) -> dict[tuple[int, int], list[list[Any]]]:
    element_bytes = ELEMENT_BYTES[spec.dtype]
    widths = {
        "query": spec.head_dim,
        "key": spec.head_dim,
        "value": spec.value_dim,
        "output": spec.value_dim,
    }
    widths |= {f"grad_{name}": width for name, width in widths.items()}
    widths |= {"key_parts": spec.head_dim, "value_parts": spec.value_dim}
    aligned = {
        name: (_row_alignment(spec.dtype, width), element_bytes) for name, width in widths.items()
    }
    for name in ("key", "value"):
        alignment = _row_alignment(spec.key_dtype, widths[name])
        aligned[f"{name}_cache"] = (alignment, ELEMENT_BYTES[spec.key_dtype])
    aligned["accumulator"] = (VECTOR_BYTES, ELEMENT_BYTES["fp32"])
    if spec.bias_layout == "aligned":
        aligned["bias"] = (VECTOR_BYTES, ELEMENT_BYTES[spec.bias_dtype])

    promises = {}
    for position, name in enumerate(source_of(spec).arg_names):
        # Without the promise, each lane of `decode_join` takes one column through all segments.
        # Older Tritons would sum across AMD's lanes through LDS.
        if name == "partials" and (spec.kind == "decode" or not target.is_amd):
            promises[position, 0] = [["tt.divisibility", VECTOR_BYTES]]
        if name in ("residual", "grades"):
            promises[position, 0] = [["tt.divisibility", VECTOR_BYTES]]
        if name not in aligned:
            continue
        alignment, size = aligned[name]
        # Each of these records begins as Rows does.
        for index, field in enumerate(Rows._fields):
            multiple = alignment if field == "data" else alignment // size
            promises[position, index] = [["tt.divisibility", multiple]]
    return promises


def flat_parameters(types: dict[str, Any]) -> dict[str, str]:
    """The parameters of the code object, in order, with their Triton types."""
    flat: dict[str, str] = {}
    for name, kind in types.items():
        if isinstance(kind, tuple):
            flat |= {f"{name}.{field}": kind[i] for i, field in enumerate(kind._fields)}  # type: ignore[attr-defined]
        elif kind != "constexpr":
            flat[name] = kind
    return flat | {"global_scratch": "*i8", "profile_scratch": "*i8"}


def run_triton(spec: KernelSpec, target: Target, tiles: Tiles) -> CompiledKernel:
    if triton_version() < target.oldest_triton:
        major, minor = target.oldest_triton
        raise RuntimeError(
            f"sdpa_rocm: kernels for {target.architecture} need Triton {major}.{minor} or later, "
            f"found {triton.__version__}. Upgrade it, or use a bundle built with a later one."
        )
    if not isinstance(attention_forward, triton.JITFunction):
        raise RuntimeError("sdpa_rocm: kernels cannot be compiled while TRITON_INTERPRET is set")
    options = {"num_warps": tiles.warps, "num_stages": tiles.stages, "enable_fp_fusion": True}
    if target.is_amd:
        gpu = GPUTarget("hip", target.architecture, target.wave_size)
        options["waves_per_eu"] = tiles.waves_per_simd
        if spec.kind == "decode":
            options["matrix_instr_nonkdim"] = 16  # so that a wave can own 16 rows
    else:
        gpu = GPUTarget("cuda", int(target.architecture.removeprefix("sm_")), target.wave_size)
        if tiles.waves_per_simd > 2:  # A lane cannot have over 255 anyway.
            options["maxnreg"] = NVIDIA_REGISTERS_PER_LANE // tiles.waves_per_simd // 8 * 8
    hints = llvm_hints.applied if spec.kind == "forward_pingpong" else contextlib.nullcontext
    with hints():
        source = (_UncachedGluonSource if spec.kind in TUNED_KINDS else _UncachedSource)(
            source_of(spec),
            signature(spec),
            {"C": constants(spec, target, tiles)},
            alignment_promises(spec, target),
        )
        try:
            return triton.compile(source, target=gpu, options=options)
        except OSError as error:
            raise RuntimeError(
                f"sdpa_rocm: Triton could not build {spec.name}: {error}. It needs a writable "
                "folder of its own, which TRITON_CACHE_DIR sets."
            ) from error


def has_inline_assembly(compiled: CompiledKernel) -> bool:
    """The code object no longer shows it, so it is noted from the compiler's own stages."""
    return (
        re.search(r'\b(call|invoke|module)\b[^"\n]* asm [a-z ]*"', compiled.asm["llir"]) is not None
    )


def lds_reduction_steps(compiled: CompiledKernel) -> int | None:
    """The LDS instructions that an AMD kernel's line table traces to `tl.max` or `tl.sum`."""
    assembly = compiled.asm.get("amdgcn", "")
    if ".loc" not in assembly:
        return None
    reductions = re.findall(r'\.file\s+(\d+) .*"standard\.py"', assembly)
    runs = re.findall(r"\.loc\s+(\d+) (.*?)(?=\.loc\s|\Z)", assembly, re.DOTALL)
    return sum(code.count("\tds_") for file, code in runs if file in reductions)


def code_object(compiled: CompiledKernel) -> bytes:
    assembly = compiled.asm.get("amdgcn", "")
    spaced = with_wmma_spacing(assembly)
    if spaced == assembly:
        return bytes(compiled.kernel)
    backend = make_backend(compiled.metadata.target)
    return bytes(backend.make_hsaco(spaced, {}, compiled.metadata))


def to_kernel(compiled: CompiledKernel, spec: KernelSpec, target: Target, tiles: Tiles) -> Kernel:
    metadata = compiled.metadata
    if metadata.shared > target.shared_bytes:
        raise RuntimeError(
            f"sdpa_rocm: Triton {triton.__version__} gives {spec.name} {metadata.shared} bytes of "
            f"shared memory, and {target.architecture} has {target.shared_bytes}"
        )
    parameters = flat_parameters(signature(spec))
    return Kernel(
        name=spec.name,
        architecture=target.architecture,
        sources=source_digest(),
        compiler=compiler_identity(),
        symbol=metadata.name,
        parameters=[
            (name, 4 if kind in ("i32", "fp32") else 8) for name, kind in parameters.items()
        ],
        tile_rows=tiles.rows,
        threads=metadata.num_warps * target.wave_size,
        shared_bytes=metadata.shared,
        # Older AMD backends have no scratch memory, and no such field.
        scratch_bytes=getattr(metadata, "global_scratch_size", None) or 0,
        has_inline_assembly=has_inline_assembly(compiled),
        lds_reduction_steps=lds_reduction_steps(compiled),
        code=code_object(compiled),
    )

"""Compiles a kernel with Triton. No GPU is needed."""

import contextlib
import importlib
import math
import re
from dataclasses import replace
from functools import partial
from typing import Any, get_type_hints

import triton
from triton.compiler import CompiledKernel

from ..kernels.arguments import Arguments, Bias, BiasCells, BiasGradient, Cache, Rows, leaves
from ..kernels.chips import Chip
from ..kernels.constants import Constants
from ..kernels.registry import KINDS, Tiles, asm_backward_dims, residual_dims
from . import triton_compat
from .amd_passes.lds_swizzles import with_swizzles
from .amd_passes.wmma_spacing import with_wmma_spacing
from .installed_triton import compiler_identity, triton_version, why_not_buildable
from .kernel import Kernel, source_digest
from .narrow_products import is_narrowed, with_narrow_products
from .spec import ELEMENT_BYTES, FP8_DTYPES, PAGE_RUN, KernelSpec

VECTOR_BYTES = 16
DROPOUT_BLOCK = 16  # kernels/common/dropout.py
NVIDIA_REGISTERS_PER_LANE = 512


def source_of(spec: KernelSpec) -> Any:
    module, function = KINDS[spec.kind].source.split(":")
    return getattr(importlib.import_module(f"..kernels.{module}", __package__), function)


def _row_alignment(dtype: str, width: int) -> int:
    """In bytes: what dense rows of this width have. The dispatcher checks it on every call."""
    return math.gcd(VECTOR_BYTES, width * ELEMENT_BYTES[dtype])


def _key_alignment(spec: KernelSpec, tiles: Tiles) -> int:
    if spec.bias_layout == "cells":
        return tiles.keys
    if spec.dropout:
        return DROPOUT_BLOCK
    if spec.bias_layout == "aligned" and not KINDS[spec.kind].is_over_keys:
        return VECTOR_BYTES // ELEMENT_BYTES[spec.bias_dtype]
    return PAGE_RUN if spec.pages != "none" and not spec.small_pages else 1


def _is_wide(spec: KernelSpec) -> bool:
    return max(spec.head_dim, spec.value_dim) > 256


def _pairs_values(spec: KernelSpec, chip: Chip) -> bool:
    if chip.transposes_bytes or _is_wide(spec):
        return False
    is_wide = spec.value_dim % VECTOR_BYTES == 0 and spec.value_dim > 32
    return spec.pages in FP8_DTYPES and spec.dtype != "fp32" and is_wide


def _has_residual(spec: KernelSpec, chip: Chip) -> bool:
    """It costs registers, so a portable forward keeps one only where no tuned one would run."""
    dims, kind = (spec.head_dim, spec.value_dim), KINDS[spec.kind]
    if spec.pages != "none" or spec.rows:
        return False
    if kind.tuned or kind.is_backward:
        return (spec.is_plain or spec.is_tuned) and dims in residual_dims(chip.architecture)
    has_tuned = any(
        each.tuned
        and not each.is_backward
        and chip.architecture in each.tuned.chips
        and dims in each.tuned.head_dims
        and not why_not_buildable(replace(spec, kind=each.name))
        for each in KINDS.values()
    )
    return spec.is_plain and dims in asm_backward_dims(chip.architecture) and not has_tuned


def constants(spec: KernelSpec, chip: Chip, tiles: Tiles) -> Constants:
    rows_are_vectors = all(
        _row_alignment(spec.dtype, width) == VECTOR_BYTES
        for width in (spec.head_dim, spec.value_dim)
    )
    usual = Constants(
        name=spec.name,
        chip=chip,
        waves=tiles.warps,
        head_dim=spec.head_dim,
        value_dim=spec.value_dim,
        scoring=spec.scoring,
        # A fused shift rounds too much for fp32 results, and for ALiBi's large scores.
        fused_exponent=spec.scoring == "folded" and spec.dtype != "fp32" and not spec.alibi,
        has_residual=_has_residual(spec, chip),
        bias_layout=spec.bias_layout,
        adds_bias=spec.adds_bias,
        dropout=spec.dropout,
        alibi=spec.alibi,
        extras=spec.extras,
        is_over_keys=KINDS[spec.kind].is_over_keys,
        packed=spec.packed,
        paged=spec.pages != "none",
        fp8=spec.pages if spec.pages in FP8_DTYPES else "none",
        casts_fp8=spec.pages == chip.native_fp8 and triton_version() >= chip.fp8_triton,
        paired_values=_pairs_values(spec, chip),
        queries_in_fp16=spec.pages in FP8_DTYPES
        and spec.dtype == "bf16"
        and not (chip.is_amd or _is_wide(spec)),
        key_alignment=_key_alignment(spec, tiles),
        tile_rows=tiles.rows,
        tile_keys=tiles.keys,
        stages=tiles.stages,
        loops=tiles.loops,
        descriptors=bool(tiles.descriptors) and rows_are_vectors,
    )
    return replace(
        usual, descriptors=usual.descriptors and not usual.is_wide, **KINDS[spec.kind].constants
    )


def signature(spec: KernelSpec) -> dict[str, Any]:
    """Each parameter's Triton type; a record's is the same record, holding its fields' types."""
    bias_element = "i8" if spec.bias_dtype in ("bool", "none") else spec.bias_dtype
    cache_element = "i8" if spec.pages in FP8_DTYPES else spec.dtype
    elements = dict.fromkeys((Bias, BiasCells, BiasGradient), bias_element) | {Cache: cache_element}

    def types_in(record: Any) -> Any:
        element = elements.get(record, spec.dtype)
        return record._make(
            types_in(kind)
            if hasattr(kind, "_fields")
            else kind.__metadata__[0].replace("element", element)
            for kind in get_type_hints(record, include_extras=True).values()
        )

    types = types_in(Arguments)._asdict() | {"C": "constexpr"}
    if spec.is_tuned:  # Its `key` and `value` are the caches. Those of `write_cache` are not.
        types |= {name: types[name]._replace(data=f"*{cache_element}") for name in ("key", "value")}
    return {name: types[name] for name in source_of(spec).arg_names}


def alignment_promises(spec: KernelSpec, chip: Chip) -> dict[tuple[int, int], list[list[Any]]]:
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
        if spec.is_tuned:
            aligned[name] = aligned[f"{name}_cache"]
    aligned["dq_accum"] = (VECTOR_BYTES, ELEMENT_BYTES["fp32"])
    if spec.bias_layout == "aligned":
        aligned["bias"] = (VECTOR_BYTES, ELEMENT_BYTES[spec.bias_dtype])

    promises = {}
    for position, name in enumerate(source_of(spec).arg_names):
        # Without the promise, each lane of `decode_combine` takes one column through all splits.
        # Older Tritons would sum across AMD's lanes through LDS.
        if name == "partials" and (spec.rows or not chip.is_amd):
            promises[position, 0] = [["tt.divisibility", VECTOR_BYTES]]
        if name in ("residual", "redo_flags", "bias_cells"):
            promises[position, 0] = [["tt.divisibility", VECTOR_BYTES]]
        if name not in aligned:
            continue
        alignment, size = aligned[name]
        # Each of these records begins as Rows does.
        for index, field in enumerate(Rows._fields):
            multiple = alignment if field == "data" else alignment // size
            promises[position, index] = [["tt.divisibility", multiple]]
    return promises


def parameters_of(spec: KernelSpec) -> list[tuple[str, int]]:
    """Those of the code object, in order, with their bytes."""
    names = [*source_of(spec).arg_names, "global_scratch", "profile_scratch"]
    return [
        (path, 4 if kind in ("i32", "fp32") else 8)
        for name in names
        for path, kind in leaves(Arguments)
        if path.partition(".")[0] == name
    ]


def run_triton(spec: KernelSpec, chip: Chip, tiles: Tiles) -> CompiledKernel:
    if triton_version() < chip.oldest_triton:
        major, minor = chip.oldest_triton
        raise RuntimeError(
            f"sdpa_rocm: kernels for {chip.architecture} need Triton {major}.{minor} or later, "
            f"found {triton.__version__}. Upgrade it, or use a bundle built with a later one."
        )
    kind = KINDS[spec.kind]
    options = {"num_warps": tiles.warps, "num_stages": tiles.stages, "enable_fp_fusion": True}
    if chip.is_amd:
        options |= {"waves_per_eu": tiles.waves_per_simd} | kind.amd_options
    elif tiles.waves_per_simd > 2 and not spec.extras:  # Those would spill.
        options["maxnreg"] = NVIDIA_REGISTERS_PER_LANE // tiles.waves_per_simd // 8 * 8
    fixed = constants(spec, chip, tiles)
    arguments = signature(spec), {"C": fixed}, alignment_promises(spec, chip)
    with contextlib.ExitStack() as stack:
        if kind.llvm_pass:
            module = importlib.import_module(f".amd_passes.{kind.llvm_pass}", __package__)
            stack.enter_context(
                triton_compat.rewriting("llir", partial(module.with_hints, C=fixed))
            )
            if kind.llvm_pass != "decode_hints":  # Its few products leave the pipe idle anyway.
                stack.enter_context(triton_compat.without_pairs())
        elif chip.matrix == "wmma" and not kind.tuned:
            stack.enter_context(triton_compat.rewriting("ttgir", with_swizzles))
        elif kind.tuned and not chip.is_amd and is_narrowed(fixed):
            stack.enter_context(
                triton_compat.rewriting("ptx", partial(with_narrow_products, C=fixed))
            )
        return triton_compat.compile_function(source_of(spec), arguments, chip, options)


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
    return (
        bytes(compiled.kernel) if spaced == assembly else triton_compat.assemble(compiled, spaced)
    )


def to_kernel(compiled: CompiledKernel, spec: KernelSpec, chip: Chip, tiles: Tiles) -> Kernel:
    metadata = compiled.metadata
    if metadata.shared > chip.shared_bytes:
        raise RuntimeError(
            f"sdpa_rocm: Triton {triton.__version__} gives {spec.name} {metadata.shared} bytes of "
            f"shared memory, and {chip.architecture} has {chip.shared_bytes}"
        )
    return Kernel(
        name=spec.name,
        architecture=chip.architecture,
        sources=source_digest(),
        compiler=compiler_identity(),
        symbol=metadata.name,
        parameters=parameters_of(spec),
        tile_rows=tiles.rows,
        threads=metadata.num_warps * chip.wave_size,
        shared_bytes=metadata.shared,
        scratch_bytes=triton_compat.scratch_bytes(compiled),
        has_residual=constants(spec, chip, tiles).has_residual
        and "residual" in source_of(spec).arg_names,
        has_inline_assembly=has_inline_assembly(compiled),
        lds_reduction_steps=lds_reduction_steps(compiled),
        code=code_object(compiled),
    )

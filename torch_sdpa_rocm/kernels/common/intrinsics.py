"""Instructions that Triton has no word for. Unlike inline assembly, LLVM knows their hazards."""

from typing import Any

import triton
import triton.language as tl
from triton.language import core


@core.extern
def _intrinsic(name: Any, value: Any, is_pure: Any = True, _semantic: Any = None) -> Any:
    overloads = {(value.dtype,): (name.value, value.dtype)}
    return core.extern_elementwise("", "", [value], overloads, bool(is_pure), _semantic=_semantic)


@core.extern
def intrinsic(name: Any, result: Any, *operands: Any, _semantic: Any = None) -> Any:
    """A pure one, with a result of that type."""
    tensors = [_semantic.to_tensor(operand) for operand in operands]
    dtype = core._unwrap_if_constexpr(result)
    overloads = {tuple(tensor.dtype for tensor in tensors): (name.value, dtype)}
    return core.extern_elementwise("", "", tensors, overloads, True, _semantic=_semantic)


@triton.jit
def in_any_lane(flags: tl.tensor) -> tl.tensor:
    """Of this wave. Triton makes a scalar only of all waves' values.

    So these are markers, which `generator/amd_passes/pingpong_hints.py` turns into a ballot.
    """
    _intrinsic("sdpa_vote", flags, False)
    return _intrinsic("sdpa_tally", tl.cast(0, tl.int1), False)


@triton.jit
def uniform(value: tl.tensor) -> tl.tensor:
    """The int32 of an AMD wave's first lane. LLVM then keeps it in a scalar register."""
    return _intrinsic("llvm.amdgcn.readfirstlane.i32", value)


@triton.jit
def count_ones(bits: tl.tensor) -> tl.tensor:
    return _intrinsic("llvm.ctpop.i64", bits).to(tl.int32)


@triton.jit
def thread_number() -> tl.tensor:
    """In an AMD workgroup, as a scalar, though Triton takes those to be the same in all threads."""
    return intrinsic("llvm.amdgcn.workitem.id.x", tl.int32)


@triton.jit
def count_lanes(flag: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Of an AMD wave, in which a flag that follows from `thread_number` is set."""
    if LANES == 64:
        bits = intrinsic("llvm.amdgcn.ballot.i64", tl.int64, flag)
    else:
        bits = intrinsic("llvm.amdgcn.ballot.i32", tl.uint32, flag).to(tl.int64)
    return count_ones(bits)


@triton.jit
def reversed_bits(bits: tl.tensor) -> tl.tensor:
    return _intrinsic("llvm.bitreverse.i64", bits)


@triton.jit
def reciprocal(values: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Within an ulp. A division takes ten instructions on AMD."""
    if C.chip.is_amd:
        result = _intrinsic("llvm.amdgcn.rcp.f32", values)
    else:
        result = _intrinsic("llvm.nvvm.rcp.approx.ftz.f", values)
    return result

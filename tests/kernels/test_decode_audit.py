"""What gfx1250's plain decode kernels must not hold, and that the audit would see it."""

import dataclasses
import struct

import pytest
import torch
import triton
import triton.language as tl
from expecttest import assert_expected_inline

from support.mock_hip import skip_unless_buildable
from torch_sdpa_rocm.generator import compiler
from torch_sdpa_rocm.generator.spec import FP8_DTYPES, KernelSpec
from torch_sdpa_rocm.generator.store import find_kernel
from torch_sdpa_rocm.generator.triton_compat import compile_function
from torch_sdpa_rocm.kernels.chips import find_chip
from torch_sdpa_rocm.testing._audit import audit_kernel
from torch_sdpa_rocm.testing._raw_launch import launch


@pytest.fixture(autouse=True)
def _buildable():
    skip_unless_buildable("gfx1250")


def kernels_for(forwards):
    specs = {}
    for forward in forwards:
        split = dataclasses.replace(forward, kind="decode")
        specs |= dict.fromkeys(dataclasses.replace(split, rows=rows) for rows in (16, 64))
        combine = KernelSpec(forward.dtype, *[forward.value_dim] * 2, kind="decode_combine")
        specs[dataclasses.replace(combine, packed=forward.packed)] = None
    return [find_kernel("gfx1250", spec) for spec in specs]


def test_the_facts_that_no_compiler_may_change():
    lines = []
    caches = "none", "bf16", *FP8_DTYPES
    for kernel in kernels_for(
        KernelSpec("bf16", 128, 128, "scaled", pages=cache) for cache in caches
    ):
        audit = audit_kernel(kernel)
        assert audit["problems"] == []
        assert {"permlane", "fused DPP", "unfused DPP"} & set(audit["cross_lane_steps"])
        spills = audit["vector_spills"] + audit["scalar_spills"]
        lines.append(
            f"{kernel.name}: {kernel.threads // 32} x wave32, {audit['matrix_instructions']}, "
            f"{audit['hazards']} hazards, {spills} spills, "
            f"{audit['lds_reduction_steps']} reduction steps in LDS"
        )
    assert_expected_inline(
        "\n".join(lines),
        """\
decode_bf16_d128_scaled_rows16: 1 x wave32, {'v_wmma_f32_16x16x32_bf16': 16}, 0 hazards, 0 spills, 0 reduction steps in LDS
decode_bf16_d128_scaled_rows64: 4 x wave32, {'v_wmma_f32_16x16x32_bf16': 16}, 0 hazards, 0 spills, 0 reduction steps in LDS
decode_combine_bf16_d128: 1 x wave32, {}, 0 hazards, 0 spills, 0 reduction steps in LDS
decode_bf16_d128_scaled_pages_bf16_rows16: 1 x wave32, {'v_wmma_f32_16x16x32_bf16': 16}, 0 hazards, 0 spills, 0 reduction steps in LDS
decode_bf16_d128_scaled_pages_bf16_rows64: 4 x wave32, {'v_wmma_f32_16x16x32_bf16': 16}, 0 hazards, 0 spills, 0 reduction steps in LDS
decode_bf16_d128_scaled_pages_e4m3fn_rows16: 1 x wave32, {'v_wmma_f32_16x16x32_bf16': 16}, 0 hazards, 0 spills, 0 reduction steps in LDS
decode_bf16_d128_scaled_pages_e4m3fn_rows64: 4 x wave32, {'v_wmma_f32_16x16x32_bf16': 16}, 0 hazards, 0 spills, 0 reduction steps in LDS
decode_bf16_d128_scaled_pages_e4m3fnuz_rows16: 1 x wave32, {'v_wmma_f32_16x16x32_bf16': 16}, 0 hazards, 0 spills, 0 reduction steps in LDS
decode_bf16_d128_scaled_pages_e4m3fnuz_rows64: 4 x wave32, {'v_wmma_f32_16x16x32_bf16': 16}, 0 hazards, 0 spills, 0 reduction steps in LDS""",
    )


def test_other_variants(request):
    forwards = [
        KernelSpec("bf16", 128, 128, "softcap", "fp32", "keys"),
        KernelSpec("bf16", 128, 128, "scaled", packed=True, pages="bf16"),
    ]
    if request.config.getoption("full"):
        forwards += [
            KernelSpec(dtype, dim, dim, "softcap", pages=cache, small_pages=is_small)
            for dtype, dim in [("fp16", 64), ("bf16", 96), ("bf16", 256), ("fp32", 128)]
            for cache, is_small in [
                ("none", False),
                (dtype, True),
                *((c, False) for c in FP8_DTYPES),
            ]
        ]
    for kernel in kernels_for(forwards):
        audit = audit_kernel(kernel)
        facts = "problems", "vector_spills", "scratch_bytes", "lds_reduction_steps"
        assert [audit[fact] for fact in facts] == [[], 0, 0, 0], kernel.name
        # The others park some scalars in the lanes of a vector register.
        if "bf16_d128" in kernel.name and "packed" not in kernel.name:
            assert audit["scalar_spills"] <= (5 if compiler.triton_version() == (3, 8) else 0)


@triton.jit
def _column_maxima(left, right, maxima, ROWS: tl.constexpr, BY_HAND: tl.constexpr):
    """A column of a WMMA's result lies across a row of 16 lanes."""
    rows, inner, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, 32), tl.arange(0, 16)
    product = tl.dot(
        tl.load(left + rows * 32 + inner[None, :]), tl.load(right + inner[:, None] * 16 + columns)
    )
    if BY_HAND:
        for step in tl.static_range(4):
            other = tl.inline_asm_elementwise(
                f"v_mov_b32_dpp $0, $1 row_xmask:{1 << step}",
                "=v,v",
                [product],
                tl.float32,
                False,
                1,
            )
            product = tl.maximum(product, other)
        tl.store(maxima + rows * 0 + columns, product, rows == 0)
    else:
        tl.store(maxima + columns, tl.max(product, 0))


def as_a_decode_kernel(waves=1, by_hand=False):
    constants = {"ROWS": 16 * waves, "BY_HAND": by_hand}
    signature = {"left": "*bf16", "right": "*bf16", "maxima": "*fp32"}
    arguments = signature | dict.fromkeys(constants, "constexpr"), constants
    options = {"num_warps": waves, "enable_fp_fusion": True}
    compiled = compile_function(_column_maxima, arguments, find_chip("gfx1250"), options)
    kernel = dataclasses.replace(
        kernels_for([KernelSpec("bf16", 128, 128)])[0],
        symbol=compiled.metadata.name,
        threads=32 * waves,
        shared_bytes=compiled.metadata.shared,
        has_inline_assembly=compiler.has_inline_assembly(compiled),
        lds_reduction_steps=compiler.lds_reduction_steps(compiled),
        code=compiler.code_object(compiled),
    )
    return kernel, compiled.asm["amdgcn"]


@pytest.mark.parametrize("by_hand", [False, True])
def test_row_xmask_beside_wmma_is_clean_only_where_the_compiler_sees_it(by_hand):
    kernel, assembly = as_a_decode_kernel(by_hand=by_hand)
    # Triton 3.7 reduces with another form of DPP.
    step = "row_xmask" if by_hand or compiler.triton_version() >= (3, 8) else "row_shr"
    assert step in assembly and "v_wmma" in assembly
    left, right = torch.randn(16, 32).bfloat16(), torch.randn(32, 16).bfloat16()
    maxima = torch.zeros(16)
    pointers = [tensor.data_ptr() for tensor in (left, right, maxima)] + [0, 0]
    launch(
        "gfx1250",
        kernel.code,
        kernel.symbol,
        [struct.pack("Q", pointer) for pointer in pointers],
        inputs={"left": left, "right": right},
        outputs={"maxima": maxima},
        block=(32, 1, 1),
        lds_bytes=kernel.shared_bytes,
    )
    torch.testing.assert_close(maxima, (left.float() @ right.float()).amax(0))
    problems = audit_kernel(kernel)["problems"]
    assert ["inline assembly" in problem for problem in problems] == [True] * by_hand


def test_a_reduction_across_waves_is_found():
    kernel, _ = as_a_decode_kernel(waves=4)
    assert audit_kernel(kernel)["problems"] == ["it reduces across lanes through LDS"]

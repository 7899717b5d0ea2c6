"""The audit finds planted hazards and inline assembly, and the generator removes hazards."""

import dataclasses
import json

import pytest
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from support.assembler import assemble
from support.mock_hip import skip_unless_buildable
from support.processes import run_command
from torch_sdpa_rocm._commands.audit import describe
from torch_sdpa_rocm.generator.amd_passes.wmma_spacing import with_wmma_spacing
from torch_sdpa_rocm.generator.compiler import has_inline_assembly
from torch_sdpa_rocm.generator.kernel import write_kernel
from torch_sdpa_rocm.generator.spec import KernelSpec
from torch_sdpa_rocm.generator.store import find_kernel
from torch_sdpa_rocm.testing._audit import audit_code

WMMA = "v_wmma_f32_16x16x32_bf16 v[8:15], v[16:23], v[24:31], v[32:39]"
DPP_INTO_B = "v_mov_b32 v24, v2 row_xmask:1"
FILLER = "v_mov_b32 v3, 0"
LONG_JUMP = [
    "s_get_pc_i64 s[8:9]",
    ".Lhere:",
    "s_add_co_u32 s8, s8, (.LBB0_1-.Lhere)&4294967295",
    "s_add_co_ci_u32 s9, s9, (.LBB0_1-.Lhere)>>32",
    "s_set_pc_i64 s[8:9]",
]

# The lines, what the audit must say of them, and the v_nops that they lack.
HAZARDS = {
    "dpp_into_b": ([WMMA, DPP_INTO_B], "writes the B operand", 4),
    "one_short": ([WMMA, *[FILLER] * 3, DPP_INTO_B], "after 3 of the 4", 1),
    "write_to_a": ([WMMA, "v_exp_f32 v23, v2"], "writes the A operand", 4),
    "read_of_the_result": ([WMMA, "v_readfirstlane_b32 s8, v15"], "reads the result", 4),
    "write_to_the_result": ([WMMA, "v_mov_b64 v[8:9], 0"], "writes the result", 4),
    "second_half_of_a_dual": ([WMMA, "v_dual_mov_b32 v3, 0 :: v_dual_mov_b32 v24, 0"], "the B operand", 4),
    "source_of_a_swap": ([WMMA, "v_permlane16_swap_b32 v2, v16"], "writes the A operand", 4),
    "dependent_wmma": ([WMMA, *[FILLER] * 4, "v_wmma_f32_16x16x32_bf16 v[40:47], v[8:15], v[24:31], 0"], "multiplies the result", 1),
    "only_vector_instructions_count": ([WMMA, "s_nop 15", "ds_load_b32 v3, v1", "global_load_async_to_lds_b128 v1, v[2:3], off", "s_nop 0", DPP_INTO_B], "after 0 of", 4),
    "back_edge": ([".LBB0_1:", DPP_INTO_B, *[FILLER] * 9, WMMA, "s_cbranch_scc1 .LBB0_1"], "after 0 of", 4),
    "shorter_path": ([WMMA, "s_cbranch_scc1 .LBB0_1", *[FILLER] * 3, ".LBB0_1:", FILLER, DPP_INTO_B], "after 1 of", 3),
    "long_jump": ([WMMA, *LONG_JUMP, *[FILLER] * 9, ".LBB0_1:", DPP_INTO_B], "after 0 of", 4),
    "same_high_bank": (["s_set_vgpr_msb 0x04", WMMA.replace("v[24:31]", "v[24:31] /*v[280:287]*/"), "s_set_vgpr_msb 0x40", "v_mov_b32 v24 /*v280*/, 0"], "the B operand", 4),
}  # fmt: skip
SOUND = {
    "far_enough": [WMMA, *[FILLER] * 3, "v_nop", DPP_INTO_B],
    "read_of_b": [WMMA, "v_mov_b32 v2, v24 row_xmask:1"],
    "accumulation": [WMMA, "v_wmma_f32_16x16x32_bf16 v[8:15], v[16:23], v[24:31], v[8:15]"],
    "jumped_over": [WMMA, "s_branch .LBB0_1", DPP_INTO_B, ".LBB0_1:"],
    "another_bank": [WMMA, "s_set_vgpr_msb 0x40", "v_mov_b32 v24 /*v280*/, 0"],
}


def audit(body, chip="gfx1250", threads=32, lds_bytes=0, **build):
    return audit_code(assemble(chip, body, **build), "planted", threads, lds_bytes)


@pytest.mark.parametrize("name", HAZARDS)
def test_a_planted_hazard_is_found_and_removed(name):
    lines, complaint, missing = HAZARDS[name]
    body = "\n".join(lines)
    (problem,) = audit(body)["problems"]
    assert problem.startswith("WMMA hazard") and complaint in problem

    spaced = with_wmma_spacing(body)
    assert spaced.count("v_nop") == missing
    assert audit(spaced)["problems"] == []


@pytest.mark.parametrize("name", SOUND)
def test_sound_code_is_left_alone(name):
    body = "\n".join(SOUND[name])
    assert audit(body)["problems"] == []
    assert with_wmma_spacing(body) == body


def test_what_cannot_be_followed_is_a_problem():
    unknown = "v_wmma_i32_16x16x64_iu8 v[8:15], v[16:23], v[24:31], v[32:39]"
    assert "v_wmma_i32_16x16x64_iu8 is not emulated" in audit(unknown)["problems"][0]
    assert "its target is not known" in audit("s_set_pc_i64 s[4:5]")["problems"][0]
    with pytest.raises(RuntimeError, match="the hazards of v_wmma_i32_16x16x64_iu8 are not known"):
        with_wmma_spacing(unknown)


def test_cross_lane_steps_are_counted_by_kind():
    lines = [
        DPP_INTO_B,
        *["v_add_f32 v2, v2, v2 row_xmask:2"] * 2,
        "v_permlanex16_b32 v2, v2, 0, 0",
    ]
    lines += ["ds_bpermute_b32 v2, v1, v2", "v_readlane_b32 s8, v2, 0", WMMA]
    report = audit("\n".join(lines))
    assert report["matrix_instructions"] == {"v_wmma_f32_16x16x32_bf16": 1}
    assert report["cross_lane_steps"] == {
        "unfused DPP": 1,
        "fused DPP": 2,
        "permlane": 1,
        "LDS crossbar": 1,
        "readlane": 1,
    }


@pytest.mark.parametrize(
    ("chip", "registers", "lds_kib", "waves"),
    [
        ("gfx942", 64, 0, 8),
        ("gfx942", 169, 0, 2),
        ("gfx942", 64, 31, 2),
        ("gfx950", 64, 31, 5),
        ("gfx950", 64, 160, 0),
        ("gfx1250", 200, 0, 4),
    ],
)
def test_occupancy(chip, registers, lds_kib, waves):
    report = audit("", chip, 256, lds_kib << 10, registers=registers)
    assert (report["waves_per_simd"], bool(report["problems"])) == (waves, waves == 0)


@triton.jit
def _doubles(pointer, BY_HAND: tl.constexpr):
    value = tl.load(pointer)
    if BY_HAND:
        value = tl.inline_asm_elementwise(
            "v_add_f32 $0, $1, $1", "=v,v", [value], tl.float32, True, 1
        )
    else:
        value += value
    tl.store(pointer, value)


@pytest.mark.parametrize("by_hand", [False, True])
def test_inline_assembly_is_noticed(by_hand):
    signature = {"pointer": "*fp32", "BY_HAND": "constexpr"}
    source = triton.compiler.ASTSource(_doubles, signature, {"BY_HAND": by_hand})
    compiled = triton.compile(source, GPUTarget("hip", "gfx942", 64), {"enable_fp_fusion": True})
    assert has_inline_assembly(compiled) == by_hand


def test_the_command_is_clean_on_all_three_targets():
    skip_unless_buildable("gfx1250")
    result = run_command("audit", "--dtype", "bf16", "--head-dim", "128", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"], len(report["kernels"])) == (0, True, 38)
    for kernel in report["kernels"]:
        name = kernel["name"]
        is_forward = name.startswith(("fwd", "decode", "asm_finish")) and "combine" not in name
        assert bool(kernel["matrix_instructions"] and kernel["cross_lane_steps"]) == is_forward


def test_the_command_models_each_kernel_that_multiplies():
    options = ["audit", "--model", "--arch", "gfx950", "--dtype", "bf16", "--head-dim", "128"]
    kernels = json.loads(run_command(*options, "--json").stdout)["kernels"]
    for kernel in kernels:
        assert kernel["problems"] == []
        multiplies = kernel["matrix_instructions"] and "asm_finish" not in kernel["name"]  # seldom
        assert (kernel["model"] is not None) == bool(multiplies)
    (tuned,) = (kernel["model"] for kernel in kernels if "pingpong" in kernel["name"])
    assert 0 < tuned["matrix_utilisation"] < 1 and sum(
        tuned["activities"].values()
    ) == pytest.approx(1)
    text = describe({"ok": True, "kernels": kernels})
    assert f"busy in {tuned['matrix_utilisation']:.0%}" in text and "before `" in text


@pytest.mark.parametrize("fault", ["inline assembly", "WMMA hazard"])
def test_the_command_fails_on_a_bundled_kernel_with(tmp_path, fault):
    skip_unless_buildable("gfx1250")
    planted = {
        "inline assembly": {"has_inline_assembly": True},
        "WMMA hazard": {"code": assemble("gfx1250", f"{WMMA}\n{DPP_INTO_B}"), "symbol": "planted"},
    }
    kernel = find_kernel("gfx1250", KernelSpec("bf16", 64, 64))
    write_kernel(tmp_path, dataclasses.replace(kernel, **planted[fault]))
    result = run_command(
        "audit",
        "--arch",
        "gfx1250",
        "--dtype",
        "bf16",
        "--head-dim",
        "64",
        SDPA_ROCM_BUNDLE_DIR=tmp_path,
    )
    assert result.returncode == 1 and fault in result.stdout
    assert result.stdout.endswith("Kernels with problems: 1 of 12.\n")

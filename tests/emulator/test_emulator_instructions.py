"""Corners of the instruction set that whole kernels seldom reach, or reach without showing it."""

import math

import pytest
import torch

from support.assembler import LANES, run_assembly

STORE = "global_store_dword v1, v2, s[4:5]"

# What LLVM emits for an IEEE division of v3 by v4.
DIVISION = """
    v_div_scale_f32 v5, s[8:9], v4, v4, v3
    v_rcp_f32 v6, v5
    v_div_scale_f32 v7, vcc, v3, v4, v3
    v_fma_f32 v8, -v5, v6, 1.0
    v_fmac_f32 v6, v8, v6
    v_mul_f32 v8, v7, v6
    v_fma_f32 v9, -v5, v8, v7
    v_fmac_f32 v8, v9, v6
    v_fma_f32 v5, -v5, v8, v7
    v_div_fmas_f32 v5, v5, v6, v8
    v_div_fixup_f32 v2, v5, v4, v3
"""


def test_classes_of_floats():
    numbers = torch.tensor([math.nan, -math.inf, -1, -1e-40, -0.0, 0, 1e-40, 1, math.inf])
    body = f"""
        global_load_dword v3, v1, s[6:7]
        v_lshlrev_b32 v4, v0, 2
        v_cmp_class_f32 vcc, v3, v4
        v_cndmask_b32 v2, 0, 1, vcc
        {STORE}
    """
    for shift in (0, 1):
        found = run_assembly("gfx942", body, data=numbers.roll(shift).repeat(8))
        assert found[:9].tolist() == [1 - shift] * 9


def test_a_lane_is_broadcast_to_its_row():
    body = f"v_mov_b32_dpp v2, v0 row_newbcast:5 row_mask:0xf bank_mask:0xf\n {STORE}"
    assert run_assembly("gfx942", body).tolist() == [lane // 16 * 16 + 5 for lane in range(64)]


def test_only_the_first_source_is_indexed_and_only_while_that_is_on():
    body = f"""
        v_mov_b32 v3, 1
        v_mov_b32 v5, 20
        s_mov_b32 s8, 0x102
        s_set_gpr_idx_on s8, gpr_idx(SRC0)
        v_add_u32 v2, v3, v3
        s_set_gpr_idx_off
        v_add_u32 v2, v3, v2
        {STORE}
    """
    assert run_assembly("gfx942", body)[0] == 22
    with pytest.raises(RuntimeError, match="only the indexing of the first source"):
        run_assembly("gfx942", body.replace("SRC0", "DST"))


def test_a_signed_field_of_64_bits():
    body = f"""
        s_mov_b32 s8, 0x80000000
        s_mov_b32 s9, 0x7f3
        s_bfe_i64 s[8:9], s[8:9], 0x8001f
        v_mov_b32 v2, s8
        v_add_u32 v2, s9, v2
        {STORE}
    """
    assert run_assembly("gfx942", body)[0] == -25 - 1


def test_two_low_halves_are_packed():
    body = f"""
        s_mov_b32 s8, 0x1234abcd
        s_mov_b32 s9, 0xffff0567
        s_pack_ll_b32_b16 s8, s8, s9
        v_mov_b32 v2, s8
        {STORE}
    """
    assert run_assembly("gfx942", body)[0] == 0x0567ABCD


def test_division_is_ieee_over_the_whole_range():
    special = torch.tensor(
        [0, -0.0, math.inf, math.nan, 1e-45, 1e-39, 3e38, -1, 2.0**-126, 2.0**127]
    )
    random_bits = torch.randint(-(2**31), 2**31, (8192 - 100, 2), dtype=torch.int32)
    pairs = torch.cat([torch.cartesian_prod(special, special), random_bits.view(torch.float32)])
    body = f"""
        v_lshl_add_u32 v1, s2, 8, v1
        v_lshlrev_b32 v2, 1, v1
        global_load_dword v3, v2, s[6:7]
        global_load_dword v4, v2, s[6:7] offset:4
        {DIVISION}
        {STORE}
    """
    quotients = run_assembly("gfx942", body, data=pairs, output=torch.zeros(8192), grid=(128, 1, 1))
    torch.testing.assert_close(quotients, pairs[:, 0] / pairs[:, 1], rtol=0, atol=0, equal_nan=True)


# A body that leaves v2 (which starts as 99), and what lane `n` must hold there.
CASES = {
    "dpp_shift_keeps": ("gfx942", "v_mov_b32 v2, v0 row_shr:3", lambda n: n - 3 if n % 16 >= 3 else 99),
    "dpp_shift_zeroes": ("gfx1250", "v_mov_b32 v2, v0 row_shl:3 bound_ctrl:1", lambda n: n + 3 if n % 16 < 13 else 0),
    "dpp_masks": ("gfx950", "v_mov_b32 v2, v0 row_mirror row_mask:2 bank_mask:1", lambda n: n ^ 15 if 16 <= n < 20 else 99),
    "dpp_rotate": ("gfx942", "v_mov_b32 v2, v0 row_ror:1", lambda n: n - 1 if n % 16 else n + 15),
    "dpp_fused": ("gfx1250", "v_sub_nc_u32 v2, v0, v0 row_xmask:4", lambda n: (n ^ 4) - n),
    "dpp_inactive_source": ("gfx1250", "s_mov_b32 exec_lo, 7\n v_mov_b32 v2, v0 row_xmask:1\n s_mov_b32 exec_lo, -1", lambda n: n ^ 1 if n < 2 else 99),
    "dual_reads_first": ("gfx1250", "v_dual_mov_b32 v1, v2 :: v_dual_mov_b32 v2, v1\n v_mov_b32 v1, v2", lambda n: 4 * n),
    "sdwa_keeps": ("gfx942", "v_mov_b32_sdwa v2, v0 dst_sel:BYTE_1 dst_unused:UNUSED_PRESERVE", lambda n: n << 8 | 99),
    "sdwa_sign": ("gfx942", "v_mov_b32_sdwa v2, sext(v1) src0_sel:BYTE_0", lambda n: (4 * n + 128) % 256 - 128),
    "literal_is_signed": ("gfx942", "v_mov_b64 v[4:5], 0\n v_cmp_lt_i64 vcc, 0x80000000, v[4:5]\n v_cndmask_b32 v2, 0, v0, vcc", lambda n: n),
    "median": ("gfx942", "v_add_u32 v3, -9, v0\n v_med3_i32 v2, v3, 5, -4\n v_add_u32 v2, 4, v2", lambda n: min(max(n - 9, -4), 5) + 4),
    "largest_is_unsigned": ("gfx950", "v_add_u32 v3, -9, v0\n v_max3_u32 v2, 20, v3, 30\n v_and_b32 v2, 63, v2", lambda n: n + 55 if n < 9 else max(n - 9, 30)),
    "bf16_constant_is_the_upper_half": ("gfx1250", "v_mov_b32 v3, 0x4040\n v_fma_mix_f32_bf16 v2, v3, 2.0, 0 op_sel:[0,1,0] op_sel_hi:[1,1,0]\n v_cvt_u32_f32 v2, v2", lambda n: 6),
    "leading_zeros": ("gfx942", "s_mov_b32 s8, 0x34\n s_mov_b32 s9, 0\n s_flbit_i32_b64 s10, s[8:9]\n s_flbit_i32_b32 s11, s9\n s_mul_i32 s10, s10, s11\n v_subrev_u32 v2, s10, v0", lambda n: n + 58),
    "ones_and_trailing_zeros": ("gfx942", "s_mov_b32 s8, 0\n s_mov_b32 s9, 0x34\n s_ff1_i32_b64 s10, s[8:9]\n s_bcnt1_i32_b64 s11, s[8:9]\n s_mul_i32 s10, s10, s11\n v_mov_b32 v3, s10\n v_bcnt_u32_b32 v2, v0, v3", lambda n: 34 * 3 + n.bit_count()),
    "sign_bits": ("gfx942", "v_add_u32 v3, -9, v0\n v_ffbh_i32 v2, v3", lambda n: -1 if n in (8, 9) else 32 - max(n - 9, 8 - n).bit_length()),
    "carry": ("gfx942", "v_add_co_u32 v3, vcc, -8, v0\n v_addc_co_u32 v2, vcc, 0, v2, vcc", lambda n: 99 + (n >= 8)),
    "buffer_range_by_dword": ("gfx942", "s_mov_b64 s[8:9], s[6:7]\n s_mov_b32 s10, 40\n s_mov_b32 s11, 0x20000\n buffer_load_dwordx2 v[2:3], v1, s[8:11], 8 offen\n v_add_u32 v2, v2, v3", lambda n: 2 * n + 5 if n < 7 else 9 * (n == 7)),
    "pack_toward_zero": ("gfx942", "v_mov_b32 v3, 0xbf803fff\n v_mov_b32 v4, 0x49000000\n v_cvt_pkrtz_f16_f32 v2, v3, v4", lambda n: 0x7BFF_BC01),
    "fp8_is_fnuz": ("gfx942", "v_mov_b32 v3, 0x7f400000\n v_cvt_pk_f32_fp8_sdwa v[4:5], v3 src0_sel:WORD_1\n v_add_f32 v2, v4, v5\n v_cvt_u32_f32 v2, v2", lambda n: 241),
    "fp8_is_ocp": ("gfx950", "v_mov_b32 v3, 0x7e40\n v_cvt_pk_f32_fp8 v[4:5], v3\n v_add_f32 v2, v4, v5\n v_cvt_u32_f32 v2, v2", lambda n: 450),
    "pair_of_shifts": ("gfx942", "v_mov_b32 v3, 0x0100f000\n v_pk_ashrrev_i16 v2, 8, v3 op_sel_hi:[0,1]", lambda n: 0x0001_FFF0),
    "scaled_offset": ("gfx1250", "global_load_b32 v2, v0, s[6:7] scale_offset", lambda n: n),
    "ended_waves_leave_the_barrier": ("gfx942", "v_readfirstlane_b32 s8, v0\n s_cmp_eq_u32 s8, 0\n s_cbranch_scc0 past\n s_barrier\n past:", lambda n: 99),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_instruction(name):
    chip, body, expected = CASES[name]
    waves = 2 if "barrier" in name else 1
    output = run_assembly(chip, f"v_mov_b32 v2, 99\n {body}\n {STORE}", waves=waves)
    assert output.tolist() == [expected(lane) for lane in range(waves * LANES[chip])]


ATOMIC = """
    s_mov_b64 s[8:9], s[4:5]
    s_mov_b32 s10, 8
    s_mov_b32 s11, 0x20000
    v_cvt_f32_u32 v2, v0
    v_and_b32 v3, 12, v1
    buffer_atomic_add_f32 v2, v3, s[8:11], 0 offen
""".rstrip()


def test_an_atomic_adds_every_lane_in_range():
    sums = run_assembly("gfx942", ATOMIC, output=torch.ones(4), grid=(2, 1, 1))
    assert sums.tolist() == [1 + 2 * sum(range(0, 64, 4)), 1 + 2 * sum(range(1, 64, 4)), 1, 1]
    with pytest.raises(RuntimeError, match="returns the old value"):
        run_assembly("gfx942", f"{ATOMIC} sc0")


def test_the_mode_register_may_be_read_but_not_used():
    read = "s_mov_b32 s8, 0\n s_getreg_b32 s8, hwreg(HW_REG_WAVE_MODE)"
    assert run_assembly("gfx1250", f"{read}\n v_mov_b32 v2, 7\n {STORE}")[0] == 7
    with pytest.raises(RuntimeError, match="depends on an uninitialised read"):
        run_assembly("gfx1250", f"{read}\n v_mov_b32 v2, s8\n {STORE}")


@pytest.mark.parametrize(("denormals", "bits"), [(0, 0), (3, 2)])
def test_the_descriptor_decides_on_denormals(denormals, bits):
    body = f"v_mov_b32 v2, 1\n v_add_f32 v2, v2, v2\n {STORE}"
    assert run_assembly("gfx942", body, build={"denormals": denormals})[0] == bits


def test_the_runtime_supplies_the_hidden_arguments():
    hidden = """- {.offset: 16, .size: 2, .value_kind: hidden_block_count_y}
      - {.offset: 18, .size: 2, .value_kind: hidden_group_size_x}"""
    body = f"s_load_dword s8, s[0:1], 16\n v_mov_b32 v2, s8\n {STORE}"
    assert run_assembly("gfx950", body, build={"hidden": hidden}, grid=(1, 3, 1))[0] == 64 << 16 | 3

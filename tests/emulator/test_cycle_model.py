"""The cycle model, on programs whose times can be worked out by hand, and the check of waits."""

import re
import struct

import pytest
import torch

from support import aiter
from support.assembler import LANES, WAIT, assemble, run_assembly
from support.processes import run, run_python
from support.raw_launch import timed_launch
from torch_sdpa_rocm.generator.tile_table import Tiles, read_table, table_path
from torch_sdpa_rocm.kernels.chips import find_chip
from torch_sdpa_rocm.testing._cycle_model import describe_timing, seconds_on_chip

every_chip = pytest.mark.parametrize("chip", LANES)
PRODUCT = {
    "gfx942": "v_mfma_f32_32x32x8_bf16 v[16:31], v[0:1], v[0:1], 0",
    "gfx950": "v_mfma_f32_32x32x16_bf16 v[16:31], v[4:7], v[4:7], 0",
    "gfx1250": "v_wmma_f32_16x16x32_bf16 v[16:23], v[4:11], v[4:11], 0",
}
ADD, EXP = "v_add_f32 v2, v0, v0\n", "v_exp_f32 v2, v0\n"


def timing(chip, body, waves=1, groups=1):
    tensor = torch.zeros(512, dtype=torch.int32)
    arguments = [struct.pack("Q", tensor.data_ptr())] * 2
    shape = {"block": (waves * LANES[chip], 1, 1), "grid": (groups, 1, 1)}
    image = assemble(chip, body)
    return timed_launch(
        chip, image, "planted", arguments, inputs={"data": tensor}, outputs={}, **shape
    )


def cycles_of(chip, step, waves=1):
    """Of one repetition among many."""
    short, long = (timing(chip, f"{step}\n" * count, waves).cycles for count in (50, 150))
    return (long - short) / 100


@pytest.mark.parametrize(
    ("chip", "beside", "cycles"),
    [
        ("gfx942", "", 32),
        ("gfx942", ADD * 7, 32),
        ("gfx942", ADD * 8, 36),
        ("gfx942", EXP * 2, 36),
        ("gfx950", ADD * 6, 32),
        ("gfx950", ADD * 7, 36),
        ("gfx950", EXP * 3, 32),
        ("gfx950", EXP * 4, 40),
        ("gfx950", "v_pk_add_f32 v[2:3], v[0:1], v[0:1]", 36),
        ("gfx1250", ADD * 4, 8),
        ("gfx1250", ADD * 5, 9),
        ("gfx1250", EXP * 2, 8),
    ],
)
def test_what_a_product_hides(chip, beside, cycles):
    assert cycles_of(chip, f"{PRODUCT[chip]}\n{beside}") == cycles


@every_chip
def test_waves_share_a_simd_only_beyond_four(chip):
    alone = cycles_of(chip, PRODUCT[chip])
    assert [cycles_of(chip, PRODUCT[chip], waves) / alone for waves in (4, 8)] == [1, 2]
    busy = describe_timing(timing(chip, f"{PRODUCT[chip]}\n" * 500, 8))
    assert busy["matrix_utilisation"] > 0.9 and next(iter(busy["activities"])) == "matrix pipe busy"


@pytest.mark.parametrize(("chip", "banks"), [("gfx942", 32), ("gfx950", 64), ("gfx1250", 64)])
def test_bank_conflicts(chip, banks):
    def lost(address):
        return describe_timing(timing(chip, f"{address}\n ds_read_b32 v2, v3"))[
            "lds_conflict_share"
        ]

    assert lost("v_mov_b32 v3, v1") == lost("v_mov_b32 v3, 0") == 0
    assert lost(f"v_and_b32 v3, 1, v0\n v_mul_u32_u24 v3, {4 * banks}, v3") == 0.5


@every_chip
@pytest.mark.parametrize(
    ("load", "latency", "activity"),
    [
        ("ds_read_b32 v2, v1", 60, "LDS wait"),
        ("global_load_dword v2, v1, s[6:7]", 320, "memory wait"),
    ],
)
def test_a_wait_exposes_a_latency(chip, load, latency, activity):
    step = f"{load}\n {WAIT[chip]}\n"
    assert cycles_of(chip, load) < 20 < latency <= cycles_of(chip, step) < latency + 20
    assert next(iter(describe_timing(timing(chip, step * 50))["activities"])) == activity


def test_a_barrier_holds_the_early_wave():
    body = f"""
        v_readfirstlane_b32 s8, v0
        s_cmp_eq_u32 s8, 0
        s_cbranch_scc1 meet
        {ADD * 100}
        meet: s_barrier
    """
    assert timing("gfx950", body, waves=2).activities["barrier"] == pytest.approx(400, abs=40)


def test_a_chip_takes_its_workgroups_in_rounds():
    one = timing("gfx950", ADD * 100)
    places = one.compute_units * one.resident_workgroups
    seconds = [
        seconds_on_chip(one, copies) * one.megahertz * 1e6 for copies in (places, places + 1)
    ]
    assert seconds == pytest.approx([one.cycles, 2 * one.cycles])


@every_chip
@pytest.mark.parametrize(
    "load", ["ds_read_b32 v2, v1", "global_load_dword v2, v1, s[6:7]", "s_load_dword s8, s[6:7], 0"]
)
def test_a_register_used_before_its_load_was_waited_for(chip, load):
    use = f"v_mov_b32 v3, {load.split()[1].rstrip(',')}"
    run_assembly(chip, f"{load}\n {WAIT[chip]}\n {use}", wave_order="to_barrier")
    with pytest.raises(RuntimeError, match=r"reads the destination of .* without waiting"):
        run_assembly(chip, f"{load}\n {use}", wave_order="to_barrier")


def test_a_wait_covers_only_the_older_loads():
    loads = (
        "global_load_dword v2, v1, s[6:7]\n global_load_dword v3, v1, s[6:7]\n s_waitcnt vmcnt(1)"
    )
    run_assembly("gfx942", f"{loads}\n v_mov_b32 v4, v2", wave_order="to_barrier")
    with pytest.raises(RuntimeError, match="writes the destination"):
        run_assembly("gfx942", f"{loads}\n v_mov_b32 v3, 0", wave_order="to_barrier")


def test_the_model_is_valid_and_the_tuned_kernel_keeps_its_modelled_share():
    options = "--arch", "gfx950", "--length", "4096"
    result = run("-m", "benchmarks.modelled", *options, AITER_ASM_DIR=aiter.wheel_directory())
    assert result.returncode == 0 and result.stdout.count("| gfx950 |") == 7, result.stderr
    rows = [line.split("|") for line in result.stdout.splitlines() if "tuned" in line]
    assert len(rows) == 2
    assert all(float(row[6]) >= 0.85 and float(row[8].strip(" %")) < 5 for row in rows), rows


def test_gfx942_is_compared_with_aiters_default_rounding_which_is_faster_than_ours():
    program = """
        from benchmarks.modelled import Case, aiters_default_kernels, model, use_backend
        for choice in (aiters_default_kernels(), use_backend("asm")):
            print(model("gfx942", Case(1024, False, 304, {}), choice).teraflops)
    """
    result = run_python(program, AITER_ASM_DIR=aiter.wheel_directory())
    assert result.returncode == 0, result.stderr
    default, loaded = map(float, result.stdout.split())
    assert default > 1.03 * loaded


def test_the_validation_can_fail():
    from benchmarks.modelled import CASES, Figure, validation_failure

    def failure(chip, *teraflops):
        return validation_failure(chip, CASES[0], *(Figure(rate, 0, 0) for rate in teraflops))

    assert failure("gfx950", 1300, 900) is failure("gfx1250", 2000, 900) is None
    assert "published at 1343" in failure("gfx950", 1000, 900)
    assert "plain Triton" in failure("gfx950", 1300, 1200) and failure("gfx1250", 2000, 2100)


@pytest.mark.parametrize("chip", ["gfx950", pytest.param(None, marks=pytest.mark.gpu)])
def test_tuning_writes_a_table(tmp_path, chip):
    table = tmp_path / "tiles.csv"
    options = ["--model", chip] if chip else []
    options += ["--kernel", "fwd", "--width", "64", "--steps", "1", "--output", table]
    result = run("-m", "benchmarks.tune", *options)
    assert result.returncode == 0 and result.stdout.count("fwd_bf16_d64") > 5, result.stderr
    if chip:
        before, after = read_table(table_path(find_chip(chip))), read_table(table)
        assert after[1:] == before[1:]
        timed = re.findall(r"d64 ([\d ]+) -> (\d+)$", result.stdout, re.MULTILINE)
        cycles = {Tiles(*map(int, tiles.split())): int(count) for tiles, count in timed}
        assert cycles[after[0].tiles] <= 1.03 * min(cycles.values()) < max(cycles.values())

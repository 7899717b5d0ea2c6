"""The cycle model, on programs whose times can be worked out by hand, and the check of waits."""

import json
import re
import struct

import pytest
import torch

from support import aiter
from support.assembler import LANES, WAIT, assemble, run_assembly
from support.processes import run, run_python
from torch_sdpa_rocm.generator.installed_triton import triton_version
from torch_sdpa_rocm.generator.spec import KernelSpec
from torch_sdpa_rocm.generator.store import find_kernel
from torch_sdpa_rocm.generator.tile_table import Tiles, read_table, table_path
from torch_sdpa_rocm.kernels.chips import find_chip
from torch_sdpa_rocm.testing._cycle_model import describe_timing, time_kernel
from torch_sdpa_rocm.testing._raw_launch import timed_launch

every_chip = pytest.mark.parametrize("chip", LANES)
PRODUCT = {
    "gfx942": "v_mfma_f32_32x32x8_bf16 v[16:31], v[0:1], v[0:1], 0",
    "gfx950": "v_mfma_f32_32x32x16_bf16 v[16:31], v[4:7], v[4:7], 0",
    "gfx1250": "v_wmma_f32_16x16x32_bf16 v[16:23], v[4:11], v[4:11], 0",
}
ADD, EXP = "v_add_f32 v2, v0, v0\n", "v_exp_f32 v2, v0\n"


def timing(chip, body, waves=1, groups=1):
    tensor = torch.zeros(1 << 16, dtype=torch.int32)
    arguments = [struct.pack("Q", tensor.data_ptr())] * 2
    shape = {"block": (waves * LANES[chip], 1, 1), "grid": (groups, 1, 1)}
    image = assemble(chip, body)
    return timed_launch(
        chip, image, "planted", arguments, inputs={}, outputs={"data": tensor}, **shape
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
    places = 256 * one.resident_workgroups
    seconds = [one.seconds_on_chip([0] * count) for count in (places, places + 1)]
    cycles = [by_limit["units"] * one.megahertz * 1e6 for by_limit in seconds]
    assert cycles == pytest.approx([one.cycles, 2 * one.cycles])
    assert seconds[0]["launch"] == 2e-6


def test_an_xcd_takes_over_no_work_from_another():
    body = f"s_cmp_eq_u32 s2, 1\n s_cbranch_scc1 done\n {ADD * 1000} done:"
    both = timing("gfx950", body, groups=2)
    places = 256 * both.resident_workgroups
    on_one, spread = (
        both.seconds_on_chip(order * places)["units"] for order in ([0] + [1] * 7, [0] + [1] * 6)
    )
    assert on_one > 3 * spread


@pytest.mark.parametrize(
    ("access", "step", "limit", "bytes_per_second"),
    [
        ("global_load_dword v2, v1, s[6:7]", 256, "HBM", 6300e9),
        ("global_load_dword v2, v1, s[6:7]", 0, "units", 256 * 44 * 1470e6),
        ("global_store_dword v1, v0, s[6:7]", 256, "HBM", 6300e9),
        ("global_store_dword v1, v0, s[6:7]", 0, "L2", 8 * 1024 * 1470e6),
        ("global_atomic_pk_add_bf16 v1, v0, s[6:7]", 0, "atomics", 1330e9),
    ],
)
def test_what_limits_a_stream_of_accesses(access, step, limit, bytes_per_second):
    """Waves walk through memory, or stay on the same sectors."""
    count, waves = 128, 8
    start = f"v_lshrrev_b32 v3, 6, v0\n v_mul_u32_u24 v3, {step * (count - 1)}, v3\n"
    body = f"{access}\n v_add_u32 v1, {step}, v1\n" * count
    one = timing("gfx950", f"{start} v_add_u32 v1, v1, v3\n {body}", waves)
    seconds = one.seconds_on_chip([0] * 256 * (limit == "units" or 64))
    moved = 256 * (limit == "units" or 64) * waves * count * 256
    assert max(seconds, key=lambda name: seconds[name] * (name != "launch")) == limit
    assert moved / seconds[limit] == pytest.approx(bytes_per_second, rel=0.12)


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


def modelled(folder, *options):
    options += "--arch", "gfx950", "--output", folder
    result = run("-m", "benchmarks.modelled", *options, AITER_ASM_DIR=aiter.wheel_directory())
    assert result.returncode == 0, result.stderr
    return json.loads(next(folder.glob("*.json")).read_text())["results"]


def test_the_model_is_valid(tmp_path):
    checks = modelled(tmp_path, "--validate", "4096")
    assert len(checks) == 7 and not any(check["failure"] for check in checks)


def test_the_tuned_kernels_keep_their_modelled_share(tmp_path):
    figures = modelled(tmp_path, "--workload", "dense-4k")
    rates = {(figure["pass"], figure["contender"]): figure["rate"] for figure in figures}
    assert rates["forward", "ours"] > 0.85 * rates["forward", "aiter"]
    for figure in figures:
        main = max(figure["launches"], key=lambda launch: launch["matrix_utilisation"])
        assert main["lds_conflict_share"] < 0.05


@pytest.mark.parametrize(
    ("chip", "spec"),
    [
        ("gfx950", KernelSpec("bf16", 64, 64, kind="fwd_narrow")),
        ("gfx950", KernelSpec("bf16", 128, 128, kind="fwd_narrow")),
        ("gfx1250", KernelSpec("bf16", 100, 100)),
        ("gfx1250", KernelSpec("fp32", 64, 64)),
    ],
    ids=lambda value: getattr(value, "name", value),
)
@pytest.mark.skipif(triton_version() < (3, 9), reason="older Tritons leave some conflicts")
def test_a_kernel_reads_lds_from_different_banks(chip, spec):
    timing, _ = time_kernel(find_kernel(chip, spec), spec)
    assert describe_timing(timing)["lds_conflict_share"] < 0.05


def test_a_feature_is_modelled_beside_the_same_call_without_it(tmp_path):
    (ratio,) = modelled(tmp_path, "--ratios", "alibi", "--pass", "forward")
    assert 0.7 < ratio["rate"] / ratio["baseline"] < 0.95


def test_gfx942_is_compared_with_aiters_default_rounding_which_is_faster_than_ours():
    program = """
        from benchmarks.modelled.contenders import aiter, aiter_as_we_load_it
        from benchmarks.modelled.passes import Pass, Workload
        forward = Pass(Workload("", 1, 304, 304, 1024, 128), is_backward=False)
        print(*(forward.model("gfx942", files).rate for files in (aiter, aiter_as_we_load_it)))
    """
    result = run_python(program, AITER_ASM_DIR=aiter.wheel_directory())
    assert result.returncode == 0, result.stderr
    default, loaded = map(float, result.stdout.split())
    assert default > 1.03 * loaded


@pytest.mark.parametrize(
    ("kernel", "passing", "failing"),
    [
        ("forward", 860, 840),
        ("backward, fp32 atomics", 1190, 1210),
        ("backward, 16-bit atomics", 810, 790),
        ("plain Triton", 840, 860),
    ],
)
def test_the_validation_can_fail(kernel, passing, failing):
    from benchmarks.modelled.validation import Check

    assert Check("gfx950", "S 4096", kernel, 1000, passing).failure is None
    assert "published 1000" in Check("gfx950", "S 4096", kernel, 1000, failing).failure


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

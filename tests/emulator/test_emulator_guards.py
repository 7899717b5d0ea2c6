"""Each guard fires on a kernel with a planted fault, and lets its sound twin through."""

import pytest
import torch

from support.assembler import LANES, WAIT, assemble, run_assembly
from torch_sdpa_rocm.testing._raw_launch import loaded

every_chip = pytest.mark.parametrize("chip", LANES)
BARRIER = {
    "gfx942": "s_barrier",
    "gfx950": "s_barrier",
    "gfx1250": "s_barrier_signal -1\n s_barrier_wait -1",
}
STORE = "global_store_dword v1, v2, s[4:5]"
COPY = f"global_load_dword v2, v1, s[6:7]\n {STORE}"


def faults(match):
    return pytest.raises(RuntimeError, match=match)


@every_chip
def test_a_write_out_of_bounds(chip):
    lanes = LANES[chip]
    memory = torch.full((lanes + 1,), -1, dtype=torch.int32)
    assert run_assembly(chip, COPY, output=memory[:lanes]).tolist() == list(range(lanes))
    with faults(
        r"planted, workgroup \(0, 0, 0\), wave 0, `global_store_\w+ v1, v2, s\[4:5\] offset:4` at 0x\w+: "
        rf"writes 4 bytes outside the launch's outputs: at offset {4 * lanes} of output"
    ):
        run_assembly(chip, f"{COPY} offset:4", output=memory[:lanes])
    assert memory[lanes] == -1


@every_chip
def test_a_write_to_an_input(chip):
    with faults("writes 4 bytes outside the launch's outputs: at offset 0 of data"):
        run_assembly(chip, "global_store_dword v1, v0, s[6:7]")


@every_chip
@pytest.mark.parametrize(
    "load",
    [
        "global_load_dword v2, v1, s[6:7] offset:-4",
        "global_load_dwordx2 v[2:3], v1, s[6:7]",
        "s_load_dword s8, s[6:7], 0x100",
        "s_load_dword s8, s[0:1], 0x20",
    ],
)
def test_a_read_out_of_bounds(chip, load):
    with faults("reads . bytes outside the launch's tensors"):
        run_assembly(chip, load)


@pytest.mark.parametrize("strides", [(16, 1), (1, 16), (24, 2), (6, 4), (0, 3), (2, 1)], ids=str)
def test_the_gaps_of_a_strided_tensor_are_out_of_bounds(strides):
    view = torch.zeros(200, dtype=torch.int32).as_strided((3, 4), strides)
    elements = {row * strides[0] + column * strides[1] for row in range(3) for column in range(4)}
    body = "s_load_dword s8, s[6:7], 0\n v_mov_b32 v1, s8\n global_store_dword v1, v0, s[4:5]"
    for index in range(max(elements) + 2):
        call = {"output": view, "data": torch.tensor([4 * index], dtype=torch.int32)}
        if index in elements:
            run_assembly("gfx942", body, **call)
        else:
            with faults("outside the launch's outputs"):
                run_assembly("gfx942", body, **call)


def exchange(chip, *, first="", second=""):
    """Each thread hands its number to its twin in the other wave, and then reuses its slot."""
    return f"""
        v_xor_b32 v3, {4 * LANES[chip]}, v1
        ds_write_b32 v1, v0
        {first}
        ds_read_b32 v2, v3
        {second}
        ds_write_b32 v1, v3
        {WAIT[chip]}
        {STORE}
    """


@every_chip
def test_a_missing_barrier(chip):
    barrier, lanes = BARRIER[chip], LANES[chip]
    twins = [thread ^ lanes for thread in range(2 * lanes)]
    both = exchange(chip, first=barrier, second=barrier)
    assert run_assembly(chip, both, waves=2, wave_order="to_barrier").tolist() == twins

    for body, race in [
        (exchange(chip, second=barrier), r"it writes LDS address \d+, which wave 0 used"),
        (exchange(chip, first=barrier), r"it reads LDS address \d+, which wave 1 wrote"),
    ]:
        # Waves that keep pace hide the fault, as the hardware often would.
        assert run_assembly(chip, body, waves=2).tolist() == twins
        with faults(f"a race: {race} with no barrier in between"):
            run_assembly(chip, body, waves=2, wave_order="to_barrier")


@every_chip
def test_two_waves_may_write_one_place_only_with_one_value(chip):
    body = f"v_and_b32 v3, {4 * LANES[chip] - 1}, v1\n ds_write_b32 v3, {{}}\n ds_read_b32 v2, v3"
    run_assembly(chip, body.format("v3"), waves=2, wave_order="to_barrier")
    with faults("a race: it writes LDS address 0, which wave 0 wrote"):
        run_assembly(chip, body.format("v0"), waves=2, wave_order="to_barrier")


def test_rewriting_the_old_value_races_with_writing_a_new_one():
    body = """
        v_and_b32 v3, 255, v1
        v_mov_b32 v4, 0
        v_lshrrev_b32 v5, 6, v0
        ds_write_b32 v3, v4
        s_barrier
        ds_write_b32 v3, v5
    """
    with faults("a race"):
        run_assembly("gfx942", body, waves=2, wave_order="to_barrier")


@every_chip
def test_at_a_steady_pace_only_a_much_later_write_needs_no_barrier(chip):
    def run(**gaps):
        return run_assembly(chip, exchange(chip, **gaps), waves=2, wave_order="paced").tolist()

    def pause(instructions):
        return "s_nop 0\n" * instructions

    lanes, barrier = LANES[chip], BARRIER[chip]
    assert run(first=barrier, second=pause(255)) == [thread ^ lanes for thread in range(2 * lanes)]
    with faults("a race: it writes LDS address .*, which wave 1 used"):
        run(first=barrier, second=pause(254))
    with faults("a race: it reads LDS address .*, which wave 1 wrote"):
        run(first=pause(300), second=barrier)


# Each wave copies the input to its own part of LDS.
COPY_INTO_LDS = """
    v_readfirstlane_b32 s8, v1
    s_mov_b32 m0, s8
    s_mov_b64 s[8:9], s[6:7]
    s_mov_b32 s10, 512
    s_mov_b32 s11, 0x20000
    buffer_load_dword v1, s[8:11], 0 offen lds
"""


def test_at_a_steady_pace_a_copy_may_follow_a_read():
    body = exchange("gfx950", first="s_barrier").replace("ds_write_b32 v1, v3", COPY_INTO_LDS)
    options = {"waves": 2, "data": torch.full([128], -1, dtype=torch.int32)}
    run_assembly("gfx950", body, wave_order="paced", **options)
    with faults("a race"):
        run_assembly("gfx950", body, wave_order="to_barrier", **options)


@pytest.mark.parametrize("wave_order", ["paced", "to_barrier"])
@pytest.mark.parametrize(
    ("load", "use", "complaint"),
    [
        ("ds_read_b32 v2, v1", "v_mov_b32 v3, v2", "reads the destination of `ds_read_b32"),
        (COPY_INTO_LDS, "ds_read_b32 v2, v1", "reads LDS address 0 before the copy there"),
        (COPY_INTO_LDS, "ds_write_b32 v1, v1", "writes LDS address 4 before the copy there"),
    ],
    ids=["register", "read_of_a_copy", "write_over_a_copy"],
)
def test_no_pause_stands_for_a_wait(load, use, complaint, wave_order):
    run_assembly("gfx950", f"{load}\n s_waitcnt 0\n {use}", wave_order=wave_order)
    with faults(complaint):
        run_assembly("gfx950", "\n".join([load, *["s_nop 0"] * 300, use]), wave_order=wave_order)


def test_a_signal_alone_orders_nothing():
    body = exchange("gfx1250", first="s_barrier_signal -1", second="s_barrier_wait -1")
    with faults("a race"):
        run_assembly("gfx1250", body, waves=2, wave_order="to_barrier")
    with faults("signals the barrier twice"):
        run_assembly("gfx1250", "s_barrier_signal -1\n s_barrier_signal -1", waves=2)


@every_chip
@pytest.mark.parametrize(
    ("read", "place"),
    [
        ("v_or_b32 v2, v9, v0", "v9"),
        ("v_mov_b32 v2, s20", "s20"),
        ("ds_read_b32 v2, v1", "LDS address 0"),
        ("scratch_load_dword v2, off, off", "v2"),
        ("v_cvt_f32_u32 v2, v0\n v_max_f32 v2, v2, v9", "v9"),  # A NaN alone would get through.
        ("s_mov_b32 exec_lo, 1\n v_mov_b32 v2, 0\n s_mov_b32 exec_lo, -1", "v2"),
        ("v_cmp_lt_u32 vcc, v0, v9\n v_cndmask_b32 v2, 0, 1, vcc", "v9"),
        ("s_cselect_b32 s8, 0, 1\n v_mov_b32 v2, s8", "scc"),
    ],
    ids=["vector", "scalar", "lds", "scratch", "maximum", "some_lanes", "bound", "scc"],
)
def test_an_uninitialised_read(chip, read, place):
    with faults(rf"(?s)`global_store.* depends on an uninitialised read.*\n  {place} by `"):
        run_assembly(
            chip, f"{read}\n {STORE}".replace("vcc", "vcc_lo" if chip == "gfx1250" else "vcc")
        )


@every_chip
def test_an_uninitialised_read_that_changes_nothing_is_no_fault(chip):
    body = f"global_load_dword v3, v1, s[4:5]\n v_and_b32 v2, 0, v9\n v_add3_u32 v2, v2, v3, 1\n {STORE}"
    assert run_assembly(chip, body).unique().tolist() == [1]  # and it took effect only once


@pytest.mark.parametrize(
    "access", ["global_store_byte v[8:9], v0, off", "global_load_ubyte v2, v[8:9], off"]
)
def test_an_uninitialised_address(access):
    with faults("(?s)outside the launch's.*v8 by"):
        run_assembly("gfx942", access)


def test_a_branch_on_an_uninitialised_value():
    with faults("depends on an uninitialised read"):
        run_assembly("gfx942", f"s_cmp_lt_i32 s20, 0\n s_cbranch_scc1 end\n {COPY}\n end:")


@pytest.mark.parametrize(
    ("chip", "line", "complaint"),
    [
        ("gfx942", "v_sin_f32 v2, v0", "the instruction v_sin_f32_e32 is not emulated"),
        ("gfx950", "v_add_f32 v2, v0, v0 clamp", "the modifier clamp is not emulated"),
        ("gfx1250", "v_mul_f32 v2, v0, v0 mul:2", "the modifier mul:2 is not emulated"),
        ("gfx942", "v_mov_b32 v2, v0 wave_shl:1", "the modifier wave_shl:1 is not emulated"),
        ("gfx942", "s_mov_b32 s8, src_scc", "the operand src_scc is not emulated"),
        ("gfx1250", ".long 0xffffffff", "the instruction .long is not emulated"),
        ("gfx1250", "s_barrier_signal -3", "cluster barriers are not emulated"),
        ("gfx1250", "s_setreg_imm32_b32 hwreg(1, 0, 2), 3", "register is not emulated"),
        ("gfx942", "v_mov_b32 v64, 0", "vector register 64, and the descriptor allots 64"),
        ("gfx942", "ds_write_b32 v1, v0 offset:772", "at LDS address 1024, and the workgroup has 1024"),
        ("gfx950", "ds_read_b64 v[2:3], v1 offset:768", "reads 8 bytes at LDS address 1020"),
        ("gfx942", "scratch_store_dword off, v0, off offset:8", "scratch address 8"),
        ("gfx942", "s_load_dword s8, s[6:7], 2", "not a multiple of 4"),
    ],
)  # fmt: skip
def test_what_cannot_be_run_is_named(chip, line, complaint):
    run_assembly(chip, f"s_branch past\n {line}\n s_nop 0\n past:")
    with faults(complaint):
        run_assembly(chip, line)


@pytest.mark.parametrize("wave_order", ["lockstep", "to_barrier"])
def test_a_deadlock(wave_order):
    with faults(r"a deadlock: wave 0 waits at `s_barrier_wait .*; wave 1 waits at"):
        run_assembly("gfx1250", "s_barrier_wait -1", waves=2, wave_order=wave_order)

    waits_for_a_flag = """
        again: s_load_dword s8, s[4:5], 0
        s_waitcnt 0
        s_cmp_eq_u32 s8, 0
        s_cbranch_scc1 again
    """
    with faults("a deadlock: wave 0 loops for ever at `s_cbranch_scc1"):
        run_assembly("gfx942", waits_for_a_flag, wave_order=wave_order)

    with faults("a deadlock"):
        with_a_barrier = waits_for_a_flag.replace("s_cmp", "s_barrier\n s_cmp")
        run_assembly("gfx942", with_a_barrier, waves=2, wave_order=wave_order)

    the_other_wave_sets_it_late = f"""
        v_readfirstlane_b32 s9, v0
        s_cmp_eq_u32 s9, 0
        s_cbranch_scc1 again
        count: s_add_u32 s9, s9, 1
        s_cmp_lt_u32 s9, 5000
        s_cbranch_scc1 count
        v_mov_b32 v1, 0
        global_store_dword v1, v0, s[4:5]
        {waits_for_a_flag}
    """
    assert run_assembly("gfx942", the_other_wave_sets_it_late, waves=2, wave_order=wave_order)[0]


@pytest.mark.parametrize(
    ("chip", "options", "complaint"),
    [
        ("gfx942", {"block": (513, 1, 1)}, "the block is 513 x 1 x 1 threads, and the kernel takes 1 to 512"),
        ("gfx942", {"block": (64, 3, 3)}, "the block is 64 x 3 x 3"),
        ("gfx950", {"block": (64, 0, 1)}, "the block is 64 x 0 x 1"),
        ("gfx950", {"grid": (0, 1, 1)}, "the grid has 0 workgroups along x"),
        ("gfx942", {"grid": (2**26, 1, 1)}, "67108864 workgroups along x, and gfx942 takes 1 to 67108863"),
        ("gfx1250", {"grid": (1, 1, 2**16)}, "65536 workgroups along z, and gfx1250 takes 1 to 65535"),
        ("gfx942", {"lds_bytes": 63 * 1024 + 1}, "65537 bytes of LDS, and gfx942 has 65536"),
        ("gfx950", {"lds_bytes": 160 * 1024}, "and gfx950 has 163840"),
        ("gfx1250", {"lds_bytes": 320 * 1024}, "and gfx1250 has 327680"),
        ("gfx942", {"waves": 8, "build": {"registers": 264}}, "512 threads of 264 vector registers do not fit"),
        ("gfx942", {"arguments": bytes(31)}, "the arguments are 31 bytes, and the kernel takes 32 to 4096"),
        ("gfx1250", {"arguments": bytes(4097)}, "the arguments are 4097 bytes"),
        ("gfx942", {"build": {"settings": ".amdhsa_float_round_mode_32 3"}}, "directed rounding"),
        ("gfx950", {"build": {"settings": ".amdhsa_fp16_overflow 1"}}, "fp16 overflow"),
    ],
    ids=str,
)  # fmt: skip
def test_a_launch_past_the_chips_limits(chip, options, complaint):
    output = torch.zeros(512, dtype=torch.int32)
    with faults(complaint):
        run_assembly(chip, COPY, output=output, **options)
    assert not output.any()


def test_a_code_object_that_does_not_load():
    image = assemble("gfx942", "")
    for chip, code, symbol, complaint in [
        ("gfx950", image, "planted", "emulated gfx950: the code object is for gfx942"),
        ("gfx942", image, "absent", "has no kernel absent"),
        ("gfx942", b"#!/bin/sh", "planted", "no ELF file"),
        ("gfx942", image[:18] + b">" + image[19:], "planted", "not for an AMD GPU"),
        ("gfx942", image.replace(b"\xaf.wave", b"\xc1.wave"), "planted", "metadata"),
    ]:  # fmt: skip
        with faults(complaint), loaded(chip, code, symbol):
            pass

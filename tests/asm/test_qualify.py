"""`qualify`, on files that the table does not know."""

import argparse
import dataclasses
import json
import re
import struct

import pytest
import torch

from support.aiter import copy_of_the_wheel, wheel_directory
from support.checks import check_call, random_inputs
from support.processes import run_command
from torch_sdpa_rocm import explain
from torch_sdpa_rocm._commands import qualify
from torch_sdpa_rocm._extension import native
from torch_sdpa_rocm.asm import trials
from torch_sdpa_rocm.asm.files import computes, examine
from torch_sdpa_rocm.asm.verdicts import Verdict, write_verdict
from torch_sdpa_rocm.generator.store import cache_directory
from torch_sdpa_rocm.kernels.aiter_families import ASM_KERNELS
from torch_sdpa_rocm.testing import emulate
from torch_sdpa_rocm.testing._disassembler import disassemble

DENSE, GROUPED = "fwd_hd128_bf16.co", "fwd_hd128_bf16_group.co"
RACY = "fwd_hd192_hd128_bf16.co"
GPU = qualify.Place("cuda:0", "a GPU")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A copy of the gfx950 files, and a cache that has the usual kernels and no verdicts."""
    (cache_directory() / "kernels").mkdir(parents=True, exist_ok=True)
    (tmp_path / "kernels").symlink_to(cache_directory() / "kernels")
    monkeypatch.setenv("SDPA_ROCM_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("AITER_ASM_DIR", str(tmp_path))
    return copy_of_the_wheel(tmp_path)


def patch(path, pattern, word, skip=0):
    """Overwrites the first word of an instruction that matches."""
    code = bytearray(path.read_bytes())
    words = re.findall(rf"\t{pattern} *// \w+: ([\w ]+)", disassemble(bytes(code), "gfx950"))[
        skip
    ].split()
    at = code.index(struct.pack(f"<{len(words)}I", *(int(text, 16) for text in words)))
    struct.pack_into("<I", code, at, word(int(words[0], 16)))
    path.write_bytes(code)


def patch_load(path, right, wrong):
    """Has the kernel load another argument in place of one."""
    code = path.read_bytes()
    listing = disassemble(code, "gfx950")
    (load,) = re.findall(rf"s_load_dword s\d+, s\[0:1\], {right:#x} *// \w+: (\w+)", listing)
    path.write_bytes(
        code.replace(*(struct.pack("<2I", int(load, 16), at) for at in (right, wrong)))
    )


def run_qualify(*options):
    result = run_command("qualify", "--emulate", "gfx950", "--json", *options)
    files = {file["path"].rpartition("/")[2]: file for file in json.loads(result.stdout)["files"]}
    native.clear_plans()
    return result, files


def state_of(name):
    return examine(next(k for k in ASM_KERNELS if k.file == f"fmha_v3_fwd/{name}"))


def disguise(path):
    """Gives the file a hash that no list has."""
    path.write_bytes(path.read_bytes() + b"\0")


def store_verdict(name, kind, failure=None):
    """As the first release wrote them."""
    file = state_of(name)
    record = {
        "format": 1,
        "sha256": file.sha256,
        "computes": f"gfx950 d{file.kernel.head_dim}/128 plain dense",
        "on_gpu": kind == "gpu",
        "where": "a GPU" if kind == "gpu" else "emulated gfx950",
        "date": "2026-12-25",
        "failure": failure,
    }
    path = cache_directory() / f"verdicts/{file.sha256}.{kind}.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(record))
    return path


def chosen_backend(dim=128):
    native.clear_plans()
    with emulate("gfx950"):
        return explain(*random_inputs(queries=200, dim=dim, value_dim=128)).backend


def test_sound_files_are_used_once_qualified(folder, tmp_path):
    for name in (DENSE, "fwd_hd128_bf16_causal_group.co"):
        (folder / name).write_bytes((folder / name).read_bytes() + b"a later release")
    inputs = random_inputs(queries=200, dim=128)
    with emulate("gfx950"), pytest.warns(UserWarning, match="qualify"):
        assert explain(*inputs).backend == "generated"

    result, files = run_qualify()
    assert result.returncode == 0 and result.stderr.count("Trying") == 2
    assert files[DENSE]["reason"] == "qualified on emulated gfx950"
    record = json.loads((tmp_path / f"verdicts/{state_of(DENSE).sha256}.emulator.json").read_text())
    assert (record["format"], record["where"], record["failure"]) == (1, "emulated gfx950", None)
    with emulate("gfx950") as chip:
        check_call(*inputs)
    assert chip.launches[:2] == ["aiter::fmha_fwd_hd128_bf16", "asm_finish_bf16_d128"]
    assert "Trying" not in run_qualify()[0].stderr


def test_files_that_compute_wrongly_are_rejected(folder):
    # One exponential becomes a move; and the range of V's buffer no longer ends at the padding.
    patch(folder / DENSE, r"v_exp_f32_e32 v\d+, v\d+", lambda word: word & ~0x1FE00 | 0x200, skip=9)
    patch(folder / GROUPED, r"s_mov_b32 s18, s\d+", lambda word: word & ~0xFF | 0xC1)
    result, files = run_qualify()
    assert result.returncode == 1
    assert [files[name]["state"] for name in (DENSE, GROUPED)] == ["rejected"] * 2
    assert "whole tiles" in files[DENSE]["reason"] and "NaN padding" in files[GROUPED]["reason"]
    with emulate("gfx950"), pytest.warns(UserWarning, match="failed to qualify on emulated gfx950"):
        assert explain(*random_inputs(queries=200, dim=128)).backend == "generated"


def test_backward_files_are_tried_on_their_gradients(folder):
    sound, wrong = (f"bwd_hd128_bf16_{mask}a32_psskddv_group.co" for mask in ("causal_", ""))
    backward = folder.with_name("fmha_v3_bwd")
    backward.mkdir()
    for name in (sound, wrong):
        code = (wheel_directory() / "gfx950/fmha_v3_bwd" / name).read_bytes()
        (backward / name).write_bytes(code + b"a later release")
    # dO is read with the row stride of Q.
    patch_load(backward / wrong, 0x1E0, 0xF0)
    result, files = run_qualify()
    assert (result.returncode, files[sound]["state"]) == (1, "trusted")
    assert files[wrong]["state"] == "rejected" and "unlike strides" in files[wrong]["reason"]


def test_older_backward_files_do_not_fail_it():
    result = run_command("qualify", "--emulate", "gfx942", AITER_ASM_DIR=wheel_directory())
    assert (result.returncode, result.stderr) == (0, "")


def test_a_file_that_takes_the_keys_strides_for_the_values_is_rejected(folder):
    patch_load(folder / DENSE, 0x150, 0xC0)
    assert "unlike strides" in run_qualify()[1][DENSE]["reason"]


def test_what_the_emulator_cannot_run_gets_no_verdict(folder, tmp_path):
    v_sin_f32 = 0x29
    patch(
        folder / DENSE,
        r"v_rcp_iflag_f32_e32 v\d+, v\d+",
        lambda word: word & ~0x1FE00 | v_sin_f32 << 9,
    )
    result, files = run_qualify()
    assert (result.returncode, files[DENSE]["trial"]) == (1, "undecided")
    assert "v_sin_f32_e32 is not emulated" in files[DENSE]["details"]
    assert not (tmp_path / "verdicts").exists()


@pytest.mark.parametrize(
    ("script", "failure"),
    [
        ("kill -ABRT $$", "the process died of SIGABRT"),
        ("exec sleep 60", "did not finish in 2 s"),
    ],
)
@pytest.mark.parametrize("running", ['"one key"', "null"])
def test_a_death_or_hang_counts_only_while_the_file_runs(
    folder, tmp_path, monkeypatch, script, failure, running
):
    child = tmp_path / "python"
    child.write_text(f"""#!/bin/sh\necho '{{"running": {running}}}'\n{script}""")
    child.chmod(0o755)
    monkeypatch.setattr(trials.sys, "executable", str(child))
    monkeypatch.setattr(trials, "SECONDS_PER_FILE", 2)
    trial, details = qualify._qualify(state_of(DENSE), GPU)
    expected = ("undecided", "trusted") if running == "null" else ("failed", "rejected")
    assert (trial, state_of(DENSE).state) == expected and failure in details


def test_a_gpu_retries_what_only_the_emulator_has_tried(folder):
    gpu, emulator = qualify.Place("cuda:0", "a GPU"), qualify.Place("cpu", "emulated")
    assert not qualify._is_untried(state_of(DENSE), gpu)
    (folder / DENSE).write_bytes((folder / DENSE).read_bytes() + b"\0")
    file = state_of(DENSE)
    for on_gpu in (False, True):
        write_verdict(
            Verdict(file.sha256, computes(file.kernel), on_gpu, "", "", None), of_checks=not on_gpu
        )
        assert not qualify._is_untried(state_of(DENSE), emulator)
        assert qualify._is_untried(state_of(DENSE), gpu) == (not on_gpu)


def test_a_gpu_outranks_the_table_which_outranks_the_emulator(folder):
    file = state_of(DENSE)
    failed = Verdict(file.sha256, computes(file.kernel), False, "somewhere", "2026-01-01", "wrong")
    write_verdict(failed)
    assert state_of(DENSE).state == "trusted"
    write_verdict(dataclasses.replace(failed, on_gpu=True, computes="something else"))
    assert state_of(DENSE).state == "trusted"
    write_verdict(dataclasses.replace(failed, on_gpu=True))
    assert state_of(DENSE).state == "rejected"


@pytest.mark.parametrize("kind", ["gpu", "emulator"])
def test_a_stored_rejection_holds(folder, kind):
    disguise(folder / DENSE)
    store_verdict(DENSE, kind, "one key: wrong")
    with pytest.warns(UserWarning, match="failed to qualify on .*: one key: wrong"):
        assert chosen_backend() == "generated"


@pytest.mark.filterwarnings("error")
def test_a_stored_pass_counts_once_the_first_use_has_applied_the_checks(folder):
    disguise(folder / DENSE)
    store_verdict(DENSE, "gpu")
    assert state_of(DENSE).state == "unchecked" and qualify._is_untried(state_of(DENSE), GPU)
    assert chosen_backend() == "asm"
    assert (state_of(DENSE).state, state_of(DENSE).reason) == ("trusted", "qualified on a GPU")


@pytest.mark.parametrize(
    ("kind", "is_listed", "reason"),
    [
        ("gpu", True, "is faulty"),
        ("emulator", True, "is faulty"),
        ("gpu", False, "without waiting for it"),
    ],
)
def test_a_stored_pass_brings_no_racy_file_back(folder, kind, is_listed, reason):
    if not is_listed:
        disguise(folder / RACY)
    store_verdict(RACY, kind)
    with pytest.warns(UserWarning, match=reason):
        assert chosen_backend(192) == "generated"


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-9],
        lambda text: "",
        lambda text: "[1]",
        lambda text: text.replace('"format": 1', '"format": 2'),
        lambda text: text.replace('"failure"', '"extra": 1, "failure"'),
        lambda text: text.replace('"sha256": "', '"sha256": "0'),
    ],
    ids=["truncated", "empty", "no_record", "later_format", "extra_field", "another_hash"],
)
def test_an_unreadable_verdict_keeps_a_listed_file_unused(folder, damage):
    path = store_verdict(DENSE, "gpu", "one key: wrong")
    path.write_text(damage(path.read_text()))
    with pytest.warns(UserWarning, match=f"the verdict {re.escape(str(path))} cannot be read"):
        assert chosen_backend() == "generated"
    path.unlink()
    assert chosen_backend() == "asm"


@pytest.fixture
def lenient_gpu(monkeypatch):
    """A GPU on which every file passes. Gives the files that it has run."""
    ran, on_the_emulator = [], trials._failure_in_trial

    def failure(file, place):
        return ran.append(file.path.name) if place.is_gpu else on_the_emulator(file, place)

    monkeypatch.setattr(trials, "_failure_in_trial", failure)
    monkeypatch.setattr(qualify, "_places", lambda _: {"gfx950": GPU})
    return ran


def test_a_gpu_cannot_qualify_a_racy_file(folder, lenient_gpu):
    disguise(folder / RACY)
    assert not qualify.run(argparse.Namespace(emulate=None, all=False))["ok"]
    assert lenient_gpu == [] and "without waiting for it" in state_of(RACY).reason


def test_without_the_emulator_no_unlisted_file_is_used(folder, lenient_gpu, tmp_path, monkeypatch):
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\necho 'the emulator needs llvm-objdump' >&2; exit 1")
    python.chmod(0o755)
    monkeypatch.setattr(trials.sys, "executable", str(python))
    assert qualify._qualify(state_of(GROUPED), GPU)[0] == "passed"
    disguise(folder / DENSE)
    trial, details = qualify._qualify(state_of(DENSE), GPU)
    assert (trial, lenient_gpu) == ("undecided", [GROUPED]) and "needs llvm-objdump" in details
    store_verdict(DENSE, "gpu")
    with pytest.warns(UserWarning, match="awaits the race and wait checks.*needs llvm-objdump"):
        assert chosen_backend() == "generated"


def test_all_tries_known_files_too(folder):
    for path in folder.glob("*.co"):
        if path.name not in (GROUPED, RACY):
            path.unlink()
    result, files = run_qualify("--all")
    assert (result.returncode, files[GROUPED]["trial"], files[RACY]["trial"]) == (
        1,
        "passed",
        "failed",
    )


def test_it_says_when_there_is_nothing_to_try():
    result = run_command("qualify", "--emulate", "gfx1250", AITER_ASM_DIR=wheel_directory())
    assert result.returncode == 1 and "no AITER files for gfx1250; install" in result.stderr
    if torch.version.hip is None:
        assert "no supported AMD GPU here; pass --emulate" in run_command("qualify").stderr

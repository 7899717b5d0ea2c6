"""Finding, checking and loading AITER's files."""

import argparse
import contextlib
import ctypes
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support.aiter import chip_directory, copy_of_the_wheel, wheel_directory
from support.checks import assert_accurate, random_inputs
from support.mock_hip import device_of
from support.native import SOURCES, compile_cpp
from support.processes import ROOT, run_command, run_python
from torch_sdpa_rocm import attention, explain, use_backend
from torch_sdpa_rocm._commands import info, qualify
from torch_sdpa_rocm._extension import native
from torch_sdpa_rocm.asm.files import examine, faulty_files, known_files
from torch_sdpa_rocm.kernels.aiter_families import ASM_KERNELS
from torch_sdpa_rocm.testing import emulate

PLAIN = "fwd_hd128_bf16.co"


def eligible():
    return random_inputs(queries=129, dim=128)


@pytest.mark.parametrize("suffix", ["", "/", "/gfx950", "/gfx950/", "/gfx942/"])
def test_both_spellings_of_the_setting(monkeypatch, suffix):
    with emulate("gfx950"):
        assert "there is no /gfx950/" in explain(*eligible()).declined["asm"]
        monkeypatch.setenv("AITER_ASM_DIR", f"{wheel_directory()}{suffix}")
        assert explain(*eligible()).kernels[0] == "aiter::fmha_fwd_hd128_bf16"


@pytest.mark.parametrize("where", ["aiter_meta/hsa", "hsa", "elsewhere/hsa"])
def test_an_installed_aiter_is_found_and_not_imported(tmp_path, where):
    (tmp_path / "aiter").mkdir()
    (tmp_path / "aiter/__init__.py").write_text("raise SystemExit('imported')")
    copy_of_the_wheel(tmp_path / where)
    result = run_python(
        f"""
        import sys, torch, torch_sdpa_rocm
        sys.path.insert(0, {str(tmp_path)!r})
        with torch_sdpa_rocm.testing.emulate("gfx950") as chip:
            torch_sdpa_rocm.attention(*torch.ones(3, 1, 1, 200, 128).bfloat16())
        print(chip.launches[0])
        """,
        AITER_ASM_DIR="",
        AITER_META_DIR=tmp_path / "elsewhere",
    )
    assert (result.stdout, result.stderr) == ("aiter::fmha_fwd_hd128_bf16\n", "")


@contextlib.contextmanager
def bound_by_permissions():
    """Root enters any folder by two capabilities, which this thread does without for a while."""
    libc, header, held = (
        ctypes.CDLL(None),
        (ctypes.c_uint32 * 2)(0x20080522),
        (ctypes.c_uint32 * 6)(),
    )
    assert libc.capget(header, held) == 0
    assert libc.capset(header, (ctypes.c_uint32 * 6)(held[0] & ~0b110, *held[1:])) == 0
    try:
        yield
    finally:
        assert libc.capset(header, held) == 0


@pytest.mark.parametrize("setting", ["AITER_ASM_DIR", "AITER_META_DIR"])
@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("absent", "No such file"),
        ("file", "Not a directory"),
        ("closed", "Permission denied"),
        ("closed/gfx950", "Permission denied"),
    ],
)
def test_a_setting_that_leads_nowhere(tmp_path, monkeypatch, setting, name, why):
    (tmp_path / "file").touch()
    (tmp_path / "closed").mkdir(mode=0)
    monkeypatch.delenv("AITER_ASM_DIR")
    monkeypatch.setitem(sys.modules, "aiter", None)
    monkeypatch.setenv(setting, str(tmp_path / name))
    native.clear_plans()
    complaint = f"{setting} leads to {re.escape(str(tmp_path / name))}.*{why}"
    inputs = eligible()
    with bound_by_permissions():
        with emulate("gfx950"), pytest.warns(UserWarning, match=complaint):
            assert_accurate(attention(*inputs), *inputs)
        report = info.run(argparse.Namespace())
        with pytest.raises(RuntimeError, match=complaint):
            qualify.run(argparse.Namespace(emulate=["gfx950"], all=False))
    assert not report["ok"] and re.search(complaint, info.describe(report))


@pytest.mark.parametrize("closed", ["aiter_meta", "aiter_meta/hsa", "aiter_meta/hsa/gfx950"])
def test_an_installed_aiter_that_cannot_be_entered(tmp_path, monkeypatch, closed):
    (tmp_path / "aiter").mkdir()
    (tmp_path / "aiter/__init__.py").touch()
    (tmp_path / closed).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / closed).mkdir(mode=0)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("AITER_ASM_DIR")
    with bound_by_permissions():
        files = [examine(kernel) for kernel in ASM_KERNELS]
    assert {file.state for file in files} <= {"missing", "damaged"}


def test_info_says_how_to_get_aiter_and_what_it_found(tmp_path):
    assert "not found. For AMD's ASM kernels, install" in run_command("info").stdout
    (copy_of_the_wheel(tmp_path) / PLAIN).write_bytes(b"")
    shown = run_command("info", AITER_ASM_DIR=tmp_path).stdout
    assert "3 (amd-aiter 0.1.7.post2.dev18) forward, none backward" in shown
    assert "it is empty" in shown
    whole = run_command("info", AITER_ASM_DIR=wheel_directory())
    assert whole.returncode == 0
    assert "forward, 19 (amd-aiter 0.1.7.post2.dev18) backward" in whole.stdout
    assert "forward, 28 (amd-aiter 0.1.7.post2.dev18) backward" in whole.stdout
    assert whole.stdout.count("Unused file") == whole.stdout.count("is faulty") == 4


@pytest.mark.parametrize("source", ["wheel", "checkout"])
def test_the_tables_hold_every_file_of_a_release(monkeypatch, source):
    monkeypatch.setenv("AITER_ASM_DIR", str(chip_directory(source, "gfx950")))
    found = {file.sha256 for file in map(examine, ASM_KERNELS) if file.code}
    rows = known_files() | faulty_files()
    assert len(rows) == len(known_files()) + len(faulty_files())
    of_the_wheel = {digest for digest, row in rows.items() if "amd-aiter" in row["release"]}
    assert (
        found == of_the_wheel if source == "wheel" else found and found <= set(rows) - of_the_wheel
    )


DAMAGE = {
    "empty": (lambda code, folder: b"", "it is empty"),
    "truncated": (lambda code, folder: code[:-1], "truncated or damaged"),
    "header_only": (lambda code, folder: code[:40], "truncated or damaged"),
    "git_lfs_pointer": (lambda code, folder: b"version https://git-lfs", "no ELF file"),
    "host_program": (lambda code, folder: Path(sys.executable).read_bytes(), "not for an AMD GPU"),
    "wrong_target": (lambda code, folder: (wheel_directory() / "gfx942/fmha_v3_fwd/MI300" / PLAIN).read_bytes(), "built for gfx942, not gfx950"),
    "another_kernel": (lambda code, folder: (folder / "fwd_hd128_bf16_causal.co").read_bytes(), "has no kernel _ZN5aiter19fmha_fwd_hd128_bf16E"),
    "older_layout": (lambda code, folder: code.replace(b"segment_size\xcd\x02\x00", b"segment_size\xcd\x01\x00"), "takes 256 bytes of arguments, not 512"),
    "unknown": (lambda code, folder: code + b"\0", "not a known file; run `python -m torch_sdpa_rocm qualify`"),
}  # fmt: skip


@pytest.mark.parametrize("name", DAMAGE)
def test_a_bad_file_gives_a_reason_and_the_generated_result(hip, tmp_path, monkeypatch, name):
    damage, reason = DAMAGE[name]
    path = copy_of_the_wheel(tmp_path) / PLAIN
    path.write_bytes(damage(path.read_bytes(), path.parent))
    monkeypatch.setenv("AITER_ASM_DIR", str(tmp_path))
    inputs = eligible()
    with hip.standing_in(device_of("gfx950")):
        with pytest.warns(UserWarning, match=re.escape(reason)) as warned:
            for _ in range(2):
                assert_accurate(attention(*inputs), *inputs)
        assert len(warned) == 1
        assert reason in explain(*inputs).declined["asm"]
        with use_backend("asm"), pytest.raises(RuntimeError, match=re.escape(str(path))):
            attention(*inputs)
        assert explain(*inputs, is_causal=True).backend == "asm"  # The other files still serve.
    assert [kernel.name for kernel, _, _ in hip.modules.values()] == ["fwd_narrow_bf16_d128"]


def test_a_known_file_is_trusted_only_for_what_it_computes(monkeypatch):
    monkeypatch.setenv("AITER_ASM_DIR", str(wheel_directory()))
    kernel = next(k for k in ASM_KERNELS if k.architecture == "gfx950")
    row = known_files()[examine(kernel).sha256]
    monkeypatch.setitem(row, "computes", row["computes"].replace("plain", "causal"))
    assert examine(kernel).state == "unknown"


def test_the_reader_survives_mutations_under_sanitizers(tmp_path):
    loader = ROOT / "csrc/asm_loader"
    built = compile_cpp(
        *(SOURCES / "mutate_code_object.cpp", loader / "file_check.cpp"),
        *("-I", ROOT / "csrc", "-O1", "-D_GLIBCXX_ASSERTIONS", "-o", tmp_path / "mutate"),
        *("-fsanitize=address,undefined", "-fno-sanitize-recover=all"),
    )
    assert built.returncode == 0, built.stderr
    file = wheel_directory() / "gfx950/fmha_v3_fwd/fwd_hd128_bf16_group.co"
    result = subprocess.run([tmp_path / "mutate", file, "20000"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    for stage in (
        "accepted",
        "no ELF",
        "truncated",
        "built for",
        "metadata",
        "no symbol",
        "no kernel",
    ):
        assert stage in result.stdout


@pytest.mark.parametrize(("device", "product"), [(0, "MI300"), (5, "MI308"), (6, "MI308")])
def test_mi308_has_its_own_files(hip, monkeypatch, device, product):
    monkeypatch.setenv("AITER_ASM_DIR", str(wheel_directory()))
    inputs = eligible()
    with hip.standing_in(device):
        assert_accurate(attention(*inputs), *inputs)
    launch, _ = hip.launches
    (file,) = (code.file for code, spec, _ in hip.modules.values() if spec is None)
    assert file == f"fmha_v3_fwd/{product}/fwd_hd128_bf16_rtne.co"
    assert (launch.device, len(launch.arguments), hip.current_device) == (device, 656, 0)


def test_every_module_is_loaded_once_and_unloaded_once(hip, monkeypatch):
    """The mock raises on unloading a module that it does not hold."""
    monkeypatch.setenv("AITER_ASM_DIR", str(wheel_directory()))
    hip.most_workgroups = 0
    output, logsumexp = torch.empty(1, 1, 129, 128).bfloat16(), torch.empty(1, 1, 129)
    devices, rounds, modules_per_device = (0, 1, 4, 5), 5, 6

    def call(is_causal, lengths):
        options = {"is_causal": is_causal, "output": output, "logsumexp": logsumexp}
        torch.ops.sdpa_rocm.attention.out(*eligible(), lengths, **options)

    for _ in range(rounds):
        for device in devices:
            with hip.standing_in(device):
                for function in ("hipModuleLoadData", "hipModuleGetFunction"):
                    hip.failing, launched = {function}, len(hip.launches)
                    with pytest.raises(RuntimeError, match=f"{function} failed"):
                        call(True, torch.tensor([7]))
                    assert len(hip.launches) == launched
                hip.failing = set()
                for is_causal in (False, True) * 3:
                    for lengths in (None, torch.tensor([7])):
                        call(is_causal, lengths)
        assert len(hip.modules) == len(devices) * modules_per_device
        native.clear_plans()
        assert (hip.modules, hip.faults) == ({}, [])
    visits = rounds * len(devices)
    assert hip.calls["hipModuleLoadData"] == visits * (modules_per_device + 2)
    assert hip.calls["hipModuleUnload"] == visits * (modules_per_device + 1)


def test_log_names_the_file(monkeypatch, capfd):
    monkeypatch.setenv("AITER_ASM_DIR", str(wheel_directory()))
    monkeypatch.setenv("SDPA_ROCM_LOG", "1")
    native.clear_plans()
    with emulate("gfx950"):
        for _ in range(2):
            attention(*eligible())
    first, finish = capfd.readouterr().err.splitlines()
    assert "asm_finish" in finish
    assert first == (
        "sdpa_rocm: new plan on device 1 (gfx950): aiter::fmha_fwd_hd128_bf16, from "
        "fmha_v3_fwd/fwd_hd128_bf16.co"
    )

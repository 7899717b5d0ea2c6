"""`python -m torch_sdpa_rocm selftest`."""

import dataclasses
import json
import os

import pytest

from support import aiter
from support.assembler import assemble
from support.compiler_faults import ABORT_IF_PIPELINED, plant
from support.mock_hip import skip_unless_buildable
from support.processes import run_command
from torch_sdpa_rocm._extension import native
from torch_sdpa_rocm.generator.installed_triton import triton_version
from torch_sdpa_rocm.generator.kernel import write_kernel
from torch_sdpa_rocm.generator.spec import KernelSpec
from torch_sdpa_rocm.generator.store import find_kernel
from torch_sdpa_rocm.kernels.chips import AMD_ARCHITECTURES


def selftest(*arguments, **settings):
    result = run_command("selftest", "--json", *arguments, **settings)
    report = json.loads(result.stdout)
    assert result.returncode == (not report["ok"])
    return {check["name"]: check for check in report["checks"]}


def not_passed(checks):
    return {
        name: check["outcome"] for name, check in checks.items() if check["outcome"] != "passed"
    }


@pytest.mark.parametrize("chip", AMD_ARCHITECTURES)
def test_it_passes_under_emulation(chip):
    skip_unless_buildable(chip)
    checks = selftest("--emulate", chip, AITER_ASM_DIR=aiter.wheel_directory())
    lacking = "asm" if chip == "gfx1250" else "graph"
    skipped = [name for name in checks if name.startswith((lacking, "graph")) or "hopper" in name]
    skipped += [name for name in checks if name.startswith("tuned") and triton_version() < (3, 7)]
    assert not_passed(checks) == dict.fromkeys(skipped, "skipped"), checks
    assert all(checks[name]["details"] for name in skipped)


@pytest.mark.gpu
def test_it_passes_on_the_gpu():
    checks = selftest()
    is_hopper = native.open_gpu(0).architecture == "sm_90"
    lacking = ["asm", "pingpong", "narrow", "few_keys", "one_pass", "wide"] + ["hopper"] * (
        not is_hopper
    )
    skipped = [name for name in checks if any(word in name for word in lacking)]
    skipped += ["tuned, decode_few_heads", "tuned, decode_stream", "tuned, mla"]
    assert not_passed(checks) == dict.fromkeys(skipped, "skipped"), checks


@pytest.mark.parametrize(
    ("where", "damage"),
    [
        ("gfx950", "wrong result"),
        ("gfx950", "stray write"),
        pytest.param("gpu", "wrong result", marks=pytest.mark.gpu),
    ],
)
def test_it_fails_on_a_corrupted_kernel_and_goes_on(tmp_path, where, damage):
    architecture = native.open_gpu(0).architecture if where == "gpu" else where
    kernel = find_kernel(architecture, KernelSpec("fp16", 64, 64))
    if damage == "wrong result":
        other = find_kernel(architecture, KernelSpec("bf16", 64, 64))
        kernel = dataclasses.replace(other, name=kernel.name)
    else:
        code = assemble(where, "global_store_dword v1, v0, s[4:5]")
        kernel = dataclasses.replace(
            kernel, code=code, symbol="planted", parameters=kernel.parameters[:2]
        )
    write_kernel(tmp_path, kernel)
    place = [] if where == "gpu" else ["--emulate", where]
    result = run_command("selftest", *place, "--only", "forward, fp", SDPA_ROCM_BUNDLE_DIR=tmp_path)
    assert result.returncode == 1 and result.stdout.endswith("1 passed, 1 failed, 0 skipped.\n")
    assert "failed   forward, fp16" in result.stdout
    assert ("is off by" if damage == "wrong result" else "planted, workgroup") in result.stdout
    assert "[2/2] forward, fp32 ... passed" in result.stderr


def test_a_kernel_that_does_not_build_fails_its_check(monkeypatch, tmp_path):
    plant(monkeypatch, tmp_path, ABORT_IF_PIPELINED)
    folders = {"SDPA_ROCM_CACHE_DIR": tmp_path, "SDPA_ROCM_BUNDLE_DIR": ""}
    (check,) = selftest("--emulate", "gfx950", "--only", "forward, fp16", **folders).values()
    assert check["outcome"] == "failed" and "LLVM ERROR" in "".join(check["log"])
    assert check["details"].startswith("the result is right, but from a slower kernel")


def test_a_check_that_kills_its_process_is_reported(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "def hook(event, arguments):\n"
        "    if event == 'open' and str(arguments[0]).endswith('fwd_fp16_d64.kernel'):\n"
        "        os.write(2, b'Memory access fault\\n')\n"
        "        os.abort()\n"
        "sys.addaudithook(hook)\n"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        checks = selftest("--emulate", "gfx950", "--only", "forward, fp")
    assert not_passed(checks) == {"forward, fp16": "failed"}
    assert "SIGABRT" in checks["forward, fp16"]["details"]
    assert checks["forward, fp16"]["log"] == ["Memory access fault"]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [(["--device", "99"], "pass --emulate"), (["--only", "typo"], "no check is named with 'typo'")],
    ids=["device", "name"],
)
def test_refusals(arguments, complaint):
    result = run_command("selftest", *arguments)
    assert result.returncode == 1 and complaint in result.stderr

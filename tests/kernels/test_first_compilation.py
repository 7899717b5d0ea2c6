"""What a first call says and compiles, and building a bundle from a recording."""

import json
import os

import pytest
import torch

import torch_sdpa_rocm
from support.checks import check_call, random_inputs
from support.compiler_faults import plant
from support.processes import NOTICE, WITHOUT_TRITON, run_command, run_python
from torch_sdpa_rocm._extension import native
from torch_sdpa_rocm.testing import emulate

STEP = """
import torch, torch_sdpa_rocm
tokens = torch.ones(1, 1, 20, 16, dtype=torch.bfloat16, requires_grad=True)
with torch_sdpa_rocm.testing.emulate("gfx942"), torch_sdpa_rocm.record() as passes:
    torch_sdpa_rocm.attention(tokens, tokens, tokens)[0].sum().backward()
assert tokens.grad.eq(1).all()
"""
STEP_KERNELS = ["fwd_bf16_d16", "bwd_dq_bf16_d16, bwd_dkdv_bf16_d16"]

pytestmark = pytest.mark.usefixtures("nothing_built")


def test_a_passes_kernels_are_compiled_at_once_even_with_no_cache(monkeypatch, tmp_path, capsys):
    """Each backward kernel's compiler waits for the other's. The limit only ends a failure."""
    (met := tmp_path / "met").mkdir()
    program = f"""
        def meet(llvm_ir, options, met={str(met)!r}):
            if "@bwd_" in llvm_ir:
                open(os.path.join(met, str(time.time_ns())), "w").close()
                deadline = time.monotonic() + 300
                while len(os.listdir(met)) < 2:
                    assert time.monotonic() < deadline
                    time.sleep(0.02)
        before_llvm(meet)
    """
    plant(monkeypatch, tmp_path, program)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    (tmp_path / "cache").touch()
    with pytest.warns(UserWarning, match="cannot cache|skipping a kernel file"):
        exec(STEP)
    assert NOTICE.findall(capsys.readouterr().err) == STEP_KERNELS
    assert len(list(met.iterdir())) == 2


def test_a_tuned_kernel_and_those_around_it_share_one_line(capsys):
    inputs = random_inputs(1, queries=130, keys=130)
    bias = torch.rand(130, 130) > 0.3
    with emulate("gfx950"):
        kernels = torch_sdpa_rocm.explain(*inputs, bias=bias).kernels
        assert len(kernels) > 1 and capsys.readouterr().err == ""
        check_call(*inputs, bias=bias)
        (notice,) = NOTICE.findall(capsys.readouterr().err)
        assert sorted(notice.split(", ")) == sorted(kernels)
        native.clear_plans()
        check_call(*inputs, bias=bias)
    assert capsys.readouterr().err == ""


def test_a_bundle_from_a_recording_serves_the_program_without_triton(tmp_path):
    saved, bundle = tmp_path / "kernels.json", tmp_path / "bundle"
    first = run_python(STEP + f"passes.save({str(saved)!r})")
    assert (first.returncode, first.compiled) == (0, STEP_KERNELS), first.stderr
    built = run_command("precompile", "--recording", saved, saved, "--output", bundle, "--json")
    assert len(json.loads(built.stdout)["kernels"]) == 3, built.stderr
    again = run_python(
        WITHOUT_TRITON + STEP, SDPA_ROCM_BUNDLE_DIR=bundle, SDPA_ROCM_CACHE_DIR=tmp_path / "empty"
    )
    assert (again.returncode, again.stderr, again.compiled) == (0, "", [])


@pytest.mark.parametrize(
    ("change", "options", "complaint"),
    [
        (str, [], "no generated kernel ran"),
        (str, ["--backward"], "--backward goes with --arch"),
        (lambda text: text.replace('"sources": "', '"sources": "0'), [], "record it again"),
        (lambda text: text[:20], [], "is not a file that"),
    ],
    ids=["on_the_cpu", "options", "stale", "cut"],
)
def test_precompile_refuses_a_recording_before_writing(tmp_path, change, options, complaint):
    with torch_sdpa_rocm.record() as passes:
        torch_sdpa_rocm.attention(*random_inputs(1))
    passes.save(saved := tmp_path / "kernels.json")
    saved.write_text(change(saved.read_text()))
    result = run_command("precompile", "--recording", saved, "--output", tmp_path / "out", *options)
    assert result.returncode == 1 and complaint in result.stderr
    assert not (tmp_path / "out").exists()

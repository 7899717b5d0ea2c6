"""Between AITER's kernels and our tuned ones, the model decides until a GPU has been timed."""

import argparse
import dataclasses
import json

import pytest
import torch

from benchmarks.modelled import contenders
from benchmarks.modelled.passes import Pass
from benchmarks.workloads import Workload
from support.aiter import copy_of_the_wheel, wheel_directory
from torch_sdpa_rocm import explain, use_backend
from torch_sdpa_rocm._commands import calibrate
from torch_sdpa_rocm._extension import native
from torch_sdpa_rocm.asm import timings
from torch_sdpa_rocm.asm.costs import COSTS
from torch_sdpa_rocm.asm.timings import TimedPass, Timing, read_timings, write_timings
from torch_sdpa_rocm.generator import installed_triton
from torch_sdpa_rocm.testing import emulate

CARD = "gfx950", 256
DENSE = TimedPass(True, "bf16", 128, 8, 32, 32, 2048, is_causal=False, is_padded=False)
NARROW = dataclasses.replace(DENSE, head_dim=64)


@pytest.fixture(autouse=True)
def path(monkeypatch, tmp_path):
    """Of gfx950's timings."""
    monkeypatch.setenv("AITER_ASM_DIR", str(wheel_directory()))
    monkeypatch.setattr(timings, "cache_directory", lambda: tmp_path)
    native.clear_plans()
    yield tmp_path / "timings/gfx950-256.json"
    native.clear_plans()


def chosen(timed, chip="gfx950", **changes):
    """The tier, and any reason against AITER."""
    timed = dataclasses.replace(timed, **changes)
    inputs = [
        torch.empty(
            timed.batch, heads, timed.length, timed.head_dim, dtype=torch.bfloat16
        ).requires_grad_(timed.is_backward)
        for heads in (timed.heads, timed.key_heads, timed.key_heads)
    ]
    with emulate(chip):
        found = explain(*inputs, is_causal=timed.is_causal)
    found = found.backward or found
    return found.tier, found.declined.get("asm")


def test_aiter_runs_unless_the_model_puts_ours_beyond_its_error():
    assert chosen(DENSE) == chosen(DENSE, is_backward=False) == ("asm", None)
    tier, reason = chosen(NARROW)
    assert tier == "tuned" and reason.endswith("% of its time, by the cycle model")
    assert chosen(DENSE, "gfx942", is_backward=False, length=8192)[0] == "tuned"
    with use_backend("asm"):
        assert chosen(DENSE, "gfx942", is_backward=False, length=8192) == ("asm", None)


def test_aiter_runs_where_ours_would_leave_the_chip_idle():
    assert chosen(NARROW, key_heads=8)[0] == "tuned"
    assert chosen(NARROW, batch=1, key_heads=1) == ("asm", None)


def test_aiter_runs_if_ours_cannot_be_built(monkeypatch):
    monkeypatch.setattr(installed_triton, "triton_version", lambda: (3, 6))
    assert chosen(NARROW) == ("asm", None)


@pytest.mark.parametrize(
    ("chip", "timed"),
    [
        ("gfx942", TimedPass(False, "bf16", 128, 16, 32, 8, 1024, True, False)),
        ("gfx950", TimedPass(False, "bf16", 128, 16, 32, 32, 1536, False, False)),
        ("gfx942", TimedPass(True, "bf16", 128, 16, 32, 32, 1024, False, False)),
        ("gfx942", TimedPass(True, "bf16", 64, 16, 32, 16, 1024, True, False)),
        ("gfx950", TimedPass(True, "bf16", 128, 16, 32, 16, 1024, True, False)),
        ("gfx950", TimedPass(True, "bf16", 64, 16, 32, 32, 1024, False, False)),
    ],
    ids=str,
)
def test_the_estimate_follows_the_model(chip, timed):
    """A kernel that changes its speed needs `python -m benchmarks.modelled --costs`."""
    sizes = timed.batch, timed.heads, timed.key_heads, timed.length, timed.head_dim
    modelled = Pass(Workload("", *sizes, causal=timed.is_causal), timed.is_backward)
    with emulate(chip) as emulation:
        estimates = [native.estimate(emulation._gpu, timed, is_ours) for is_ours in (True, False)]
    both = contenders.ours, contenders.aiter_as_we_load_it
    assert estimates == pytest.approx(
        [modelled.model(chip, each).seconds for each in both], rel=0.1
    )


def test_each_cost_has_its_rival():
    ours, aiters = (
        [(c.architecture, c.is_backward, c.head_dim) for c in COSTS if c.is_ours == is_ours]
        for is_ours in (True, False)
    )
    assert ours and ours == aiters


def test_timings_outrank_the_model_for_their_own_kind_of_pass_and_gpu(path):
    write_timings(*CARD, [Timing(DENSE, 0.97, 1.0), Timing(NARROW, 1.01, 1.0)])
    assert chosen(DENSE)[1].endswith("% of its time, by this GPU's timings")
    assert chosen(DENSE, length=4096)[0] == "tuned"
    assert (
        chosen(NARROW)
        == chosen(DENSE, is_backward=False)
        == chosen(DENSE, "gfx942")
        == ("asm", None)
    )
    assert chosen(NARROW, is_causal=True)[1].endswith("by the cycle model")


def test_the_nearest_timing_counts(path):
    long = dataclasses.replace(DENSE, length=16384)
    write_timings(*CARD, [Timing(DENSE, 2.0, 1.0), Timing(long, 1.0, 2.0)])
    assert [chosen(DENSE, length=length)[0] for length in (4096, 8192)] == ["asm", "tuned"]


def test_a_timing_of_far_shorter_sequences_does_not_count():
    write_timings(*CARD, [Timing(DENSE, 1.0, 2.0)])
    assert [chosen(DENSE, length=length)[0] for length in (8192, 8448)] == ["tuned", "asm"]


def test_timings_of_other_files_are_stale(monkeypatch, tmp_path):
    write_timings(*CARD, [Timing(DENSE, 1.0, 2.0)])
    monkeypatch.setenv("AITER_ASM_DIR", str(copy_of_the_wheel(tmp_path).parent))
    with pytest.raises(timings.UnusableTimings, match="other files of AITER's"):
        read_timings(*CARD)


def test_format_1_is_read(path):
    write_timings(*CARD, [])
    found = json.loads(path.read_text())
    path.write_text(f"""{{"format": 1, "sources": "{found["sources"]}",
        "compiler": "{found["compiler"]}", "aiter": "{found["aiter"]}", "timings": [{{
        "timed": {{"is_backward": true, "dtype": "bf16", "head_dim": 128, "batch": 8, "heads": 32,
                   "key_heads": 32, "length": 2048, "is_causal": false, "is_padded": false}},
        "our_seconds": 0.001, "aiter_seconds": 0.002}}]}}""")
    assert read_timings(*CARD) == [Timing(DENSE, 0.001, 0.002)]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format": 1', '"format": 2', "its format is 2"),
        ('"sources": "', '"sources": "0', "another release's kernels"),
        ('"compiler": "', '"compiler": "0', "another Triton"),
        ('"timings"', '"other"', "it lacks 'timings'"),
        ('"batch": 8', '"batch": "8"', "gives batch as '8'"),
        ('"key_heads": 32', '"key_heads": 0', "gives key_heads as 0"),
        (": 2.0", ": 0.0", "a time of 0"),
        ("]", "", "Expecting"),
    ],
)
def test_unusable_timings_are_named_and_the_model_decides(path, old, new, cause):
    write_timings(*CARD, [Timing(DENSE, 1.0, 2.0)])
    path.write_text(path.read_text().replace(old, new))
    with pytest.warns(UserWarning, match=f"{path} is not used: .*{cause}"):
        assert chosen(DENSE) == ("asm", None)


def run_calibrate(*options):
    parser = argparse.ArgumentParser()
    calibrate.add_arguments(parser)
    return calibrate.run(parser.parse_args(list(map(str, options))))


@pytest.fixture
def emulated_card(monkeypatch):
    """Its times mean nothing, and are never kept outside the test."""
    for name, value in {"HEADS": 2, "KEY_HEADS": (1,), "ROUNDS": 1, "SECONDS_PER_ROUND": 0}.items():
        monkeypatch.setattr(calibrate, name, value)
    with emulate("gfx950") as emulation:
        monkeypatch.setattr(calibrate, "_open", lambda _: ("cpu", "A card", emulation._gpu))
        yield emulation


def test_calibrate_keeps_what_it_timed_and_writes_a_report(emulated_card, path, tmp_path):
    report = run_calibrate("--length", 130, "--tokens", 260, "--output", tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text()) == report
    kept = read_timings(*CARD)
    assert [entry["measured_seconds"]["ours"] for entry in report["timings"]] == [
        t.our_seconds for t in kept
    ]
    assert {(t.timed.is_backward, t.timed.dtype, t.timed.head_dim) for t in kept} == {
        (False, "bf16", 128), (True, "bf16", 64), (True, "bf16", 128), (True, "fp16", 128),
    }  # fmt: skip
    assert "not asm: AITER's kernels take bfloat16, got float16" in report["not_timed"]
    assert calibrate.describe(report).count("winner: ") == len(kept) == 16
    for kernel in ("aiter::fmha_bwd_hd64_bf16_a32_rtne_pssk_recompile", "bwd_narrow_bf16_d64"):
        assert kernel in emulated_card.launches

    native.clear_plans()
    for timing in kept:
        if timing.timed.dtype == "bf16" and not timing.timed.is_padded:
            assert chosen(timing.timed)[0] == ("tuned" if timing.share < 1 else "asm")


def test_calibrate_keeps_nothing_if_the_results_differ(emulated_card, monkeypatch, path, tmp_path):
    seeds = iter(range(9))
    monkeypatch.setattr(
        torch, "manual_seed", lambda _: torch.default_generator.manual_seed(next(seeds))
    )
    with pytest.raises(RuntimeError, match="AITER's result and ours differ"):
        run_calibrate("--length", 130, "--tokens", 1, "--output", tmp_path / "report.json")
    assert list(tmp_path.iterdir()) == []


def test_calibrate_goes_on_past_a_pass_that_does_not_fit(emulated_card, monkeypatch, tmp_path):
    def time(timed):
        if timed.length > 512:
            raise torch.OutOfMemoryError
        return Timing(timed, 1.0, 2.0)

    monkeypatch.setattr(calibrate, "_time", time)
    report = run_calibrate("--length", 9000, 512, "--output", tmp_path / "report.json")
    assert report["not_timed"] == ["out of memory at S 9000"] and read_timings(*CARD)


def test_calibrate_checks_the_cache_folder_first(emulated_card, path):
    path.parent.touch()
    with pytest.raises(RuntimeError, match=f"{path} cannot be written"):
        run_calibrate()
    assert emulated_card.launches == []


def test_calibrate_says_why_nothing_can_be_timed(emulated_card, monkeypatch, tmp_path):
    monkeypatch.setenv("AITER_ASM_DIR", str(tmp_path))
    with pytest.raises(RuntimeError, match=r"(?s)no pass has two candidates.*asm: there is no "):
        run_calibrate("--length", 130, "--tokens", 1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--device", 99], "PyTorch sees no GPU 99"),
        (["--length", 0], "must be at least 1"),
        (["--output", "no/such/report.json"], "no file in an existing folder"),
    ],
)
def test_calibrate_refuses(options, cause):
    with pytest.raises(RuntimeError, match=cause):
        run_calibrate(*options)

"""The benchmarks, on tiny shapes on the CPU. No test depends on a time."""

import json
import shutil
import sys
import time
from argparse import Namespace
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import models, report, schedule, workers
from benchmarks.backward import BACKWARD
from benchmarks.comparison import Comparison
from benchmarks.decode import DECODE
from benchmarks.forward import FORWARD
from benchmarks.layers import JOBS, LAYERS
from benchmarks.ours import OURS, ours
from benchmarks.peers import DECODE_PEERS, PEERS, SERVING_PEERS
from benchmarks.runners import NotApplicable
from benchmarks.serve import SERVE, STEPS
from benchmarks.whole_models import contenders, timing
from benchmarks.whole_models.jobs import JOBS as MODEL_JOBS
from benchmarks.workers import Lost, Worker
from benchmarks.workloads import PREFILL, WORKLOADS, make_inputs
from support import stand_in_peers
from support.processes import ROOT, run
from torch_sdpa_rocm.reference import dense_attention_reference

CPU = torch.device("cpu")
SHAPES = {workload.name: workload.shrunk() for workload in (*WORKLOADS, *LAYERS)}
PREFILL_JOBS = [(timed, shape) for shape in PREFILL for timed in (FORWARD, BACKWARD)] + JOBS
DECODE_JOBS = [(DECODE, shape) for shape in WORKLOADS if shape.decode]


def dry_run(module, folder, *options):
    options = "--dry-run", "--rounds", "1", "--output", folder, *options
    return run("-m", module, *options, OMP_NUM_THREADS=1)


def rows_of(folder, name):
    return json.loads((folder / f"{name}.json").read_text())["workloads"]


@pytest.mark.parametrize(("name", "count"), [("forward", 5), ("backward", 5), ("decode", 9)])
def test_a_table_json_and_a_plot_are_written(tmp_path, name, count):
    result = dry_run(f"benchmarks.{name}", tmp_path)
    assert result.returncode == 0, result.stderr
    paged = ["sdpa_rocm, paged", "sdpa_rocm, paged fp8"] * (name == "decode")
    assert [list(row["rates"]) for row in rows_of(tmp_path, name)] == [
        [OURS, *paged, "SDPA"]
    ] * count
    assert (tmp_path / f"{name}.md").read_text().count("/s |") == count
    assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_the_sweep_on_two_workers(tmp_path):
    # Not the long tail: it shrinks to two keys, where SDPA's gradient is too far off to be timed.
    names = ["d256-256-causal", "pad-encoder-512-fp16", "dense-4k-bhsd", "pad-2k-one-long"]
    result = dry_run("benchmarks.sweep", tmp_path, "--jobs", "2", "--workload", *names)
    assert result.returncode == 0, result.stderr
    rows, lines = rows_of(tmp_path, "sweep"), (tmp_path / "sweep.md").read_text().splitlines()
    assert [row["name"] for row in rows[::2]] == names
    ratios = [f"{row['rates'][OURS] / row['rates']['SDPA']:.2f}" for row in rows]
    assert [cell.strip() for line in lines[4:8] for cell in line.split("|")[4::3]] == ratios


def test_compiling_alone_runs_the_contenders_and_writes_nothing(tmp_path):
    options = "--only-compile", "--workload", "model-96", "--without", "SDPA"
    result = dry_run("benchmarks.layers", tmp_path, *options)
    assert result.returncode == 0 and result.stderr.count(f"{OURS} is ready") == 2, result.stderr
    assert "SDPA" not in result.stderr and list(tmp_path.iterdir()) == []


def test_whole_models(tmp_path):
    result = dry_run("benchmarks.models", tmp_path)
    assert result.returncode == 0, result.stderr
    rows = {row["name"]: row for row in rows_of(tmp_path, "models")}
    assert list(rows) == list(MODEL_JOBS)
    for name, row in rows.items():
        assert tuple(row["seconds"]) == MODEL_JOBS[name].contenders
        assert ("gradients" in row["disagreement"]) == name.endswith("training")
        if name.startswith("enable"):  # which leaves the CPU's tensors alone
            assert list(row["tiers"]["forward"]) == ["stock"]
        else:
            assert list(row["tiers"]["forward"]) == ["cpu"]
            assert list(row["tiers"]["backward"]) == ["cpu"] * name.endswith("training")
        assert ("varlen_attention" in row["calls"]) == name.startswith("packed")
    assert "| packed-llama-1b-training | fa2 |" in (tmp_path / "models.md").read_text()


class InProcess:
    """A worker whose first calls fail for the given reasons."""

    is_running = False

    def __init__(self, *reasons):
        self.reasons, self.jobs = list(reasons), []

    def call(self, function, name, *arguments):
        self.jobs.append(name)
        if self.reasons:
            raise workers.Failed(self.reasons.pop(0))
        return function(name, *arguments)


def test_a_model_that_fails_costs_only_its_row(tmp_path):
    options = Namespace(dry_run=True, rounds=6, output=tmp_path)
    names = ["llama-8b-prefill", "llama-1b-prefill"]
    failures = models.measure_all(names, InProcess("no room"), CPU, options)
    assert failures == ["llama-8b-prefill: no room"]
    failed, timed = rows_of(tmp_path, "models")
    assert (
        "seconds" not in failed and timed["interval"][0] <= timed["ratio"] <= timed["interval"][1]
    )
    assert "- llama-8b-prefill: no room" in (tmp_path / "models.md").read_text()


@pytest.mark.parametrize(("reason", "is_repeated"), [("CUDA out of memory", True), ("bug", False)])
def test_compiling_a_model_is_repeated_if_it_lacked_memory(reason, is_repeated):
    both = [InProcess(reason), InProcess(reason)]
    failures = models.compile_all(["llama-1b-prefill"], both, CPU)
    assert failures == [f"llama-1b-prefill: {reason}"] * (not is_repeated)
    assert sum(len(worker.jobs) for worker in both) == 1 + is_repeated


def test_a_model_with_a_wrong_result_is_not_timed(monkeypatch):
    attend = contenders._one_by_one

    def across_documents(tensors, offsets, scale):
        return attend(tensors, offsets[[0, -1]], scale)

    monkeypatch.setattr(contenders, "_one_by_one", across_documents)
    job = MODEL_JOBS["packed-llama-1b-training"]
    with pytest.raises(RuntimeError, match=r"wrong result, off by \S+ in the gradients"):
        timing.compare(job.build("tiny"), job.contenders, CPU, rounds=1, seconds=0)


def test_the_packed_peer_fits_pytorchs_kernels_in_both_passes():
    job = MODEL_JOBS["packed-llama-1b-training"]
    with torch.device("meta"):
        task = job.build("real")
    with (
        contenders.running_on(contenders.FLASH, task.model),
        FlopCounterMode(display=False) as work,
    ):
        gradients = task.results()["gradients"]
    assert [x.shape for x in gradients] == [x.shape for x in task.model.parameters()]
    kernels = torch.ops.aten._flash_attention_forward, torch.ops.aten._flash_attention_backward
    assert set(kernels) <= set(work.get_flop_counts()["Global"])


@pytest.mark.parametrize(("count", "ranks"), [(5, None), (6, (1, 6)), (9, (2, 8)), (100, (40, 61))])
def test_the_interval_of_a_median_is_the_sign_tests(count, ranks):
    assert timing.median_interval(list(range(count, 0, -1))) == ranks


def test_a_run_outlives_its_failures_and_ours_set_the_status(tmp_path):
    result = dry_run("support.failing_peers", tmp_path)
    assert result.returncode == 1
    assert f"{OURS}, dense-4k forward: ValueError: no inputs" in result.stderr
    failed, survived = rows_of(tmp_path, "forward")
    assert failed["rates"] == {} and list(survived["rates"]) == [OURS, "sound"]
    assert survived["not_run"]["raises"] == "RuntimeError: refused"
    assert "crashed" in survived["not_run"]["crashes"]
    assert "- raises (causal-8k-gqa forward): RuntimeError: refused" in result.stdout


def test_a_hang_is_ended():
    with pytest.raises(Lost, match="took over 1 s"):
        Worker(CPU, seconds=1).call(time.sleep, 3600)


def test_a_gpu_fault_is_blamed_on_its_cause_and_costs_the_process(monkeypatch):
    def faults():
        raise RuntimeError("CUDA error: an illegal memory access")

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", faults)
    with pytest.raises(Lost, match="illegal memory access"):
        workers._guarded(0, lambda: None)


def test_timing_overlaps_nothing_and_a_job_short_of_memory_is_repeated_alone():
    events = []

    class Recorder:
        def clear(self):
            pass

        def set_up(self, job, names):
            is_short = job[1].name == "dense-4k" and "time" not in events
            events.append("set up")
            return {"not_run": {"peer": "CUDA out of memory"} if is_short else {}}

        def time(self, rounds):
            events.append("time")
            return {"rates": {OURS: 1}}

    jobs = [(FORWARD, shape) for shape in PREFILL[:3]]
    rows = list(schedule.compare_all(jobs, [OURS, "peer"], [Recorder(), Recorder()], rounds=1))
    assert events == ["set up", "set up", "time", "time"] + ["set up", "time"] * 2
    assert [(index, bool(row["not_run"])) for index, row in rows] == [
        (0, True),
        (1, False),
        (2, False),
        (0, False),
    ]


def left_out(contender, jobs):
    """The jobs that it has no form for. On all others it must pass the check of accuracy."""
    names = set()
    for timed, shape in jobs:
        try:
            Comparison(timed, shape.shrunk(), CPU).add("", contender)
        except NotApplicable:
            names.add(f"{shape.name.removeprefix('model-')} {timed.name}")
    return names


def both_passes(*names):
    return {f"{name} {timed}" for name in names for timed in ("forward", "backward")}


@pytest.fixture
def stand_ins(monkeypatch):
    for name, module in stand_in_peers.MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", None)


def test_we_serve_every_layer():
    assert left_out(ours, JOBS) == set()


def test_stock_sdpa():
    assert left_out(PEERS["cpu"]["SDPA"], JOBS) == both_passes("softcap-256", "window-sinks")


def test_flex_attention(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    names = ["model-bias", "model-softcap-256", "model-window-sinks"]
    assert not left_out(PEERS["nvidia"]["FlexAttention"], [(FORWARD, SHAPES[n]) for n in names])


def test_aiter(stand_ins):
    absent = left_out(PEERS["amd"]["AITER, packed"], PREFILL_JOBS + DECODE_JOBS)
    assert absent == both_passes("bias") | {"softcap-256 backward"}


@pytest.mark.parametrize("name", DECODE_PEERS["amd"])
def test_aiters_decode(stand_ins, name):
    assert left_out(DECODE_PEERS["amd"][name], DECODE_JOBS) == set()


def test_flash_attention_3(stand_ins):
    absent = left_out(PEERS["nvidia"]["FlashAttention-3, packed"], PREFILL_JOBS + DECODE_JOBS)
    assert {name for name in absent if "backward" not in name} == {
        f"{name} forward" for name in ("dropout", "bias", "window-sinks")
    }
    assert "dense-4k backward" in absent
    on_a_cache = DECODE_PEERS["nvidia"]["FlashAttention-3, in place"]
    assert left_out(on_a_cache, DECODE_JOBS) == {"decode-b1-64k decode"}


def test_flash_attention_4(stand_ins):
    jobs = PREFILL_JOBS + DECODE_JOBS
    absent = both_passes("dropout", "bias")
    assert left_out(PEERS["nvidia"]["FlashAttention-4, packed"], jobs) == absent
    jobs = [job for job in jobs if job[1].padded]
    in_place = PEERS["nvidia"]["FlashAttention-4, in place"]
    assert left_out(in_place, jobs) == absent | both_passes("packed")


@pytest.mark.parametrize(
    "peer", [*SERVING_PEERS["amd"].values(), *SERVING_PEERS["nvidia"].values()]
)
def test_the_peers_of_a_server_take_all_but_mla(stand_ins, peer):
    absent = left_out(peer, [(SERVE, step) for step in STEPS])
    assert absent == {"serve-mla-16 serve", "serve-mla-128 serve"}


def test_the_steps_of_a_server(tmp_path):
    result = dry_run("benchmarks.serve", tmp_path)
    assert result.returncode == 0, result.stderr
    rows = rows_of(tmp_path, "serve")
    assert [list(row["rates"]) for row in rows] == [[OURS, f"{OURS}, fp8"]] * len(STEPS)
    assert [row["unit"] for row in rows[-2:]] == ["TB/s", "TFLOP/s"]
    assert "A copy on the device moves" in (tmp_path / "serve.md").read_text()


def test_a_mixed_step_counts_its_visible_scores_and_mla_its_keys_once():
    mixed, mla = (make_inputs(STEPS[index].shrunk(), CPU) for index in (1, 3))
    assert mixed.query_lengths.tolist() == [1, 1, 64]
    assert mixed.useful_work() == 2 * 8 * 256 * (16 + 128 + sum(range(65, 129)))
    assert mla.useful_work() == mla.key.nbytes


@pytest.mark.parametrize("timed", [FORWARD, BACKWARD], ids=["forward", "backward"])
@pytest.mark.parametrize(
    ("name", "forgotten"),
    [
        ("pad-encoder-512", {"padded": False}),
        ("model-96", {"causal": False}),
        ("model-dropout", {"dropout": 0.0}),
        ("model-softcap-256", {"softcap": None}),
        ("model-window-sinks", {"window_left": None}),
        ("model-window-sinks", "sinks"),
        ("model-bias", "bias"),
    ],
    ids=str,
)
def test_no_wrong_result_is_timed(timed, name, forgotten):
    def forgetful(inputs):
        if isinstance(forgotten, str):
            return ours(replace(inputs, **{forgotten: None}))
        return ours(replace(inputs, workload=replace(inputs.workload, **forgotten)))

    comparison = Comparison(timed, SHAPES[name], CPU)
    with pytest.raises(RuntimeError, match="wrong result"):
        comparison.add("peer", forgetful)
    assert comparison.time(rounds=1)["rates"] == {}


@pytest.mark.parametrize("name", ["model-dense-mask", "model-dense-mask-rows"])
def test_which_dense_mask_says_all_that_the_lengths_do(name):
    shapes = SHAPES[name], SHAPES["pad-causal-4k-gqa"]
    masked, by_lengths = (ours(make_inputs(shape, CPU)).run() for shape in shapes)
    assert torch.allclose(masked, by_lengths, atol=0.02) == name.endswith("rows")


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer.name)
def test_useful_work_counts_the_visible_scores(layer):
    shape = layer.shrunk()
    inputs = make_inputs(shape, CPU)
    # With scores of 0, the logsumexp is the logarithm of a row's count of keys.
    _, logsumexp = dense_attention_reference(
        torch.zeros_like(inputs.query),
        inputs.key,
        inputs.value,
        inputs.key_lengths,
        inputs.query_lengths,
        is_causal=shape.causal,
        alignment="bottom_right",
        window_left=shape.window_left,
    )
    dims = inputs.key.shape[3] + inputs.value.shape[3]
    assert inputs.useful_work() == pytest.approx(2 * dims * float(logsumexp.exp().sum()))


def made_up_results(name):
    row = {"name": "shape", "pass": "forward", "unit": "TFLOP/s", "padded": True, "not_run": {}}
    rates = {OURS: 600, f"{OURS}, paged": 900, "slow": 300, "fast": 800}
    row |= {"rates": rates, "not_applicable": {}, "workspace_bytes": 2048}
    heading = {"benchmark": name, "device": "nothing", "versions": {}}
    return heading | {"contenders": list(rates), "workloads": [row]}


def test_reports_name_the_best_peer():
    assert "| 300 | 800 | fast | 0.75 | 2 |" in report.text(made_up_results("forward"))
    assert "| shape | 600 | 800 (fast) | 0.75 |" in report.text(made_up_results("layers"))


def test_results_go_into_the_page(tmp_path, monkeypatch):
    page = shutil.copy(ROOT / "docs/performance.md", tmp_path / "page.md")
    before, names = page.read_text(), ["forward", "backward", "layers", "sweep", "decode"]
    for name in names:
        (tmp_path / f"{name}.json").write_text(json.dumps(made_up_results(name)))
    monkeypatch.setattr(sys, "argv", ["report", str(tmp_path), str(page)])
    report.main()
    after = page.read_text()
    assert after.count("| shape |") == len(names) and (tmp_path / "decode.png").exists()
    prose = [[line for line in text.splitlines() if line[:1] != "|"] for text in (before, after)]
    assert (
        prose[0] == prose[1] and after.partition("## Whole")[2] == before.partition("## Whole")[2]
    )

"""The programs that people run: the command line, the README's code and the benchmark."""

import json
import re

import pytest
import torch

from support.processes import ROOT, run, run_command, run_python


def test_info():
    text, as_json = run_command("info"), run_command("info", "--json")
    report = json.loads(as_json.stdout)
    assert (text.returncode, as_json.returncode, report["problems"]) == (0, 0, [])
    assert report["torch"] == torch.__version__ and torch.__version__ in text.stdout
    assert len(report["gpus"]) == torch.cuda.device_count()


@pytest.mark.gpu
def test_info_names_the_gpu_as_pytorch_does():
    properties = torch.cuda.get_device_properties(0)
    nvidia = f"sm_{properties.major}{properties.minor}"
    expected = properties.gcnArchName.partition(":")[0] if torch.version.hip else nvidia
    assert f"{properties.name} ({expected})" in run_command("info").stdout


@pytest.mark.parametrize("command", ["info", "selftest", "precompile", "audit", "qualify"])
def test_help(command):
    result = run_command(command, "--help")
    assert result.returncode == 0 and "--json" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--arch", "gfx90a"], "gfx942, gfx950, gfx1250"),
        (["--arch", "gfx942", "--head-dim", "257"], "from 1 to 256"),
        (["--arch", "gfx942", "--jobs", "0"], "from 1"),
    ],
    ids=["arch", "head_dim", "jobs"],
)
def test_precompile_refuses_before_writing(tmp_path, arguments, complaint):
    result = run_command("precompile", "--output", tmp_path / "bundle", *arguments)
    assert result.returncode == 2 and complaint in result.stderr
    assert list(tmp_path.iterdir()) == []


def test_precompile_reports_an_unusable_folder(tmp_path):
    (tmp_path / "file").touch()
    result = run_command("precompile", "--arch", "gfx942", "--output", tmp_path / "file", "--json")
    assert result.returncode == 1 and "File exists" in json.loads(result.stdout)["error"]


@pytest.mark.parametrize("page", ["README.md", "docs/migration.md", "docs/integrations.md"])
def test_a_pages_code_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    result = run_python("\n".join(blocks))
    assert blocks and result.returncode == 0, result.stderr


@pytest.mark.parametrize(("name", "count"), [("forward", 5), ("backward", 5), ("decode", 9)])
def test_benchmark_writes_a_table_json_and_a_plot(tmp_path, name, count):
    result = run("-m", f"benchmarks.{name}", "--dry-run", "--rounds", "1", "--output", tmp_path)
    assert result.returncode == 0, result.stderr
    workloads = json.loads((tmp_path / f"{name}.json").read_text())["workloads"]
    paged = ["sdpa_rocm, paged", "sdpa_rocm, paged fp8"] * (name == "decode")
    assert [list(row["rates"]) for row in workloads] == [["sdpa_rocm", *paged, "SDPA"]] * count
    assert (tmp_path / f"{name}.md").read_text().count("/s |") == count
    assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_sweep(tmp_path):
    # Not the long tail: it shrinks to two keys, where SDPA's gradient is too far off to be timed.
    names = ["d256-256-causal", "pad-encoder-512-fp16", "dense-4k-bhsd", "pad-2k-one-long"]
    options = ["--dry-run", "--rounds", "1", "--output", tmp_path, "--workload", *names]
    result = run("-m", "benchmarks.sweep", *options)
    assert result.returncode == 0, result.stderr
    workloads = json.loads((tmp_path / "sweep.json").read_text())["workloads"]
    assert [row["name"] for row in workloads] == names
    for row, line in zip(
        workloads, (tmp_path / "sweep.md").read_text().splitlines()[4:], strict=True
    ):
        ratios = [
            timed["rates"]["sdpa_rocm"] / timed["rates"]["SDPA"] for timed in row["passes"].values()
        ]
        assert line.split(" | ")[3::3] == [f"{ratios[0]:.2f}", f"{ratios[1]:.2f} |"]


def test_model_benchmark(tmp_path):
    result = run("-m", "benchmarks.models", "--dry-run", "--rounds", "1", "--output", tmp_path)
    assert result.returncode == 0, result.stderr
    workloads = json.loads((tmp_path / "models.json").read_text())["workloads"]
    assert [list(row["seconds"]) for row in workloads] == [["sdpa_rocm", "sdpa"]] * 5
    assert "| llama-8b-prefill |" in (tmp_path / "models.md").read_text()


def test_benchmark_times_no_wrong_result():
    from benchmarks.forward import benchmark
    from benchmarks.peers import OURS, Runner, ours
    from benchmarks.workloads import WORKLOADS

    def ignores_lengths(inputs):
        tensors = inputs.query, inputs.key, inputs.value
        return Runner(lambda: torch.nn.functional.scaled_dot_product_attention(*tensors))

    workload, cpu = WORKLOADS[2].shrunk(), torch.device("cpu")
    result = benchmark(workload, {OURS: ours, "peer": ignores_lengths}, cpu, rounds=1)
    assert list(result["rates"]) == [OURS] and "wrong result" in result["not_run"]["peer"]
    with pytest.raises(RuntimeError, match="wrong result"):
        benchmark(workload, {OURS: ignores_lengths}, cpu, rounds=1)

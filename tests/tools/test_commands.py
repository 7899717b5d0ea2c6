"""The programs that people run: the command line, the README's code and the benchmark."""

import json
import re

import pytest
import torch

from support.processes import ROOT, run_command, run_python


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
        (["--arch", "gfx942", "--head-dim", "577"], "from 1 to 576"),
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

"""The package as users get it: built by pip in isolation, and run outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from support.processes import ROOT, run, run_python

SHIPPED = [
    "csrc",
    "torch_sdpa_rocm",
    "setup.py",
    "pyproject.toml",
    "MANIFEST.in",
    "README.md",
    "LICENSE",
]
BUILT = shutil.ignore_patterns("*.so", "_built_with.*", "__pycache__")


def call(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
def project(tmp_path):
    copy = tmp_path / "project"
    copy.mkdir()
    for name in SHIPPED:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, copy / name, ignore=BUILT)
        else:
            shutil.copy(ROOT / name, copy)
    return copy


def test_installed_package_runs_a_padded_batch(project, tmp_path):
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        call(*git, *arguments, cwd=project)
    pip = sys.executable, "-m", "pip"
    call(*pip, "wheel", "--no-deps", f"git+{project.as_uri()}", cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    call(*pip, "install", "--no-deps", "--target", site, wheel, cwd=tmp_path)
    shutil.rmtree(project)

    example = run(ROOT / "examples/padded_batch.py", root=site)
    assert example.returncode == 0 and "largest error" in example.stdout, example.stderr
    where = run_python("import torch_sdpa_rocm; print(torch_sdpa_rocm.__file__)", root=site)
    assert where.stdout.startswith(str(site))
    arguments = "--arch", "gfx942", "--dtype", "bf16", "--head-dim", "64", "--output", tmp_path
    bundle = run("-m", "torch_sdpa_rocm", "precompile", *arguments, root=site)
    assert "Built 8 kernels." in bundle.stdout, bundle.stderr
    emulated = run(ROOT / "examples/emulated_chip.py", "gfx950", root=site)
    assert emulated.returncode == 0 and "gfx950" in emulated.stdout, emulated.stderr


def test_import_names_a_missing_or_mismatched_build(project):
    assert "has not been built" in run_python("import torch_sdpa_rocm", root=project).stderr
    (project / f"torch_sdpa_rocm/_built_with.{sys.implementation.cache_tag}.txt").write_text(
        "2.4.0+rocm6.1"
    )
    error = run_python("import torch_sdpa_rocm", root=project).stderr
    assert "ImportError: torch_sdpa_rocm was built against PyTorch 2.4.0+rocm6.1, but" in error

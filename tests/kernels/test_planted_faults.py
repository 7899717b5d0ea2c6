"""The suite must notice a broken kernel. Each fault is planted in a copy of the project."""

import re
import shutil

import pytest

from support.processes import ROOT, run

FAULTS = {
    "key_length_off_by_one": ("common/padding.py", "key < key_length", "key <= key_length"),
    "query_length_off_by_one": ("common/padding.py", "row < query_length", "row <= query_length"),
    "diagonal_off_by_one": (
        "common/seqlens.py",
        "keys - queries,",
        "keys - queries + 1,",
    ),
    "last_tile_dropped": (
        "common/bounds.py",
        "interior_begin + interior_keys, end)",
        "interior_begin + interior_keys, tl.where(end - begin > TILE_N, begin + (end - begin - 1) // TILE_N * TILE_N, end))",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    "where",
    [
        "emulated_gfx942_lockstep",
        *(pytest.param(name, marks=pytest.mark.gpu) for name in ("gpu_generated", "gpu_tuned")),
    ],
)
def test_suite_fails_on(tmp_path, where, fault):
    for folder in ("torch_sdpa_rocm", "tests"):
        shutil.copytree(
            ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    file, right, wrong = FAULTS[fault]
    path = tmp_path / "torch_sdpa_rocm/kernels" / file
    source = path.read_text()
    assert source.count(right) == 1
    path.write_text(source.replace(right, wrong))

    arguments = ["-m", "pytest", "tests/ops/test_forward.py", "-k", where, "-x", "-q", "--tb=line"]
    arguments += ["--every-target"]
    result = run(*arguments, root=tmp_path, SDPA_ROCM_CACHE_DIR=tmp_path, SDPA_ROCM_BUNDLE_DIR="")
    assert result.returncode == pytest.ExitCode.TESTS_FAILED, result.stdout + result.stderr
    # A wrong result or a stray access, and not a kernel that no longer builds.
    assert re.search(
        r"checks.py:\d+: .*(assert|outside the launch's)|ops.py:\d+: .*outside the launch's",
        result.stdout,
    ), result.stdout

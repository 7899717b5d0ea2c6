"""Our declarations of HIP and the CUDA driver, held to the vendors' headers."""

import shutil

import pytest

from support.native import CUDA_FLAGS, HIP_FLAGS, SOURCES, compile_cpp
from support.processes import ROOT

FLAGS = {"hip": HIP_FLAGS, "cuda": CUDA_FLAGS}


def check(runtime, folder):
    return compile_cpp(SOURCES / "check_abi.cpp", "-fsyntax-only", "-I", folder, *FLAGS[runtime])


@pytest.mark.parametrize("runtime", FLAGS)
def test_declarations_match_the_headers(runtime):
    result = check(runtime, ROOT / "csrc/hip")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("runtime", "right", "wrong"),
    [
        ("hip", "hipSetDevice, int(int)", "hipSetDevice, int(long)"),
        ("hip", "void**, void**))", "void**))"),
        ("hip", "before[1160]", "before[1156]"),
        ("hip", "kCaptureStatusNone = 0", "kCaptureStatusNone = 1"),
        ("cuda", "kMaxDynamicSharedBytes = 8", "kMaxDynamicSharedBytes = 9"),
    ],
)
def test_a_wrong_declaration_fails_to_build(tmp_path, runtime, right, wrong):
    shutil.copytree(ROOT / "csrc/hip/runtime", tmp_path / "runtime")
    header = tmp_path / f"runtime/{runtime}_api.h"
    header.write_text(header.read_text().replace(right, wrong))
    result = check(runtime, tmp_path)
    assert result.returncode != 0 and "static assert" in result.stderr.replace("_", " ")

"""Our declarations of HIP and the CUDA driver, held to the vendors' headers."""

import shutil
import sys
from pathlib import Path

import pytest
import torch

from support.native import CUDA_FLAGS, HIP_FLAGS, SOURCES, compile_cpp
from support.processes import ROOT, run_python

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
        ("hip", "before[132]", "before[128]"),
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


def test_a_real_runtime_with_no_device_binds_and_says_so():
    folders = Path(sys.prefix, "hip/lib"), Path(torch.__file__).with_name("lib")
    library = next((path for folder in folders for path in folder.glob("libamdhip64.so*")), None)
    if library is None:
        pytest.skip("there is no libamdhip64 in PyTorch or in .venv/hip, where .ci/run puts one")
    # Every symbol is bound before the first call, and a missing one is another error.
    result = run_python(
        f"""
        from torch_sdpa_rocm._extension import native
        native.open_stand_in({str(library)!r}, 0)
        """,
        LD_LIBRARY_PATH=library.parent,  # conda-forge's needs its own libstdc++
        HIP_VISIBLE_DEVICES="-1",
    )
    assert result.returncode == 1
    assert result.stderr.endswith(
        "RuntimeError: sdpa_rocm: hipGetDevicePropertiesR0600 failed with hipErrorNoDevice: "
        "no ROCm-capable device is detected\n"
    ), result.stderr

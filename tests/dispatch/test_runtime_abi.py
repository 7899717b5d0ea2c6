"""Our declarations of HIP and the CUDA driver, held to the vendors' headers."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

from support.native import CUDA_FLAGS, HIP_FLAGS, SOURCES, compile_cpp
from support.processes import ROOT, run_python

FLAGS = {"hip": HIP_FLAGS, "cuda": CUDA_FLAGS}
NO_DEVICE = (
    "sdpa_rocm: hipGetDevicePropertiesR0600 failed with hipErrorNoDevice: "
    "no ROCm-capable device is detected"
)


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
        ("hip", "kCaptureModeRelaxed = 2", "kCaptureModeRelaxed = 1"),
        ("hip", "kNumberOfXccs = 10018", "kNumberOfXccs = 10017"),
        ("cuda", "kMaxDynamicSharedBytes = 8", "kMaxDynamicSharedBytes = 9"),
        ("cuda", "alignas(8) int value", "int value"),
    ],
)
def test_a_wrong_declaration_fails_to_build(tmp_path, runtime, right, wrong):
    shutil.copytree(ROOT / "csrc/hip/runtime", tmp_path / "runtime")
    header = tmp_path / f"runtime/{runtime}_api.h"
    header.write_text(header.read_text().replace(right, wrong))
    result = check(runtime, tmp_path)
    assert result.returncode != 0 and "static assert" in result.stderr.replace("_", " ")


@pytest.fixture
def real_hip():
    folders = Path(sys.prefix, "hip/lib"), Path(torch.__file__).with_name("lib")
    library = next((path for folder in folders for path in folder.glob("libamdhip64.so*")), None)
    if library is None:
        pytest.skip("there is no libamdhip64 in PyTorch or in .venv/hip, where .ci/run puts one")
    return library


def run_without_devices(program, library):
    # conda-forge's library needs its own libstdc++.
    return run_python(program, LD_LIBRARY_PATH=library.parent, HIP_VISIBLE_DEVICES="-1")


def test_a_real_runtime_with_no_device_binds_and_says_so(real_hip):
    # Every symbol is bound before the first call, and a missing one is another error.
    program = f"""
        from torch_sdpa_rocm._extension import native
        native.open_stand_in({str(real_hip)!r}, 0)
    """
    result = run_without_devices(program, real_hip)
    assert result.returncode == 1
    assert result.stderr.endswith(f"RuntimeError: {NO_DEVICE}\n"), result.stderr


@pytest.mark.skipif(torch.version.hip is not None, reason="the real libc10_hip is loaded")
def test_versioned_symbols_resolve_through_pytorch_and_info_names_the_file(real_hip, tmp_path):
    c10_hip = tmp_path / "libc10_hip.so"
    built = compile_cpp(
        "-shared", "-Wl,-soname,libc10_hip.so,--no-as-needed", real_hip, "-o", c10_hip
    )
    assert built.returncode == 0, built.stderr
    program = f"""
        import ctypes, json, torch
        from torch_sdpa_rocm._commands import info
        assert ctypes.CDLL({str(c10_hip)!r}).hipThreadExchangeStreamCaptureMode
        torch.cuda.device_count = lambda: 1
        print(json.dumps(info.run(None)))
    """
    result = run_without_devices(program, real_hip)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["hip_libraries"] == [str(real_hip.resolve())]
    assert report["problems"] == [f"PyTorch counts device 0, which cannot be opened: {NO_DEVICE}"]

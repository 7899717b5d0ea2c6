"""Builds the tests' C++ against the vendors' headers, which come inside the Triton wheel."""

import os
import subprocess
from pathlib import Path

import triton

SOURCES = Path(__file__).parents[1] / "native"
BACKENDS = Path(triton.__file__).parent / "backends"
HIP_FLAGS = ["-D__HIP_PLATFORM_AMD__", "-isystem", BACKENDS / "amd/include"]
CUDA_FLAGS = ["-isystem", BACKENDS / "nvidia/include"]


def compile_cpp(*arguments):
    command = [os.environ.get("CXX", "c++"), "-std=c++20", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def build_mock_hip(path):
    result = compile_cpp(
        SOURCES / "mock_hip.cpp",
        *HIP_FLAGS,
        "-shared",
        "-fPIC",
        "-o",
        path,
        f"-Wl,-soname,{path.name}",
    )
    assert result.returncode == 0, result.stderr
    return path

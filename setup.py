"""Builds the extension against the PyTorch that is installed."""

import os
import runpy
import site
import sys
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, setup

# pip's isolated build hides the installed PyTorch. Requiring torch for the build instead would
# fetch another one, which the user does not run.
if find_spec("torch") is None:
    for directory in [site.getusersitepackages(), *site.getsitepackages()]:
        site.addsitedir(directory)
if find_spec("torch") is None:
    raise SystemExit(
        "torch_sdpa_rocm builds against your PyTorch and found none. Install PyTorch 2.11 or "
        "later first. If it is installed, add --no-build-isolation."
    )

import torch
from torch.utils.cpp_extension import BuildExtension, CppExtension

if torch.__version__ < "2.11.0.dev":
    raise SystemExit(f"torch_sdpa_rocm needs PyTorch 2.11 or later, found {torch.__version__}.")


GENERATED = Path("build", "include").absolute()


def write_argument_header() -> None:
    """Only if it has changed, since a newer header rebuilds all that includes it."""
    text = runpy.run_path("torch_sdpa_rocm/kernels/arguments.py")["cpp_header"]()
    path = GENERATED / "kernel_arguments.h"
    if not path.exists() or path.read_text(encoding="utf-8") != text:
        GENERATED.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")


class BuildAndRecordPyTorch(BuildExtension):
    """Notes the PyTorch version beside the extension, for the check at import."""

    def run(self) -> None:
        python = sys.implementation.cache_tag
        # ninja knows best what is stale, and in a lasting folder it rebuilds nothing else.
        self.force = True
        self.build_temp = f"build/{python}-torch-{torch.__version__}"
        write_argument_header()
        super().run()
        built = Path(self.get_ext_fullpath(self.extensions[0].name))
        record = built.with_name(f"_built_with.{python}.txt")
        record.write_text(torch.__version__, encoding="utf-8")


def extension(name: str, folders: list[str], *flags: str) -> Extension:
    return CppExtension(
        name,
        sources=sorted(
            str(path) for folder in folders for path in Path("csrc", folder).rglob("*.cpp")
        ),
        depends=sorted(str(path) for path in Path("csrc").rglob("*.h")),
        include_dirs=[os.path.abspath("csrc/hip"), os.path.abspath("csrc"), str(GENERATED)],
        libraries=["dl"],
        # Per-operator headers keep ATen's thousands of other declarations out of each file.
        define_macros=[("AT_PER_OPERATOR_HEADERS", None)],
        extra_compile_args=["-std=c++20", "-g0", "-fvisibility=hidden", *flags],
    )


# pip knows Triton by one distribution name, and would write over the files of one with another.
has_own_triton = torch.version.hip is not None or getattr(find_spec("triton"), "origin", None)

# No extra has timm, whose torchvision would replace PyTorch. ./run installs those two by itself.
setup(
    extras_require={
        "triton": [] if has_own_triton else ["triton>=3.6"],
        "transformers": ["transformers>=5.17"],
        "test": [
            "pytest",
            "pytest-xdist",
            "expecttest",
            "hypothesis",
            "transformers",
            "diffusers",
            "matplotlib",
        ],
        "benchmark": ["matplotlib", "transformers>=5.17", "diffusers"],
        "lint": ["ruff==0.17.8", "mypy==2.5.0", "clang-format==23.1.5"],
    },
    ext_modules=[
        extension("torch_sdpa_rocm._C", ["hip", "asm_loader"], "-O2"),
        # The host compiler must not fuse what the emulated program rounds twice.
        extension("torch_sdpa_rocm.testing._emulator", ["emulator"], "-O3", "-ffp-contract=off"),
    ],
    cmdclass={"build_ext": BuildAndRecordPyTorch},
)

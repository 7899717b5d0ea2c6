"""Virtual environments with stand-ins for PyTorch and Triton, for pip to install beside."""

import contextlib
import os
import subprocess
import sys
import venv
import zipfile
from importlib import metadata

# Each distribution's name, version and requirements.
ROCM_STACKS = {
    # As in images that put AMD's own Triton over the one that PyTorch asks for.
    "pin_not_met": [
        ("torch", "2.11.0+rocm7.2", "triton-rocm==3.6.0"),
        ("triton-rocm", "3.7.0+amd.rocm7.2"),
    ],
    "from_source": [
        ("torch", "2.11.0a0+git1a2b3c4", "triton>=3.6"),
        ("pytorch-triton-rocm", "3.6.0+git5d6e7f8"),
    ],
}
# As much of PyTorch as setup.py uses. It compiles nothing.
TORCH = {
    "torch/torch_version.py": """
from pip._vendor.packaging.version import Version

class TorchVersion(str):
    def __lt__(self, other):
        return Version(self) < Version(other)
""",
    "torch/utils/__init__.py": "",
    "torch/utils/cpp_extension.py": """
from pathlib import Path
from setuptools import Extension as CppExtension
from setuptools.command.build_ext import build_ext

class BuildExtension(build_ext):
    def build_extension(self, extension):
        path = Path(self.get_ext_fullpath(extension.name))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
""",
}
# As pip's default torchvision is beside a PyTorch that is not built for CUDA.
TORCHVISION = {"torchvision/_meta_registrations.py": "raise RuntimeError('no such operator')"}
OFFERED = [
    ("torch", "99", "triton"),
    ("triton", "99"),
    ("timm", "99", "torch", "torchvision"),
    ("torchvision", "0.26.0", "torch==2.11.0"),
    ("torchvision", "99", "torch==99"),
]


def call(*command, cwd, **settings):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {name: str(value) for name, value in settings.items()}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def files_of(name, version, *requirements):
    files = {"triton/__init__.py": f"__version__ = {version!r}"}
    if name == "timm":
        files = {"timm/__init__.py": "import torchvision"}
    if name == "torchvision":
        text = f"from . import _meta_registrations\n__version__ = {version!r}"
        files = TORCHVISION | {"torchvision/__init__.py": text}
    if name == "torch":
        hip = None if version.endswith("+cpu") else "7.2"
        files = TORCH | {
            "torch/version.py": f"hip = {hip!r}",
            "torch/__init__.py": "from . import torch_version, version\n"
            f"__version__ = torch_version.TorchVersion({version!r})",
        }
    info = f"{name.replace('-', '_')}-{version}.dist-info"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    files[f"{info}/METADATA"] = "\n".join([*fields, *(f"Requires-Dist: {r}" for r in requirements)])
    files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any"
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    return files


def offline_pip(folder):
    """Settings under which pip finds the build's tools, and what is `OFFERED`, only."""
    call(sys.executable, "-m", "pip", "download", "setuptools>=77", "ninja", cwd=folder)
    for name, version, *requirements in OFFERED:
        with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            for path, text in files_of(name, version, *requirements).items():
                wheel.writestr(path, text)
    return {
        "PIP_NO_INDEX": 1,
        "PIP_FIND_LINKS": folder,
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_CONSTRAINT": "",
        "PIP_NO_COMPILE": 0,  # pip reads this one inverted.
    }


class Environment:
    PRINT_VERSIONS = "import torch, triton; print(torch.__version__, triton.__version__)"

    def __init__(self, folder, settings, distributions):
        venv.create(folder, symlinks=True)
        self.folder, self.settings, self.python = folder, settings, folder / "bin/python"
        (self.packages,) = folder.glob("lib/*/site-packages")
        for distribution in distributions:
            for path, text in files_of(*distribution).items():
                (self.packages / path).parent.mkdir(parents=True, exist_ok=True)
                (self.packages / path).write_text(text)
        if distributions:
            self._declare_the_other_packages()

    def _declare_the_other_packages(self):
        """So that pip follows the real requirements of transformers and the rest, offline."""
        (self.packages / "pip").symlink_to(metadata.distribution("pip").locate_file("pip"))
        for other in metadata.distributions():
            name, text = other.name.lower().replace("-", "_"), other.read_text("METADATA")
            is_replaced = name.startswith("torch") or name in ("timm", "setuptools", "ninja")
            if text and not (
                is_replaced or "triton" in name or list(self.packages.glob(f"{name}-*"))
            ):
                info = self.packages / f"{name}-{other.version}.dist-info"
                info.mkdir()
                (info / "METADATA").write_text(text)

    def pip(self, *arguments):
        call(self.python, "-m", "pip", *arguments, cwd=self.folder, **self.settings)

    def versions(self):
        return call(self.python, "-c", self.PRINT_VERSIONS, cwd=self.folder).strip()

    def _stack(self):
        return {
            path: (path.stat().st_mtime_ns, path.read_bytes())
            for pattern in ("torch", "torch-*", "*triton*")
            for folder in self.packages.glob(pattern)
            for path in folder.rglob("*")
            if path.is_file() and path.suffix != ".pyc"
        }

    @contextlib.contextmanager
    def untouched(self):
        before = self._stack()
        yield
        assert before and self._stack() == before

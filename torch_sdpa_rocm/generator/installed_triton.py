"""Which Triton is installed, read from its files.

A fork while another thread imported it would leave the child waiting for that import.
"""

import re
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

from ..kernels.chips import Chip
from ..kernels.registry import KINDS
from .spec import KernelSpec


def has_triton() -> bool:
    return _init_file() is not None


def _init_file() -> Path | None:
    # A leftover folder of that name is found too, and has no origin.
    found = find_spec("triton")
    return Path(found.origin) if found and found.origin else None


def _folder_and_release() -> tuple[Path, str]:
    path = _init_file()
    text = path.read_text(encoding="utf-8") if path else ""
    release = re.search(r"""^__version__ = ['"](\d+\.\d+.*?)['"]""", text, re.MULTILINE)
    if not (path and release):
        raise RuntimeError(f"sdpa_rocm: cannot read Triton's version from {path}")
    return path.parent, release[1]


def triton_release() -> str:
    return _folder_and_release()[1]


def triton_version() -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", triton_release())[:2])


def compiler_identity() -> str:
    """Vendors' builds of one version differ, so the size of the native library goes in too."""
    folder, release = _folder_and_release()
    library_bytes = sum(path.stat().st_size for path in folder.glob("_C/libtriton*.so"))
    return f"triton-{release}-{library_bytes}"


def miscompiles_pipelines(chip: Chip) -> bool:
    if triton_version() != chip.faulty_amd_triton:
        return False
    beside = distributions(path=[str(_folder_and_release()[0].parent)])
    return any("triton" in found.name and "+amd" in found.version for found in beside)


def why_not_buildable(spec: KernelSpec) -> str | None:
    """Only a tuned kernel has such a reason."""
    if not (tuned := KINDS[spec.kind].tuned):
        return None
    oldest, newest = tuned.tritons
    if oldest <= triton_version() <= newest:
        return None
    releases = " to ".join(".".join(map(str, version)) for version in (oldest, newest))
    return f"{spec.name} builds on Triton {releases}, found {triton_release()}"

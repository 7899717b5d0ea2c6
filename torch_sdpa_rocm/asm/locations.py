"""Where AITER's files are. The package is never imported: that builds code and sets variables."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

HOW_TO_GET_AITER = (
    "install AITER, or set AITER_ASM_DIR to the hsa folder of a ROCm/aiter checkout or of an "
    "unpacked amd-aiter wheel"
)


def _installed_roots() -> list[Path]:
    roots = []
    if chosen := os.environ.get("AITER_META_DIR"):
        roots.append(Path(chosen, "hsa"))
    # A stub that a program has put in sys.modules may have no spec.
    package = (
        getattr(sys.modules.get("aiter"), "__spec__", None)
        if "aiter" in sys.modules
        else find_spec("aiter")
    )
    if package and package.origin:
        # Beside the package, in a wheel and in a checkout.
        roots += [Path(package.origin).parents[1] / name for name in ("aiter_meta/hsa", "hsa")]
    return roots


def _why_closed(folder: Path) -> str | None:
    try:
        os.stat(f"{folder}/.")  # The dot takes the right to enter it.
    except OSError as problem:
        return problem.strerror
    return None


def _installed_root() -> Path | None:
    return next((root for root in _installed_roots() if not _why_closed(root)), None)


def setting_problem() -> str | None:
    """Says so if a setting names a folder that is not there, or cannot be entered."""
    if chosen := os.environ.get("AITER_ASM_DIR"):
        name, folder = "AITER_ASM_DIR", Path(chosen)
    elif (chosen := os.environ.get("AITER_META_DIR")) and not _installed_root():
        name, folder = "AITER_META_DIR", Path(chosen, "hsa")
    else:
        return None
    why = _why_closed(folder)
    return why and f"{name} leads to {folder}, which cannot be entered: {why}"


def asm_directory(architecture: str) -> Path | None:
    """The folder for one architecture, which need not exist."""
    if chosen := os.environ.get("AITER_ASM_DIR"):
        # Older releases include the architecture in the variable, and newer ones do not.
        path = Path(chosen)
        names_a_chip = path.name.startswith("gfx") and _why_closed(path / architecture)
        return (path.parent if names_a_chip else path) / architecture
    return root / architecture if (root := _installed_root()) else None

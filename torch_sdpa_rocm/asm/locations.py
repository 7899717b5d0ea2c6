"""Where AITER's files are. The package is never imported: that builds code and sets variables."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

HOW_TO_GET_AITER = (
    "install the amd-aiter package (its dependencies are not needed), or set AITER_ASM_DIR to "
    "the hsa folder of a ROCm/aiter checkout"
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


def asm_directory(architecture: str) -> Path | None:
    """The folder for one architecture. With AITER_ASM_DIR set, it need not exist."""
    if chosen := os.environ.get("AITER_ASM_DIR"):
        # Older releases include the architecture in the variable, and newer ones do not.
        path = Path(chosen)
        names_a_chip = path.name.startswith("gfx") and not (path / architecture).is_dir()
        return (path.parent if names_a_chip else path) / architecture
    return next((root / architecture for root in _installed_roots() if root.is_dir()), None)

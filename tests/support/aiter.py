"""Where AITER's code objects come from. They are read, never imported and never kept here."""

import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

from torch_sdpa_rocm.generator.store import cache_directory

WHEEL = "amd-aiter==0.1.7.post2.dev18"
WHEEL_SHA256 = "fe139d74438217c35e87e3b961166bac8db2d381eadccb371da2e63615f05a31"
# conftest.py replaces AITER_ASM_DIR, and hands its value on to pytest's workers under this name.
CHOSEN_DIRECTORY = os.environ.get("TESTED_AITER_DIR", os.environ.get("AITER_ASM_DIR", ""))
UNPACKED = cache_directory() / f"aiter-attention-{WHEEL_SHA256[:16]}"
WANTED = re.compile(r"/fmha_v3_|/mla_dec_stage1_")


@functools.cache
def wheel_directory():
    """The attention files of the pinned wheel, downloaded on first use."""
    if not UNPACKED.exists():
        UNPACKED.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=UNPACKED.parent) as folder:
            pin = Path(folder, "pin.txt")
            pin.write_text(f"{WHEEL} --hash=sha256:{WHEEL_SHA256}")
            options = "--quiet", "--no-deps", "--only-binary=:all:", "--dest", folder, "-r", pin
            subprocess.run([sys.executable, "-m", "pip", "download", *options], check=True)
            with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
                wheel.extractall(folder, filter(WANTED.search, wheel.namelist()))
            if not UNPACKED.exists():  # Another test process may have been faster.
                Path(folder, "aiter_meta/hsa").rename(UNPACKED)
    return UNPACKED


def chip_directory(source, chip):
    """`source` is "wheel", or "checkout" for the files under AITER_ASM_DIR."""
    if source == "wheel":
        return wheel_directory() / chip
    if not CHOSEN_DIRECTORY:
        pytest.skip("AITER_ASM_DIR does not name the hsa folder of a ROCm/aiter checkout")
    chosen = Path(CHOSEN_DIRECTORY)
    directory = (chosen.parent if chosen.name.startswith("gfx") else chosen) / chip
    if not directory.is_dir():
        pytest.skip(f"AITER_ASM_DIR holds no files for {chip}")
    return directory


def copy_of_the_wheel(folder, chip="gfx950"):
    """Returns the folder of the forward kernels, in a copy that a test may damage."""
    return shutil.copytree(wheel_directory() / chip / "fmha_v3_fwd", folder / chip / "fmha_v3_fwd")

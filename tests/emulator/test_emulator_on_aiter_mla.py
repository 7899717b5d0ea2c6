"""AITER's MLA decode kernels run on the emulator, and do what docs/asm.md says of them."""

import math

import pytest
import torch

from benchmarks.modelled.aiter_mla import BARS, DIM, checked_timing, decode
from support.aiter import chip_directory, wheel_directory
from support.processes import run

# Each of two splits then loops over its tiles, and one ends in a part tile.
KEYS = 459


@pytest.fixture(params=BARS, ids=lambda bar: f"{bar.chip}-{bar.heads}")
def kernel(request):
    bar = request.param._replace(splits=2)
    source = "checkout" if bar.file.endswith("_ps.co") else "wheel"
    return bar, chip_directory(source, bar.chip) / "mla" / bar.file


def test_they_meet_the_accuracy_rule(kernel):
    assert len(checked_timing(*kernel, KEYS).workgroup_cycles) == 2


def test_only_those_for_16_heads_wait_for_all_their_loads(kernel):
    if kernel[0].heads == 16:
        assert checked_timing(*kernel, KEYS, "paced").cycles > 0
    else:
        with pytest.raises(RuntimeError, match="without waiting for it"):
            checked_timing(*kernel, KEYS, "paced")


@pytest.mark.parametrize("keys", [128, 129])
def test_a_part_tile_reads_slot_0(kernel, keys):
    query, cache = (torch.randn(rows, DIM).bfloat16() for rows in (kernel[0].heads, keys + 1))
    cache[0] = math.nan
    output, _, _ = decode(*kernel, query, cache, torch.arange(1, keys + 1, dtype=torch.int32))
    assert output.isfinite().all() == (keys == 128)


def test_the_bar_for_16_heads_lies_just_under_the_speed_of_hbm():
    options = "--arch", "gfx950", "--heads", "16"
    result = run("-m", "benchmarks.modelled.aiter_mla", *options, AITER_ASM_DIR=wheel_directory())
    assert result.returncode == 0, result.stderr
    terabytes_per_second = float(result.stdout.splitlines()[-1].split("|")[5])
    assert 0.85 * 6.3 < terabytes_per_second < 6.3

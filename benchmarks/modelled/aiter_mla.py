"""Models AITER's MLA decode kernels, as a bar for ours. Nothing here is measured.

The dispatcher does not load them, so they are launched directly. Each gets AITER's own choice of
splits, a list of slots for nothing, and a merge at the speed of HBM. TB/s counts K's bytes once.
"""

import argparse
import math
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_sdpa_rocm.asm.locations import HOW_TO_GET_AITER, asm_directory
from torch_sdpa_rocm.kernels.registry import MLA_DIMS
from torch_sdpa_rocm.testing import _raw_launch as raw_launch
from torch_sdpa_rocm.testing._accuracy import inaccuracy
from torch_sdpa_rocm.testing._emulator import Timing

from .decoding import HBM
from .markdown import print_heading, print_row

DIM, VALUE_DIM = MLA_DIMS
BATCH, KEYS, THREADS = 64, 8192, 256


class Bar(NamedTuple):
    chip: str
    heads: int
    splits: int  # that AITER picks for `BATCH` sequences of `KEYS` keys
    file: str


BARS = (
    Bar("gfx942", 16, 9, "mla_dec_stage1_bf16_a16w16_subQ16_mqa16.co"),
    Bar("gfx942", 128, 9, "mla_dec_stage1_bf16_a16w16_subQ128_mqa128.co"),
    Bar("gfx950", 16, 4, "mla_dec_stage1_bf16_a16w16_subQ16_mqa16.co"),
    Bar("gfx950", 128, 4, "mla_a16w16_qh32_qseqlen4_gqaratio32_ps.co"),
)


def _integers(*values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def _work_list(keys: int, splits: int) -> dict[str, Tensor]:
    """For a persistent kernel: one run of the keys for each workgroup."""
    cuts = [keys * split // splits for split in range(splits + 1)]
    # The sequence, the place of the results, the tokens, the keys, and how many keys follow them.
    items = _integers(
        *([0, n, 0, 1, *cuts[n : n + 2], keys - cuts[n + 1], 0] for n in range(splits))
    )
    sums = _integers(*range(splits + 1))
    return {"items": items, "sums": sums, "work": torch.tensor([sums.data_ptr(), items.data_ptr()])}


def decode(
    bar: Bar, file: Path, query: Tensor, cache: Tensor, slots: Tensor, wave_order: str = "lockstep"
) -> tuple[Tensor, Tensor, Timing]:
    """One token's `[H, D]` query, over these rows of `cache`. Gives the merged results."""
    outputs = torch.full([bar.splits, bar.heads, VALUE_DIM], math.nan)
    logsumexps = torch.full([bar.splits, bar.heads], math.nan)
    key_sums, query_sums = _integers(0, len(slots)), _integers(0, 1)
    lists = _work_list(len(slots), bar.splits)
    scale = struct.unpack("I", struct.pack("f", DIM**-0.5))[0]
    # Each key is a page. The fields that are 0 serve larger pages, fp8, and results with no split.
    fields = [each.data_ptr() for each in (outputs, logsumexps, query, cache, key_sums, slots)]
    fields += [0, scale, bar.heads, bar.splits, query.nbytes, cache[0].nbytes, 0]
    fields += [query_sums.data_ptr(), lists["work"].data_ptr(), *[0] * 9]

    image = file.read_bytes()
    (symbol,) = set(re.findall(rb"(_ZN5aiter\w+E)\.kd", image))
    inputs = {"query": query, "cache": cache, "slots": slots, **lists}
    timing = raw_launch.timed_launch(
        bar.chip,
        image,
        symbol.decode(),
        b"".join(struct.pack("Q8x", field) for field in fields),
        inputs=inputs | {"key_sums": key_sums, "query_sums": query_sums},
        outputs={"outputs": outputs, "logsumexps": logsumexps},
        grid=(bar.splits, 1, 1) if file.stem.endswith("_ps") else (1, 1, bar.splits),
        block=(THREADS, 1, 1),
        wave_order=wave_order,
    )
    output = (logsumexps.softmax(0)[..., None] * outputs).sum(0)
    return output.to(query.dtype), logsumexps.logsumexp(0), timing


def checked_timing(bar: Bar, file: Path, keys: int, wave_order: str = "lockstep") -> Timing:
    torch.manual_seed(0)
    query, cache = (torch.randn(rows, DIM, dtype=torch.bfloat16) for rows in (bar.heads, keys))
    slots = torch.randperm(keys, dtype=torch.int32)
    output, logsumexp, timing = decode(bar, file, query, cache, slots, wave_order)
    # With no mask, heads can stand as rows.
    inputs = (each[None, None] for each in (query, cache, cache[:, :VALUE_DIM]))
    if problem := inaccuracy((output[None, None], logsumexp[None, None]), *inputs):
        raise RuntimeError(f"{file}: {problem}")
    return timing


def _figures(bar: Bar, file: Path) -> list[str]:
    order = [split for split in range(bar.splits) for _ in range(BATCH)]
    seconds = checked_timing(bar, file, KEYS).seconds_on_chip(order)
    merged_bytes = BATCH * bar.heads * VALUE_DIM * (4 * bar.splits + 2)
    main, merge = sum(seconds.values()), merged_bytes / (HBM[bar.chip] * 1e12)
    merge += seconds["launch"]
    keys_per_picosecond = BATCH * KEYS / (main + merge) / 1e12
    return [
        f"{main * 1e6:.1f} + {merge * 1e6:.1f}",
        f"{keys_per_picosecond * DIM * 2:.2f}",
        f"{keys_per_picosecond * 2 * bar.heads * (DIM + VALUE_DIM):.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.modelled.aiter_mla", description=__doc__)
    for name, kind, field in (("--arch", str, "chip"), ("--heads", int, "heads")):
        values = sorted({getattr(bar, field) for bar in BARS})
        parser.add_argument(name, nargs="+", type=kind, choices=values, default=values)
    arguments = parser.parse_args()

    print_heading("Chip", "Heads", "Splits", "Kernel + merge, µs", "TB/s", "TFLOP/s")
    for bar in BARS:
        if bar.chip not in arguments.arch or bar.heads not in arguments.heads:
            continue
        directory = asm_directory(bar.chip)
        if directory is None or not (file := directory / "mla" / bar.file).exists():
            raise SystemExit(f"{bar.chip}'s {bar.file} was not found; {HOW_TO_GET_AITER}")
        print_row(*bar[:3], *_figures(bar, file))


if __name__ == "__main__":
    main()

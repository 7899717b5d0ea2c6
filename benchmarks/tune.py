"""Finds the fastest tiles of the portable kernels on this GPU, and rewrites its tile table.

Each row is changed one column at a time, for as long as that gains. The Gluon kernels are written
for their tiles, so their rows stay.
"""

import argparse
import dataclasses
import itertools
import math
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from triton import TritonError

from torch_sdpa_rocm._extension import native
from torch_sdpa_rocm.generator.compiler import run_triton, to_kernel
from torch_sdpa_rocm.generator.kernel import Kernel
from torch_sdpa_rocm.generator.spec import KernelSpec
from torch_sdpa_rocm.generator.tile_table import Row, read_table, table_path
from torch_sdpa_rocm.kernels.chips import AMD_ARCHITECTURES, Chip, find_chip
from torch_sdpa_rocm.kernels.registry import Tiles
from torch_sdpa_rocm.testing._audit import audit_kernel
from torch_sdpa_rocm.testing._cycle_model import time_kernel
from torch_sdpa_rocm.testing._trial_calls import Size, serving, trial_call

from . import accuracy, measure

KINDS = ("fwd", "bwd_dq", "bwd_dkdv", "decode")
CHOICES = {
    "rows": (16, 32, 64, 128, 256),
    "keys": (16, 32, 64, 128),
    "warps": (1, 2, 4, 8),
    "stages": (1, 2, 3, 4),
    "waves_per_simd": (1, 2, 3, 4),
    "loops": (1, 2),
}
LEAST_GAIN = 1.03  # Below this it may be noise.
PREFILL, DECODE = Size(64, 2048, 2048), Size(64, 1, 16384)

# Gives a kernel's time, in any unit, and its results.
Timer = Callable[[Kernel, KernelSpec], tuple[float, Sequence[Tensor]]]


def _on_gpu(kernel: Kernel, spec: KernelSpec) -> tuple[float, Sequence[Tensor]]:
    with serving(kernel), torch.device("cuda"):
        call = trial_call(spec, DECODE if spec.rows else PREFILL)
        results = call()
        return measure.median_seconds({"": call}, torch.device("cuda"), 2)[""] * 1e6, results


def _on_model(kernel: Kernel, spec: KernelSpec) -> tuple[float, Sequence[Tensor]]:
    timing, results = time_kernel(kernel, spec)
    return timing.cycles, results


def heaviest_spec(row: Row) -> KernelSpec:
    """Of those that the row covers."""
    dtype = "bf16" if row.bytes == 2 else "fp32"
    spec = KernelSpec(dtype, int(row.width), int(row.width), kind=row.kernel)
    if row.kernel == "decode":
        spec = replace(spec, scoring="scaled", rows=row.tiles.rows)
    if row.extras:
        layout = "keys" if spec.rows else "aligned"
        spec = replace(spec, scoring="softcap", bias_dtype="fp32", bias_layout=layout)
    return spec


def neighbours(row: Row) -> Iterator[Tiles]:
    """The dispatcher chooses a decode kernel's rows, and that kernel has one loop."""
    is_decode = row.kernel == "decode"
    for column, choices in CHOICES.items():
        if is_decode and column in ("rows", "loops"):
            continue
        now = getattr(row.tiles, column)
        for before, after in itertools.pairwise(choices):
            if now in (before, after):
                other = before + after - now
                yield replace(row.tiles, **{column: other})
                if column == "rows" and row.tiles.warps * other // now in CHOICES["warps"]:
                    yield replace(row.tiles, rows=other, warps=row.tiles.warps * other // now)


def _build(spec: KernelSpec, chip: Chip, tiles: Tiles) -> Kernel | str:
    """Or why it is no candidate."""
    try:
        kernel = to_kernel(run_triton(spec, chip, tiles), spec, chip, tiles)
    except (RuntimeError, TritonError) as error:
        return str(error).splitlines()[-1]
    if chip.is_amd:
        audit = audit_kernel(kernel)
        must_not_spill = spec.dtype != "fp32" and spec.head_dim <= 128
        if problems := audit["problems"] + ["it spills"] * (
            must_not_spill and audit["scratch_bytes"] > 0
        ):
            return str(problems[0])
    return kernel


def _agree(results: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    return all(
        (found.float() - wanted).norm() <= accuracy.LARGEST_RELATIVE_ERROR * wanted.float().norm()
        for found, wanted in zip(results, expected, strict=True)
    )


def tune_row(row: Row, chip: Chip, timer: Timer, pool: Executor, steps: int) -> Row:
    spec = heaviest_spec(row)
    times: dict[Tiles, float] = {}
    expected: Sequence[Tensor] = ()
    for _ in range(steps):
        fresh = [tiles for tiles in (row.tiles, *neighbours(row)) if tiles not in times]
        for tiles, kernel in zip(fresh, pool.map(partial(_build, spec, chip), fresh), strict=True):
            times[tiles], outcome = math.inf, kernel
            if isinstance(kernel, Kernel):
                time, results = timer(kernel, spec)
                expected = expected or results
                outcome = "its results differ"
                if _agree(results, expected):
                    times[tiles], outcome = time, f"{time:.0f}"
            elif not expected:
                raise SystemExit(f"The present tiles of {spec.name} are no yardstick: {kernel}")
            print(spec.name, *dataclasses.astuple(tiles), "->", outcome, flush=True)
        best = min(times, key=times.__getitem__)
        if times[best] * LEAST_GAIN >= times[row.tiles]:
            break
        row = replace(row, tiles=best)
    return row


def table_text(old: str, rows: list[Row]) -> str:
    """Keeps the comments and the heading, under which the columns line up."""
    lines = old.splitlines()[: -len(rows)]
    widths = [len(name) for name in lines[-1].split(",")]
    for row in rows:
        first, *others = row.bytes, row.width, row.extras, *dataclasses.astuple(row.tiles)
        start = f"{row.kernel},".ljust(widths[0] + widths[1] + 1 - len(str(first))) + str(first)
        cells = (str(cell).rjust(width) for cell, width in zip(others, widths[2:], strict=True))
        lines.append(",".join([start, *cells]))
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tune", description=__doc__)
    parser.add_argument(
        "--model", choices=AMD_ARCHITECTURES, help="use this chip's cycle model, and no GPU"
    )
    parser.add_argument("--kernel", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--bytes", nargs="+", type=int, choices=(2, 4), default=[2])
    parser.add_argument(
        "--width", nargs="+", choices=("64", "128", "256", "576"), default=["64", "128"]
    )
    parser.add_argument("--extras", nargs="+", type=int, choices=(0, 1), default=[0])
    parser.add_argument("--steps", type=int, choices=range(1, 10), default=4, help="for each row")
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: the table itself")
    arguments = parser.parse_args()
    if not arguments.model and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; --model tunes without one")
    if arguments.output and not arguments.output.parent.is_dir():
        parser.error(f"--output: {arguments.output.parent} is no folder")

    chip = find_chip(arguments.model or native.open_gpu(0).architecture)
    path = table_path(chip)
    rows = read_table(path)
    filters = ("kernel", "bytes", "width", "extras")
    chosen = [r for r in rows if all(getattr(r, name) in vars(arguments)[name] for name in filters)]
    if not chosen:
        parser.error(f"no row of {path.name} has that --kernel, --bytes, --width and --extras")

    timer = _on_model if arguments.model else _on_gpu
    print("Modelled cycles:" if arguments.model else "Measured microseconds:")
    jobs = min(len(os.sched_getaffinity(0)), 16)
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        tuned = {row: tune_row(row, chip, timer, pool, arguments.steps) for row in chosen}
    text = table_text(path.read_text(encoding="utf-8"), [tuned.get(row, row) for row in rows])
    (arguments.output or path).write_text(text, encoding="utf-8")
    print(f"Wrote {arguments.output or path}")


if __name__ == "__main__":
    main()

"""Fits the constants by which the selector compares AITER's kernels with ours, and writes them."""

from collections.abc import Iterator
from itertools import product

from torch_sdpa_rocm.asm.costs import TABLE
from torch_sdpa_rocm.generator.spec import KernelSpec
from torch_sdpa_rocm.generator.tile_table import choose_tiles
from torch_sdpa_rocm.kernels.aiter_families import ASM_KERNELS
from torch_sdpa_rocm.kernels.chips import AMD_ARCHITECTURES, find_chip
from torch_sdpa_rocm.testing import emulate

from ..workloads import Workload
from . import contenders
from .passes import Figure, Pass

HEADER = """\
# Modelled, and written by `python -m benchmarks.modelled --costs`. costs.py explains the columns.
"""
COLUMNS = ["chip", "direction", "kernel", "pairs", "head_dim", "tile", "residents"]
COLUMNS += ["call_ns", "row_ns", "part_ns", "start_ns", "step_ns", "edge_ns"]
# Whole tiles for every kernel, and so many that the last round of workgroups does not count.
BATCH, KEY_HEADS, GROUP = 64, 32, 2
TILED, WALKS, CAUSAL = 768, (768, 2304), 1536


def _nanoseconds(figure: Figure, *kernels: str) -> float:
    chosen = (launch for launch in figure.launches if launch.kernel.startswith(kernels))
    return 1e9 * sum(sum(launch.seconds.values()) - launch.seconds["launch"] for launch in chosen)


def _fit(chip: str, is_backward: bool, head_dim: int, name: str, tile: int) -> list[float]:
    contender = contenders.ours if name == "ours" else contenders.aiter_as_we_load_it
    heads, walks = BATCH * KEY_HEADS * GROUP, GROUP if is_backward and name == "ours" else 1
    with emulate(chip) as emulation:
        units = emulation._gpu.compute_units

    def model(tiled: int, walked: int, is_causal: bool = False) -> tuple[Figure, float]:
        """With the time that a compute unit spends on one tile."""
        queries, keys = (walked, tiled) if is_backward else (tiled, walked)
        sizes = BATCH, KEY_HEADS * GROUP, KEY_HEADS, keys, head_dim
        shape = Workload("", *sizes, causal=is_causal, queries=queries)
        figure = Pass(shape, is_backward).model(chip, contender)
        rounds = heads / walks * tiled / tile / units
        return figure, _nanoseconds(figure, figure.main.kernel) / rounds

    (_, short), (_, long) = (model(TILED, walk) for walk in WALKS)
    step = (long - short) / (WALKS[1] - WALKS[0]) / walks
    start = short - walks * WALKS[0] * step
    figure, causal = model(CAUSAL, CAUSAL, is_causal=True)
    edge = (causal - start) / walks - (CAUSAL + tile) / 2 * step
    parts = _nanoseconds(figure, "asm_bwd_dkdv_reduce")
    small = _nanoseconds(figure.without(figure.main.kernel), "") - parts
    call = 1e9 * sum(launch.seconds["launch"] for launch in figure.launches)
    residents = figure.main.timing.resident_workgroups
    return [residents, call, small / heads / CAUSAL, parts / heads / CAUSAL, start, step, edge]


def _rows() -> Iterator[list[str]]:
    for chip, is_backward, dim in product(AMD_ARCHITECTURES, (False, True), (64, 128)):
        wanted = chip, is_backward, dim
        rivals = [k for k in ASM_KERNELS if (k.architecture, k.is_backward, k.head_dim) == wanted]
        if not rivals or "square" in rivals[0].traits:  # Every known file of those is faulty.
            continue
        spec = KernelSpec("bf16", dim, dim, kind="bwd_one_pass" if is_backward else "fwd_pingpong")
        for name, pairs, tile in (
            ("aiter", "pairs" in rivals[0].traits, rivals[0].tile_rows),
            ("ours", False, choose_tiles(spec, find_chip(chip)).rows),
        ):
            fitted = (f"{number:.5g}" for number in _fit(chip, is_backward, dim, name, tile))
            direction = "backward" if is_backward else "forward"
            yield [chip, direction, name, f"{pairs:d}", str(dim), str(tile), *fitted]


def write_costs() -> None:
    rows = [COLUMNS, *_rows()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        " ".join(f"{c},".ljust(w + 1) for c, w in zip(row, widths, strict=True)).rstrip(", ")
        for row in rows
    )
    TABLE.write_text(HEADER + "".join(f"{line}\n" for line in lines), encoding="utf-8")

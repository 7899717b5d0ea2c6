"""Reads `tiles/<architecture>.csv`. The first row that covers a spec gives its tiles."""

import csv
from dataclasses import dataclass, replace
from pathlib import Path

from .spec import ELEMENT_BYTES, FP8_DTYPES, REDO, KernelSpec
from .targets import Target

TABLES = Path(__file__).with_name("tiles")


@dataclass(frozen=True)
class Tiles:
    rows: int
    keys: int
    warps: int
    stages: int  # depth of the pipeline of loads
    waves_per_simd: int  # the occupancy that the compiler must leave registers for
    descriptors: int  # 1: the copy engine loads K and V, if their rows are 16-byte aligned
    # 1: a branch masks the edge tiles, and the pipeline of loads fills once. 2: they have a loop
    # of their own. AMD needs 2: with a branch between the products, the weights go through LDS.
    # For "pingpong", 2 puts all work on memory in the stage that multiplies, and 1 shares it.
    loops: int


@dataclass(frozen=True)
class Row:
    """Covers elements of `bytes` and head dimensions up to `width`.

    Only a row whose `extras` is 1 leaves room for a bias, a soft cap, dropout, fp8 or small pages.
    For decode, `rows` must match too.
    """

    kernel: str
    bytes: int
    width: int
    extras: int
    tiles: Tiles

    def covers(self, spec: KernelSpec) -> bool:
        needs_extras = spec.bias_dtype != "none" or spec.scoring == "softcap" or spec.dropout
        needs_extras |= spec.pages in FP8_DTYPES or spec.small_pages
        return (
            (self.kernel, self.bytes) == (TABLE_KERNELS[spec.kind], ELEMENT_BYTES[spec.dtype])
            and spec.rows in (0, self.tiles.rows)
            and self.width >= max(spec.head_dim, spec.value_dim)
            and self.extras >= needs_extras
        )


# These only move memory. `asm_prepare` and those that rank take `rows` sequences at a time.
MOVING_TILES = Tiles(rows=64, keys=0, warps=4, stages=1, waves_per_simd=0, descriptors=0, loops=1)
FIXED_TILES = {
    "asm_prepare": replace(MOVING_TILES, rows=256),
    "asm_finish": replace(MOVING_TILES, rows=512, keys=32),
    "order_by_length": replace(MOVING_TILES, warps=1),
    "open_queue": replace(MOVING_TILES, warps=1),
    "backward_end": replace(MOVING_TILES, waves_per_simd=8),  # All its workgroups run at once.
    "backward_bias": replace(MOVING_TILES, rows=32, keys=32, warps=2),
    "decode_join": replace(MOVING_TILES, rows=32, keys=64, warps=1),  # columns, and segments
}
# The value of a table's `kernel` column. In "keys" and "hopper", `rows` counts keys and `keys`
# counts rows.
TABLE_KERNELS = {
    "forward": "forward",
    "forward_pingpong": "pingpong",
    "forward_hopper": "queued",
    "decode": "decode",
    "backward_query": "query",
    "backward_deltas": "query",
    "backward_rows": "query",
    "backward_redo_query": "query",
    "backward_redo_keys": "keys",
    "backward_hopper": "hopper",
    "backward_keys": "keys",
    "backward_key": "keys",
    "backward_value": "keys",
}


def table_path(target: Target) -> Path:
    return TABLES / f"{target.tile_table}.csv"


def read_table(path: Path) -> list[Row]:
    lines = (line for line in path.read_text(encoding="utf-8").splitlines() if line[:1] != "#")
    _, *rows = csv.reader(lines, skipinitialspace=True)
    return [
        Row(kernel, int(size), int(width), int(extras), Tiles(*map(int, tiles)))
        for kernel, size, width, extras, *tiles in rows
    ]


def choose_tiles(spec: KernelSpec, target: Target) -> Tiles:
    if spec.kind == "backward_begin":
        # With over 32 elements to a lane, too few workgroups would be resident.
        warps = min(spec.head_dim // 16, 8)
        rows = 1024 * warps // spec.head_dim
        return replace(MOVING_TILES, rows=rows, warps=warps, waves_per_simd=6)
    if spec.kind not in TABLE_KERNELS:
        return FIXED_TILES.get(spec.kind, MOVING_TILES)
    for row in read_table(table_path(target)):
        if row.covers(spec):
            # What seldom runs should compile quickly, and need no scratch memory.
            plainest = replace(row.tiles, stages=1, descriptors=0, loops=1)
            return plainest if spec.kind in REDO else row.tiles
    raise ValueError(f"the {target.tile_table} tile table has no row for {spec.name}")

"""Reads `tiles/<architecture>.csv`. The first row that covers a spec gives its tiles."""

import csv
from dataclasses import dataclass, replace
from pathlib import Path

from .spec import ELEMENT_BYTES, KernelSpec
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
    loops: int


# These kernels only move memory. `asm_prepare` takes `rows` batch elements at a time.
MOVING_TILES = Tiles(rows=64, keys=0, warps=4, stages=1, waves_per_simd=0, descriptors=0, loops=1)
ASM_HELPER_TILES = replace(MOVING_TILES, rows=256)
BIAS_TILES = Tiles(rows=32, keys=32, warps=2, stages=1, waves_per_simd=0, descriptors=0, loops=1)
# `decode_join` takes `rows` columns of `keys` segments at a time.
JOIN_TILES = replace(BIAS_TILES, keys=64, warps=1)
# The value of a table's `kernel` column. In "keys" and "hopper", `rows` counts keys and `keys`
# counts rows.
TABLE_KERNELS = {
    "forward": "forward",
    "decode": "decode",
    "backward_query": "query",
    "backward_deltas": "query",
    "backward_hopper": "hopper",
    "backward_keys": "keys",
    "backward_key": "keys",
    "backward_value": "keys",
}


def choose_tiles(spec: KernelSpec, target: Target) -> Tiles:
    """A row covers elements of `bytes` and head dimensions up to `width`.

    Only a row whose `extras` is 1 leaves room for a bias, a soft cap or dropout. For
    decode, `rows` must match too.
    """
    if spec.kind not in TABLE_KERNELS:
        fixed = dict.fromkeys(("asm_prepare", "asm_finish"), ASM_HELPER_TILES)
        return (fixed | {"backward_bias": BIAS_TILES, "decode_join": JOIN_TILES}).get(
            spec.kind, MOVING_TILES
        )
    needs_extras = spec.bias_dtype != "none" or spec.scoring == "softcap" or spec.dropout
    lines = (TABLES / f"{target.tile_table}.csv").read_text(encoding="utf-8").splitlines()
    table = csv.DictReader((line for line in lines if line[:1] != "#"), skipinitialspace=True)
    for text in table:
        if text.pop("kernel") != TABLE_KERNELS[spec.kind]:
            continue
        row = {column: int(number) for column, number in text.items()}
        element_bytes, width, extras = row.pop("bytes"), row.pop("width"), row.pop("extras")
        if (
            element_bytes == ELEMENT_BYTES[spec.dtype]
            and spec.rows in (0, row["rows"])
            and width >= max(spec.head_dim, spec.value_dim)
            and (extras or not needs_extras)
        ):
            return Tiles(**row)
    raise ValueError(f"the {target.tile_table} tile table has no row for {spec.name}")

"""Reads `tiles/<architecture>.csv`. The first row that covers a spec gives its tiles."""

from dataclasses import dataclass, replace
from pathlib import Path

from ..kernels.chips import Chip
from ..kernels.registry import KINDS, Tiles
from ..kernels.tables import read_rows
from .spec import ELEMENT_BYTES, FP8_DTYPES, KernelSpec

TABLES = Path(__file__).with_name("tiles")


@dataclass(frozen=True)
class Row:
    """Covers elements of `bytes` and head dimensions up to `width`, written as D or D/Dv.

    A row whose `extras` is 1 leaves room for a bias, a soft cap, ALiBi, dropout, fp8 and small
    pages. A tuned kernel needs 2 for a floating bias, and its chunks for those two at Dv over 224.
    For decode, `rows` must match too, and `bytes` of 1 means a cache in the chip's own fp8.
    `Tiles` explains the other columns.
    """

    kernel: str
    bytes: int
    width: str
    extras: int
    tiles: Tiles

    def covers(self, spec: KernelSpec) -> bool:
        needs_extras = spec.bias_dtype != "none" or spec.scoring == "softcap" or spec.dropout
        holds_keys = spec.pages in FP8_DTYPES or spec.small_pages  # in registers, on their way
        needs_extras |= spec.alibi or holds_keys
        needs_more = spec.adds_bias or (holds_keys and spec.value_dim > 224 and not spec.rows)
        widths = [int(width) for width in self.width.split("/")]
        return (
            self.kernel == KINDS[spec.kind].tiles
            and self.bytes in (ELEMENT_BYTES[spec.dtype], ELEMENT_BYTES[spec.key_dtype])
            and spec.rows in (0, self.tiles.rows)
            and spec.head_dim <= widths[0]
            and spec.value_dim <= widths[-1]
            and self.extras >= needs_extras + (spec.is_tuned and needs_more)
        )


def table_path(chip: Chip) -> Path:
    return TABLES / f"{chip.tile_table}.csv"


def read_table(path: Path) -> list[Row]:
    rows = (row.values() for row in read_rows(path))
    return [
        Row(kernel, int(size), width, int(extras), Tiles(*map(int, tiles)))
        for kernel, size, width, extras, *tiles in rows
    ]


def choose_tiles(spec: KernelSpec, chip: Chip) -> Tiles:
    kind = KINDS[spec.kind]
    if not isinstance(kind.tiles, str):
        return kind.tiles if isinstance(kind.tiles, Tiles) else kind.tiles(spec.head_dim)
    for row in read_table(table_path(chip)):
        if row.covers(spec) and (row.bytes > 1 or spec.pages == chip.native_fp8):
            # What seldom runs should compile quickly, and need no scratch memory.
            plainest = replace(row.tiles, stages=1, descriptors=0, loops=1)
            return plainest if kind.constants.get("is_redo") else row.tiles
    raise ValueError(f"the {chip.tile_table} tile table has no row for {spec.name}")

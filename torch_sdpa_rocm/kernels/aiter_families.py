"""AITER's kernels: one for each file of each family in `aiter_families.csv`."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .tables import read_rows


@dataclass(frozen=True)
class AsmKernel:
    architecture: str
    is_mi308: bool
    is_backward: bool
    dtype: str
    head_dim: int
    value_dim: int
    is_causal: bool
    is_top_left: bool
    is_grouped: bool
    tile_rows: int
    threads: int
    arguments: str
    traits: frozenset[str]
    file: str  # within the architecture's folder
    function: str


def kernels_of(family: dict[str, str]) -> Iterator[AsmKernel]:
    traits = frozenset(family["traits"].split())
    masks = ["plain", *(mask for mask in ("causal", "top_left") if family[mask])]
    for suffix, mask in itertools.product(["", "_group"][: 1 + ("groups" in traits)], masks):
        stem = family["file"].format(mask=family.get(mask, "")) + suffix
        yield AsmKernel(
            architecture=family["chip"],
            is_mi308=family["mi308"] == "1",
            is_backward=family["direction"] == "backward",
            dtype=family["dtype"],
            head_dim=int(family["head_dim"]),
            value_dim=int(family["value_dim"]),
            is_causal=mask != "plain",
            is_top_left=mask == "top_left",
            is_grouped=bool(suffix),
            tile_rows=int(family["tile"]),
            threads=int(family["threads"]),
            arguments=family["arguments"],
            traits=traits,
            file=f"{stem}.co",
            function=family["prefix"] + stem.rpartition("/")[2],
        )


FAMILIES = read_rows(Path(__file__).with_suffix(".csv"))
ASM_KERNELS = [kernel for family in FAMILIES for kernel in kernels_of(family)]

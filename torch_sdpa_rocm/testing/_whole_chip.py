"""Models a call on a whole chip, from a run of the share of it that one key head takes."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._extension import native
from ..kernels.aiter_families import ASM_KERNELS, AsmKernel
from ..kernels.registry import KINDS
from . import _emulator
from ._emulation import standing_in
from ._emulator import LaunchRecord, Timing


class Share(NamedTuple):
    """The whole call has `key_heads` key heads, and `batches` times the share's batch."""

    elements: int  # of that batch; a packed one has 1
    key_heads: int
    batches: int = 1
    is_causal: bool = False  # with no window
    bias_copies: int = 1  # the whole bias has so many times the share's elements

    @property
    def parts(self) -> int:
        return self.key_heads * self.batches


class Modelled(NamedTuple):
    kernel: str
    seconds: dict[str, float]  # by what limits them
    timing: Timing


def _runs(count: int, length: int) -> list[range]:
    return [range(first, first + length) for first in range(0, count, length)]


def _order_of_aiters(launch: LaunchRecord, share: Share, kernel: AsmKernel) -> list[int]:
    """Its grids have the heads along one axis (`csrc/asm_loader/asm_launch.cpp`)."""
    is_first = not kernel.is_backward and (kernel.is_grouped or "heads_first" in kernel.traits)
    runs = _runs(math.prod(launch.grid), math.prod(launch.grid[: 1 if is_first else 2]))
    return [index for run in runs for index in [*run] * share.key_heads] * share.batches


def _order_of_ours(launch: LaunchRecord, share: Share, units: int) -> list[int]:
    """The key heads of all elements take turns in eights (`kernels/common/schedule.py`)."""
    count = launch.grid[0]
    kind = max((name for name in KINDS if f"{launch.kernel}_".startswith(f"{name}_")), key=len)
    if KINDS[kind].grid == "single":
        return [0]
    if KINDS[kind].grid == "ranks":
        return list(range(count)) * share.batches
    if KINDS[kind].grid == "bias_runs":
        return [index for index in range(count) for _ in range(share.bias_copies)]
    if KINDS[kind].grid == "splits":  # Each split of all key heads (`kernels/decode/work.py`)
        return [index for index in range(count) for _ in range(share.parts)]
    by_element = KINDS[kind].grid == "tiles"
    runs = _runs(count, count // share.elements if by_element else count)
    heads = [run for run in runs * share.batches for _ in range(share.key_heads)]
    order: list[int] = []
    at_once = _emulator.XCDS
    if share.is_causal and KINDS[kind].tuned and share.parts % at_once == 0:
        groups, tiles = share.parts // at_once, len(runs[0]) * at_once
        at_once *= native.causal_groups_together(groups, tiles, count * share.parts, units)
    for first in range(0, len(heads), at_once):
        for turn in zip(*heads[first : first + at_once], strict=True):
            order += turn
    return order


def model_call(
    chip: str,
    share: Share,
    call: Callable[[], object],
    asm_kernels: Sequence[AsmKernel] = ASM_KERNELS,
) -> list[Modelled]:
    """Each launch of the whole call. `call` runs the share."""
    device = _emulator.device_for_share(_emulator.DEVICES.index(chip), share.parts)
    with standing_in(device, "lockstep") as emulation:
        emulation._stream.is_timed = True
        call()
    aiters = {f"aiter::{k.function}": k for k in asm_kernels if k.architecture == chip}
    launches = []
    for launch in emulation._stream.launches:
        assert launch.timing
        asm = aiters.get(launch.kernel)
        order = (
            _order_of_aiters(launch, share, asm)
            if asm
            else _order_of_ours(launch, share, launch.timing.compute_units)
        )
        launches.append(
            Modelled(launch.kernel, launch.timing.seconds_on_chip(order), launch.timing)
        )
    return launches

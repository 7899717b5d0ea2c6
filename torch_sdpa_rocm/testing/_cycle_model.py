"""Times calls on the emulator's model of one compute unit."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from ..generator.kernel import Kernel
from ..generator.spec import KernelSpec
from ..kernels.registry import KINDS
from ._emulation import Emulation, emulate
from ._emulator import Timing
from ._trial_calls import Size, serving, trial_call

SIMDS = 4
LISTED_STALLS = 3
# Each workgroup loops over 2048 keys or rows, and there are enough of them to fill a unit.
FEW_ROWS, FEW_KEYS, ONE_ROW = Size(1, 1024, 2048), Size(1, 2048, 1024), Size(1, 1, 8192)


def describe_timing(timing: Timing) -> dict[str, Any]:
    wave_cycles = sum(timing.activities.values())

    def shares(counts: dict[str, int], most: int | None = None) -> dict[str, float]:
        return {name: n / wave_cycles for name, n in Counter(counts).most_common(most) if n}

    return {
        "cycles": timing.cycles,
        "matrix_utilisation": timing.matrix_cycles / (SIMDS * timing.cycles),
        "lds_conflict_share": timing.lds_conflict_cycles / max(timing.lds_cycles, 1),
        "activities": shares(timing.activities),
        "stalls": shares(timing.stall_places, LISTED_STALLS),
    }


def time_launches(emulation: Emulation, call: Callable[[], object]) -> dict[str, Timing]:
    """By kernel."""
    stream, earlier = emulation._stream, len(emulation.launches)
    stream.is_timed = True
    call()
    stream.is_timed = False
    return {run.kernel: run.timing for run in stream.launches[earlier:] if run.timing}


def time_kernel(kernel: Kernel, spec: KernelSpec) -> tuple[Timing, Any]:
    """On a dense call, whose results are given too. Raises if the kernel lacks a wait."""
    size = FEW_KEYS if KINDS[spec.kind].is_over_keys else ONE_ROW if spec.rows else FEW_ROWS
    if (tuned := KINDS[spec.kind].tuned) and (most := tuned.most_keys or tuned.most_visible):
        size = Size(2, size.queries, most)
    results: list[Any] = []
    with serving(kernel), emulate(kernel.architecture, wave_order="to_barrier") as emulation:
        call = trial_call(spec, size)
        timings = time_launches(emulation, lambda: results.extend(call()))
    return timings[kernel.name], results

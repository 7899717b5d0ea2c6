"""Times calls on the emulator's model of one compute unit, and extends that to the whole chip."""

import heapq
from collections import Counter
from collections.abc import Callable
from typing import Any

from ._emulation import emulate
from ._emulator import Timing

SIMDS = 4
LISTED_STALLS = 3


def _cycles_on_chip(timing: Timing, copies: int) -> int:
    """Each workgroup takes as long as it did on the one unit, and goes to the first free place."""
    places = [0] * (timing.compute_units * timing.resident_workgroups)
    for cycles in timing.workgroup_cycles * copies:
        heapq.heapreplace(places, places[0] + cycles)
    return max(places)


def _describe(kernel: str, timing: Timing, copies: int) -> dict[str, Any]:
    wave_cycles = sum(timing.activities.values())

    def shares(counts: dict[str, int], most: int | None = None) -> dict[str, float]:
        return {name: n / wave_cycles for name, n in Counter(counts).most_common(most) if n}

    return {
        "kernel": kernel,
        "cycles": timing.cycles,
        "seconds": _cycles_on_chip(timing, copies) / (timing.megahertz * 1e6),
        "matrix_utilisation": timing.matrix_cycles / (SIMDS * timing.cycles),
        "lds_conflict_share": timing.lds_conflict_cycles / max(timing.lds_cycles, 1),
        "activities": shares(timing.activities),
        "stalls": shares(timing.stall_places, LISTED_STALLS),
    }


def model_call(architecture: str, call: Callable[[], object], copies: int) -> list[dict[str, Any]]:
    """Describes each launch of `call`. Its `seconds` are for `copies` times as many heads."""
    with emulate(architecture) as emulation:
        emulation._stream.is_timed = True
        call()
    launches = emulation._stream.launches
    return [_describe(run.kernel, run.timing, copies) for run in launches if run.timing]

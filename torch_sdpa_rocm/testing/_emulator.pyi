import enum
from typing import Any

DEVICES: list[str]
XCDS: int

class Timing:
    megahertz: int
    compute_units: int
    resident_workgroups: int
    cycles: int
    matrix_cycles: int
    lds_cycles: int
    lds_conflict_cycles: int
    workgroup_cycles: list[int]
    activities: dict[str, int]
    stall_places: dict[str, int]
    def seconds_on_chip(self, order: list[int], /) -> dict[str, float]: ...

class LaunchRecord:
    @property
    def timing(self) -> Timing | None: ...
    @property
    def kernel(self) -> str: ...
    @property
    def grid(self) -> list[int]: ...
    @property
    def instructions(self) -> int: ...
    @property
    def matrix_instructions(self) -> int: ...

class WaveOrder(enum.Enum):
    lockstep = 0
    paced = 1
    to_barrier = 2

class Stream:
    is_timed: bool
    def __init__(self, order: WaveOrder, /) -> None: ...
    @property
    def handle(self) -> int: ...
    @property
    def launches(self) -> list[LaunchRecord]: ...

def device_for_share(chip: int, parts: int, /) -> int: ...
def inspect_kernel(
    image: bytes, symbol: str, threads: int, lds_bytes: int, /
) -> dict[str, Any]: ...

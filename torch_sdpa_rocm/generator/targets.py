"""The chips that kernels are built for."""

import re
from dataclasses import dataclass

KIB = 1024


@dataclass(frozen=True)
class Target:
    architecture: str
    tile_table: str
    wave_size: int
    shared_bytes: int  # LDS or shared memory that one workgroup may use
    oldest_triton: tuple[int, int] = (3, 6)
    native_fp8: str | None = "e4m3fn"  # the format that an instruction widens

    @property
    def is_amd(self) -> bool:
        return self.architecture.startswith("gfx")


_TUNED = (
    Target("gfx942", "gfx942", 64, 64 * KIB, native_fp8="e4m3fnuz"),
    Target("gfx950", "gfx950", 64, 160 * KIB),
    Target("gfx1250", "gfx1250", 32, 320 * KIB, oldest_triton=(3, 7)),
    Target("sm_90", "sm_90", 32, 227 * KIB),
)
AMD_ARCHITECTURES = tuple(target.architecture for target in _TUNED if target.is_amd)


def find_target(architecture: str) -> Target:
    for target in _TUNED:
        if target.architecture == architecture:
            return target
    nvidia = re.fullmatch(r"sm_(\d+)", architecture)
    if nvidia and int(nvidia[1]) >= 80:
        # The least shared memory that any of these chips has.
        return Target(architecture, "sm_80", 32, 99 * KIB, native_fp8=None)
    raise ValueError(
        f"there are no kernels for {architecture!r}; the architectures are "
        f"{', '.join(AMD_ARCHITECTURES)}, and NVIDIA's sm_80 and later"
    )
